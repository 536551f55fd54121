"""Ops that reduce or accumulate along axes."""

from typing import Any

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.shapes import check_broadcasts_to, normal_axes, normal_axis
from tensorwire_shared.registry import AXES, AXIS, FLAG, OPTIONAL_DTYPE, Param, Result, op
from tensorwire_shared.specs import Shape, Spec

_OVER = {"axis": AXES, "keepdims": FLAG}
_SPREAD = {**_OVER, "correction": Param(AttrKind.FLOAT64, 0.0)}
_POSITION = {"axis": Param(AttrKind.INT32, None), "keepdims": FLAG}
Axes = tuple[int, ...] | None


def reduced(x: Spec, axis: Axes, keepdims: bool, needs_elements: bool = False) -> Shape:
    axes = normal_axes(axis, x.ndim)
    if needs_elements and any(x.shape[n] == 0 for n in axes):
        raise InvalidArgumentError(f"cannot reduce an axis of size 0, and the shape is {x.shape}")
    return tuple(1 if n in axes else size for n, size in enumerate(x.shape) if keepdims or n not in axes)


def _accumulator(x: Spec, dtype: DType | None) -> DType:
    if dtype is not None:
        return dtype
    return {"b": dtypes.int64, "i": dtypes.int64, "u": dtypes.uint64}.get(x.kind, x.dtype)


@op("sum", "The sum over axes.", {**_OVER, "dtype": OPTIONAL_DTYPE})
@op("prod", "The product over axes.", {**_OVER, "dtype": OPTIONAL_DTYPE})
def _sum(x: Spec, *, axis: Axes, keepdims: bool, dtype: DType | None) -> Result:
    return reduced(x, axis, keepdims), _accumulator(x, dtype)


@op("max", "The largest element over axes.", _OVER)
@op("min", "The smallest element over axes.", _OVER)
def _extreme(x: Spec, *, axis: Axes, keepdims: bool) -> Result:
    return reduced(x, axis, keepdims, needs_elements=True), x.dtype


@op("mean", "The mean over axes.", _OVER)
def _mean(x: Spec, *, axis: Axes, keepdims: bool) -> Result:
    return reduced(x, axis, keepdims), dtypes.inexact(x.dtype)


@op("var", "The variance over axes.", _SPREAD)
@op("std", "The standard deviation over axes.", _SPREAD)
@op("vector_norm", "The ord-norm over axes.", {**_OVER, "ord": Param(AttrKind.FLOAT64, 2.0)})
def _spread(x: Spec, *, axis: Axes, keepdims: bool, **attrs: Any) -> Result:
    return reduced(x, axis, keepdims), dtypes.real_of(dtypes.inexact(x.dtype))


@op("all", "Whether every element is true, over axes.", _OVER)
@op("any", "Whether some element is true, over axes.", _OVER)
def _truth(x: Spec, *, axis: Axes, keepdims: bool) -> Result:
    return reduced(x, axis, keepdims), dtypes.bool_


@op("count_nonzero", "How many elements are not zero, over axes.", _OVER)
def _count(x: Spec, *, axis: Axes, keepdims: bool) -> Result:
    return reduced(x, axis, keepdims), dtypes.int64


@op("argmax", "The position of the first largest element.", _POSITION)
@op("argmin", "The position of the first smallest element.", _POSITION)
def _position(x: Spec, *, axis: int | None, keepdims: bool) -> Result:
    return reduced(x, None if axis is None else (axis,), keepdims, needs_elements=True), dtypes.int64


@op("cumulative_sum", "Running sums along an axis.", {"axis": AXIS, "dtype": OPTIONAL_DTYPE})
@op("cumulative_prod", "Running products along an axis.", {"axis": AXIS, "dtype": OPTIONAL_DTYPE})
def _cumulative(x: Spec, *, axis: int, dtype: DType | None) -> Result:
    normal_axis(axis, x.ndim)
    return x.shape, _accumulator(x, dtype)


@op("sum_like", "Sum the first input down to the shape of the second: the reverse of broadcasting.")
def _sum_like(x: Spec, like: Spec) -> Result:
    check_broadcasts_to(like.shape, x.shape)
    return like.shape, x.dtype
