"""Batching rules for the ops of neural networks."""

from typing import Any

from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import dispatch
from tensorwire.tracing.batching.arrays import draws_apart
from tensorwire.tracing.batching.indexing import permuted
from tensorwire.tracing.batching.table import Batch, reshaped, rule
from tensorwire_shared import dtypes
from tensorwire_shared.ops.shapes import is_fixed


@rule("layer_norm")
def _layer_norm(b: Batch) -> list[Tensor]:
    if not b.varies(1, 2):
        return b.again(*b.all_given())
    rank, count = b.ins[0].ndim, max(1, b.ins[1].ndim, b.ins[2].ndim)
    attrs = {"axis": tuple(range(-count, 0)), "eps": b.attrs["eps"]}
    return dispatch("normalize", [b.stacked(), b.aligned(1, rank), b.aligned(2, rank)], attrs)[:1]


@rule("normalize")
def _normalize(b: Batch) -> list[Tensor]:
    return b.again(b.stacked(), *(b.aligned(n, b.ins[0].ndim) for n in (1, 2)), axis=b.axes())


@rule("normalize_gradient")
def _normalize_gradient(b: Batch) -> list[Tensor]:
    return b.again(*map(b.stacked, range(4)), axis=b.axes())


@rule("cross_entropy")
def _cross_entropy(b: Batch) -> list[Tensor]:
    dtype, labels = b.outs[0].dtype, b.stacked(1)
    (losses,) = b.again(b.stacked().astype(dtypes.working(dtype), copy=False), labels, reduction="none")
    if b.attrs["reduction"] != "none":
        axes = tuple(range(1, labels.ndim))
        losses = losses.sum(axes)
        if b.attrs["reduction"] == "mean":
            losses = losses / (labels != b.attrs["ignore_index"]).sum(axes, losses.dtype)
    return [losses.astype(dtype, copy=False)]


def _layout(b: Batch) -> dict[str, Any]:
    return {"layout": b.attrs["layout"] or b.ins[0].layout.value} if "layout" in b.attrs else {}


def _merged(b: Batch, n: int) -> Tensor:
    """The examples joined along an operand's own first axis."""
    first, *rest = b.ins[n].shape
    return reshaped(b.stacked(n), (b.size * first, *rest))


@rule("avg_pool2d max_pool2d avg_pool2d_backward max_pool2d_backward unfold fold interpolate interpolate_backward")
def _on_images(b: Batch) -> list[Tensor]:
    return b.again(*(_merged(b, n) for n in range(len(b.ins))), **_layout(b))


def _as_groups(b: Batch, n: int) -> Tensor:
    """The examples' images side by side along the channels."""
    shape = list(b.ins[n].shape)
    channels = len(shape) - 1 if _layout(b)["layout"] == "NHWC" else 1
    shape[channels] *= b.size
    return reshaped(permuted(b.stacked(n), [*range(1, channels + 1), 0, *range(channels + 1, len(shape) + 1)]), shape)


def _from_groups(b: Batch, images: Tensor) -> Tensor:
    channels = images.ndim - 1 if _layout(b)["layout"] == "NHWC" else 1
    shape = (*images.shape[:channels], b.size, images.shape[channels] // b.size, *images.shape[channels + 1 :])
    return permuted(reshaped(images, shape), [channels, *range(channels), *range(channels + 1, len(shape))])


@rule("convolution conv2d")
def _convolution(b: Batch) -> list[Tensor] | None:
    if not b.varies(1, 2):
        return b.again(_merged(b, 0), *b.all_given(1), **_layout(b))
    if not is_fixed(b.size) or not b.size:
        return None
    weights = [_merged(b, n) for n in range(1, len(b.ins))]
    (out,) = b.again(_as_groups(b, 0), *weights, groups=b.size * b.attrs["groups"], **_layout(b))
    return [_from_groups(b, out)]


@rule("convolution_backward")
def _convolution_backward(b: Batch) -> list[Tensor] | None:
    for_images, *for_weights = b.attrs["gradients"]
    if not b.varies(2) and not any(for_weights):
        return b.again(_merged(b, 0), _merged(b, 1), b.given(2))
    if not is_fixed(b.size) or not b.size:
        return None
    first, *rest = b.again(_as_groups(b, 0), _as_groups(b, 1), _merged(b, 2), groups=b.size * b.attrs["groups"])
    return [_from_groups(b, first) if for_images else first, *rest]


@rule("attention attention_weights attention_backward")
def _attention(b: Batch) -> list[Tensor] | None:
    if b.attrs.get("dropout_p") and not draws_apart(b):
        return None
    rank = max(spec.ndim for spec in b.ins)
    ranks = [rank - 1 if b.name == "attention_backward" and n == 2 else rank for n in range(len(b.ins))]
    return b.again(*(b.given(n) if spec.weak else b.stacked(n, ranks[n]) for n, spec in enumerate(b.ins)))
