"""Casting, and questions about dtypes."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tensorwire.functions.arguments import Operand, tensor
from tensorwire.functions.creation import asarray
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.rules import gradient, refuse_gradient
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidArgumentError, brief
from tensorwire_shared.specs import WEAK

KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        return self.smallest_normal


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def astype(x: Operand, dtype: Any, /, *, copy: bool = True, device: object = None) -> Tensor:
    """`x` cast to `dtype`. With `copy=False`, a tensor that needs no change is returned itself."""
    return asarray(tensor(x), dtypes.as_dtype(dtype), device=device, copy=copy or None)


gradient("astype", lambda g: g)


def _dtype_of(x: Any) -> DType:
    return dtypes.as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion takes a dtype, or a tensor's, to `to`."""
    return bool(dtypes.promote(_dtype_of(from_), _dtype_of(to)) == _dtype_of(to))


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype, or of a tensor's."""
    dtype = dtypes.real_of(_dtype_of(type))
    if dtypes.KIND[dtype] != "f":
        raise InvalidArgumentError(f"finfo: {dtype} is not a floating dtype")
    info = ml_dtypes.finfo(dtype)
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's."""
    dtype = _dtype_of(type)
    if dtype not in dtypes.INTEGER_RANGE:
        raise InvalidArgumentError(f"iinfo: {dtype} is not an integer dtype")
    return IntegerInfo(
        8 * dtype.itemsize, dtypes.INTEGER_RANGE[dtype].stop - 1, dtypes.INTEGER_RANGE[dtype].start, dtype
    )


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is a given dtype, of a named kind such as "real floating", or one of a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return bool(dtypes.as_dtype(dtype) == dtypes.as_dtype(kind))
    if kind not in KINDS:
        raise InvalidArgumentError(f"isdtype: {brief(kind)} is none of {', '.join(KINDS)}")
    return dtypes.KIND[dtypes.as_dtype(dtype)] in KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that promotion gives tensors, dtypes and Python numbers."""
    if not arrays_and_dtypes:
        raise InvalidArgumentError("result_type needs at least one argument")

    def promotes_as(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x._value.spec.promotes_as
        return WEAK[type(x)].promotes_as if type(x) in WEAK else _dtype_of(x)

    return dtypes.promote(*map(promotes_as, arrays_and_dtypes))


refuse_gradient("bitcast", "it serves the PyTorch device, whose gradients are PyTorch's own")
