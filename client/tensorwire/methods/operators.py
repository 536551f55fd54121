"""Python's operators on a tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire.structured import SelectedRows
from tensorwire.tensor import writes
from tensorwire.tensor.base import Tensor, is_scalar
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.foreign import is_pandas, is_torch
from tensorwire.tensor.tape import is_guarded_leaf
from tensorwire.tensor.views import root_of
from tensorwire_shared.formulas import Formula
from tensorwire_shared.scalar import Scalar

_Binary = Callable[[Any, Any], Tensor]
_OPERAND_TYPES = (Tensor, int, float, complex, np.ndarray, np.generic, list, tuple, range, Scalar, Formula)


def _operator(name: str) -> _Binary:
    def method(self: Tensor, other: Any) -> Tensor:
        if type(other) is Tensor or type(other) is float or isinstance(other, _OPERAND_TYPES) or is_torch(other):
            return apply(name, self, other)
        return NotImplemented  # type: ignore[no-any-return]

    return method


def _operators(name: str) -> tuple[_Binary, _Binary, _Binary]:
    """An operator, its reflection, and its in-place form."""

    def reflected(self: Tensor, other: Any) -> Tensor:
        return apply(name, other, self) if isinstance(other, _OPERAND_TYPES) else NotImplemented

    def in_place(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, SelectedRows) and name in ("add", "subtract"):
            return (other if name == "add" else -other).add_into(self)
        if self._manner and is_scalar(root_of(self)) and is_scalar(self) and not is_guarded_leaf(self):
            return NotImplemented  # type: ignore[no-any-return]  # Python then makes a new one
        # Left to pandas, `x += series` would give the name a series and write nothing.
        if isinstance(other, _OPERAND_TYPES) or is_torch(other) or is_pandas(other):
            return writes.update(self, name, other)
        return NotImplemented  # type: ignore[no-any-return]

    return _operator(name), reflected, in_place


def _or_repeating(multiply: _Binary) -> _Binary:
    """`[0] * n` is a longer list where `n` is an integer scalar."""

    def method(self: Tensor, other: Any) -> Tensor:
        if type(other) in (list, tuple) and is_scalar(self) and self.dtype.kind in "iu":
            return other * int(self)  # type: ignore[no-any-return]
        return multiply(self, other)

    return method


class Operators:
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __rmul__ = _or_repeating(__rmul__)
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]

    def __hash__(self: Tensor) -> int:
        """A scalar hashes as its number, for which it waits."""
        return hash(self.item()) if is_scalar(self) and self._edge is None else object.__hash__(self)

    def __neg__(self: Tensor) -> Tensor:
        return apply("negative", self)

    def __pos__(self: Tensor) -> Tensor:
        return apply("positive", self)

    def __abs__(self: Tensor) -> Tensor:
        return apply("abs", self)

    def __invert__(self: Tensor) -> Tensor:
        return apply("bitwise_invert", self)

    def __divmod__(self: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self
