"""Adding at positions that may repeat. CuPy's atomics take only 32- and 64-bit numbers, and no complex ones."""

import itertools
import math
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import KERNELS, Context
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call

_ATOMIC_DTYPES = frozenset((dtypes.int32, dtypes.int64, dtypes.uint32, dtypes.uint64, dtypes.float32, dtypes.float64))
_BYTES_PER_ADDEND = 48  # what `_add_few` holds: points, their sorted copy and its scratch, slots, and totals


def add_at(xp: Any, target: Array, key: tuple[Any, ...], value: Array) -> None:
    if target.dtype in _ATOMIC_DTYPES:
        xp.add.at(target, key, value)
    elif dtypes.KIND[target.dtype] == "c":
        for part in xp.real, xp.imag:
            total = xp.ascontiguousarray(part(target))
            xp.add.at(total, key, part(value))
            part(target)[...] = total
    elif target.dtype not in dtypes.HALVES and _BYTES_PER_ADDEND * _addends(target.shape, key) < 4 * target.size:
        _add_few(xp, target, key, value)
    else:
        total = target.astype(np.float32 if target.dtype in dtypes.HALVES else np.int32)
        xp.add.at(total, key, value.astype(total.dtype))
        target[...] = total.astype(target.dtype)


def _addends(shape: tuple[int, ...], key: tuple[Any, ...]) -> int:
    """How many elements the key selects."""
    arrays = [entry.shape for entry in key if hasattr(entry, "shape")]
    others = tuple(0 if hasattr(entry, "shape") else entry for entry in key)
    return math.prod(np.broadcast_shapes(*arrays) + np.broadcast_to(0, shape)[others].shape)


def _add_few(xp: Any, target: Array, key: tuple[Any, ...], value: Array) -> None:
    """Totals the addends in an array as small as the selection. Those of one element then all write the same sum."""
    skipped = target.ndim - sum(entry is not None and entry is not ... for entry in key)
    sizes, points = iter(target.shape), 0
    shape: list[int] = []
    inner: list[Any] = []  # the key's counterpart for the totals
    for entry in key:
        if entry is None or entry is ...:
            shape += itertools.islice(sizes, 0 if entry is None else skipped)
            inner.append(entry)
        elif isinstance(entry, slice):
            shape.append(len(range(next(sizes))[entry]))
            inner.append(slice(None))
        else:
            size = next(sizes)
            points = points * size + entry % size
            slot_axis, slot_entry = len(shape), len(inner)
            shape.append(1)
            inner.append(0)
    points = xp.asarray(points)
    shape[slot_axis], inner[slot_entry] = points.size, xp.searchsorted(xp.sort(points.reshape(-1)), points)
    totals = xp.zeros((*shape, *sizes), dtype=np.int32)
    xp.add.at(totals, tuple(inner), value.astype(np.int32))
    target[key] = (target[key] + totals[tuple(inner)]).astype(target.dtype)


def workspace(k: Context, attrs: dict[str, Any]) -> int:
    x, value, *positions = k.inputs
    indices = KERNELS["scatter_add"].extra(k, attrs)
    if x.dtype in _ATOMIC_DTYPES or x.dtype in dtypes.HALVES:  # the latter are widened, and charged for that
        return indices
    if x.kind == "c":
        return indices + x.nbytes // 2
    (selected,) = Call("getitem", {"index": attrs["index"]}).infer([x, *positions])
    return indices + 5 * value.size + min(_BYTES_PER_ADDEND * selected.size, 4 * x.size)
