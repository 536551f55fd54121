"""Sorting, searching and set kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import OLD_MAX_AXES, Context, kernel
from tensorwire_shared import dtypes

_MANY = 4096  # fewer elements are sorted sooner than they are partitioned


def _positions(count: int) -> Any:
    """Workspace for `count` arrays that hold a position for each element."""
    return lambda k, attrs: count * 8 * k.inputs[0].size


def _three_axes(x: Array, axis: int) -> Array:
    """With `axis` in the middle."""
    axis %= x.ndim
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def _has_distinct_ties(k: Context, x: Array) -> bool:
    """Whether equal elements may be told apart, so that only a stable sort, which is slower, will do."""
    if k.xp is not np or x.size < _MANY or x.dtype.kind not in "iuf" or x.dtype.itemsize < 4:
        return True
    return x.dtype.kind == "f" and bool(np.signbit(x[x == 0]).any())


@kernel("sort", workspace=1)
def _sort(k: Context, x: Array, *, axis: int, descending: bool) -> Array:
    if x.ndim > OLD_MAX_AXES:
        return _sort(k, _three_axes(x, axis), axis=1, descending=descending).reshape(x.shape)
    if descending:
        return k.xp.flip(_sort(k, k.xp.flip(x, axis), axis=axis, descending=False), axis).copy()
    return k.xp.sort(x, axis=axis, stable=True) if _has_distinct_ties(k, x) else np.sort(x, axis=axis)


@kernel("argsort", workspace=2)
def _argsort(k: Context, x: Array, *, axis: int, descending: bool) -> Array:
    if x.ndim > OLD_MAX_AXES:
        return _argsort(k, _three_axes(x, axis), axis=1, descending=descending).reshape(x.shape)
    if descending:
        # Sorting the reverse and reversing again keeps equal elements in their first order.
        return x.shape[axis] - 1 - k.xp.flip(_argsort(k, k.xp.flip(x, axis), axis=axis, descending=False), axis)
    return k.xp.argsort(x, axis=axis, stable=True)


def _top_k_bytes(k: Context, attrs: dict[str, Any]) -> int:
    """Rows with ties at the edge are copied, and counted along."""
    return k.inputs[0].size * (k.inputs[0].dtype.itemsize + 22)


@kernel("top_k", workspace=1, extra=_top_k_bytes)
def _top_k(context: Context, x: Array, *, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    is_worth_it = context.xp is np and x.size >= _MANY and 4 * k <= x.shape[axis]
    return top_k_by(context, x, k, axis, largest, (lambda rows: _winners(rows, k, largest)) if is_worth_it else None)


def top_k_by(
    context: Context, x: Array, k: int, axis: int, largest: bool, choose: Callable[[Array], Array] | None
) -> tuple[Array, Array]:
    """NaN is the largest value, and of equal elements the earlier comes first.

    `choose` takes contiguous rows, and gives the columns of each one's winners from left to right. Without it
    everything is sorted.
    """
    xp = context.xp
    if choose is None or not context.out.size:
        order = _argsort(context, x, axis=axis, descending=largest)
        order = order[(slice(None),) * (axis % x.ndim) + (slice(k),)]
        if x.ndim > OLD_MAX_AXES:
            values = xp.take_along_axis(_three_axes(x, axis), _three_axes(order, axis), axis=1)
            return values.reshape(order.shape), order
        return xp.take_along_axis(x, order, axis=axis), order
    moved = xp.moveaxis(x, axis, -1)
    rows = xp.ascontiguousarray(moved).reshape(-1, x.shape[axis])
    columns = choose(rows)
    values = xp.take_along_axis(rows, columns, axis=1)
    order = _argsort(context, values, axis=1, descending=largest)
    values, columns = (xp.take_along_axis(y, order, axis=1).reshape(*moved.shape[:-1], k) for y in (values, columns))
    return xp.moveaxis(values, -1, axis), xp.moveaxis(columns, -1, axis)


def _winners(rows: Array, k: int, largest: bool) -> Array:
    width = rows.shape[1]
    kth = width - k if largest else k - 1
    edge = np.partition(rows, kth, axis=1)[:, kth, None].copy()
    chosen = ~(rows < edge) if largest else (rows <= edge) | (edge != edge)
    surplus = np.count_nonzero(chosen, axis=1) > k
    if surplus.any():  # more than one element equals the edge, or the edge is NaN
        tied, edge = rows[surplus], edge[surplus]
        is_nan, edge_is_nan = tied != tied, edge != edge
        better = (tied > edge) | (is_nan & ~edge_is_nan) if largest else (tied < edge) | (edge_is_nan & ~is_nan)
        equal = (tied == edge) | (is_nan & edge_is_nan)
        chosen[surplus] = better | (equal & (equal.cumsum(axis=1) <= k - better.sum(axis=1, keepdims=True)))
    return np.flatnonzero(chosen).reshape(-1, k) % width


def _searchsorted_bytes(k: Context, attrs: dict[str, Any]) -> int:
    """What is sought is made dense. The sorted input is searched where it lies, unless it has to be cast."""
    x1, x2 = k.inputs
    common = dtypes.working(dtypes.promote(x1.dtype, x2.dtype))
    return int(common.itemsize * (x1.size * (x1.dtype != common) + x2.size * (1 + (x2.dtype != common))))


@kernel("searchsorted", extra=_searchsorted_bytes)
def _searchsorted(k: Context, x1: Array, x2: Array, *, side: str) -> Array:
    common = dtypes.promote(x1.dtype, x2.dtype)
    return k.xp.searchsorted(k.cast(x1, common), k.cast(x2, common), side=side)


def _transposed_bytes(k: Context, attrs: dict[str, Any]) -> int:
    """NumPy makes the whole input dense, with the axis last."""
    return k.inputs[0].nbytes if k.xp is np or attrs["axis"] not in (None, -1, k.inputs[0].ndim - 1) else 0


@kernel("argmax", "argmin", extra=_transposed_bytes)
def _extreme_position(k: Context, x: Array, **attrs: Any) -> Array:
    return getattr(k.xp, k.name)(x, **attrs)


@kernel("isin", workspace=4, extra=lambda k, attrs: 24 * sum(spec.size for spec in k.inputs))
def _isin(k: Context, x1: Array, x2: Array, *, invert: bool) -> Array:
    return k.xp.isin(x1, x2, invert=invert)


def _nonzero_bytes(k: Context, attrs: dict[str, Any]) -> int:
    """The results, whose size is unknown. Several are found as one array, and copied out of it."""
    x = k.inputs[0]
    return 8 * x.size * x.ndim * (2 if x.ndim > 1 else 1)


@kernel("nonzero", extra=_nonzero_bytes)
def _nonzero(k: Context, x: Array) -> Any:
    positions = k.xp.nonzero(x)
    return positions if x.ndim > 1 else positions[0]


@kernel("unique_values", workspace=2, extra=lambda k, attrs: k.inputs[0].size)
def _unique_values(k: Context, x: Array) -> Array:
    if k.xp is not np:
        return k.xp.unique(x.reshape(-1), equal_nan=False)
    # NumPy's own may fill a hash table, which is slower and takes some 50 bytes for each element.
    ordered, is_first = np.sort(x, axis=None), np.ones(x.size, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    return ordered[is_first]


def _unique_all_bytes(k: Context, attrs: dict[str, Any]) -> int:
    """The results of unknown size are part of it."""
    x = k.inputs[0]
    itemsize = dtypes.working(x.dtype).itemsize
    distinct = x.size if x.kind == "f" else min(x.size, 256**itemsize)
    return int(x.size * (2 * itemsize + 25) + distinct * (itemsize + 24))


@kernel("unique_all", workspace=2, extra=_positions(4), on_host=_unique_all_bytes)
def _unique_all(k: Context, x: Array) -> tuple[Array, ...]:
    values, first, rank, counts = k.xp.unique(
        x.reshape(-1), return_index=True, return_inverse=True, return_counts=True, equal_nan=False
    )
    return values, first, rank.reshape(x.shape), counts
