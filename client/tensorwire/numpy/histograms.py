"""Counting into bins. Where the data decides how many bins there are, or their range, that is a wait."""

import math
import operator
from typing import Any

import numpy as np

from tensorwire.functions import counting, creation, logic, searching
from tensorwire.functions.placement import to_numpy
from tensorwire.numpy.conventions import (
    ArrayLike,
    as_array,
    as_arrays,
    inexact,
    is_tracing,
    kind,
    lined_up,
    on_host,
    public,
    unless,
)
from tensorwire.numpy.creation import linspace
from tensorwire.numpy.quantiles import percentile
from tensorwire.numpy.shapes import atleast_2d
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, ProgramError, brief


@public
def bincount(x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0) -> Tensor:
    """How often each integer occurs. In a program `minlength` is the length, and a larger integer is an error."""
    x, length = as_array(x, dtypes.int64 if isinstance(x, list | tuple) and not x else None), operator.index(minlength)
    if x.ndim != 1 or length < 0:
        raise InvalidArgumentError(f"bincount takes a vector, and minlength must not be negative: {x.shape}, {length}")
    if kind(x) not in "biu":
        raise InvalidTypeError(f"bincount counts integers, not {x.dtype}")
    x = x.astype(dtypes.uint8) if kind(x) == "b" else x
    if is_tracing() and not length:
        raise ProgramError("bincount: in a program the length cannot depend on the data; give it as minlength")
    if not is_tracing() and x.size:
        least, most = map(int, to_numpy([x.min(), x.max()]))
        if least < 0:
            raise InvalidArgumentError("bincount: the input must have no negative elements")
        length = max(length, most + 1)
    return counting.count_integers(x, length, None if weights is None else as_array(weights, near=x))


@public
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Tensor:
    """The bin of each element. It waits, to refuse edges that are not monotonic."""
    x, edges = as_arrays(x, bins)
    if "c" in (kind(x), kind(edges)):
        raise InvalidTypeError("x and bins may not be complex")
    if edges.ndim != 1:
        raise InvalidArgumentError(f"bins must be a vector, and its shape is {edges.shape}")
    falls, side = (edges[1:] < edges[:-1]).any(), "left" if right else "right"
    edges = unless(falls & (edges[1:] > edges[:-1]).any(), edges, "bins must be monotonically increasing or decreasing")
    found = searching.searchsorted(logic.where(falls, edges[::-1], edges), x, side)
    return logic.where(falls, len(edges) - found, found)


def _width(rule: str, x: Tensor, limits: Any) -> float:
    """The width of bins that one of NumPy's rules suggests."""
    n, x = x.size, x.astype(dtypes.float64)
    span = float(x.max() - x.min())
    if rule in ("sqrt", "sturges", "rice"):
        return span / float({"sqrt": math.sqrt(n), "sturges": math.log2(n) + 1, "rice": 2 * n ** (1 / 3)}[rule])
    if rule == "scott":
        return float((24 * math.sqrt(math.pi) / n) ** (1 / 3) * x.std())
    if rule == "fd":
        return float(2 * np.diff(percentile(x, [25, 75]).numpy())[0] * n ** (-1 / 3))
    if rule == "auto":
        return min(max(_width("fd", x, limits), _width("sqrt", x, limits) / 2), _width("sturges", x, limits))
    if n <= (2 if rule == "doane" else 1) or not span:
        return 0
    if rule == "doane":
        skew, error = float((((x - x.mean()) / x.std()) ** 3).mean()), math.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))
        return span / (1 + math.log2(n) + math.log2(1 + abs(skew) / error))
    counts = range(1, max(100, math.isqrt(n)) + 1)  # Stone's: the least risk under cross-validation
    squares = to_numpy([((histogram(x, count, limits)[0] / n) ** 2).sum() for count in counts])
    return span / min(counts, key=lambda count: (2 - (n + 1) * squares[count - 1]) / (span / count))


_RULES = "auto", "fd", "doane", "scott", "stone", "rice", "sturges", "sqrt"


def _edges(x: Tensor, bins: Any, limits: Any, is_weighted: bool) -> Tensor:
    if not isinstance(bins, str) and (bins.ndim if isinstance(bins, Tensor) else np.ndim(on_host(bins))):
        return _given_edges(x, bins)
    if limits is None and is_tracing() and x.size and not isinstance(bins, str):
        least, most = inexact(x.min()), inexact(x.max())
        margin = (least == most).astype(least.dtype) / 2
        least = unless(~logic.isfinite(most - least), least, "the autodetected range is not finite")
        return linspace(least - margin, most + margin, operator.index(bins) + 1)  # type: ignore[no-any-return]
    limits = on_host(limits)
    ends = np.array(to_numpy([x.min(), x.max()]) if limits is None and x.size else [], x.dtype)
    ends = ends.astype(dtypes.float32) if x.dtype == dtypes.bfloat16 else ends
    if isinstance(bins, str):
        if bins not in _RULES:
            raise InvalidArgumentError(f"{brief(bins)} is not a valid estimator for `bins`")
        if is_weighted:
            raise InvalidTypeError("Automated estimation of the number of bins is not supported for weighted data")
        first, last = np.histogram_bin_edges(ends, 1, limits).tolist()
        inside = x if limits is None else x[(x >= first) & (x <= last)]
        width = _width(bins, inside, limits) if inside.size else 0
        bins = math.ceil((last - first) / (max(width, 1) if kind(x) in "iu" else width)) if width else 1
    return as_array(np.histogram_bin_edges(ends, on_host(bins), limits), near=x)


def _given_edges(x: Tensor, bins: Any) -> Tensor:
    edges, message = as_array(bins, near=x), "`bins` must increase monotonically, when an array"
    if edges.ndim != 1:
        raise InvalidArgumentError("`bins` must be 1d, when an array")
    return unless(edges[1:] < edges[:-1], edges, message)


def _is_list(bins: Any) -> bool:
    return hasattr(bins, "__len__") and getattr(bins, "ndim", None) != 0


def _samples(a: ArrayLike, weights: ArrayLike) -> tuple[Tensor, Tensor | None]:
    x = as_array(a)
    w = None if weights is None else as_array(weights, near=x)
    if w is not None and w.shape != x.shape:
        raise InvalidArgumentError("weights should have the same shape as a.")
    return (x.astype(dtypes.uint8) if kind(x) == "b" else x).reshape(-1), None if w is None else w.reshape(-1)


@public
def histogram_bin_edges(a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike = None) -> Tensor:
    """The edges that `histogram` would use."""
    return _edges(_samples(a, weights)[0], bins, range, weights is not None)


@public
def histogram(
    a: ArrayLike, bins: Any = 10, range: Any = None, density: bool | None = None, weights: ArrayLike = None
) -> tuple[Tensor, Tensor]:
    """The counts and the edges of bins. `bins` is their number, their edges, or the name of a rule."""
    x, w = _samples(a, weights)
    edges = _edges(x, bins, range, w is not None)
    if w is not None and kind(w) == "c":
        counts = counting.count_between(x, edges, w.real) + 1j * counting.count_between(x, edges, w.imag)
    else:
        counts = counting.count_between(x, edges, w)
    counts = counts if w is None else counts.astype(w.dtype, copy=False)
    return counts / (edges[1:] - edges[:-1]).astype(dtypes.float64) / counts.sum() if density else counts, edges


@public
def histogramdd(
    sample: ArrayLike, bins: Any = 10, range: Any = None, density: bool | None = None, weights: ArrayLike = None
) -> tuple[Tensor, list[Tensor]]:
    """The histogram of points, which are rows. A list is of their coordinates."""
    points = as_array(sample)
    columns = list(points.T if hasattr(sample, "shape") and points.ndim == 2 else atleast_2d(points))
    bins = bins if _is_list(bins) else [bins] * len(columns)
    limits = [None] * len(columns) if range is None else range
    if not len(bins) == len(limits) == len(columns):
        raise InvalidArgumentError(f"bins and range must have one entry for each of the {len(columns)} dimensions")
    edges = [
        _edges(inexact(x) if kind(x) == "b" else x, count, ends, False) for x, count, ends in zip(columns, bins, limits)
    ]
    shape, cells = [len(each) + 1 for each in edges], creation.zeros_like(columns[0], dtypes.int64)
    for x, each in zip(columns, edges):
        cells = cells * (len(each) + 1) + counting.bins_of(x, each)
    counts = counting.count_integers(
        cells, math.prod(shape), None if weights is None else as_array(weights, near=points)
    )
    counts = counts.reshape(shape)[(slice(1, -1),) * len(shape)].astype(dtypes.float64)
    if density:
        counts = counts / counts.sum()
        for axis, each in enumerate(edges):
            counts = counts / lined_up(each[1:] - each[:-1], axis, len(edges))
    return counts, edges


@public
def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The histogram of pairs, and the edges along both axes."""
    x, y = as_arrays(x, y)
    if len(x) != len(y):
        raise InvalidArgumentError("x and y must have the same length.")
    is_shared = _is_list(bins) and len(bins) > 2
    counts, edges = histogramdd([x, y], [bins, bins] if is_shared else bins, range, density, weights)
    return counts, edges[0], edges[1]
