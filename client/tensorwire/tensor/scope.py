"""Where ops go: to the server or into a program, and on which place."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from tensorwire_shared.places import Place

if TYPE_CHECKING:
    from tensorwire.static.region import Region

_T = TypeVar("_T")


class Scope(NamedTuple):
    region: "Region | None" = None
    place: Place | None = None


EAGER = Scope()
scope: ContextVar[Scope] = ContextVar("scope", default=EAGER)
grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)


@contextlib.contextmanager
def setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def entering(region: "Region | None", place: Place | None = None) -> contextlib.AbstractContextManager[None]:
    return setting(scope, EAGER if region is None and place is None else Scope(region, place))


@contextlib.contextmanager
def device_guard(place: object = None) -> Iterator[None]:
    """Run the ops inside on `place`, copying their inputs there as needed. An in-place target keeps its place."""
    with entering(scope.get().region, None if place in (None, "") else Place(place)):
        yield


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """A context, or a decorator, in which ops record nothing for gradients."""
    return setting(grad_enabled, False)


def enable_grad() -> contextlib._GeneratorContextManager[None]:
    """Undo `no_grad` for the ops inside."""
    return setting(grad_enabled, True)
