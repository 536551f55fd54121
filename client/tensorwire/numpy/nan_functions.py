"""Reductions that leave NaNs out. Those for which a slice of only NaNs has no answer wait, to warn or raise."""

import math
from typing import Any

from tensorwire.functions import logic
from tensorwire.functions.transcendental import sqrt
from tensorwire.numpy import reductions, sorting
from tensorwire.numpy.conventions import ArrayLike, Axes, as_array, into, kind, public, unless, warn_if
from tensorwire.numpy.quantiles import middle, quantiles
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError


def _replaced(a: ArrayLike, value: float) -> Tensor:
    x = as_array(a)
    return logic.where(logic.isnan(x), value, x) if kind(x) in "fc" else x


def _present(x: Tensor, where: ArrayLike) -> Tensor:
    return ~logic.isnan(x) if where is True else ~logic.isnan(x) & as_array(where, dtypes.bool_, x)


def nansum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Tensor:
    """The sum, with NaN as 0."""
    return reductions.sum(_replaced(a, 0), axis, dtype, out, keepdims, initial, where)


def nanprod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Any:
    """The product, with NaN as 1."""
    return reductions.prod(_replaced(a, 1), axis, dtype, out, keepdims, initial, where)


def nancumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """Running sums, with NaN as 0."""
    return reductions.cumsum(_replaced(a, 0), axis, dtype, out)


def nancumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """Running products, with NaN as 1."""
    return reductions.cumprod(_replaced(a, 1), axis, dtype, out)


def _extreme(
    fold: Any, worst: float, a: ArrayLike, axis: Axes, keepdims: bool, initial: Any, where: ArrayLike
) -> Tensor:
    x = as_array(a)
    if kind(x) in "fc" and initial is not None and initial != initial:
        return _extreme(
            fold, worst, x if where is True else logic.where(where, x, math.nan), axis, keepdims, None, True
        )
    found: Tensor = fold(_replaced(x, worst), axis, None, keepdims, initial, where)
    if kind(x) not in "fc" or initial is not None:
        return found
    is_empty = reductions.all(logic.isnan(x), axis, keepdims=keepdims)
    warn_if(is_empty, "All-NaN slice encountered")
    return logic.where(is_empty, math.nan, found)


@public
def nanmax(
    a: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Tensor:
    """The largest element that is not NaN."""
    return into(out, _extreme(reductions.max, -math.inf, a, axis, keepdims, initial, where), "unsafe")


@public
def nanmin(
    a: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Tensor:
    """The smallest element that is not NaN."""
    return into(out, _extreme(reductions.min, math.inf, a, axis, keepdims, initial, where), "unsafe")


def _to_search(a: ArrayLike, axis: int | None, worst: float) -> Tensor:
    x = as_array(a)
    if kind(x) not in "fc" or not x.size:
        return x
    return unless(reductions.all(logic.isnan(x), axis), _replaced(x, worst), "All-NaN slice encountered")


def nanargmax(a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    """The position of the largest element that is not NaN."""
    return sorting.argmax(_to_search(a, axis, -math.inf), axis, out, keepdims=keepdims)


def nanargmin(a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    """The position of the smallest element that is not NaN."""
    return sorting.argmin(_to_search(a, axis, math.inf), axis, out, keepdims=keepdims)


def _check_inexact(dtype: Any, out: Any) -> None:
    for given in dtype, getattr(out, "dtype", None):
        if given is not None and dtypes.KIND[dtypes.as_dtype(given)] not in "fc":
            raise InvalidTypeError("if a is inexact, then dtype and out must be inexact")


def nanmean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Tensor:
    """The mean of the elements that are not NaN."""
    x = as_array(a)
    if kind(x) in "fc":
        _check_inexact(dtype, out)
        where = _present(x, where)
        warn_if(~reductions.any(where, axis), "Mean of empty slice")
    return reductions.mean(x, axis, dtype, out, keepdims, where=where)


def nanvar(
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
    """The variance of the elements that are not NaN."""
    x, ddof = as_array(a), reductions.correction_of(ddof, correction)
    if kind(x) not in "fc":
        return reductions.var(x, axis, dtype, out, ddof, keepdims, where=where, mean=mean)
    _check_inexact(dtype, out)
    where = _present(x, where)
    is_short = reductions.counted(x, axis, keepdims, where) <= ddof
    warn_if(is_short, "Degrees of freedom <= 0 for slice.")
    found = reductions.var(x, axis, dtype, None, ddof, keepdims, where=where, mean=mean)
    return into(out, logic.where(is_short, math.nan, found), "unsafe")


def nanstd(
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
    """The standard deviation of the elements that are not NaN."""
    x = as_array(a)
    if kind(x) in "fc":
        _check_inexact(dtype, out)
    variance = nanvar(x, axis, dtype, None, ddof, keepdims, where=where, mean=mean, correction=correction)
    return into(out, sqrt(variance).astype(variance.dtype, copy=False), "unsafe")


@public
def nanmedian(
    a: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    """The median of the elements that are not NaN."""
    return into(out, middle(a, axis, keepdims, True), "unsafe")


@public
def nanquantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike = None,
) -> Tensor:
    """The quantiles of the elements that are not NaN."""
    return into(out, quantiles(a, q, 1, axis, method, keepdims, weights, True), "unsafe")


@public
def nanpercentile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike = None,
) -> Tensor:
    """The percentiles of the elements that are not NaN."""
    return into(out, quantiles(a, q, 100, axis, method, keepdims, weights, True), "unsafe")
