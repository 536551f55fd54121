"""The values that a setting may have, and a number that steps read from the server."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorwire.core.sink import Value
from tensorwire.functions.creation import zeros_like
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import no_grad, scope
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, brief
from tensorwire_shared.places import Place

Check: TypeAlias = Callable[[str, Any], Any]  # from a setting's name and what was given, to its value


def is_tracing() -> bool:
    return scope.get().region is not None


def amount(name: str, value: Any) -> float | Tensor:
    """A tensor's value is not checked, since that would wait."""
    if isinstance(value, Tensor):
        if value.size != 1 or dtypes.KIND[value.dtype] == "c":
            raise InvalidArgumentError(f"{name} must be one real number, not {value.dtype}{list(value.shape)}")
        return value.reshape(()) if value.ndim else value
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise InvalidArgumentError(f"{name} must be a finite number that is not negative, not {brief(value)}")
    return number


def two_fractions(name: str, value: Any) -> tuple[float | Tensor, ...]:
    parts = tuple(amount(f"each of {name}", part) for part in value) if np.iterable(value) else ()
    if len(parts) != 2 or any(isinstance(part, float) and part >= 1 for part in parts):
        raise InvalidArgumentError(f"{name} must be two numbers below 1, not {brief(value)}")
    return parts


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise InvalidArgumentError(f"{name} must be True or False, not {brief(value)}")
    return bool(value)


class Dial:
    """A number held as a float64 tensor on each place, so that setting it reaches steps that were traced earlier."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        neighbours = {param.place: param for param in params}
        self._copies = [zeros_like(param, dtypes.float64, shape=()) for param in neighbours.values()]
        self._places = list(neighbours)
        self._dtype = max((dtypes.working(param.dtype) for param in params), key=lambda dtype: dtype.itemsize)
        self._known: tuple[Value, float] | None = None  # a value of the first copy, and the number that it holds
        self.always_zero = True

    def on(self, place: Place | None) -> Tensor:
        return self._copies[self._places.index(place)]

    def known(self) -> float | None:
        """The number, unless only the server has it."""
        if is_tracing() or self._known is None or self._known[0] is not self._copies[0]._value:
            return None
        return self._known[1]

    def read(self) -> float | Tensor:
        """Inside a trace it is a tensor, of a dtype that does not promote the parameters."""
        if is_tracing():
            return self._copies[0].detach().astype(self._dtype)
        number = self.known()
        return float(self._copies[0]) if number is None else number

    def set(self, number: float | Tensor) -> None:
        if not is_zero(number):
            self.always_zero = False
        with no_grad():
            for copy, place in zip(self._copies, self._places):
                copy[...] = beside(number, place) if isinstance(number, Tensor) else number
        if not isinstance(number, Tensor) and not is_tracing():
            self._known = self._copies[0]._value, number


def is_zero(value: Any) -> bool:
    return isinstance(value, float) and value == 0


def beside(x: Tensor, place: Place | None) -> Tensor:
    """`x` on `place`, without waiting for a copy."""
    if place is None or x.place == place or x._value.spec.weak:
        return x
    return x.copy_to(place, blocking=False)
