"""Convolution, resizing and attention as whole ops, and the ops that give their gradients and those of others."""

import numpy as np

from ops import plain_nn, torch_nn
from ops.cases.networks import embedding_call, pool_call
from ops.cases.table import case
from ops.drawing import Array


def some_of(d, count):
    chosen = [d.flag() for _ in range(count)]
    chosen[d.integer(0, count - 1)] = True
    return tuple(chosen)


def result_of(reference, inputs, attrs):
    return reference(*(x.build(np.dtype(float)) if isinstance(x, Array) else x for x in inputs), **attrs)


def images(d, channels, size):
    layout = d.pick("NCHW", "NHWC") if len(size) == 2 else "NCHW"
    return d.array((d.size(), channels, *size) if layout == "NCHW" else (d.size(), *size, channels)), layout


def convolution_call(d):
    rank, transposed, (groups, inputs, outputs) = d.integer(1, 3), d.flag(), d.integers(3, 1, 2)
    x, layout = images(d, groups * inputs, d.integers(rank, 5, 6))
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    stride = d.integers(rank, 1, 3)
    attrs = {"stride": stride, "padding": d.integers(rank, 0, 2), "dilation": d.integers(rank, 1, 2), "groups": groups}
    attrs["output_padding"] = tuple(d.integer(0, step - 1) if transposed else 0 for step in stride)
    arrays = [x, d.array((*channels, *d.integers(rank, 1, 3))), d.array((groups * outputs,))]
    return arrays[: d.integer(2, 3)], {**attrs, "transposed": transposed, "layout": layout}


def convolution_backward_call(d):
    inputs, attrs = convolution_call(d)
    g = d.array(result_of(torch_nn.convolution, inputs, attrs).shape)
    return [g, *inputs[:2]], {**attrs, "gradients": some_of(d, 3)}


def avg_pool_backward_call(d):
    inputs, attrs = pool_call(d)
    return [d.array(result_of(plain_nn.avg_pool2d, inputs, attrs).shape), *inputs], attrs


def max_pool_backward_call(d):
    """The indices are those of images whose elements rise, so each is the last in its window."""
    (g, x), attrs = avg_pool_backward_call(d)
    first = 2 if attrs["layout"] == "NCHW" else 1
    size = x.shape[first : first + 2]
    rising = np.arange(float(np.prod(size))).reshape(size + (1,) * (2 - first)) + np.zeros(x.shape)
    return [g, x, plain_nn.max_pool2d(rising, **attrs).astype(d.pick("int32", "int64"))], attrs


def interpolate_call(d):
    mode = d.pick("nearest", "nearest-exact", "linear", "cubic", "area")
    rank = 2 if mode == "cubic" else d.integer(1, 3)
    x, layout = images(d, d.integer(1, 3), d.integers(rank, 2, 5))
    attrs = d.pick({"size": d.integers(rank, 2, 7)}, {"scale_factor": tuple(d.pick(1.5, 2.0) for _ in range(rank))})
    if mode in ("linear", "cubic"):
        attrs |= {"align_corners": d.flag(), "antialias": rank == 2 and d.flag()}
    return [x], {**attrs, "mode": mode, "layout": layout}


def interpolate_backward_call(d):
    inputs, attrs = interpolate_call(d)
    return [d.array(result_of(torch_nn.interpolate, inputs, attrs).shape), *inputs], attrs


def attention_call(d):
    batch, rows, columns, depth = d.shape(0, 3), d.size(), d.size(), d.size()
    masks = d.pick([], [d.array((rows, columns))], [d.rng.random(d.broadcastable((*batch, rows, columns))) < 0.5])
    key, value = (
        d.array((*d.broadcastable(batch), columns, depth)),
        d.array((*d.broadcastable(batch), columns, d.size())),
    )
    return [d.array((*batch, rows, depth)), key, value, *masks], {"scale": 0.5, "is_causal": d.flag()}


def attention_backward_call(d):
    """The saved results must be right to float64's precision, so the inputs are float64 but for the gradient."""
    inputs, attrs = attention_call(d)
    has_float_mask = isinstance(inputs[-1], Array) and len(inputs) == 4
    inputs = [x.build(np.dtype(float)) if isinstance(x, Array) else x for x in inputs]
    out, logsumexp = torch_nn.attention_with_logsumexp(*inputs, **attrs)
    gradients = some_of(d, 4) if has_float_mask else (*some_of(d, 3), False)
    return [d.array(out.shape), out, logsumexp, *inputs], {**attrs, "gradients": gradients}


def embedding_backward_call(d):
    (ids, weight), _ = embedding_call(d)
    return [ids, d.array(ids.shape + weight.shape[1:])], {"rows": weight.shape[0]}


case("embedding_backward", embedding_backward_call, module=plain_nn, kinds="f")
case("convolution", convolution_call, module=torch_nn, kinds="fc", scale=8)
case("convolution_backward", convolution_backward_call, module=torch_nn, kinds="fc", scale=8)
case("avg_pool2d_backward", avg_pool_backward_call, module=torch_nn, kinds="f")
case("max_pool2d_backward", max_pool_backward_call, module=plain_nn, kinds="f")
case("interpolate", interpolate_call, module=torch_nn, kinds="biuf")
case("interpolate_backward", interpolate_backward_call, module=torch_nn, kinds="f", scale=8)
case("attention", attention_call, module=torch_nn, kinds="f")
case(
    "attention_backward",
    attention_backward_call,
    lambda g, *rest, **attrs: torch_nn.attention_backward(g.astype(float), *rest, **attrs),
    kinds="f",
)
