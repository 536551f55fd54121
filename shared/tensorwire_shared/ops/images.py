"""Windows over images, and pooling."""

from collections.abc import Sequence
from typing import TypeAlias

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.shapes import check_kind, check_rank, check_shape, shapes_agree
from tensorwire_shared.places import Layout
from tensorwire_shared.registry import FLAG, Param, Result, op
from tensorwire_shared.specs import Shape, Spec, spec_of

Sizes: TypeAlias = tuple[int, ...]  # one for each spatial axis, or one for them all
ONES = Param(AttrKind.INT64S, (1,))
ZEROS = Param(AttrKind.INT64S, (0,))
LAYOUT = Param(AttrKind.STRING, "NCHW", tuple(Layout.__members__))
OWN_LAYOUT = Param(AttrKind.STRING, None, LAYOUT.choices)  # by default, that of the images
_WINDOW = {"kernel_size": Param(AttrKind.INT64S), "stride": ONES, "padding": ZEROS, "dilation": ONES}
_POOL = {"kernel_size": Param(AttrKind.INT64S), "stride": Param(AttrKind.INT64S, None), "padding": ZEROS}


def per_axis(sizes: Sizes, rank: int, name: str = "a size", least: int = 0) -> Sizes:
    if len(sizes) not in (1, rank) or any(size < least for size in sizes):
        count = ("one integer", "one or two integers", "one or three integers")[rank - 1]
        raise InvalidArgumentError(f"{name} must be {count} of at least {least}, not {sizes}")
    return sizes * rank if len(sizes) == 1 else sizes


def window_counts(size: Shape, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)) -> Shape:
    """How many windows fit along each spatial axis."""
    counts, rank = [], len(size)
    geometry = (
        per_axis(kernel_size, rank, "kernel_size", 1),
        per_axis(stride, rank, "stride", 1),
        per_axis(padding, rank, "padding"),
        per_axis(dilation, rank, "dilation", 1),
    )
    for n, taps, step, margin, gap in zip(size, *geometry):
        span = gap * (taps - 1) + 1
        if n is not None and n + 2 * margin < span:
            raise InvalidArgumentError(f"a window that spans {span} does not fit a padded size of {n + 2 * margin}")
        counts.append(None if n is None else (n + 2 * margin - span) // step + 1)
    return tuple(counts)


def channels_first(x: Spec, layout: str) -> Shape:
    """The batch size, the channels and the spatial sizes."""
    if layout == "NCHW":
        return x.shape
    check_rank(x, 4, 4, "a batch of NHWC images")
    return x.shape[0], x.shape[3], *x.shape[1:3]


def laid_out(x: Spec, layout: str, channels: int | None, size: Sequence[int | None], dtype: dtypes.DType) -> Spec:
    """Images of the same batch as `x`."""
    shape = (x.shape[0], *((channels, *size) if layout == "NCHW" else (*size, channels)))
    return spec_of(shape, dtype, x.place, Layout(layout))


def check_images(x: Spec) -> None:
    check_rank(x, 4, 4, "a batch of images")
    check_kind(x, "f")


@op("avg_pool2d", "The mean of each window. Padding counts as zeros.", {**_POOL, "layout": OWN_LAYOUT})
def _pool(x: Spec, *, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, layout: str | None) -> Spec:
    check_images(x)
    layout = layout or x.layout.value
    _, channels, *size = channels_first(x, layout)
    counts = window_counts(tuple(size), kernel_size, stride or kernel_size, padding)
    if any(margin >= taps for margin, taps in zip(per_axis(padding, 2), per_axis(kernel_size, 2))):
        raise InvalidArgumentError(f"the padding {padding} must be less than the window {kernel_size}")
    return laid_out(x, layout, channels, counts, x.dtype)


@op(
    "max_pool2d",
    "The largest element of each window. With return_indices, also where it is: row * width + column.",
    {**_POOL, "layout": OWN_LAYOUT, "return_indices": FLAG},
)
def _max_pool(
    x: Spec, *, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, layout: str | None, return_indices: bool
) -> list[Spec]:
    out = _pool(x, kernel_size=kernel_size, stride=stride, padding=padding, layout=layout)
    return [out, spec_of(out.shape, dtypes.int64, out.place, out.layout)] if return_indices else [out]


@op(
    "avg_pool2d_backward",
    "From the gradient of avg_pool2d's result, that of its images, which are the second input.",
    {**_POOL, "layout": LAYOUT},
)
def _pool_backward(g: Spec, x: Spec, *, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, layout: str) -> Spec:
    check_kind(g, "f", "the gradient")
    check_shape(g, _pool(x, kernel_size=kernel_size, stride=stride, padding=padding, layout=layout).shape, "a gradient")
    return spec_of(x.shape, g.dtype, x.place, x.layout)


@op(
    "max_pool2d_backward",
    "From the gradient of max_pool2d's result, that of its images. The further inputs are they, and its indices.",
    {**_POOL, "layout": LAYOUT},
)
def _max_pool_backward(
    g: Spec, x: Spec, indices: Spec, *, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, layout: str
) -> Spec:
    check_kind(indices, "iu", "the indices")
    check_shape(indices, g.shape, "the indices")
    return _pool_backward(g, x, kernel_size=kernel_size, stride=stride, padding=padding, layout=layout)


@op(
    "unfold",
    "The windows of NCHW images, as (N, C, taps, rows of windows, columns of windows).",
    {**_WINDOW, "fill": Param(AttrKind.FLOAT64, 0.0)},
    moves_data=True,
)
def _unfold(x: Spec, *, fill: float, **geometry: Sizes) -> Result:
    check_images(x)
    counts = window_counts(x.shape[2:], **geometry)
    height, width = per_axis(geometry["kernel_size"], 2)
    return (*x.shape[:2], height * width, *counts), x.dtype


@op("fold", "The reverse of unfold: add windows up into images of a size.", {**_WINDOW, "size": Param(AttrKind.INT64S)})
def _fold(windows: Spec, *, size: Sizes, **geometry: Sizes) -> Result:
    check_rank(windows, 5, 5, "the windows")
    images = windows.shaped((*windows.shape[:2], *per_axis(size, 2, "size")))
    if not shapes_agree(_unfold(images, fill=0, **geometry)[0], windows.shape):
        raise InvalidArgumentError(f"windows of shape {windows.shape} do not come from images of size {size}")
    return images.shape, windows.dtype
