"""Pooling, one position of the window at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, kernel
from tensorwire_server.backends.reference.windows import Windows, as_nchw, in_layout
from tensorwire_shared import dtypes
from tensorwire_shared.ops.images import channels_first
from tensorwire_shared.specs import Shape


def _geometry(k: Context, attrs: Mapping[str, Any]) -> tuple[Windows, Shape, str]:
    """The windows, the batch size and channels, and the layout."""
    pooled, images = k.inputs[:2] if k.name.endswith("backward") else (k.out, k.inputs[0])
    layout = attrs["layout"] or images.layout
    shape = channels_first(images, layout)
    return Windows.of(shape[2:], channels_first(pooled, layout)[2:], attrs["kernel_size"], attrs), shape[:2], layout


def _workspace(k: Context, attrs: dict[str, Any]) -> int:
    windows, planes, _ = _geometry(k, attrs)
    padded, pooled = math.prod(windows.padded_size), math.prod(windows.counts)
    if k.name == "avg_pool2d" or (k.name == "max_pool2d" and not attrs["return_indices"]):
        return int(math.prod(planes) * padded * k.dtype.itemsize)
    return int(math.prod(planes) * (padded * k.dtype.itemsize + pooled * 12) + 24 * padded)


def _positions(k: Context, windows: Windows) -> Iterator[Array]:
    """For each tap, its index within the image in every window, or -1 where it lies in the padding."""
    plane = k.xp.arange(math.prod(windows.size), dtype=dtypes.int64).reshape(1, 1, *windows.size)
    return windows.taps(windows.padded(k, plane, -1))


def _combined(k: Context, padded: Array, windows: Windows, layout: str, combine: Any, start: float) -> Array:
    result = k.xp.full(k.out.shape, start, dtype=k.dtype)
    out = as_nchw(result, layout)
    for view in windows.taps(padded) if out.size else ():
        combine(out, view, out=out)
    return result


@kernel("avg_pool2d", extra=_workspace)
def _avg_pool(k: Context, x: Array, **attrs: Any) -> Array:
    windows, _, layout = _geometry(k, attrs)
    result = _combined(k, windows.padded(k, as_nchw(x, layout)), windows, layout, k.xp.add, 0)
    result /= math.prod(windows.kernel_size)
    return result


@kernel("max_pool2d", extra=_workspace)
def _max_pool(k: Context, x: Array, *, return_indices: bool, **attrs: Any) -> Any:
    xp, (windows, _, layout) = k.xp, _geometry(k, attrs)
    padded = windows.padded(k, as_nchw(x, layout), -math.inf)
    result = _combined(k, padded, windows, layout, xp.maximum, -math.inf)
    if not return_indices:
        return result
    indices = xp.full(k.out.shape, -1, dtype=dtypes.int64)
    largest, found = as_nchw(result, layout), as_nchw(indices, layout)
    for view, position in zip(windows.taps(padded), _positions(k, windows)) if found.size else ():
        # As in ATen, the first of equal elements wins, but the last NaN. Padding's -1 leaves the choice open.
        xp.copyto(found, position, where=((view == largest) & (found < 0)) | xp.isnan(view))
    return result, indices


@kernel("avg_pool2d_backward", "max_pool2d_backward", extra=_workspace)
def _pool_backward(k: Context, g: Array, x: Array, indices: Array | None = None, **attrs: Any) -> Array:
    windows, planes, layout = _geometry(k, attrs)
    g, padded = as_nchw(g, layout), k.xp.zeros((*planes, *windows.padded_size), dtype=k.dtype)
    if g.size and indices is None:
        share = g / math.prod(windows.kernel_size)
        for view in windows.taps(padded):
            view += share
    elif g.size:
        for view, position in zip(windows.taps(padded), _positions(k, windows)):
            view += k.xp.where(as_nchw(indices, layout) == position, g, k.dtype.type(0))
    return in_layout(windows.inside(padded), layout)
