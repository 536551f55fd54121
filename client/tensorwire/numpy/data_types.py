"""Dtypes that can be called, and questions about dtypes, shapes and scalars."""

import math
from typing import Any

import numpy as np

from tensorwire.functions import data_types
from tensorwire.functions.arguments import optional_integers
from tensorwire.numpy.conventions import ArrayLike, as_array, on_host
from tensorwire.tensor.base import Tensor, is_scalar
from tensorwire.tensor.ops import is_weak
from tensorwire_shared import dtypes
from tensorwire_shared.ops.shapes import normal_axes


class _StandIn(type):
    """A subclass of one of NumPy's scalar types, which counts as that type."""

    def __call__(cls, *args: Any) -> Any:
        if args and isinstance(args[0], Tensor | list | tuple):
            return as_array(args[0]).astype(cls) if isinstance(args[0], Tensor) else as_array(args[0], cls)
        return cls.__bases__[0](*args)

    def __instancecheck__(cls, x: Any) -> bool:
        return issubclass(x.dtype.type if isinstance(x, Tensor) and is_scalar(x) else type(x), cls)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__bases__[0])

    def __eq__(cls, other: object) -> bool:
        return cls is other or bool(other == cls.__bases__[0])

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])


def _for(base: Any) -> Any:
    return _StandIn(base.__name__, (base,), {"__module__": "tensorwire.numpy", "__doc__": base.__doc__})


bool_ = _for(np.bool_)
int8, int16, int32, int64 = map(_for, (np.int8, np.int16, np.int32, np.int64))
uint8, uint16, uint32, uint64 = map(_for, (np.uint8, np.uint16, np.uint32, np.uint64))
float16, float32, float64 = map(_for, (np.float16, np.float32, np.float64))
complex64, complex128 = map(_for, (np.complex64, np.complex128))
generic, number, integer, inexact = map(_for, (np.generic, np.number, np.integer, np.inexact))
signedinteger, unsignedinteger = map(_for, (np.signedinteger, np.unsignedinteger))
floating, complexfloating = map(_for, (np.floating, np.complexfloating))
byte, short, intc, ubyte, ushort, uintc = int8, int16, int32, uint8, uint16, uint32
int_ = intp = long = longlong = int64
uint = uintp = ulong = ulonglong = uint64
half, single, double, csingle, cdouble = float16, float32, float64, complex64, complex128


def _dtype(x: Any) -> Any:
    return x._value.spec.promotes_as if isinstance(x, Tensor) else x


def _described(a: ArrayLike) -> Any:
    """Something with its shape and dtype. Host data stays on the host."""
    if isinstance(a, list | tuple) and any(isinstance(item, Tensor) for item in a):
        return as_array(a)
    return a if isinstance(a, Tensor) else np.asarray(a)


def result_type(*arrays_and_dtypes: Any) -> dtypes.DType:
    """The dtype that promotion gives arrays, dtypes and Python numbers."""
    return data_types.result_type(*arrays_and_dtypes)


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether the rule allows a cast from a dtype, or an array's."""
    return np.can_cast(_dtype(from_), to, casting)


def min_scalar_type(a: ArrayLike, /) -> dtypes.DType:
    """The smallest dtype that holds a scalar, for which it waits. An array keeps its own."""
    return a.dtype if isinstance(a, Tensor) and a.ndim else np.min_scalar_type(on_host(a))


def common_type(*arrays: ArrayLike) -> Any:
    """The floating type that the arrays share."""
    found = np.common_type(*(np.empty(0, a.dtype) for a in arrays))
    return globals()[found.__name__]


def isscalar(element: Any) -> bool:
    """Whether it is a number, rather than an array."""
    return is_scalar(element) or is_weak(element) if isinstance(element, Tensor) else np.isscalar(element)


def ndim(a: ArrayLike) -> int:
    """The number of axes."""
    return int(_described(a).ndim)


def shape(a: ArrayLike) -> tuple[int, ...]:
    """The size of each axis."""
    x = _described(a)
    return x._value.owner.shown(x.shape) if isinstance(x, Tensor) and not x._value.spec.known else tuple(x.shape)


def size(a: ArrayLike, axis: Any = None) -> int:
    """The number of elements, in all or along the axes."""
    sizes = shape(a)
    return math.prod(sizes[n] for n in normal_axes(optional_integers(axis), len(sizes)))


def iscomplexobj(x: ArrayLike) -> bool:
    """Whether the dtype is complex."""
    return bool(_described(x).dtype.kind == "c")


def isrealobj(x: ArrayLike) -> bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)
