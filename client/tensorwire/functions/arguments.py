"""Arguments as people write them, in the one hashable form that attributes take."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.scope import scope
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError, ProgramError, brief
from tensorwire_shared.formulas import Formula
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import Shape, Size

Operand: TypeAlias = Any  # a Tensor, a Python number, or host data, which is uploaded
Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
_FAR = (1 << 63) - 1


def integer(value: Any) -> int:
    if value is None:
        raise ProgramError("a size is needed as a number here, and it is None; write -1 in a reshape, or name the size")
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise InvalidTypeError(f"expected an integer, got {brief(value)}")


def integers(values: Any) -> tuple[int, ...]:
    """One integer or several, from Python, NumPy or a tensor."""
    if isinstance(values, list | tuple | range):
        return tuple(map(integer, values))
    return tuple(map(integer, values.tolist())) if getattr(values, "ndim", 0) else (integer(values),)


def formula(value: Any) -> Formula | None:
    """None unless it is a named size of the program that is being built."""
    if type(value) is Formula:
        return value
    region = scope.get().region
    return region.formula_of(value) if region is not None and isinstance(value, Tensor) else None


def size(value: Any) -> Size:
    """An integer that may be a named size."""
    return value if type(value) is int else integer(value) if (found := formula(value)) is None else found


def sizes(values: Any) -> Shape:
    if isinstance(values, list | tuple | range):
        return tuple(map(size, values))
    return integers(values) if formula(values) is None else (size(values),)


def optional_sizes(values: Any) -> Shape | None:
    return None if values is None else sizes(values)


def offset(value: Any) -> Size:
    """An integer for which too far is the same as very far, such as a slice's bound, made to fit the wire."""
    value = size(value)
    return value if type(value) is Formula else max(-_FAR, min(value, _FAR))


def optional_integer(value: Any) -> int | None:
    return None if value is None else integer(value)


def optional_integers(values: Any) -> tuple[int, ...] | None:
    return None if values is None else integers(values)


def optional_dtype(dtype: Any) -> dtypes.DType | None:
    return None if dtype is None else dtypes.as_dtype(dtype)


def scalar(value: Any, dtype: dtypes.DType | None = None) -> Scalar | Formula:
    """A number as an attribute. Reading a traced float makes jit trace again with its value."""
    if (found := formula(value)) is not None:
        return found
    return Scalar(value.item() if isinstance(value, Tensor) and value._value.spec.weak else value, dtype)


def tensor(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else to_tensor(x)


def along(x: Operand, axis: Any) -> tuple[Operand, int]:
    """An operand and an axis of it, where None stands for the only axis of the flattened operand."""
    return (tensor(x).reshape(-1), 0) if axis is None else (x, integer(axis))
