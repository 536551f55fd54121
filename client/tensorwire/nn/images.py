"""Convolution and pooling. Sizes are one integer or (height, width), and `layout` defaults to the tensor's own."""

import math
from typing import Any

import tensorwire as tw
from tensorwire.autograd.tape import Like, gradient
from tensorwire.dispatch import apply
from tensorwire.functions.arguments import Integers, Operand, integer, integers, tensor
from tensorwire.tensor import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError
from tensorwire_shared.ops.images import Pair, pair
from tensorwire_shared.ops.shapes import known
from tensorwire_shared.places import Layout


def _layout(x: Tensor, layout: Layout | str | None) -> str:
    return (x.layout if layout is None else Layout(layout)).value


def _nchw(x: Tensor, layout: str) -> Tensor:
    return x if layout == "NCHW" else tw.permute_dims(x, (0, 3, 1, 2))


def _folded(windows: Tensor, like: Like, layout: str, **geometry: Pair) -> Tensor:
    size = known(like.shape[2:] if layout == "NCHW" else like.shape[1:3], "the gradient of an image op")
    images = apply("fold", windows, size=size, **geometry)
    return images if layout == "NCHW" else tw.asarray(tw.permute_dims(images, (0, 2, 3, 1)), layout=like.layout)


gradient(
    "unfold",
    lambda g, x_like, kernel_size, stride, padding, dilation: _folded(
        g, x_like, "NCHW", kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation
    ),
)
gradient(
    "fold",
    lambda g, kernel_size, stride, padding, dilation: apply(
        "unfold", g, kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation
    ),
)


def conv2d(
    x: Operand,
    weight: Operand,
    stride: Integers = 1,
    padding: Integers = 0,
    dilation: Integers = 1,
    groups: int = 1,
    layout: Layout | str | None = None,
    *,
    bias: Operand = None,
) -> Tensor:
    """Cross-correlate images with a weight of shape (outputs, channels / groups, height, width), in either layout."""
    if stride is None or getattr(stride, "dtype", dtypes.int64).kind not in "iu":  # PyTorch's order of arguments
        raise InvalidTypeError("conv2d: the third argument is the stride; pass a bias as bias=")
    geometry = {"stride": integers(stride), "padding": integers(padding), "dilation": integers(dilation)}
    inputs = [x, weight] if bias is None else [x, weight, bias]
    layout = _layout(x, layout) if isinstance(x, Tensor) else Layout(layout or "NCHW").value
    return apply("conv2d", *inputs, **geometry, groups=integer(groups), layout=layout)


def _by_group(x: Tensor, groups: int) -> Tensor:
    """(N, channels..., rows, columns) as (N, groups, the rest of the channels, positions)."""
    sizes = known(x.shape[1:], "the gradient of conv2d")
    return tw.reshape(x, (-1, groups, math.prod(sizes[:-2]) // groups, math.prod(sizes[-2:])))


def _input_gradient(
    g: Tensor, x_like: Like, y: Tensor, stride: Pair, padding: Pair, dilation: Pair, groups: int, layout: str
) -> Tensor:
    g, (outputs, channels, *taps) = _nchw(g, layout), y.shape
    windows = tw.reshape(y, (groups, outputs // groups, -1)).mT @ _by_group(g, groups)
    windows = tw.reshape(windows, (-1, channels * groups, math.prod(taps), *g.shape[2:]))
    return _folded(windows, x_like, layout, kernel_size=tuple(taps), stride=stride, padding=padding, dilation=dilation)


def _weight_gradient(
    g: Tensor, x: Tensor, y_like: Like, stride: Pair, padding: Pair, dilation: Pair, groups: int, layout: str
) -> Tensor:
    windows = apply(
        "unfold", _nchw(x, layout), kernel_size=y_like.shape[2:], stride=stride, padding=padding, dilation=dilation
    )
    products = tw.einsum("ngop,ngkp->gok", _by_group(_nchw(g, layout), groups), _by_group(windows, groups))
    return tw.reshape(products, y_like.shape)


gradient("conv2d", _input_gradient, _weight_gradient, lambda g, layout: tw.sum(_nchw(g, layout), (0, 2, 3)))


def _pool(
    name: str, x: Operand, kernel_size: Integers, stride: Integers | None, padding: Integers, layout: Any
) -> Tensor:
    x, sizes = tensor(x), integers(kernel_size)
    steps = sizes if stride is None else integers(stride)
    return apply(name, x, kernel_size=sizes, stride=steps, padding=integers(padding), layout=_layout(x, layout))


def max_pool2d(
    x: Operand,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    layout: Layout | str | None = None,
) -> Tensor:
    """The largest element of each window. The stride defaults to the window. In a tie the first gets the gradient."""
    return _pool("max_pool2d", x, kernel_size, stride, padding, layout)


def _max_pool_gradient(g: Tensor, x: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, layout: str) -> Tensor:
    geometry = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    windows = apply("unfold", _nchw(x, layout), fill=-math.inf, **geometry)
    first = tw.argmax(windows, 2, keepdims=True) == tw.arange(windows.shape[2], device=g.place)[:, None, None]
    return _folded(tw.where(first, _nchw(g, layout)[:, :, None], 0), x, layout, **geometry)


gradient("max_pool2d", _max_pool_gradient)


def avg_pool2d(
    x: Operand,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    layout: Layout | str | None = None,
) -> Tensor:
    """The mean of each window, with padding counted as zeros. The stride defaults to the window."""
    return _pool("avg_pool2d", x, kernel_size, stride, padding, layout)


def _avg_pool_gradient(g: Tensor, x_like: Like, kernel_size: Pair, stride: Pair, padding: Pair, layout: str) -> Tensor:
    taps = math.prod(pair(kernel_size, "kernel_size"))
    shares = tw.full((taps, 1, 1), 1 / taps, dtypes.working(g.dtype), device=g.place)
    return _folded(
        _nchw(g, layout)[:, :, None] * shares, x_like, layout, kernel_size=kernel_size, stride=stride, padding=padding
    )


gradient("avg_pool2d", _avg_pool_gradient)
