"""Medians and quantiles. They select the few elements that they need, and sort only if the data decides which."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire.connection.sites import warn
from tensorwire.functions import creation, indexing, logic, manipulation, searching
from tensorwire.numpy.conventions import (
    ArrayLike,
    Axes,
    as_array,
    axes_of,
    inexact,
    into,
    is_tracing,
    kept_shape,
    kind,
    lanes,
    on_host,
    public,
    unless,
    warn_if,
)
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import is_weak
from tensorwire.tensor.tape import is_recorded
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief


def _plotting(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# Where among n sorted elements the quantile q lies. They take NumPy's arrays and tensors alike.
_CHOOSING: dict[str, Callable[[Any, Any], Any]] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: (n * q).round() - 1,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: ((n - 1) * q).round(),
}
_BLENDING: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (np.floor(n * q) + np.ceil(n * q - 1)) / 2,
    "interpolated_inverted_cdf": _plotting(0, 1),
    "hazen": _plotting(0.5, 0.5),
    "weibull": _plotting(0, 0),
    "median_unbiased": _plotting(1 / 3, 1 / 3),
    "normal_unbiased": _plotting(3 / 8, 3 / 8),
}
_METHODS = _CHOOSING | _BLENDING


def _neighbours(
    rows: Tensor, position: Callable[[Any, Any], Any], q: Any, skips_nan: bool
) -> tuple[Tensor, Tensor, Any]:
    """For each row and quantile: the elements on both sides of its position, and how far between them it is."""
    n: Any = (~logic.isnan(rows)).sum(-1, keepdims=True) if skips_nan else rows.shape[-1]
    if skips_nan or isinstance(q, Tensor):
        at = np.maximum(np.minimum(position(n, as_array(q, near=rows)), n - 1), 0)
        ordered, at = searching.sort(rows), at[(*[None] * (rows.ndim - at.ndim), ...)]
        low, high = (indexing.take_along_axis(ordered, x.astype(dtypes.int64)) for x in (np.floor(at), np.ceil(at)))
        return low, high, at - np.floor(at)
    at = np.clip(position(n, q), 0, n - 1)
    both = searching.select_ranks(rows, np.concat([np.floor(at), np.ceil(at)]).astype(int).tolist(), -1)
    return both[..., : len(at)], both[..., len(at) :], as_array(at - np.floor(at), near=rows)


def _weighted(rows: Tensor, weights: Tensor, q: Any, skips_nan: bool) -> Tensor:
    weights = unless(weights < 0, inexact(weights), "Weights must be non-negative")
    order = searching.argsort(rows)
    weights = logic.where(logic.isnan(rows), 0, weights) if skips_nan else weights
    totals = indexing.take_along_axis(weights, order).cumsum(-1, dtypes.float64)
    is_wrong = ~logic.isfinite(totals[..., -1]) | ((totals[..., -1] == 0) & ~logic.isnan(rows).all(-1))
    shares = unless(is_wrong, totals / totals[..., -1:], "Weights included NaN, inf or were all zero")[..., None, :]
    ranks = ((shares.astype(q.dtype) < as_array(q, near=rows)[:, None]) | (shares == 0)).sum(-1)
    return indexing.take_along_axis(rows, indexing.take_along_axis(order, ranks))


def weights_for(x: Tensor, weights: ArrayLike, axis: Axes) -> Tensor:
    """In the shape of `x`. They are given in that shape, or in that of the axes."""
    w = as_array(weights, near=x)
    if w.shape == x.shape:
        return w
    if axis is None:
        raise InvalidTypeError("Axis must be specified when shapes of a and weights differ.")
    axes = axes_of(x, axis)
    if w.shape != tuple(x.shape[n] for n in axes):
        raise InvalidArgumentError("Shape of weights must be consistent with shape of a along specified axis.")
    w = w.transpose(np.argsort(axes)).reshape([size if n in axes else 1 for n, size in enumerate(x.shape)])
    return manipulation.broadcast_to(w, x.shape)


def _quantiles_in(q: Any, whole: int) -> Any:
    message = "Percentiles must be in the range [0, 100]" if whole == 100 else "Quantiles must be in the range [0, 1]"
    if isinstance(q, Tensor) and not is_weak(q) and (is_tracing() or is_recorded(q)):
        return unless(~((q >= 0) & (q <= whole)), inexact(q) / whole, message)
    given = np.asarray(on_host(q))
    if given.dtype.kind not in "biuf":
        raise InvalidTypeError(f"a quantile is a real number, not {brief(q)}")
    if not ((given >= 0) & (given <= whole)).all():
        raise InvalidArgumentError(message)
    return given / whole


def quantiles(
    a: ArrayLike, q: Any, whole: int, axis: Axes, method: str, keepdims: bool, weights: ArrayLike, skips_nan: bool
) -> Tensor:
    x, is_number, given = as_array(a), is_weak(q), np.asarray(0.5) if isinstance(q, Tensor) else np.asarray(on_host(q))
    if kind(x) == "c":
        raise InvalidTypeError("a must be an array of real numbers")
    if method not in _METHODS:
        raise InvalidArgumentError(f"{brief(method)} is not a valid method; use one of {', '.join(_METHODS)}")
    if weights is not None and method != "inverted_cdf":
        raise InvalidArgumentError(f"Only method 'inverted_cdf' supports weights. Got: {method}.")
    picks = method in _CHOOSING or (method == "linear" and whole == 1 and given.dtype.kind in "biu")
    q, axes, skips_nan = _quantiles_in(q, whole), axes_of(x, axis), skips_nan and kind(x) == "f"
    dtype = x.dtype if picks else dtypes.promote(x.dtype, 0.5 if is_number else q.dtype)
    rows, shape = lanes(x, axes), (*q.shape, *kept_shape(x, axes, keepdims))
    if rows.shape[-1] == 0:
        warn("Mean of empty slice")
        return creation.full(shape, np.nan, dtypes.inexact(dtype), device=x.place)
    if weights is not None:
        found = _weighted(rows, lanes(weights_for(x, weights, axis), axes), q.reshape(-1), skips_nan)
    else:
        found, high, share = _neighbours(rows, _METHODS[method], q.reshape(-1), skips_nan)
        if not picks:
            low, high, share = (part.astype(dtypes.working(dtype), copy=False) for part in (found, high, share))
            between = logic.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
            found = logic.where((share == 0) | (low == high), low, between).astype(dtype, copy=False)
    return manipulation.moveaxis(_with_nans(found, rows, skips_nan), -1, 0).reshape(shape, copy=True)


def _with_nans(found: Tensor, rows: Tensor, skips_nan: bool) -> Tensor:
    if skips_nan:
        warn_if(logic.isnan(rows).all(-1), "All-NaN slice encountered")
    elif kind(rows) in "fc":
        return logic.where(logic.isnan(rows).any(-1, keepdims=True), np.nan, found)
    return found


def middle(a: ArrayLike, axis: Axes, keepdims: bool, skips_nan: bool) -> Tensor:
    x = as_array(a)
    axes, skips_nan = axes_of(x, axis), skips_nan and kind(x) in "fc"
    rows, shape = lanes(x, axes), kept_shape(x, axes, keepdims)
    if rows.shape[-1] == 0:
        warn("Mean of empty slice")
        return creation.full(shape, np.nan, dtypes.inexact(x.dtype), device=x.place)
    if skips_nan:
        low, high, _ = _neighbours(rows, _BLENDING["linear"], np.array([0.5]), skips_nan)
        found = logic.where(low == high, low, manipulation.stack([low, high]).mean(0))
    else:
        ranks = sorted({(rows.shape[-1] - 1) // 2, rows.shape[-1] // 2})
        found = searching.select_ranks(rows, ranks, -1).mean(-1, keepdims=True)
    return _with_nans(found, rows, skips_nan).reshape(shape, copy=True)


@public
def median(
    a: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    """The median over the axes, by default all. `overwrite_input` permits a write that is never needed."""
    return into(out, middle(a, axis, keepdims, False), "unsafe")


@public
def quantile(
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
    """The quantiles `q`, from 0 to 1, by any of NumPy's methods."""
    return into(out, quantiles(a, q, 1, axis, method, keepdims, weights, False), "unsafe")


@public
def percentile(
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
    """The percentiles `q`, from 0 to 100, by any of NumPy's methods."""
    return into(out, quantiles(a, q, 100, axis, method, keepdims, weights, False), "unsafe")
