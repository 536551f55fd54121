"""Kernels that make arrays."""

from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.scalar import Scalar


@kernel("full")
def _full(k: Context, *, shape: tuple[int, ...], fill_value: Any, dtype: Any) -> Array:
    if hasattr(fill_value, "shape"):
        return k.xp.broadcast_to(k.cast(fill_value).reshape(()), shape).copy()
    return k.xp.full(shape, Scalar(fill_value, k.dtype).numpy(), dtype=k.dtype)


@kernel("arange")
def _arange(k: Context, *, start: Scalar, stop: Scalar, step: Scalar, dtype: Any) -> Array:
    first: Any = start.item()
    stride: Any = step.item()
    wide: Any
    if k.out.kind in "iu":
        # Unsigned arithmetic wraps, so one dtype serves the whole range of int64 and of uint64.
        wide, stride = np.uint64, int(first + stride) - int(first)
        first, stride = wide(int(first) % (1 << 64)), wide(stride % (1 << 64))
    else:
        wide = np.float64
        first, stride = float(first), float(first + stride) - first if k.out.size > 1 else 0.0
    out_dtype = k.dtype
    return k.backend.generate(
        k.out.shape, out_dtype, lambda xp, i, j: (xp.arange(i, j, dtype=wide) * stride + first).astype(out_dtype)
    )


@kernel("linspace", workspace=1, extra=lambda k, attrs: 16 * k.out.size)
def _linspace(k: Context, *, start: Scalar, stop: Scalar, num: int, endpoint: bool, dtype: Any) -> Array:
    values = np.linspace(start.item(), stop.item(), num, endpoint=endpoint)
    return k.xp.asarray((np.floor(values) if dtypes.KIND[k.dtype] in "iu" else values).astype(k.dtype))


@kernel("eye")
def _eye(context: Context, *, n_rows: int, n_cols: int | None, k: int, dtype: Any) -> Array:
    rows, columns = context.out.shape
    return context.xp.eye(rows, columns, k=max(-rows, min(k, columns)), dtype=context.dtype)
