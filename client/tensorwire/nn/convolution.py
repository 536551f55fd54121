"""Convolution. A size is one integer, or one for each spatial axis."""

from collections.abc import Sequence
from typing import Any

from tensorwire.autograd.shaping import conjugate, expand
from tensorwire.functions.arguments import Integers, Operand, integer, sizes
from tensorwire.functions.manipulation import pad
from tensorwire.nn.images import batched, layout_of, tensors
from tensorwire.nn.naming import stands_for
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.rules import joint_gradient
from tensorwire.tensor.tape import Like
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief
from tensorwire_shared.ops.images import Sizes, per_axis
from tensorwire_shared.places import Layout


def conv2d(
    x: Operand,
    weight: Operand,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
    layout: Layout | str | None = None,
    *,
    bias: Operand = None,
) -> Tensor:
    """Cross-correlate images with a weight of shape (outputs, channels / groups, height, width), in either layout."""
    if stride is None or getattr(stride, "dtype", dtypes.int64).kind not in "iu":  # PyTorch's order of arguments
        raise InvalidTypeError("conv2d: the third argument is the stride; pass a bias as bias=")
    layout = layout_of(x, layout) if isinstance(x, Tensor) else Layout(layout or "NCHW").value
    stride, dilation = sizes(stride), sizes(dilation)
    if isinstance(padding, str):
        x, weight = tensors(x, weight)
        if (x.ndim, weight.ndim) != (4, 4):
            raise InvalidArgumentError(f"conv2d: images and weight must have 4 axes, not {x.shape} and {weight.shape}")
        x, padding = _named_padding("conv2d", x, weight.shape[2:], padding, stride, dilation, layout)
    inputs = [x, weight] if bias is None else [x, weight, bias]
    geometry = {"stride": stride, "padding": sizes(padding), "dilation": dilation}
    return apply("conv2d", *inputs, **geometry, groups=integer(groups), layout=layout)


def _named_padding(
    name: str, x: Tensor, taps: Sizes, padding: str, stride: Sizes, dilation: Sizes, layout: str = "NCHW"
) -> tuple[Tensor, Sizes]:
    """What to pad both sides with. Where "same" needs an odd amount, `x` gets the extra element at its end."""
    if padding == "valid":
        return x, (0,)
    if padding != "same":
        raise InvalidArgumentError(f'{name}: padding is integers, "same" or "valid", not {brief(padding)}')
    if any(step != 1 for step in stride):
        raise InvalidArgumentError(f'{name}: padding="same" needs a stride of 1, not {stride}')
    gaps = per_axis(dilation, x.ndim - 2, f"{name}: dilation", 1)
    totals = [gap * (integer(n) - 1) for n, gap in zip(taps, gaps)]
    if any(total % 2 for total in totals):
        spatial = [(0, total % 2) for total in totals]
        x = pad(x, [(0, 0), (0, 0), *spatial] if layout == "NCHW" else [(0, 0), *spatial, (0, 0)])
    return x, tuple(total // 2 for total in totals)


def _convolve(
    name: str, rank: int, x: Operand, weight: Operand, bias: Operand, padding: Integers | str, **attrs: Any
) -> Tensor:
    x, weight = tensors(x, weight)
    if weight.ndim != rank + 2:
        raise InvalidArgumentError(f"{name}: the weight must have {rank + 2} axes, but its shape is {weight.shape}")
    images = batched(name, x, rank)
    if isinstance(padding, str):
        images, padding = _named_padding(name, images, weight.shape[2:], padding, attrs["stride"], attrs["dilation"])
    inputs = [images, weight] if bias is None else [images, weight, bias]
    out = apply("convolution", *inputs, padding=sizes(padding), layout=layout_of(x), **attrs)
    return out if x.ndim == out.ndim else out[0]


@stands_for("convolution")
def conv1d(
    input: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate (N, C, L) or (C, L) with a weight of shape (outputs, C / groups, taps), as in PyTorch."""
    attrs = {"stride": sizes(stride), "dilation": sizes(dilation), "groups": integer(groups)}
    return _convolve("conv1d", 1, input, weight, bias, padding, **attrs)


@stands_for("convolution")
def conv3d(
    input: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate (N, C, D, H, W) or (C, D, H, W) with a weight (outputs, C / groups, ...), as in PyTorch."""
    attrs = {"stride": sizes(stride), "dilation": sizes(dilation), "groups": integer(groups)}
    return _convolve("conv3d", 3, input, weight, bias, padding, **attrs)


@stands_for("convolution")
def conv_transpose2d(
    input: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Integers = 1,
    padding: Integers = 0,
    output_padding: Integers = 0,
    groups: int = 1,
    dilation: Integers = 1,
) -> Tensor:
    """The gradient of `conv2d` as a function, for a weight of shape (C, outputs / groups, H, W), as in PyTorch."""
    attrs = {"stride": sizes(stride), "dilation": sizes(dilation), "groups": integer(groups)}
    attrs |= {"transposed": True, "output_padding": sizes(output_padding)}
    return _convolve("conv_transpose2d", 2, input, weight, bias, sizes(padding), **attrs)


def _backward(
    g: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool], attrs: dict[str, Any]
) -> list[Tensor | None]:
    gradients = (*wanted, False)[:3]
    if not any(gradients):
        return [None] * 3
    found = iter(dispatch("convolution_backward", [g, x, weight], {**attrs, "gradients": gradients}))
    return [next(found) if is_wanted else None for is_wanted in gradients]


def _gradients(g: Tensor, x: Tensor, y: Tensor, wanted: Sequence[bool], attrs: dict[str, Any]) -> list[Tensor | None]:
    return _backward(g, conjugate(x), conjugate(y), wanted, {**attrs, "layout": layout_of(x, attrs["layout"])})


joint_gradient("conv2d", _gradients)
joint_gradient("convolution", _gradients)


def _second_gradients(
    gs: Sequence[Tensor | None], xs: Sequence[Tensor], x_like: Like, wanted: Sequence[bool], attrs: dict[str, Any]
) -> list[Tensor | None]:
    """All three ops are derivatives of one form, sum(g * convolution(x, weight)), which is linear in each of them."""
    attrs, arrived = dict(attrs), iter(gs)
    h_x, h_weight, h_bias = (next(arrived) if is_given else None for is_given in attrs.pop("gradients"))
    g, x, weight = map(conjugate, xs)
    terms = []
    if wanted[0]:
        pairs = (h_x, weight), (x, h_weight)
        terms = [apply("convolution", a, b, **attrs) for a, b in pairs if a is not None and b is not None]
        if h_bias is not None:
            after_channels = g.ndim - 2 if attrs["layout"] == "NCHW" else 0
            terms.append(expand(h_bias[(...,) + (None,) * after_channels], x_like))
    asked = wanted[1] and h_weight is not None, wanted[2] and h_x is not None
    others = _backward(g, x if h_x is None else h_x, weight if h_weight is None else h_weight, asked, attrs)
    return [sum(terms[1:], terms[0]) if terms else None, *others[:2]]


joint_gradient("convolution_backward", _second_gradients)
