"""Everything about a tensor but its data.

Specs are interned, so two are equal exactly when they are the same object and hashing one costs nothing.
In a program a size may be None or a formula, and the place unbound. A weak spec describes a Python number, which has no
place and takes the dtype of the tensor that it meets.
"""

import math
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias

from tensorwire_shared import dtypes, formulas
from tensorwire_shared.dtypes import DType, Number
from tensorwire_shared.errors import InvalidArgumentError, LimitError, ProtocolError, brief
from tensorwire_shared.limits import MAX_RANK
from tensorwire_shared.places import Layout, Place

# A program learns some sizes when it runs. As in typeshed, `Any` stands for those, since no kernel ever sees one.
Size: TypeAlias = int | Any
Shape: TypeAlias = tuple[Size, ...]
Literal: TypeAlias = tuple[Any, ...]  # a Python number as an operand: (value,) or (real, imag); in a block, (formula,)
WireSpec: TypeAlias = tuple[str, Shape, str | None, str | None]  # the dtype, shape, place and layout


class Spec:
    __slots__ = (
        "shape",
        "dtype",
        "place",
        "layout",
        "weak",
        "ndim",
        "kind",
        "known",
        "size",
        "nbytes",
        "wire",
        "__weakref__",
    )

    def __init__(self, shape: Shape, dtype: DType, place: Place | None, layout: Layout, weak: bool) -> None:
        if len(shape) > MAX_RANK:
            raise LimitError(f"a tensor may have at most {MAX_RANK} axes, not {len(shape)}")
        if any(n is not None and n < 0 for n in shape):
            raise InvalidArgumentError(f"sizes cannot be negative: {shape}")
        numbers = [n for n in shape if n is not None and type(n) is not formulas.Formula]
        if math.prod(filter(None, numbers)) * dtype.itemsize >= 1 << 63:
            raise LimitError(f"a tensor of shape {shape} is too big to address")
        self.shape, self.dtype, self.place, self.layout, self.weak = shape, dtype, place, layout, weak
        self.ndim = len(shape)
        self.kind = dtypes.KIND[dtype]
        self.known = len(numbers) == len(shape)
        self.size: int = math.prod(shape) if self.known else 0
        self.nbytes = self.size * dtype.itemsize
        sizes = shape if self.known else formulas.to_wire(shape)
        self.wire: WireSpec = (dtypes.NAME[dtype], sizes, place and str(place), None if weak else layout.value)

    def at(self, place: Place | None) -> "Spec":
        return self if self.weak or place == self.place else spec_of(self.shape, self.dtype, place, self.layout)

    def shaped(self, shape: Iterable[Size]) -> "Spec":
        return spec_of(tuple(shape), self.dtype, self.place, self.layout)

    def admits(self, shape: Shape) -> bool:
        return len(shape) == self.ndim and all(
            type(want) is not int or want == got or type(got) is formulas.Formula
            for want, got in zip(self.shape, shape)
        )

    @property
    def promotes_as(self) -> DType | Number:
        return _WEAK_SAMPLES[self.kind] if self.weak else self.dtype

    def __repr__(self) -> str:
        if self.weak:
            return type(self.promotes_as).__name__
        sizes = ", ".join("?" if n is None else str(n) for n in self.shape)
        layout = " NHWC" if self.layout is Layout.NHWC else ""
        return f"{self.dtype}[{sizes}]{layout}" + (f" on {self.place}" if self.place else "")


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Spec] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def spec_of(shape: Shape, dtype: DType, place: Place | None = None, layout: Layout = Layout.NCHW) -> Spec:
    key = (shape, dtype, place, layout)
    spec = _interned.get(key)
    if spec is None:
        with _lock:
            spec = _interned.setdefault(key, Spec(shape, dtypes.as_dtype(dtype), place, layout, False))
    return spec


_WEAK_SAMPLES: dict[str, Number] = {"b": False, "i": 0, "f": 0.0, "c": 0j}
WEAK: dict[type, Spec] = {
    kind: Spec((), dtype, None, Layout.NCHW, True)
    for kind, dtype in {
        bool: dtypes.bool_,
        int: dtypes.int64,
        float: dtypes.float64,
        complex: dtypes.complex128,
    }.items()
}
WEAK_BY_KIND = {spec.kind: spec for spec in WEAK.values()}


def spec_from_wire(wire: Any, symbolic: bool = False) -> Spec:
    """Check a spec from the other end. Only a program's may leave sizes and the place open, or be weak."""
    if not isinstance(wire, tuple | list) or len(wire) != 4 or not isinstance(wire[1], tuple | list):
        raise ProtocolError(f"a spec is [dtype, shape, place, layout], not {brief(wire)}")
    name, shape, place, layout = wire
    dtype = dtypes.as_dtype(name if isinstance(name, str) else None)
    shape = list(map(formulas.from_wire, shape)) if symbolic else shape
    if not all(type(n) is int or (symbolic and isinstance(n, formulas.Formula | None)) for n in shape):
        raise InvalidArgumentError(f"a shape is a list of integers, not {brief(shape)}")
    if symbolic and layout is None and dtypes.KIND[dtype] in WEAK_BY_KIND:
        return WEAK_BY_KIND[dtypes.KIND[dtype]]
    if not isinstance(layout, str):
        raise InvalidArgumentError(f"{brief(layout)} is not a layout; write NCHW or NHWC")
    return spec_of(tuple(shape), dtype, None if symbolic and place is None else Place(place), Layout(layout))


def to_literal(number: Number) -> Literal:
    return (number.real, number.imag) if type(number) is complex else (number,)


def from_literal(literal: Any) -> Number:
    if type(literal) is tuple:
        if len(literal) == 1 and type(literal[0]) in (float, int, bool):
            return literal[0]  # type: ignore[no-any-return]
        if len(literal) == 2 and all(type(part) in (float, int) for part in literal):
            return complex(*literal)
    raise ProtocolError(f"an operand is an id, [number] or [real, imag], not {brief(literal)}")


def literal_spec(literal: Literal) -> Spec:
    return WEAK[int] if literal and type(literal[0]) is formulas.Formula else WEAK[type(from_literal(literal))]
