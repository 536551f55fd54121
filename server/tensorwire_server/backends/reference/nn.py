"""Kernels of neural networks."""

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.indexing import checked
from tensorwire_server.backends.reference.linalg import matmul
from tensorwire_server.backends.reference.table import Context, cast_bytes, kernel
from tensorwire_shared import dtypes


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


@kernel("embedding")
def _embedding(k: Context, ids: Array, weight: Array, *, sparse: bool) -> Array:
    ids = checked(k, ids, 0, weight.shape[0], lowest=0)
    return weight.take(ids, axis=0) if k.out.size else k.xp.zeros(k.out.shape, dtype=k.dtype)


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
