"""Kernels that count into bins."""

from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError

_BLOCK = 1 << 15  # elements that are counted at a time, within the processor's cache


def _totals(k: Context, bins: Array, weights: Array | None, length: int) -> Array:
    if k.xp is np:
        return np.bincount(bins, weights, length)
    totals = k.xp.zeros(length, dtype=k.dtype)  # CuPy's bincount waits, to find the largest element
    if bins.size:
        k.backend.add_at(totals, (bins,), k.cast(1 if weights is None else weights))
    return totals


def _per_element(count: int) -> Any:
    return lambda k, attrs: 8 * (count * k.inputs[0].size + 4 * k.out.size)


@kernel("bincount", extra=_per_element(2))
def _bincount(k: Context, x: Array, weights: Array | None = None, *, length: int) -> Array:
    def blame(value: int) -> Exception:
        return InvalidArgumentError(f"cannot count {value}: the bins are from 0 to {length - 1}")

    return _totals(k, k.backend.checks.confine(k.name, x, 0, length, blame), weights, length)


def _histogram_bytes(k: Context, attrs: dict[str, Any]) -> int:
    return 48 * (k.out.size + min(k.inputs[0].size, max(_BLOCK, k.out.size)))


@kernel("histogram", extra=_per_element(4), on_host=_histogram_bytes)
def _histogram(k: Context, x: Array, edges: Array, weights: Array | None = None) -> Array:
    edges = k.cast(edges, dtypes.working(dtypes.promote(x.dtype, edges.dtype)))
    totals = k.xp.zeros(len(edges) + 1, dtype=k.dtype)  # with those below and above
    step = max(_BLOCK, len(edges)) if k.xp is np else max(len(x), 1)
    is_even = k.xp is np and bool((abs(_positions(edges, edges) - np.arange(len(edges))) < 0.25).all())
    for start in range(0, len(x), step):
        block = k.cast(x[start : start + step], edges.dtype)
        if is_even:  # arithmetic finds the nearest edge, and a comparison the side of it
            bins = _positions(block, edges, 0.5).clip(0, len(edges) - 1).astype(np.intp)
            bins += (block >= np.take(edges, bins, mode="clip")) > (block == edges[-1])
            bins[block != block] = 0
        else:
            bins = k.xp.searchsorted(edges, block, side="right") - (block == edges[-1]).astype(dtypes.int64)
        totals += _totals(k, bins, None if weights is None else weights[start : start + step], len(totals))
    return totals[1:-1]


def _positions(x: Array, edges: Array, shift: float = 0) -> Array:
    """Among edges that are evenly spaced."""
    first, last = np.float64(edges[0]), np.float64(edges[-1])
    found = x - first
    found *= (len(edges) - 1) / (last - first)
    found += shift
    return found
