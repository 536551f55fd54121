"""Ops of neural networks."""

import numpy as np
from scipy import special

from ops import plain_nn
from ops.cases.table import axis, case, floating, one


def layer_norm_call(d):
    x = d.array(d.shape(1))
    last = x.shape[-d.integer(1, len(x.shape)) :]
    return [x, d.pick(1, d.array(last)), d.pick(0, d.array(last))], {"eps": d.pick(1e-3, 0.5)}


def normalize_call(d):
    x = d.array(d.shape())
    weight, bias = (d.pick(number, d.array(d.broadcastable(x.shape))) for number in (1, 0))
    return [x, weight, bias], {"axis": d.axes(len(x.shape)), "eps": d.pick(1e-3, 0.5), "centred": d.flag()}


def normalize_gradient_call(d):
    (x, _, _), attrs = normalize_call(d)
    row = np.zeros(x.shape).sum(attrs["axis"], keepdims=True).shape
    return [d.array(x.shape), x, d.array(row), d.array(row, prepare=abs)], {**attrs, "eps": 0.5}


def normalize(x, weight, bias, axis, eps, centred):
    mean = x.mean(axis, keepdims=True) if centred else np.zeros_like(x).sum(axis, keepdims=True)
    variance = np.square(x - mean).mean(axis, keepdims=True)
    return (x - mean) / np.sqrt(variance + eps) * weight + bias, mean, variance


def normalize_gradient(g, x, mean, variance, axis, eps, centred):
    spread = np.sqrt(variance + eps)
    unit = (x - mean) / spread
    rest = g - unit * np.mean(g * unit, axis, keepdims=True) - centred * np.mean(g, axis, keepdims=True)
    return rest / spread, np.sum(g * unit, axis, keepdims=True), np.sum(g, axis, keepdims=True)


def embedding_call(d):
    weight = d.array((d.integer(1, 4), *d.shape(0, 2)))
    return [d.positions(weight.shape[0]) % weight.shape[0], weight], {}


def cross_entropy_call(d):
    rows, classes = d.shape(0, 2), d.integer(1, 4)
    attrs = {"ignore_index": d.pick(-100, 0), "reduction": d.pick("mean", "sum", "none")}
    return [d.array((*rows, classes)), d.positions(classes, rows) % classes], attrs


def linear_call(d):
    x, outputs = d.array(d.shape(1)), d.size()
    return [x, d.array((outputs, x.shape[-1])), d.array((outputs,))][: d.integer(2, 3)], {}


def attention_call(d):
    batch, rows, columns, depth = d.shape(0, 2), d.size(), d.size(), d.size()
    masks = d.pick([], [d.array((rows, columns))], [d.rng.random((rows, columns)) < 0.5])
    query, key = d.array((*batch, rows, depth)), d.array((*d.broadcastable(batch), columns, depth))
    return [query, key, *masks], {"scale": 0.5, "is_causal": d.flag()}


def window(d, dilated=True):
    size = d.integers(2, 1, 3)
    geometry = {"kernel_size": size, "stride": d.integers(2, 1, 3), "padding": tuple(d.integer(0, n - 1) for n in size)}
    return geometry | ({"dilation": d.integers(2, 1, 2)} if dilated else {})


def images(d, channels, layout="NCHW"):
    size = d.integers(2, 5, 7)
    return d.array((d.size(), channels, *size) if layout == "NCHW" else (d.size(), *size, channels))


def conv_call(d):
    geometry, layout, (groups, inputs, outputs) = window(d), d.pick("NCHW", "NHWC"), d.integers(3, 1, 2)
    weight = d.array((groups * outputs, inputs, *geometry.pop("kernel_size")))
    arrays = [images(d, groups * inputs, layout), weight, d.array(weight.shape[:1])]
    return arrays[: d.integer(2, 3)], {**geometry, "groups": groups, "layout": layout}


def pool_call(d):
    layout = d.pick("NCHW", "NHWC")
    return [images(d, d.size(), layout)], {**window(d, False), "layout": layout}


def fold_call(d):
    shape, geometry = images(d, 2).shape, window(d)
    return [d.array(plain_nn.unfold(np.empty(shape), **geometry).shape)], {**geometry, "size": shape[2:]}


case("softmax", one(1, False, axis=axis), floating(special.softmax), kinds="biuf")
case("log_softmax", one(1, False, axis=axis), floating(special.log_softmax), kinds="biuf")
case("normalize", normalize_call, normalize, kinds="f")
case("normalize_gradient", normalize_gradient_call, normalize_gradient, kinds="f")
case("embedding", embedding_call, lambda ids, weight: weight[ids])
case("linear", linear_call, lambda x, weight, *bias: x @ weight.T + bias[0] if bias else x @ weight.T)
for names, draw in [
    ("layer_norm", layer_norm_call),
    ("cross_entropy", cross_entropy_call),
    ("attention_weights", attention_call),
    ("conv2d", conv_call),
    ("max_pool2d avg_pool2d", pool_call),
    ("unfold", lambda d: ([images(d, d.size())], window(d))),
    ("fold", fold_call),
]:
    case(names, draw, module=plain_nn, kinds="f")
