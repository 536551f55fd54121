"""Kernels that copy and rearrange."""

from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, always, cast_bytes, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, one_line
from tensorwire_shared.scalar import Scalar


@kernel("assign", "copy_to")
def _copy(k: Context, x: Array, **attrs: Any) -> Array:
    return x.copy()


@kernel("set_layout", view=always)
def _retag(k: Context, x: Array, *, layout: str) -> Array:
    return x[...]


@kernel("reshape", "reshape_like", view=lambda x: x.flags.c_contiguous)
def _reshape(k: Context, x: Array, *like: Array, **attrs: Any) -> Array:
    return x.reshape(k.out.shape)


@kernel("permute_dims", view=always)
def _permute_dims(k: Context, x: Array, *, axes: tuple[int, ...]) -> Array:
    return x.transpose(axes) if axes else x[...]


# A broadcast is a view, but one that could not be held in full is refused: every use of it would be as large.
@kernel("broadcast_to", "broadcast_like", view=lambda x: False)
def _broadcast(k: Context, x: Array, *like: Array, **attrs: Any) -> Array:
    return k.xp.broadcast_to(x, k.out.shape)


@kernel("concat", extra=cast_bytes)
def _concat(k: Context, *arrays: Array, axis: int) -> Array:
    return k.xp.concatenate([k.cast(x) for x in arrays], axis=axis)


@kernel("stack", extra=cast_bytes)
def _stack(k: Context, *arrays: Array, axis: int) -> Array:
    return k.xp.stack([k.cast(x) for x in arrays], axis=axis)


def _flattened_bytes(k: Context, attrs: dict[str, Any]) -> int:
    return k.inputs[0].nbytes if attrs["axis"] is None and k.inputs[0].ndim > 1 else 0


@kernel("roll", extra=_flattened_bytes)
def _roll(k: Context, x: Array, *, shift: tuple[int, ...], axis: tuple[int, ...] | None) -> Array:
    if not x.size or not shift or axis == ():
        return x
    return k.xp.roll(x, sum(shift) if axis is None else shift, axis=axis)


@kernel("repeat", on_host=lambda k, attrs: k.inputs[0].nbytes)
def _repeat(k: Context, x: Array, **attrs: Any) -> Array:
    """NumPy makes the input dense first."""
    return k.xp.repeat(x, **attrs)


@kernel("tile", workspace=1)
def _tile(k: Context, x: Array, *, repetitions: tuple[int, ...]) -> Array:
    return k.xp.tile(x, repetitions) if k.out.size else k.xp.zeros(k.out.shape, dtype=k.dtype)


@kernel("repeat_positions", workspace=1, extra=lambda k, attrs: 16 * k.inputs[0].size)
def _repeat_positions(k: Context, counts: Array, *, total: int) -> Array:
    counts = k.cast(counts, dtypes.int64)
    wrong = ((counts < 0) | (counts > total)).any() | (counts.sum() != total)
    message = f"the counts must not be negative, and must add up to {total}"
    k.backend.checks.refuse(k.name, wrong, lambda: InvalidArgumentError(message))
    return k.xp.searchsorted(counts.cumsum(), k.xp.arange(total), side="right")


def _margin_bytes(k: Context, attrs: dict[str, Any]) -> int:
    """A margin is filled from the array that it is part of, so through a copy."""
    widths = zip(attrs["before"], attrs["after"], k.out.shape)
    margins = [k.out.nbytes // size * max(before, after) for before, after, size in widths if size]
    return 0 if attrs["mode"] == "constant" else max(margins, default=0)


@kernel("pad", extra=_margin_bytes)
def _pad(k: Context, x: Array, *, before: tuple[int, ...], after: tuple[int, ...], mode: str, value: Scalar) -> Array:
    if mode != "constant" and x.ndim:
        return k.xp.pad(x, tuple(zip(before, after)), mode=mode)
    out = k.xp.full(k.out.shape, Scalar(value, k.dtype).numpy(), dtype=k.dtype)
    out[tuple(slice(start, start + size) for start, size in zip(before, x.shape))] = x
    return out


@kernel("tril", "triu", workspace=1, extra=lambda k, attrs: 16 * sum(k.out.shape[-2:]) if k.out.size else 0)
def _triangle(context: Context, x: Array, *, k: int) -> Array:
    xp, (rows, columns) = context.xp, x.shape[-2:]
    if not x.size:
        return x
    edge = xp.arange(rows)[:, None] + max(-rows, min(k, columns))
    keep = xp.arange(columns) <= edge if context.name == "tril" else xp.arange(columns) >= edge
    return xp.where(keep, x, xp.zeros((), dtype=x.dtype))


@kernel("diagonal", view=always)
def _diagonal(k: Context, x: Array, *, offset: int) -> Array:
    return x.diagonal(max(-x.shape[-2], min(offset, x.shape[-1])), x.ndim - 2, x.ndim - 1)


@kernel("bitcast", workspace=1)
def _bitcast(k: Context, x: Array, *, dtype: Any) -> Array:
    """A bool is 0 or 1, whatever its byte was."""
    data = x.copy().view(np.uint8)
    return data != 0 if k.out.kind == "b" else data.view(dtype)


@kernel("refuse_if")
def _refuse_if(k: Context, x: Array, wrong: Array, *, message: str) -> Array:
    k.backend.checks.refuse(k.name, wrong, lambda: InvalidArgumentError(one_line(message[:200])))
    return x
