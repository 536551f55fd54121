"""Views, on top of values that never change.

A view remembers its root and the steps that took it. A write to it becomes a write to the root. Every write to a
root makes its views stale, which frees their share of its storage, and a stale view is taken afresh when next used.
"""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorwire.core.values import Remote, Value
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, local, moved, strong
from tensorwire.tensor.scope import EAGER, entering, grad_enabled, scope, setting
from tensorwire_shared.attributes import ELLIPSIS, OPERAND
from tensorwire_shared.blocks import Block, Instruction
from tensorwire_shared.calls import Call
from tensorwire_shared.ops.indexing import WRITABLE_VIEWS


class Step(NamedTuple):
    name: str
    numbers: tuple[Any, ...]  # the op's operands after the first: integers, or the values of 0-d tensors
    attrs: dict[str, Any]

    @property
    def operands(self) -> list[Any]:
        return [Tensor(number) if isinstance(number, Value) else number for number in self.numbers]

    @property
    def copies(self) -> bool:
        """Whether only the server knows the position. It answers with a copy then, which a write has to put back."""
        return any(isinstance(number, Value) for number in self.numbers)


def step_of(name: str, operands: Sequence[Any], attrs: dict[str, Any]) -> Step:
    return Step(name, tuple([local(x)._value if isinstance(x, Tensor) else x for x in operands]), attrs)


class View(NamedTuple):
    root: Tensor
    steps: tuple[Step, ...]
    tracked: bool  # taken with gradients enabled

    @property
    def writable(self) -> bool:
        return all(step.name in WRITABLE_VIEWS for step in self.steps)


def block_of(source: Tensor, steps: tuple[Step, ...]) -> Block | None:
    """Steps that copy nothing, as the `view` attribute of setitem."""
    ops = [
        Instruction(Call(step.name, step.attrs), (n, *((number,) for number in step.numbers)), (n + 1,))
        for n, step in enumerate(steps)
    ]
    return Block({0: source._value.spec.at(None)}, ops, [len(ops)]) if ops else None


class Views:
    """A root's views. The fresh ones are listed apart, so that a write costs nothing for one that is stale already."""

    __slots__ = ("fresh", "every", "limit")

    def __init__(self) -> None:
        self.fresh: list[weakref.ref[Tensor]] = []
        self.every: list[weakref.ref[Tensor]] = []
        self.limit = 32

    def add(self, view: Tensor) -> None:
        reference = weakref.ref(view)
        self.fresh.append(reference)
        self.every.append(reference)
        if len(self.every) > self.limit:
            self.fresh, self.every = ([r for r in listed if r() is not None] for listed in (self.fresh, self.every))
            self.limit = 2 * len(self.every) + 32


class Stale(Tensor):
    """What a view's class is while it has no value. Checking a flag instead would slow every op on every tensor."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in ("_value", "_edge"):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        view = self._alias
        source = view.root._value
        with entering(None if isinstance(source, Remote) else source.owner), setting(grad_enabled, view.tracked):
            fresh = replay(view.root, view.steps)
        self._value, self._edge = fresh._value, fresh._edge
        self.__class__ = Tensor  # type: ignore[assignment]
        view.root._alias.fresh.append(weakref.ref(self))
        return getattr(fresh, name)


def view_of(x: Tensor) -> View | None:
    return x._alias if type(x._alias) is View else None


def root_of(x: Tensor) -> Tensor:
    return x._alias.root if type(x._alias) is View else x


def replay(root: Tensor, steps: tuple[Step, ...]) -> Tensor:
    for step in steps:
        root = apply(step.name, root, *step.operands, **step.attrs)
    return root


def take_view(name: str, x: Any, *numbers: Any, **attrs: Any) -> Tensor:
    """Apply a view op. It computes nothing, so it stays on its input's place even under a device_guard."""
    if not isinstance(x, Tensor):
        return apply(name, x, *numbers, **attrs)
    if scope.get() is EAGER:
        out = apply(name, x, *numbers, **attrs)
    else:
        x = strong(local(x))
        if scope.get().place is not None:
            numbers = tuple(moved(local(n), x.place) if isinstance(n, Tensor) else n for n in numbers)
        with entering(scope.get().region):
            out = apply(name, x, *numbers, **attrs)
    source = view_of(x) or View(x, (), True)
    return attach(
        out, View(source.root, (*source.steps, step_of(name, numbers, attrs)), source.tracked and grad_enabled.get())
    )


def attach(x: Tensor, view: View) -> Tensor:
    x._alias = view
    if view.root._alias is None:
        view.root._alias = Views()
    view.root._alias.add(x)
    return x


def make_stale(root: Tensor) -> None:
    while root._alias is not None and root._alias.fresh:
        view = root._alias.fresh.pop()()
        if view is not None and type(view) is not Stale and root_of(view) is root:
            view.__class__ = Stale
            del view._value, view._edge


def sever(x: Tensor) -> None:
    """Make a view a tensor of its own."""
    if view_of(x) is not None:
        x._value  # noqa: B018  # a stale one has to be taken first
        x._alias = None


def sever_views(root: Tensor) -> None:
    for reference in root._alias.every if root._alias is not None else ():
        if (view := reference()) is not None and root_of(view) is root:
            sever(view)


def reshapes_as_view(x: Tensor, shape: tuple[int, ...], contiguous: bool = False) -> bool:
    """Whether NumPy could reshape `x` without a copy, if every tensor that is not a view were in C order.

    With `contiguous`, the result must also have no gaps, which is what `ravel` asks.
    """
    view = view_of(x)
    if view is None or all(step.name == "reshape" for step in view.steps):
        return True
    # An array with the right strides and no memory, which is never read. Any size will do for an unknown one.
    sizes = [5040 if size is None else size for size in view.root.shape]
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    ghost = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), sizes, strides)
    try:
        for name, numbers, attrs in itertools.chain(view.steps, [Step("reshape", (), {"shape": shape})]):
            if name == "getitem":
                ghost = ghost[_host_key(attrs["index"], numbers)]
            elif name == "reshape":
                ghost = ghost.reshape(attrs["shape"], copy=False)
            elif name == "diagonal":
                ghost = np.linalg.diagonal(ghost, **attrs)
            elif name in ("permute_dims", "broadcast_to"):
                ghost = getattr(np, name)(ghost, **attrs)
    except (ValueError, IndexError):
        return False
    parts = any(step.name in ("real", "imag") for step in view.steps) and view.root._value.spec.kind == "c"
    return not contiguous or (ghost.flags.c_contiguous and not (parts and ghost.size > 1))


def _host_key(index: tuple[Any, ...], numbers: tuple[Any, ...]) -> tuple[Any, ...]:
    rest = (0 if isinstance(number, Value) else number for number in numbers)
    entries = index if ELLIPSIS in index else (*index, ELLIPSIS)
    return tuple(next(rest) if e == OPERAND else ... if e == ELLIPSIS else e and slice(*e) for e in entries)
