"""Resizing, one axis at a time.

Along an axis it is a sparse matrix, which is worked out on the host from the sizes alone. The gradient applies the
transpose in the same way, by gathering, so nothing adds with atomics. Coordinates are rounded as ATen's are.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, kernel
from tensorwire_shared import dtypes

_AT_ONCE = 1 << 20  # elements to gather at a time, unless one for each result is more


class _Taps(NamedTuple):
    """Row i of the result is the sum of `weights[i]` times the rows `sources[i]`, where `used[i]`."""

    sources: NDArray[Any]
    weights: NDArray[Any]
    used: NDArray[Any]

    def transposed(self, size: int) -> "_Taps":
        order = np.argsort(self.sources[self.used], kind="stable")
        targets, weights = np.nonzero(self.used)[0][order], self.weights[self.used][order]
        counts = np.bincount(self.sources[self.used], minlength=size)
        taps = np.arange(counts.max())
        entries = np.minimum((np.cumsum(counts) - counts)[:, None] + taps, len(targets) - 1)
        return _Taps(targets[entries], weights[entries], taps < counts[:, None])


def _triangle(distance: NDArray[Any]) -> NDArray[Any]:
    return np.maximum(1 - abs(distance), 0)


def _cubic(distance: NDArray[Any], a: float) -> NDArray[Any]:
    d = abs(distance)
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


def _spans(first: NDArray[Any], stop: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    sources = first[:, None] + np.arange((stop - first).max())
    return sources, sources < stop[:, None]


def _taps(old: int, new: int, factor: float | None, rank: int, real: Any, attrs: Mapping[str, Any]) -> _Taps:
    mode, targets = attrs["mode"], np.arange(new)
    if attrs["align_corners"]:
        step = real(old - 1) / real(new - 1) if new > 1 else real(0)
    else:
        step = real(1 / factor) if factor else real(old) / real(new)
    centres = step * (targets.astype(real) + real(0.5))
    if mode == "area":
        sources, used = _spans(targets * old // new, -(-(targets + 1) * old // new))
        weights = used / used.sum(axis=1, keepdims=True)
    elif mode.startswith("nearest"):
        if mode == "nearest" and rank == 2 and new in (old, 2 * old):  # here PyTorch disregards the factor
            step = real(old / new)
        found = centres if mode == "nearest-exact" else step * targets.astype(real)
        sources, weights, used = found.astype(np.float32).astype(np.int64)[:, None], np.ones((new, 1)), None
    elif attrs["antialias"]:
        stretch = max(step, real(1))
        reach = stretch * (1 if mode == "linear" else 2)
        first, stop = ((centres + side * reach + 0.5).astype(np.int64) for side in (-1, 1))
        sources, used = _spans(np.maximum(first, 0), np.minimum(stop, old))
        distances = (sources - centres[:, None] + 0.5) / stretch
        weights = (_triangle(distances) if mode == "linear" else _cubic(distances, -0.5)) * used
        weights /= weights.sum(axis=1, keepdims=True)
    else:
        found = step * targets.astype(real) if attrs["align_corners"] else centres - real(0.5)
        found = np.maximum(found, 0) if mode == "linear" else found
        sources = np.floor(found).astype(np.int64)[:, None] + (np.arange(2) if mode == "linear" else np.arange(-1, 3))
        distances = sources - found[:, None]
        weights, used = _triangle(distances) if mode == "linear" else _cubic(distances, -0.75), None
    return _Taps(np.clip(sources, 0, old - 1), weights, np.ones(sources.shape, bool) if used is None else used)


def _along(k: Context, x: Array, axis: int, taps: _Taps) -> Array:
    xp, (rows, count) = k.xp, taps.sources.shape
    if count == 1 and taps.used.all() and (taps.weights == 1).all():
        return x.take(xp.asarray(taps.sources[:, 0]), axis=axis)
    out = xp.zeros((*x.shape[:axis], rows, *x.shape[axis + 1 :]), dtype=k.dtype)
    x, at_once, later_axes = xp.ascontiguousarray(x), max(1, _AT_ONCE // out.size), (1,) * (x.ndim - axis - 1)
    for start in range(0, count, at_once):
        sources, weights, used = (np.ascontiguousarray(table[:, start : start + at_once].T) for table in taps)
        terms = x.take(xp.asarray(sources), axis=axis)
        terms *= xp.asarray(weights.astype(k.dtype).reshape(weights.shape + later_axes))
        if not used.all():  # a weight of 0 would let an infinity or a NaN through
            xp.copyto(terms, k.dtype.type(0), where=xp.asarray(~used.reshape(used.shape + later_axes)))
        out += terms.sum(axis=axis)
    return out


def _workspace(k: Context, attrs: dict[str, Any]) -> int:
    """Axes that shrink go first, so no step is larger than both ends."""
    largest = max(k.inputs[0].size, k.out.size)
    longest = max(k.inputs[0].shape + k.out.shape) if largest else 0
    return int((4 * largest + min(_AT_ONCE, 8 * largest)) * k.dtype.itemsize + 512 * longest)


@kernel("interpolate", "interpolate_backward", extra=_workspace)
def _interpolate(k: Context, x: Array, *like: Array, **attrs: Any) -> Array:
    if not x.size or not k.out.size:
        return k.xp.zeros(k.out.shape, dtype=k.dtype)
    first, rank, mode = 2 if attrs["layout"] == "NCHW" else 1, x.ndim - 2, attrs["mode"]
    factors = (None if attrs["recompute_scale_factor"] else attrs["scale_factor"]) or (None,) * rank
    real = np.float64 if k.dtype == dtypes.float64 else np.float32
    for axis in sorted(range(first, first + rank), key=lambda axis: k.out.shape[axis] / x.shape[axis]):
        old, new = (k.out.shape[axis], x.shape[axis]) if like else (x.shape[axis], k.out.shape[axis])
        if old == new and (attrs["antialias"] or mode in ("linear", "area")):
            continue
        taps = _taps(old, new, factors[axis - first], rank, real, attrs)
        x = _along(k, x, axis, taps.transposed(old) if like else taps)
    return x
