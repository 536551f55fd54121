"""One number with a dtype."""

from typing import Any

import numpy as np

from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType, Number
from tensorwire_shared.errors import InvalidTypeError, OutOfRangeError, ProtocolError, brief


class Scalar:
    """A value in any of the 15 dtypes, exact on the wire. Two are equal when their dtypes and bits are."""

    __slots__ = ("dtype", "bits")

    def __init__(self, value: Any = 0, dtype: Any = None) -> None:
        if isinstance(value, Scalar):
            value = value.numpy()
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            natural = dtypes.as_dtype(value.dtype)
            value = value.item()
        elif isinstance(value, bool | int | float | complex):
            natural = _natural_dtype(value)
        else:
            raise InvalidTypeError(f"a Scalar holds one number, not {brief(value)}")
        self.dtype: DType = natural if dtype is None else dtypes.as_dtype(dtype)
        if isinstance(value, complex) and dtypes.KIND[self.dtype] not in "bc":
            raise InvalidTypeError(f"the complex number {value} cannot be {self.dtype}")
        try:
            with np.errstate(over="ignore"):
                wide = float(value) if dtypes.KIND[self.dtype] == "f" else value
                self.bits = np.array(wide, self.dtype).tobytes()
        except (OverflowError, ValueError):
            raise OutOfRangeError(f"{brief(value)} does not fit {self.dtype}") from None

    def numpy(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]

    def item(self) -> Number:
        return self.numpy().item()  # type: ignore[no-any-return]

    def to_wire(self) -> tuple[str, bytes]:
        return dtypes.NAME[self.dtype], self.bits

    @classmethod
    def from_wire(cls, wire: Any) -> "Scalar":
        match wire:
            case [str(name), bytes(bits)] if len(bits) == dtypes.as_dtype(name).itemsize:
                scalar = cls.__new__(cls)
                scalar.dtype, scalar.bits = dtypes.as_dtype(name), bits
                return scalar
        raise ProtocolError(f"a Scalar is [dtype, bytes of that width], not {brief(wire)}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scalar) and (self.dtype, self.bits) == (other.dtype, other.bits)

    def __hash__(self) -> int:
        return hash(self.bits)

    def __repr__(self) -> str:
        return f"Scalar({self.item()!r}, {dtypes.NAME[self.dtype]!r})"


def _natural_dtype(value: Number) -> DType:
    if isinstance(value, bool):
        return dtypes.bool_
    if isinstance(value, int):
        return dtypes.uint64 if value >= 1 << 63 else dtypes.int64
    return dtypes.float64 if isinstance(value, float) else dtypes.complex128
