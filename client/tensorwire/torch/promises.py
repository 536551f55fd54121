"""Elementwise work that waits on the client until an optimiser's step ends, or until its result is needed.

Each parameter's update then goes as one instruction, a small program, in place of a dozen that the server would have to
fuse afresh at every step. Values never change, so waiting changes no result.
"""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

from tensorwire.core.recording import Recording
from tensorwire.core.session import Session
from tensorwire.core.sink import Operand, Value
from tensorwire.static.runner import Runner
from tensorwire.tensor.base import Tensor as Ours
from tensorwire.torch.emitting import torch_errors
from tensorwire_shared.caches import Cache
from tensorwire_shared.specs import WEAK, Spec

_MAX_PROGRAMS = 512
_runners: Cache[Hashable, Runner] = Cache(_MAX_PROGRAMS)
_lock = threading.RLock()
_waiting: list["weakref.ref[Promise]"] = []  # those that storages were given, the latest last


class Promise(Value):
    """The result of an op that has not been issued."""

    __slots__ = ("name", "operands", "attrs", "depth", "storage", "old", "result", "__weakref__")
    owner: Session

    def __init__(self, name: str, first: Any, *rest: Operand, spec: Spec | None = None, **attrs: Any) -> None:
        self.name, self.operands, self.attrs = name, (first, *rest), tuple(attrs.items())
        self.spec, self.owner = spec or first.spec, first.owner
        self.depth: int = 1 + max([x.depth for x in self.operands if type(x) is Promise], default=0)
        self.storage: Any = None  # a weak reference to the one that holds it
        self.old: Value | None = None  # what that held before any promise, and keeps if the program fails
        self.result: Value | None = None

    def settle_on(self, storage: Any) -> None:
        with _lock:
            before = storage.value
            self.old = None if before is self else before.old if type(before) is Promise else before
            _waiting.append(weakref.ref(self))  # first, or Ctrl-C could leave one that is never kept
            self.storage, storage.value = weakref.ref(storage), self

    def _holder(self) -> Any:
        storage = self.storage and self.storage()
        return storage if storage is not None and storage.value is self else None


def keep_all() -> None:
    """Give each storage that holds a promise its value, unless its session has ended."""
    with _lock, torch_errors():
        while _waiting:
            promise = _waiting[-1]()
            if promise is not None and promise._holder() is not None and not promise.owner.closed:
                _keep(promise)
            del promise, _waiting[-1]


def _keep(root: Promise) -> None:
    """Run it, with all that it depends on. Steps and inputs are numbered up from 0 and down from -1."""
    inputs: list[Any] = []
    steps: list[Hashable] = []
    numbers: dict[int, int] = {}
    held: list[Promise] = []
    _number(root, inputs, steps, numbers, held)
    held.sort(key=lambda promise: id(promise.old) in numbers)  # those that replace an input come last
    outputs = tuple([numbers[id(promise)] for promise in held])
    writes = tuple([~numbers[id(promise.old)] for promise in held if id(promise.old) in numbers])
    specs = tuple([x.spec if isinstance(x, Value) else WEAK[float] for x in inputs])
    key = root.owner.id, specs, tuple(steps), outputs
    runner = _runners.get(key) or _runners.put(key, _runner(root.owner, specs, steps, outputs))
    block, operands = runner.block, [Ours(x) if isinstance(x, Value) else x for x in inputs]
    draft = runner.draft(root.owner, root.spec.place, tuple(block.params), operands, tuple(block.results), writes)  # type: ignore[arg-type]
    assignments: list[Any] = []
    for promise, result in zip(held, draft.results):
        assignments += [(promise._holder(), "value", result), (promise, "result", result), (promise, "operands", ())]
    root.owner.overwrite(draft, [], assignments)


def _number(x: Any, inputs: list[Any], steps: list[Hashable], numbers: dict[int, int], held: list[Promise]) -> int:
    x = x.result or x if type(x) is Promise else x
    if id(x) in numbers and type(x) is not float:
        return numbers[id(x)]
    if type(x) is not Promise:
        inputs.append(x)
        numbers[id(x)] = -len(inputs)
    else:
        steps.append((x.name, x.attrs, tuple([_number(each, inputs, steps, numbers, held) for each in x.operands])))
        numbers[id(x)] = len(steps) - 1
        if x._holder() is not None:
            held.append(x)
    return numbers[id(x)]


def _runner(session: Session, specs: tuple[Spec, ...], steps: list[Any], outputs: tuple[int, ...]) -> Runner:
    recording = Recording(session)
    results: list[Value] = []
    params = list(map(recording.new_parameter, specs))
    for name, attrs, operands in steps:
        results += recording.emit(name, [params[~n] if n < 0 else results[n] for n in operands], dict(attrs))
    return Runner(recording.block(params, [results[n] for n in outputs]))
