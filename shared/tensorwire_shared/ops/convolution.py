"""Convolution over one to three axes, plain or transposed, and its gradients."""

from typing import Any

from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops import images
from tensorwire_shared.ops.images import Sizes, per_axis
from tensorwire_shared.ops.shapes import agree, check_kind, check_rank, check_shape, chosen, promoted, stated
from tensorwire_shared.registry import FLAG, GRADIENTS, Param, op
from tensorwire_shared.specs import Shape, Spec, spec_of

_PLAIN = {"stride": images.ONES, "padding": images.ZEROS, "dilation": images.ONES, "groups": Param(AttrKind.INT32, 1)}
_GENERAL = {**_PLAIN, "transposed": FLAG, "output_padding": images.ZEROS, "layout": images.LAYOUT}


def _transposed_size(size: Shape, taps: Sizes, extra: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Shape:
    sizes, rank = [], len(size)
    geometry = (
        per_axis(taps, rank, "the weight's window", 1),
        per_axis(extra, rank, "output_padding"),
        per_axis(stride, rank, "stride", 1),
        per_axis(padding, rank, "padding"),
        per_axis(dilation, rank, "dilation", 1),
    )
    for n, count, more, step, margin, gap in zip(size, *geometry):
        if more >= step and more >= gap:
            raise InvalidArgumentError(f"output_padding {extra} must be less than the stride or the dilation")
        grown = None if n is None else (n - 1) * step - 2 * margin + gap * (count - 1) + more + 1
        if grown is not None and (n < 1 or grown < 1):
            raise InvalidArgumentError(f"a size of {n} would become {grown}, and both must be at least 1")
        sizes.append(grown)
    return tuple(sizes)


@op(
    "convolution",
    "Cross-correlate (N, C, ...) with a weight of shape (outputs, C / groups, ...), and add a bias. Transposed, it is "
    "that op's gradient, and the weight is (C, outputs / groups, ...).",
    _GENERAL,
)
def _convolution(
    x: Spec,
    weight: Spec,
    bias: Spec | None = None,
    *,
    groups: int,
    layout: str,
    transposed: bool = False,
    output_padding: Sizes = (0,),
    **geometry: Sizes,
) -> Spec:
    check_rank(x, 3, 5)
    check_kind(x, "fc")
    check_rank(weight, x.ndim, x.ndim, "the weight")
    _, channels, *size = images.channels_first(x, layout)
    whole, per_group, *taps = stated(weight.shape, "the weight")
    inputs, outputs = (whole, per_group * groups) if transposed else (per_group * groups, whole)
    if groups < 1 or not agree(whole % groups, 0) or not agree(channels, inputs):
        raise InvalidArgumentError(
            f"a weight of shape {weight.shape} in {groups} groups does not fit {channels} channels"
        )
    if bias is not None:
        check_shape(bias, (outputs,), "the bias")
    if transposed:
        counts = _transposed_size(tuple(size), tuple(taps), output_padding, **geometry)
    elif any(more > 0 for more in per_axis(output_padding, len(size), "output_padding")):
        raise InvalidArgumentError("only a transposed convolution has output_padding")
    else:
        counts = images.window_counts(tuple(size), tuple(taps), **geometry)
    return images.laid_out(x, layout, outputs, counts, promoted(x, weight, bias or x))


@op(
    "conv2d",
    "Cross-correlate images with a weight of shape (outputs, channels / groups, height, width), and add a bias.",
    {**_PLAIN, "layout": images.OWN_LAYOUT},
)
def _conv2d(x: Spec, weight: Spec, bias: Spec | None = None, *, layout: str | None, **attrs: Any) -> Spec:
    images.check_images(x)
    return _convolution(x, weight, bias, layout=layout or x.layout.value, **attrs)


@op(
    "convolution_backward",
    "From the gradient of a convolution's result, its input and its weight: the gradients of input, weight and bias.",
    {**_GENERAL, "gradients": GRADIENTS},
)
def _convolution_backward(g: Spec, x: Spec, weight: Spec, *, gradients: tuple[bool, ...], **attrs: Any) -> list[Spec]:
    out, dtype = _convolution(x, weight, **attrs), promoted(g, x, weight)
    check_shape(g, out.shape, "the gradient")
    outputs = images.channels_first(out, attrs["layout"])[1]
    like_inputs = [spec_of(spec.shape, dtype, spec.place, spec.layout) for spec in (x, weight)]
    return chosen([*like_inputs, spec_of((outputs,), dtype, g.place)], gradients)
