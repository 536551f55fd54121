"""Ops of neural networks."""

from typing import Any

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.registry import AXIS, FLAG, Param, Result, op
from tensorwire_shared.ops.shapes import (
    agree,
    broadcast,
    check_broadcasts_to,
    check_kind,
    check_rank,
    known,
    normal_axis,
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


@op("softmax", "exp(x), normalised along an axis.", {"axis": AXIS}, keeps_layout=True)
@op("log_softmax", "The logarithm of softmax.", {"axis": AXIS}, keeps_layout=True)
def _softmax(x: Spec, *, axis: int) -> Result:
    check_kind(x, "biuf")
    normal_axis(axis, x.ndim)
    return x.shape, dtypes.inexact(x.dtype)


@op(
    "layer_norm",
    "Normalise over the last axes (as many as the weight or bias has, or one), then scale and shift.",
    {"eps": Param(AttrKind.FLOAT64, 1e-5)},
    tensors=1,
    keeps_layout=True,
)
def _layer_norm(x: Spec, weight: Spec, bias: Spec, *, eps: float) -> Result:
    check_kind(x, "f")
    check_rank(x, 1)
    if not eps >= 0:
        raise InvalidArgumentError(f"eps cannot be negative or NaN: {eps}")
    for spec in weight, bias:
        check_kind(spec, "biuf", "the weight and bias")
        check_broadcasts_to(spec.shape, x.shape)
    return x.shape, promoted(x, weight, bias)


@op("embedding", "The second input's rows at the ids in the first.", {"sparse": FLAG}, moves_data=True)
def _embedding(ids: Spec, weight: Spec, *, sparse: bool) -> Result:
    check_kind(ids, "iu", "the ids")
    check_rank(weight, 1, what="the weight")
    return ids.shape + weight.shape[1:], weight.dtype


@op(
    "cross_entropy",
    "The negative log-probability of each label, with the classes on the logits' last axis.",
    {"ignore_index": Param(AttrKind.INT64, -100), "reduction": Param(AttrKind.STRING, "mean", ("mean", "sum", "none"))},
)
def _cross_entropy(logits: Spec, labels: Spec, *, ignore_index: int, reduction: str) -> Result:
    check_kind(logits, "f", "the logits")
    check_kind(labels, "iu", "the labels")
    check_rank(logits, 1, what="the logits")
    if logits.shape[-1] == 0:
        raise InvalidArgumentError(f"logits of shape {logits.shape} have no classes")
    if not shapes_agree(logits.shape[:-1], labels.shape):
        raise InvalidArgumentError(
            f"with the classes on the last axis, logits of shape {logits.shape} need labels of shape "
            f"{logits.shape[:-1]}, not {labels.shape}"
        )
    return labels.shape if reduction == "none" else (), logits.dtype


@op("linear", "x @ weight.T + bias.")
def _linear(x: Spec, weight: Spec, bias: Spec | None = None) -> Result:
    check_rank(x, 1)
    check_rank(weight, 2, 2, "the weight")
    if not agree(x.shape[-1], weight.shape[1]):
        raise InvalidArgumentError(f"the weight must be (outputs, {x.shape[-1]}), not {weight.shape}")
    shape = (*x.shape[:-1], weight.shape[0])
    check_broadcasts_to((bias or weight.shaped(())).shape, shape)
    return shape, promoted(x, weight, bias or x)


@op(
    "attention_weights",
    "softmax(scale * query @ key.mT + mask). A bool mask keeps where it is true; a row with nothing kept is zeros.",
    {"scale": Param(AttrKind.FLOAT64), "is_causal": FLAG},
)
def _attention_weights(query: Spec, key: Spec, mask: Spec | None = None, *, scale: float, is_causal: bool) -> Result:
    for spec in query, key:
        check_kind(spec, "f", "the query and key")
        check_rank(spec, 2, what="the query and key")
    if not agree(query.shape[-1], key.shape[-1]):
        raise InvalidArgumentError(f"the query {query.shape} and the key {key.shape} differ in their last size")
    shape = (*broadcast(query.shape[:-2], key.shape[:-2]), query.shape[-2], key.shape[-2])
    if mask is not None:
        if mask.kind != "b":
            check_kind(mask, "f", "a mask that is not bool")
        check_broadcasts_to(mask.shape, shape)
    return shape, promoted(query, key)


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
