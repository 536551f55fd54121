"""Kernels of neural networks."""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.indexing import checked
from tensorwire_server.backends.reference.linalg import matmul
from tensorwire_server.backends.reference.table import Context, cast_bytes, kernel
from tensorwire_shared import dtypes

_AT_ONCE = 1 << 15  # elements whose positions stay in a cache


@kernel("softmax", "log_softmax", workspace=1)
def softmax(k: Context, x: Array, *, axis: int) -> Array:
    if not x.size:
        return x
    x = k.cast(x)
    shifted = x - x.max(axis=axis, keepdims=True)
    if k.name == "log_softmax":
        shifted -= k.xp.log(k.xp.exp(shifted).sum(axis=axis, keepdims=True))
        return shifted
    weights = k.xp.exp(shifted)
    weights /= weights.sum(axis=axis, keepdims=True)
    return weights


@kernel("embedding", extra=lambda k, attrs: 0 if k.inputs[0].dtype == dtypes.int64 else 8 * k.inputs[0].size)
def _embedding(k: Context, ids: Array, weight: Array, *, sparse: bool) -> Array:
    ids = checked(k, ids, 0, weight.shape[0], lowest=0)
    if k.out.size and k.xp is np and not weight.flags.c_contiguous:  # take would copy all of it first
        return weight[ids, ...]
    return weight.take(ids, axis=0) if k.out.size else k.xp.zeros(k.out.shape, dtype=k.dtype)


def _embedding_backward_bytes(k: Context, attrs: dict[str, Any]) -> int:
    ids, g = k.inputs
    return int(16 * ids.size + g.nbytes + 16 * min(g.size, max(_AT_ONCE, math.prod(k.out.shape[1:]))))


@kernel("embedding_backward", extra=_embedding_backward_bytes)
def _embedding_backward(k: Context, ids: Array, g: Array, *, rows: int) -> Array:
    ids, width = checked(k, ids, 0, rows, lowest=0).reshape(-1), math.prod(k.out.shape[1:])
    table, g = k.xp.zeros((rows, width), dtype=k.dtype), g.reshape(ids.size, width)
    if g.size and k.xp is np:  # its add.at is several times as fast on single elements as on rows
        at_once, columns = max(1, _AT_ONCE // width), np.arange(width)
        for start in range(0, len(ids), at_once):
            positions = ids[start : start + at_once, None] * width + columns
            np.add.at(table.reshape(-1), positions.reshape(-1), g[start : start + at_once].reshape(-1))
    elif g.size:
        k.backend.add_at(table, (ids,), g)
    return table.reshape(k.out.shape)


@kernel("cross_entropy", workspace=2)
def _cross_entropy(k: Context, logits: Array, labels: Array, *, ignore_index: int, reduction: str) -> Array:
    xp, classes = k.xp, logits.shape[-1]
    rows, labels = logits.reshape(labels.size, classes), k.cast(labels, dtypes.int64).reshape(-1)
    counted = labels != ignore_index
    labels = checked(k, labels * counted, logits.ndim - 1, classes, lowest=0)
    shifted = rows - rows.max(axis=1, keepdims=True)
    losses = xp.log(xp.exp(shifted).sum(axis=1)) - shifted[xp.arange(labels.size), labels]
    losses = xp.where(counted, losses, k.dtype.type(0))
    if reduction == "none":
        return losses.reshape(k.out.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum(dtype=k.dtype)


@kernel("linear", extra=cast_bytes)
def _linear(k: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    out = matmul(k, x, weight.T)
    if bias is not None:
        out += k.cast(bias)
    return out
