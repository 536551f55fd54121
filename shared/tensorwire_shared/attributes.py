"""Typed attributes: the arguments of an op that are not tensors."""

import enum
import functools
import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tensorwire_shared import dtypes, formulas, wire
from tensorwire_shared.errors import InvalidIndexError, InvalidTypeError, OutOfRangeError, ProtocolError, brief
from tensorwire_shared.places import Place
from tensorwire_shared.scalar import Scalar


class AttrKind(enum.IntEnum):
    """An attribute's type. The number is its tag on the wire; the first 18 are PaddlePaddle's."""

    INT32 = 0
    FLOAT32 = 1
    STRING = 2
    INT32S = 3
    FLOAT32S = 4
    STRINGS = 5
    BOOL = 6
    BOOLS = 7
    BLOCK = 8
    INT64 = 9
    BLOCKS = 10
    INT64S = 11
    FLOAT64S = 12
    VAR = 13
    VARS = 14
    FLOAT64 = 15
    SCALAR = 16
    SCALARS = 17
    DTYPE = 18
    PLACE = 19
    INDEX = 20


ELEMENT_KIND = {kind: AttrKind[kind.name[:-1]] for kind in AttrKind if kind.name.endswith("S")}
_LIST_KIND = {element: kind for kind, element in ELEMENT_KIND.items()}
_SCALAR_DTYPE = {AttrKind[name.upper()]: name for name in ("bool", "int32", "int64", "float32", "float64")}

# An index is a tuple of: an int, a slice as (start, stop, step), None for a new axis, and these two.
ELLIPSIS = "..."
OPERAND = "operand"  # the op's next operand: an integer or a tensor of integers


@dataclass(frozen=True, slots=True)
class Var:
    """A variable given as an attribute: the operand at this position of the instruction."""

    position: int


class BlockBase:
    """What an attribute needs of a block. The one real class holds ops, which hold attributes."""

    __slots__ = ()
    real: ClassVar[type["BlockBase"]]

    def __init_subclass__(cls) -> None:
        BlockBase.real = cls

    @classmethod
    def from_wire(cls, fields: Any, depth: int = 0) -> "BlockBase":
        raise NotImplementedError

    def to_wire(self) -> Any:
        raise NotImplementedError


def _integer(value: Any, dtype: dtypes.DType = dtypes.int64) -> int:
    if isinstance(value, bool):
        raise TypeError
    number = operator.index(value)
    if number not in dtypes.INTEGER_RANGE[dtype]:
        raise OutOfRangeError(f"{brief(number)} does not fit {dtype}")
    return number


def _size(value: Any) -> Any:
    value = formulas.from_wire(value)
    return value if type(value) is formulas.Formula else _integer(value)


def _scalar(value: Any) -> Any:
    return value if isinstance(value, Scalar | formulas.Formula) else Scalar(value)


def _scalar_to_wire(value: Any) -> Any:
    return value.to_wire() if isinstance(value, Scalar) else formulas.to_wire(value)


def _scalar_from_wire(value: Any) -> Any:
    return _size(value) if type(value) is dict and "size" in value else Scalar.from_wire(value)


def _real(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError
    return float(value)


def _instance(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _index_entry(entry: Any) -> Any:
    if entry is None or (isinstance(entry, str) and entry in (ELLIPSIS, OPERAND)):
        return entry
    if isinstance(entry, tuple | list) and len(entry) == 3:
        return tuple(None if part is None else _size(part) for part in entry)
    if type(entry := formulas.from_wire(entry)) in (int, formulas.Formula):
        return _size(entry)
    raise InvalidIndexError(
        f'an index entry is an integer, [start, stop, step], null, "..." or "operand", not {brief(entry)}'
    )


_COERCE: dict[AttrKind, Callable[[Any], Any]] = {
    AttrKind.INT32: lambda value: _integer(value, dtypes.int32),
    AttrKind.INT64: _size,
    AttrKind.FLOAT32: lambda value: Scalar(_real(value), "float32").item(),
    AttrKind.FLOAT64: _real,
    AttrKind.BOOL: lambda value: bool(_instance(value, bool | np.bool_)),
    AttrKind.STRING: lambda value: str(_instance(value, str)),
    AttrKind.SCALAR: _scalar,
    AttrKind.VAR: lambda value: value if isinstance(value, Var) else Var(_integer(value)),
    AttrKind.BLOCK: lambda value: _instance(value, BlockBase),
    AttrKind.DTYPE: dtypes.as_dtype,
    AttrKind.PLACE: Place,
    AttrKind.INDEX: lambda value: tuple(map(_index_entry, _instance(value, tuple | list))),
}
_ENCODE: dict[AttrKind, Callable[[Any], Any]] = {
    AttrKind.INT64: formulas.to_wire,
    AttrKind.INDEX: formulas.to_wire,
    AttrKind.SCALAR: _scalar_to_wire,
    AttrKind.VAR: lambda var: var.position,
    AttrKind.BLOCK: lambda block: block.to_wire(),
    AttrKind.DTYPE: dtypes.NAME.__getitem__,
    AttrKind.PLACE: str,
}
_NATURAL_KINDS: tuple[tuple[Any, AttrKind], ...] = (
    (bool | np.bool_, AttrKind.BOOL),
    (np.int32, AttrKind.INT32),
    (int | np.int64, AttrKind.INT64),
    (np.float32, AttrKind.FLOAT32),
    (float, AttrKind.FLOAT64),
    (Place, AttrKind.PLACE),
    (str, AttrKind.STRING),
    (Scalar | complex | np.generic, AttrKind.SCALAR),
    (Var, AttrKind.VAR),
    (BlockBase, AttrKind.BLOCK),
    (np.dtype, AttrKind.DTYPE),
)


def _natural_kind(value: Any) -> AttrKind:
    if isinstance(value, list | tuple):
        kinds = set(map(_natural_kind, value))
        element = AttrKind.FLOAT64 if kinds == {AttrKind.INT64, AttrKind.FLOAT64} else None
        element = kinds.pop() if len(kinds) == 1 else element
        if element in _LIST_KIND:
            return _LIST_KIND[element]
    for types, kind in _NATURAL_KINDS:
        if isinstance(value, types):
            return kind
    raise InvalidTypeError(f"cannot tell the attribute kind of {brief(value)}; give one")


class Attribute:
    """A value and its kind. Without a kind, the value's own type decides."""

    __slots__ = ("kind", "value")

    def __init__(self, value: Any, kind: AttrKind | None = None) -> None:
        self.kind = kind = _natural_kind(value) if kind is None else AttrKind(kind)
        try:
            if kind in ELEMENT_KIND:
                items = _instance(value, list | tuple | range | np.ndarray)
                self.value: Any = list(map(_COERCE[ELEMENT_KIND[kind]], items))
            else:
                self.value = _COERCE[kind](value)
        except (InvalidTypeError, OutOfRangeError):
            raise
        except (TypeError, OverflowError):
            raise InvalidTypeError(f"expected {kind.name.lower()}, got {brief(value)}") from None

    def to_scalar(self) -> Scalar:
        """The value as a Scalar of the attribute's own width."""
        if self.kind is not AttrKind.SCALAR and self.kind not in _SCALAR_DTYPE:
            raise InvalidTypeError(f"an attribute of kind {self.kind.name} is not one number")
        return Scalar(self.value, _SCALAR_DTYPE.get(self.kind))

    def to_scalars(self) -> list[Scalar]:
        element = ELEMENT_KIND.get(self.kind)
        if element is not AttrKind.SCALAR and element not in _SCALAR_DTYPE:
            raise InvalidTypeError(f"an attribute of kind {self.kind.name} is not a list of numbers")
        return [Attribute(item, element).to_scalar() for item in self.value]

    def to_wire(self) -> tuple[int, Any]:
        encode = _ENCODE.get(ELEMENT_KIND.get(self.kind, self.kind))
        if encode is None:
            return self.kind.value, self.value
        return self.kind.value, list(map(encode, self.value)) if self.kind in ELEMENT_KIND else encode(self.value)

    @classmethod
    def from_wire(cls, pair: Any, depth: int = 0) -> "Attribute":
        if (
            not isinstance(pair, tuple)
            or len(pair) != 2
            or type(pair[0]) is not int
            or not 0 <= pair[0] < len(AttrKind)
        ):
            raise ProtocolError(f"an attribute is [kind, value], not {brief(pair)}")
        kind, value = AttrKind(pair[0]), pair[1]
        element = ELEMENT_KIND.get(kind, kind)
        decode: Callable[[Any], Any]
        if element is AttrKind.SCALAR:
            decode = _scalar_from_wire
        elif element is AttrKind.BLOCK:
            decode = functools.partial(BlockBase.real.from_wire, depth=depth + 1)
        else:
            return cls(value, kind)
        many = kind in ELEMENT_KIND and isinstance(value, tuple)
        return cls(list(map(decode, value)) if many else decode(value), kind)

    def to_bytes(self) -> bytes:
        return wire.pack(self.to_wire())

    @classmethod
    def from_bytes(cls, data: bytes) -> "Attribute":
        return cls.from_wire(wire.unpack(data))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attribute) and self.to_bytes() == other.to_bytes()

    def __hash__(self) -> int:
        return hash(self.to_bytes())

    def __repr__(self) -> str:
        return f"Attribute({self.value!r}, AttrKind.{self.kind.name})"
