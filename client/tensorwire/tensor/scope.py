"""Where ops go: to the server or into a program, and on which place."""

import abc
from contextvars import ContextVar
from typing import Any, NamedTuple

from tensorwire.core.context import Setting, setting
from tensorwire.core.recording import Recording
from tensorwire.core.sink import Value
from tensorwire.core.streams import Stream
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.steps import Reshape
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Spec


class Tracer(Recording):
    """What tensors need of the program that is being built. static/region.py has the one that there is."""

    @abc.abstractmethod
    def local(self, x: Tensor) -> Tensor:
        """The tensor that stands for `x` in here."""

    @abc.abstractmethod
    def wrap(self, value: Value) -> Tensor: ...

    @abc.abstractmethod
    def constant(self, array: Any, spec: Spec, origin: Any) -> Tensor:
        """Host data, which the user gave as `origin`. Writes to it last for one run."""

    @abc.abstractmethod
    def formula_of(self, size: Tensor) -> Any:
        """None unless it is a named size."""

    @abc.abstractmethod
    def is_proxy(self, x: Tensor) -> bool:
        """Whether `x` stands for a tensor from outside."""

    @abc.abstractmethod
    def outer_of(self, proxy: Tensor) -> Tensor | None: ...

    @abc.abstractmethod
    def note_reshape(self, proxy: Tensor, reshape: Reshape, is_view: bool) -> None:
        """The trace holds only for sources with strides that give the same answer."""

    @abc.abstractmethod
    def check_write(self, root: Tensor) -> None: ...

    @abc.abstractmethod
    def note_write(self, root: Tensor) -> None: ...

    @abc.abstractmethod
    def note_read(self, numbers: list[Value]) -> None:
        """The function asked for the values of these numbers, which they do not have."""

    @abc.abstractmethod
    def next_key(self, stream: Stream | None = None) -> tuple[Any, ...]:
        """The operands of a random draw, by default from the session's numbers."""


class Scope(NamedTuple):
    region: Tracer | None = None
    place: Place | None = None


EAGER = Scope()
scope: ContextVar[Scope] = ContextVar("scope", default=EAGER)
grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)


def _scope(region: Tracer | None, place: Place | None) -> Scope:
    return EAGER if region is None and place is None else Scope(region, place)


def entering(region: Tracer | None, place: Place | None = None) -> Setting[Scope]:
    return setting(scope, _scope(region, place))


def device_guard(place: object = None) -> Setting[Scope]:
    """Run the ops inside on `place`, copying their inputs there as needed. An in-place target keeps its place."""
    return Setting(scope, lambda outer: _scope(outer.region, None if place in (None, "") else Place(place)))


def no_grad() -> Setting[bool]:
    """A context, or a decorator, in which ops record nothing for gradients."""
    return setting(grad_enabled, False)


def enable_grad() -> Setting[bool]:
    """Undo `no_grad` for the ops inside."""
    return setting(grad_enabled, True)
