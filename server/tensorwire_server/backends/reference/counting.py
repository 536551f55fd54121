"""Kernels that count into bins."""

from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError

_BLOCK = 1 << 14  # elements that are sorted at a time, within the processor's cache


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
    size = k.inputs[0].size
    return 32 * (k.out.size + (size if len(k.inputs) > 2 else min(size, max(_BLOCK, k.out.size))))


@kernel("histogram", extra=_per_element(4), on_host=_histogram_bytes)
def _histogram(k: Context, x: Array, edges: Array, weights: Array | None = None) -> Array:
    common = dtypes.working(dtypes.promote(x.dtype, edges.dtype))
    edges = k.cast(edges, common)
    if k.xp is np and weights is None:
        return _by_sorting(x, edges)
    x = k.cast(x, common)
    bins = k.xp.searchsorted(edges, x, side="right") - (x == edges[-1]).astype(dtypes.int64)
    return _totals(k, bins, weights, len(edges) + 1)[1:-1]  # without those below and above


def _by_sorting(x: Array, edges: Array) -> Array:
    """Finding the edges among sorted elements is faster than finding each element among the edges."""
    below, step = np.zeros(len(edges), np.int64), max(_BLOCK, len(edges))
    for start in range(0, len(x), step):
        block = x[start : start + step].astype(edges.dtype)
        block.sort()
        below[:-1] += block.searchsorted(edges[:-1])
        below[-1] += block.searchsorted(edges[-1], "right")
    return np.diff(below)
