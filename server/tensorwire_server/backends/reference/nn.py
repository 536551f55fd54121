"""Kernels of neural networks."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.indexing import checked
from tensorwire_server.backends.reference.linalg import matmul
from tensorwire_server.backends.reference.table import Context, cast_bytes, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.limits import MIB
from tensorwire_shared.ops.nn import Pair, pair, window_counts

_WINDOW_BYTES = 64 * MIB  # how many of a convolution's windows to lay out at a time, if one image's fit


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


@kernel("layer_norm", workspace=2)
def layer_norm(k: Context, x: Array, weight: Any, bias: Any, *, eps: float) -> Array:
    axes = tuple(range(x.ndim - max(1, k.inputs[1].ndim, k.inputs[2].ndim), x.ndim))
    x, count = k.cast(x), float(math.prod(x.shape[axes[0] :]))
    centred = x - x.sum(axis=axes, keepdims=True) / count
    centred /= k.xp.sqrt((centred * centred).sum(axis=axes, keepdims=True) / count + eps)
    return centred * weight + bias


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


@kernel("attention_weights", workspace=2)
def _attention_weights(
    k: Context, query: Array, key: Array, mask: Array | None = None, *, scale: float, is_causal: bool
) -> Array:
    xp, number = k.xp, k.dtype.type
    scores = k.cast(query) @ k.cast(key).swapaxes(-1, -2)
    if not scores.size:
        return scores
    scores *= scale
    if mask is not None:
        scores = xp.where(mask, scores, number(-math.inf)) if k.inputs[2].kind == "b" else scores + k.cast(mask)
    if is_causal:
        rows, columns = scores.shape[-2:]
        scores = xp.where(xp.arange(columns) <= xp.arange(rows)[:, None], scores, number(-math.inf))
    largest = scores.max(axis=-1, keepdims=True)
    scores -= xp.where(largest == -math.inf, number(0), largest)
    weights = xp.exp(scores)
    weights /= xp.maximum(weights.sum(axis=-1, keepdims=True), number(1))  # only an empty row adds up to less
    return weights


def _padded(k: Context, x: Array, padding: Pair, fill: float) -> Array:
    top, left = pair(padding, "padding", 0)
    if not top and not left:
        return x
    height, width = x.shape[2:]
    out = k.xp.full((*x.shape[:2], height + 2 * top, width + 2 * left), x.dtype.type(fill), dtype=x.dtype)
    out[:, :, top : top + height, left : left + width] = x
    return out


def _padded_bytes(k: Context, attrs: dict[str, Any]) -> int:
    images = k.out if k.name == "fold" else k.inputs[0]
    nchw = k.name in ("fold", "unfold") or k.out.layout == "NCHW"
    batch, channels, height, width = images.shape if nchw else (images.shape[n] for n in (0, 3, 1, 2))
    top, left = pair(attrs["padding"], "padding", 0)
    return int(batch * channels * (height + 2 * top) * (width + 2 * left) * k.dtype.itemsize)


def _taps(padded: Array, kernel_size: Pair, stride: Pair, dilation: Pair = (1,)) -> Iterator[Array]:
    """For each position in the window, a view of that position in every window."""
    counts = window_counts(padded.shape[2:], kernel_size, stride, (0,), dilation)
    lanes = [
        [slice(tap * gap, tap * gap + (count - 1) * step + 1, step) for tap in range(taps)]
        for taps, step, gap, count in zip(pair(kernel_size, ""), pair(stride, ""), pair(dilation, ""), counts)
    ]
    return (padded[:, :, rows, columns] for rows, columns in itertools.product(*lanes))


@kernel("unfold", extra=_padded_bytes)
def _unfold(k: Context, x: Array, *, padding: Pair, fill: float = 0, **window: Pair) -> Array:
    counts = window_counts(x.shape[2:], padding=padding, **window)
    out = k.xp.empty((*x.shape[:2], math.prod(pair(window["kernel_size"], "")), *counts), dtype=x.dtype)
    for tap, view in enumerate(_taps(_padded(k, x, padding, fill), **window) if out.size else ()):
        out[:, :, tap] = view
    return out


@kernel("fold", extra=_padded_bytes)
def _fold(k: Context, windows: Array, *, size: Pair, padding: Pair, **window: Pair) -> Array:
    (top, left), (height, width) = pair(padding, "", 0), k.out.shape[2:]
    padded = k.xp.zeros((*windows.shape[:2], height + 2 * top, width + 2 * left), dtype=k.dtype)
    for tap, view in enumerate(_taps(padded, **window) if windows.size else ()):
        view += windows[:, :, tap]
    return padded[:, :, top : top + height, left : left + width]


def _window_bytes_per_image(k: Context, groups: int) -> int:
    weight = k.inputs[1]
    positions = math.prod(k.out.shape[2:] if k.out.layout == "NCHW" else k.out.shape[1:3])
    return int(max(groups * math.prod(weight.shape[1:]), weight.shape[0]) * positions * k.dtype.itemsize)


def _conv_bytes(k: Context, attrs: dict[str, Any]) -> int:
    each = _window_bytes_per_image(k, attrs["groups"])
    return int(2 * min(each * k.out.shape[0], max(each, _WINDOW_BYTES)) + _padded_bytes(k, attrs))


def _as_nchw(k: Context, images: Array) -> Array:
    return images if k.out.layout == "NCHW" else images.transpose(0, 3, 1, 2)


@kernel("conv2d", extra=_conv_bytes)
def _conv2d(
    k: Context, x: Array, weight: Array, bias: Array | None = None, *, groups: int, layout: str | None, **geometry: Any
) -> Array:
    result = k.xp.empty(k.out.shape, dtype=k.dtype)
    if not result.size:
        return result
    x, out = _as_nchw(k, x), _as_nchw(k, result)
    depth, positions = math.prod(weight.shape[1:]), math.prod(out.shape[2:])
    filters = k.cast(weight).reshape(groups, weight.shape[0] // groups, depth)
    images = max(1, _WINDOW_BYTES // _window_bytes_per_image(k, groups))
    for start in range(0, len(x), images):
        part = out[start : start + images]
        windows = _unfold(k, k.cast(x[start : start + images]), kernel_size=weight.shape[2:], **geometry)
        part[...] = (filters @ windows.reshape(len(part), groups, depth, positions)).reshape(part.shape)
    if bias is not None:
        out += k.cast(bias)[:, None, None]
    return result


@kernel("max_pool2d", "avg_pool2d", extra=_padded_bytes)
def _pool(k: Context, x: Array, *, kernel_size: Pair, stride: Pair | None, padding: Pair, layout: str | None) -> Array:
    combine, start = (k.xp.maximum, -math.inf) if k.name == "max_pool2d" else (k.xp.add, 0)
    result = k.xp.full(k.out.shape, start, dtype=k.dtype)
    out = _as_nchw(k, result)
    for view in (
        _taps(_padded(k, _as_nchw(k, x), padding, start), kernel_size, stride or kernel_size) if out.size else ()
    ):
        combine(out, view, out=out)
    if k.name == "avg_pool2d":
        result /= math.prod(pair(kernel_size, ""))
    return result
