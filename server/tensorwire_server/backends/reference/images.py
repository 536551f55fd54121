"""Kernels of convolution and pooling."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, kernel
from tensorwire_shared.limits import MIB
from tensorwire_shared.ops.images import Pair, pair, window_counts

_WINDOW_BYTES = 64 * MIB  # how many of a convolution's windows to lay out at a time, if one image's fit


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
