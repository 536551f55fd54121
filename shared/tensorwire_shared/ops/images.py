"""Convolution and pooling."""

from typing import Any

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.registry import Param, Result, op
from tensorwire_shared.ops.shapes import (
    agree,
    check_kind,
    check_rank,
    known,
    promoted,
    shapes_agree,
)
from tensorwire_shared.places import Layout
from tensorwire_shared.specs import Shape, Spec, spec_of

Pair = tuple[int, ...]  # for the height and the width
_ONES = Param(AttrKind.INT64S, (1, 1))
_PADDING = Param(AttrKind.INT64S, (0, 0))
_LAYOUT = Param(AttrKind.STRING, None, tuple(Layout.__members__))
_WINDOW = {"kernel_size": Param(AttrKind.INT64S), "stride": _ONES, "padding": _PADDING, "dilation": _ONES}
_POOL = {
    "kernel_size": Param(AttrKind.INT64S),
    "stride": Param(AttrKind.INT64S, None),
    "padding": _PADDING,
    "layout": _LAYOUT,
}


def pair(sizes: Pair, name: str, least: int = 1) -> Pair:
    if len(sizes) not in (1, 2) or min(sizes) < least:
        raise InvalidArgumentError(f"{name} must be one or two integers of at least {least}, not {sizes}")
    return sizes * 2 if len(sizes) == 1 else sizes


def window_counts(size: Shape, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair) -> Shape:
    """How many windows fit along the height and the width."""
    counts = []
    geometry = (
        pair(kernel_size, "kernel_size"),
        pair(stride, "stride"),
        pair(padding, "padding", 0),
        pair(dilation, "dilation"),
    )
    for n, taps, step, margin, gap in zip(size, *geometry):
        span = gap * (taps - 1) + 1
        if n is not None and n + 2 * margin < span:
            raise InvalidArgumentError(f"a window that spans {span} does not fit a padded size of {n + 2 * margin}")
        counts.append(None if n is None else (n + 2 * margin - span) // step + 1)
    return tuple(counts)


def _nchw(x: Spec, layout: str | None) -> Shape:
    check_rank(x, 4, 4, "a batch of images")
    check_kind(x, "f")
    return x.shape if (layout or x.layout) == "NCHW" else (x.shape[0], x.shape[3], *x.shape[1:3])


def _images(x: Spec, layout: str | None, channels: Any, size: Shape, dtype: dtypes.DType) -> Spec:
    tag = Layout(layout or x.layout)
    return spec_of((x.shape[0], *((channels, *size) if tag is Layout.NCHW else (*size, channels))), dtype, x.place, tag)


@op(
    "conv2d",
    "Cross-correlate images with a weight of shape (outputs, channels / groups, height, width), and add a bias.",
    {"stride": _ONES, "padding": _PADDING, "dilation": _ONES, "groups": Param(AttrKind.INT32, 1), "layout": _LAYOUT},
)
def _conv2d(
    x: Spec, weight: Spec, bias: Spec | None = None, *, groups: int, layout: str | None, **geometry: Pair
) -> Spec:
    _, channels, *size = _nchw(x, layout)
    check_rank(weight, 4, 4, "the weight")
    outputs, per_group, *taps = known(weight.shape, "the weight")
    if groups < 1 or outputs % groups or not agree(channels, per_group * groups):
        raise InvalidArgumentError(
            f"a weight of shape {weight.shape} in {groups} groups does not fit {channels} channels"
        )
    if bias is not None and not shapes_agree(bias.shape, (outputs,)):
        raise InvalidArgumentError(f"the bias must have the shape ({outputs},), not {bias.shape}")
    return _images(
        x, layout, outputs, window_counts(tuple(size), tuple(taps), **geometry), promoted(x, weight, bias or x)
    )


@op("max_pool2d", "The largest element of each window.", _POOL)
@op("avg_pool2d", "The mean of each window. Padding counts as zeros.", _POOL)
def _pool(x: Spec, *, kernel_size: Pair, stride: Pair | None, padding: Pair, layout: str | None) -> Spec:
    _, channels, *size = _nchw(x, layout)
    counts = window_counts(tuple(size), kernel_size, stride or kernel_size, padding, (1,))
    if any(margin >= taps for margin, taps in zip(pair(padding, "padding", 0), pair(kernel_size, "kernel_size"))):
        raise InvalidArgumentError(f"the padding {padding} must be less than the window {kernel_size}")
    return _images(x, layout, channels, counts, x.dtype)


@op(
    "unfold",
    "The windows of NCHW images, as (N, C, taps, rows of windows, columns of windows).",
    {**_WINDOW, "fill": Param(AttrKind.FLOAT64, 0.0)},
    moves_data=True,
)
def _unfold(x: Spec, *, fill: float, **geometry: Pair) -> Result:
    counts = window_counts(_nchw(x, "NCHW")[2:], **geometry)
    height, width = pair(geometry["kernel_size"], "kernel_size")
    return (*x.shape[:2], height * width, *counts), x.dtype


@op("fold", "The reverse of unfold: add windows up into images of a size.", {**_WINDOW, "size": Param(AttrKind.INT64S)})
def _fold(windows: Spec, *, size: Pair, **geometry: Pair) -> Result:
    check_rank(windows, 5, 5, "the windows")
    images = windows.shaped((*windows.shape[:2], *pair(size, "size", 0)))
    if not shapes_agree(_unfold(images, fill=0, **geometry)[0], windows.shape):
        raise InvalidArgumentError(f"windows of shape {windows.shape} do not come from images of size {size}")
    return images.shape, windows.dtype
