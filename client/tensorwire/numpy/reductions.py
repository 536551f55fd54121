"""Sums, extremes, means and spreads over axes."""

from typing import Any

import numpy as np

from tensorwire.autograd.shaping import widened
from tensorwire.connection.sites import warn
from tensorwire.functions import arithmetic, logic, manipulation, statistical
from tensorwire.numpy import elementwise
from tensorwire.numpy.conventions import ArrayLike, Axes, along, as_array, axes_of, into, kind, or_pandas, public
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.shapes import product


@or_pandas
def sum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Tensor:
    """The sum over the axes, by default all."""
    return elementwise.add.reduce(a, axis, dtype, out, keepdims, initial, where)


@or_pandas
def prod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Any:
    """The product over the axes, by default all. That of a shape is a number on the client."""
    if isinstance(a, tuple) and {type(size) for size in a} == {int} and out is initial is None and where is True:
        return np.prod(a, axis, dtype, keepdims=keepdims)
    return elementwise.multiply.reduce(a, axis, dtype, out, keepdims, initial, where)


@or_pandas
def max(
    a: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Tensor:
    """The largest element over the axes, by default all."""
    return elementwise.maximum.reduce(a, axis, None, out, keepdims, initial, where)


@or_pandas
def min(
    a: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Tensor:
    """The smallest element over the axes, by default all."""
    return elementwise.minimum.reduce(a, axis, None, out, keepdims, initial, where)


amax, amin = max, min


def ptp(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Tensor:
    """The largest element less the smallest."""
    x = as_array(a)
    return into(out, max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims))


@or_pandas
def all(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: ArrayLike = True) -> Tensor:
    """Whether every element is true."""
    return elementwise.logical_and.reduce(a, axis, None, out, keepdims, None, where)


@or_pandas
def any(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: ArrayLike = True) -> Tensor:
    """Whether some element is true."""
    return elementwise.logical_or.reduce(a, axis, None, out, keepdims, None, where)


@or_pandas
def cumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """Running sums along an axis, or through the flattened array."""
    return elementwise.add.accumulate(*along(as_array(a), axis), dtype, out)


@or_pandas
def cumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """Running products along an axis, or through the flattened array."""
    return elementwise.multiply.accumulate(*along(as_array(a), axis), dtype, out)


@public
def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Tensor:
    """Running sums, starting with 0 if `include_initial`."""
    return into(out, statistical.cumulative_sum(as_array(x), axis=axis, dtype=dtype, include_initial=include_initial))


@public
def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Tensor:
    """Running products, starting with 1 if `include_initial`."""
    return into(out, statistical.cumulative_prod(as_array(x), axis=axis, dtype=dtype, include_initial=include_initial))


def counted(x: Tensor, axis: Axes, keepdims: bool, where: ArrayLike) -> Tensor:
    """How many elements each result takes in."""
    return sum(manipulation.broadcast_to(as_array(where, dtypes.bool_, x), x.shape), axis, keepdims=keepdims)


def _operand(a: ArrayLike, dtype: Any) -> tuple[Tensor, dtypes.DType]:
    """What to compute on, and the dtype of a mean of it. A real dtype is no reason to drop an imaginary part."""
    x = as_array(a)
    if dtype is None:
        return x, dtypes.inexact(x.dtype)
    dtype = dtypes.as_dtype(dtype)
    return x.astype(dtypes.complex_of(dtype) if kind(x) == "c" else dtype, copy=False), dtype


@or_pandas
@public
def mean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Tensor:
    """The mean over the axes, by default all."""
    x, dtype = _operand(a, dtype)
    if where is True:
        if product(x.shape[n] for n in axes_of(x, axis)) == 0:
            warn("Mean of empty slice")
        result = statistical.mean(x, axes_of(x, axis), keepdims=keepdims)
    else:
        total = sum(widened(x), axis, dtypes.working(dtypes.inexact(x.dtype)), keepdims=keepdims, where=where)
        result = total / counted(x, axis, keepdims, where).astype(total.dtype)
    return into(out, result.astype(dtype, copy=False), "unsafe")


def correction_of(ddof: float, correction: float | None) -> float:
    if ddof and correction is not None:
        raise InvalidArgumentError("ddof and correction can't be provided simultaneously.")
    return ddof if correction is None else correction


def _spread(
    name: str, a: ArrayLike, axis: Axes, dtype: Any, ddof: float, keepdims: bool, where: ArrayLike, centre: ArrayLike
) -> Tensor:
    x, final = _operand(a, dtype)
    final = dtypes.real_of(final) if dtype is None else final
    if where is True and centre is None:
        if product(x.shape[n] for n in axes_of(x, axis)) <= ddof:
            warn("Degrees of freedom <= 0 for slice")
        return statistical.reduce(name, x, axes_of(x, axis), keepdims, correction=float(ddof)).astype(final, copy=False)
    gaps = widened(x) - (mean(widened(x), axis, keepdims=True, where=where) if centre is None else centre)
    gaps = gaps if where is True else logic.where(as_array(where, dtypes.bool_, x), gaps, 0)
    total = sum((gaps * gaps.conj()).real, axis, keepdims=keepdims)
    variance = total / arithmetic.maximum(counted(x, axis, keepdims, where) - ddof, 0).astype(total.dtype)
    return (variance if name == "var" else variance**0.5).astype(final, copy=False)


@or_pandas
@public
def var(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike = None,
    correction: float | None = None,
) -> Tensor:
    """The variance over the axes. The divisor is the count less `ddof`."""
    return into(out, _spread("var", a, axis, dtype, correction_of(ddof, correction), keepdims, where, mean), "unsafe")


@or_pandas
@public
def std(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike = None,
    correction: float | None = None,
) -> Tensor:
    """The standard deviation over the axes. The divisor is the count less `ddof`."""
    return into(out, _spread("std", a, axis, dtype, correction_of(ddof, correction), keepdims, where, mean), "unsafe")
