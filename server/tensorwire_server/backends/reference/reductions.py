"""Kernels that reduce or accumulate."""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, cast_bytes, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.ops.shapes import normal_axes

Axes = tuple[int, ...] | None


def _narrowed(k: Context, x: Array, dtype: Any) -> Array:
    """An explicit 16-bit dtype rounds the input first, as the standard says."""
    return k.cast(x.astype(dtype)) if dtype in dtypes.HALVES and k.inputs[0].dtype != dtype else x


@kernel("sum", "prod")
def _accumulate(k: Context, x: Array, *, axis: Axes, keepdims: bool, dtype: Any) -> Array:
    if axis == ():
        return k.cast(x)
    x = _narrowed(k, x, dtype)
    return (x.sum if k.name == "sum" else x.prod)(axis=axis, dtype=k.dtype, keepdims=keepdims)


def _count(x: Array, axis: Axes) -> int:
    return math.prod(x.shape[n] for n in normal_axes(axis, x.ndim))


@kernel("mean")
def _mean(k: Context, x: Array, *, axis: Axes, keepdims: bool) -> Array:
    return k.cast(x) if axis == () else x.sum(axis=axis, dtype=k.dtype, keepdims=keepdims) / float(_count(x, axis))


def deviations(k: Context, x: Array, axis: Axes) -> tuple[Array, Array]:
    """The mean, and `x` less the mean. A rounded mean can be further off than the elements are apart."""
    count, wide = float(_count(x, axis)), np.promote_types(x.dtype, dtypes.float64)
    mean = x.sum(axis=axis, dtype=wide, keepdims=True) / count
    rounded = mean.astype(x.dtype)
    deviation = x - rounded
    error = deviation.sum(axis=axis, keepdims=True) / count if wide == x.dtype else (mean - rounded).astype(x.dtype)
    error = k.xp.where(k.xp.isfinite(error), error, x.dtype.type(0))
    deviation -= error
    return rounded + error, deviation


def _squares(k: Context, x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if k.inputs[0].kind == "c" else x * x


def _spread_bytes(k: Context, attrs: dict[str, Any]) -> int:
    """The casts, and what `deviations` holds for each row, which tells where rows are short."""
    x = k.inputs[0]
    axes = normal_axes(attrs["axis"], x.ndim)
    rows = math.prod(size for axis, size in enumerate(x.shape) if axis not in axes)
    return cast_bytes(k, attrs) + 3 * rows * (16 if x.kind == "c" else 8)


@kernel("var", "std", workspace=2, extra=_spread_bytes)
def _spread(k: Context, x: Array, *, axis: Axes, keepdims: bool, correction: float) -> Array:
    x, count = k.cast(x, dtypes.inexact(x.dtype)), _count(x, axis)
    deviation = deviations(k, x, axis)[1]
    variance = _squares(k, deviation).sum(axis=axis, keepdims=keepdims) / max(count - correction, 0.0)
    return variance if k.name == "var" else k.xp.sqrt(variance)


@kernel("vector_norm", workspace=2, extra=cast_bytes)
def _vector_norm(k: Context, x: Array, *, axis: Axes, keepdims: bool, ord: float) -> Array:
    x, over = k.cast(x, dtypes.inexact(x.dtype)), {"axis": axis, "keepdims": keepdims}
    if ord == 2:
        return k.xp.sqrt(_squares(k, x).sum(**over))
    if ord == 0:
        return (x != 0).sum(**over)
    if math.isinf(ord):
        if not _count(x, axis):
            return k.xp.full(k.out.shape, max(0.0, -ord), dtype=k.dtype)
        return abs(x).max(**over) if ord > 0 else abs(x).min(**over)
    return abs(x).sum(**over) if ord == 1 else (abs(x) ** ord).sum(**over) ** (1 / ord)


@kernel("count_nonzero", workspace=1)
def _count_nonzero(k: Context, x: Array, *, axis: Axes, keepdims: bool) -> Array:
    return (x != 0).sum(axis=axis, dtype=k.dtype, keepdims=keepdims)


@kernel("cumulative_sum", "cumulative_prod", extra=cast_bytes)
def _cumulative(k: Context, x: Array, *, axis: int, dtype: Any) -> Array:
    x = _narrowed(k, x, dtype)
    return x.cumsum(axis=axis, dtype=k.dtype) if k.name == "cumulative_sum" else x.cumprod(axis=axis, dtype=k.dtype)


@kernel("sum_like")
def _sum_like(k: Context, x: Array, like: Array) -> Array:
    padded = (1,) * (x.ndim - like.ndim) + like.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return (x.sum(axis=axes, dtype=k.dtype) if axes else x).reshape(like.shape)
