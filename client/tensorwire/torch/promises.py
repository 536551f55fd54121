"""Elementwise work that waits on the client until an optimiser's step ends, or until its result is needed.

Each parameter's update then goes as one instruction, a small program, in place of a dozen that the server would have to
fuse afresh at every step. Values never change, so waiting changes no result.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from tensorwire.core.context import setting
from tensorwire.core.recording import Recording
from tensorwire.core.session import Session
from tensorwire.core.sink import Value
from tensorwire.static.runner import Runner
from tensorwire.torch.emitting import emit, recording, torch_errors
from tensorwire_shared import dtypes
from tensorwire_shared.caches import Cache
from tensorwire_shared.specs import WEAK, Spec

Formula: TypeAlias = Callable[..., Value]  # it issues ops on its operands, and is called only to record a program
_FLOAT = WEAK[float]
_MAX_PROGRAMS = 512
_runners: Cache[Hashable, Runner] = Cache(_MAX_PROGRAMS)
_lock = threading.RLock()
_waiting: list["weakref.ref[Promise]"] = []  # those that storages were given, the latest last


class Promise(Value):
    """The result of a formula whose ops have not been issued. It has the spec of its first operand."""

    __slots__ = ("formula", "operands", "depth", "storage", "old", "result", "__weakref__")
    owner: Session

    def __init__(self, formula: Formula, operands: list[Any]) -> None:
        """The operands are values and Python floats."""
        self.formula, self.operands = formula, operands
        self.spec, self.owner = operands[0].spec, operands[0].owner
        self.depth: int = 1
        for x in operands:
            if type(x) is Promise and x.depth >= self.depth:
                self.depth = x.depth + 1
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
    specs = tuple([_FLOAT if type(x) is float else x.spec for x in inputs])
    key = root.owner.id, specs, tuple(steps), outputs
    root.owner.hand_over()
    runner = _runners.get(key) or _runners.put(key, _runner(root.owner, specs, steps, outputs))
    block = runner.block
    draft = runner.draft(root.owner, root.spec.place, tuple(block.params), inputs, tuple(block.results), writes)  # type: ignore[arg-type]
    assignments: list[Any] = []
    for promise, result in zip(held, draft.results):
        assignments += [(promise._holder(), "value", result), (promise, "result", result), (promise, "operands", ())]
    root.owner.overwrite(draft, [], assignments)


def _number(
    promise: Promise, inputs: list[Any], steps: list[Hashable], numbers: dict[int, int], held: list[Promise]
) -> int:
    step: list[Any] = [promise.formula]
    for x in promise.operands:
        x = x.result or x if type(x) is Promise else x
        if id(x) in numbers and type(x) is not float:
            step.append(numbers[id(x)])
        elif type(x) is Promise:
            step.append(_number(x, inputs, steps, numbers, held))
        else:
            inputs.append(x)
            numbers[id(x)] = -len(inputs)
            step.append(-len(inputs))
    numbers[id(promise)] = number = len(steps)
    steps.append(tuple(step))
    if promise._holder() is not None:
        held.append(promise)
    return number


def _runner(session: Session, specs: tuple[Spec, ...], steps: list[Any], outputs: tuple[int, ...]) -> Runner:
    program = Recording(session)
    results: list[Value] = []
    params = list(map(program.new_parameter, specs))
    with setting(recording, None):
        for formula, *operands in steps:
            results.append(_rounded_once(formula, [params[~n] if n < 0 else results[n] for n in operands]))
    return Runner(program.block(params, [results[n] for n in outputs]))


def _rounded_once(formula: Formula, operands: list[Value]) -> Value:
    """16-bit floats are computed in float32."""
    dtype = operands[0].spec.dtype
    result = formula(
        *[emit("astype", x, dtype=dtypes.float32) if x.spec.dtype in dtypes.HALVES else x for x in operands]
    )
    return result if result.spec.dtype == dtype else emit("astype", result, dtype=dtype)
