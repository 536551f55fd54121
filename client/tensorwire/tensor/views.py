"""Views, on top of values that never change.

A view remembers its root and the steps that took it. A write to it becomes a write to the root. Every write to a
root makes its views stale, which frees their share of its storage, and a stale view is taken afresh when next used.

A view that has a value is always among its root's fresh ones. Ctrl-C can arrive after any call, so it is listed
before it gets a value, and struck off only after it has lost it. Other threads are kept out by the write lock.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorwire.connection.channel import cancel_listeners
from tensorwire.core.context import setting
from tensorwire.core.session import Remote
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.ops import local, moved, strong
from tensorwire.tensor.parties import Party
from tensorwire.tensor.scope import EAGER, Tracer, entering, grad_enabled, scope
from tensorwire.tensor.shortcuts import shortened
from tensorwire.tensor.steps import Step, Steps
from tensorwire_shared.ops.indexing import WRITABLE_VIEWS

_LONG_CHAIN = 8
_NO_LOCK = contextlib.nullcontext()


def step_of(name: str, operands: Sequence[Any], attrs: dict[str, Any]) -> Step:
    if not operands:
        return Step(name, (), attrs)
    return Step(name, tuple([local(x)._value if isinstance(x, Tensor) else x for x in operands]), attrs)


class View(NamedTuple):
    root: Tensor
    steps: Steps
    tracked: bool  # taken with gradients enabled
    limit: int = _LONG_CHAIN  # more steps than this are worth shortening

    @property
    def writable(self) -> bool:
        return all(step.name in WRITABLE_VIEWS for step in self.steps)

    def then(self, steps: Steps, tracked: bool) -> "View":
        return View(self.root, self.steps + steps, self.tracked and tracked, self.limit)


class Views:
    """A root's views. The fresh ones are listed apart, so that a write costs nothing for one that is stale already."""

    __slots__ = ("fresh", "every", "limit", "party")

    def __init__(self) -> None:
        self.fresh: list[weakref.ref[Tensor]] = []
        self.every: list[weakref.ref[Tensor]] = []
        self.limit = 32
        self.party: Party | None = None

    def add(self, view: Tensor) -> None:
        reference = weakref.ref(view)
        self.fresh.append(reference)
        self.every.append(reference)
        if len(self.every) > self.limit:
            self.fresh = [reference for reference in self.fresh if reference() is not None]
            self.every = [reference for reference in self.every if reference() is not None]
            self.limit = 2 * len(self.every) + 32


class Stale(Tensor):
    """What a view's class is while it has no value. Checking a flag instead would slow every op on every tensor."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in ("_value", "_edge"):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        with locked(self):
            if type(self) is Stale:
                _take_afresh(self)
            return getattr(self, name)


def _take_afresh(x: Tensor) -> None:
    root, steps, tracked, _ = as_view(x)
    owner = root._value.owner
    with entering(owner if isinstance(owner, Tracer) else None), setting(grad_enabled, tracked):
        fresh = replay(root, steps)
    _retaken[id(root)] = root
    views_of(root).fresh.append(weakref.ref(x))
    x._value, x._edge, x.__class__ = fresh._value, fresh._edge, Tensor


_retaken: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def _forget_retaken() -> None:
    """The user never issued the ops that took a view afresh, so a cancel of those must not cost them the view."""
    for reference in _retaken.valuerefs():
        if (root := reference()) is not None:
            with locked(root):
                make_stale(root)


cancel_listeners.append(_forget_retaken)


def view_of(x: Tensor) -> View | None:
    return x._alias if type(x._alias) is View else None


def as_view(x: Tensor) -> View:
    """A root is the view of itself that takes no step."""
    return x._alias if type(x._alias) is View else View(x, (), True)


def root_of(x: Tensor) -> Tensor:
    return x._alias.root if type(x._alias) is View else x


def views_of(root: Tensor) -> Views:
    if not isinstance(root._alias, Views):
        root._alias = Views()
    return root._alias


def locked(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """So that `x += 1` from several threads loses no update, and no view misses one."""
    value = root_of(x)._value
    return value.owner.write_lock if type(value) is Remote else _NO_LOCK


def replay(root: Tensor, steps: Steps) -> Tensor:
    for step in steps:
        root = apply(step.name, root, *step.operands, **step.attrs)
    return root


def take_view(name: str, x: Any, *numbers: Any, **attrs: Any) -> Tensor:
    """Apply a view op. It computes nothing, so it stays on its input's place even under a device_guard."""
    if not isinstance(x, Tensor):
        return apply(name, x, *numbers, **attrs)
    with locked(x):
        if scope.get() is EAGER:
            out = apply(name, x, *numbers, **attrs)
        else:
            x = strong(local(x))
            if scope.get().place is not None:
                numbers = tuple(moved(local(n), x.place) if isinstance(n, Tensor) else n for n in numbers)
            with entering(scope.get().region):
                out = apply(name, x, *numbers, **attrs)
        step, source = step_of(name, numbers, attrs), x._alias
        if type(source) is View:
            return attach(out, source.then((step,), grad_enabled.get()))
        return attach(out, View(x, (step,), grad_enabled.get()))


def attach(x: Tensor, view: View) -> Tensor:
    """Make `x` that view. It must have the view's present value."""
    views = views_of(view.root)
    if len(view.steps) > view.limit:
        steps = shortened(view.root._value.spec, view.steps, x._value.spec)
        view = View(view.root, steps, view.tracked, max(_LONG_CHAIN, 2 * len(steps)))
    views.add(x)
    x._alias = view
    return x


def make_stale(root: Tensor) -> None:
    if not isinstance(root._alias, Views):
        return
    for reference in root._alias.fresh:
        view = reference()
        if view is not None and root_of(view) is root and view.__class__ is not Stale:
            # Their finalizers run only once the view is stale as a whole.
            dropped = view._value, view._edge
            view.__class__ = Stale
            del view._value, view._edge, dropped
    root._alias.fresh.clear()


def sever(x: Tensor) -> None:
    """Make a view a tensor of its own."""
    if view_of(x) is not None:
        with locked(x):
            if type(x) is Stale:
                _take_afresh(x)
            x._alias = None


def live_views(root: Tensor) -> list[Tensor]:
    every = [reference() for reference in root._alias.every] if isinstance(root._alias, Views) else []
    return [view for view in every if view is not None and root_of(view) is root]


def sever_views(root: Tensor) -> None:
    for view in live_views(root):
        sever(view)
