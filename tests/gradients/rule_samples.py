"""Where gradients are checked: `OP_SAMPLES` for each op with a rule, `COMPOSED` for functions made of several ops.

A sample is a function and its inputs. Eigenvectors and singular vectors go through something that ignores their phase.
"""

import itertools
import math
from collections import defaultdict
from functools import partial

import numpy as np

import tensorwire as tw
from tensorwire import fft, linalg, nn
from tensorwire.functions.counting import count_between, count_integers
from tensorwire.functions.linear_algebra import convolve
from tensorwire.functions.logic import refuse_if
from tensorwire.functions.searching import select_ranks
from tensorwire.linalg.pseudoinverse import least_squares
from tensorwire.tensor.dispatch import apply, dispatch

OP_SAMPLES, COMPOSED = defaultdict(list), defaultdict(list)
_rng = np.random.default_rng(0)


def real(*shape, low=-2.0, high=2.0):
    return np.asarray(_rng.uniform(low, high, shape))


def cplx(*shape):
    return np.asarray(real(*shape) + 1j * real(*shape))


def add(name, fn, *arrays, table=OP_SAMPLES):
    table[name].append((fn, arrays))


def both(name, fn, *shapes, table=OP_SAMPLES):
    """Real inputs, complex inputs and, where there are several, each mixture."""
    for makers in itertools.product((real, cplx), repeat=len(shapes)):
        add(name, fn, *(make(*shape) for make, shape in zip(makers, shapes)), table=table)


def reals(name, fn, *shapes, table=OP_SAMPLES):
    add(name, fn, *(real(*shape) for shape in shapes), table=table)


def adjoint(x):
    return tw.conj(x).mT


def hermitian(x):
    return x + adjoint(x)


def positive_definite(x):
    return x @ adjoint(x) + tw.eye(x.shape[-1])


def assigned(key):
    def assign(x, value):
        x = x * 1
        x[key] = value
        return x

    return assign


def assigned_through_view(x, value):
    x = x * 1
    x.T[1:][::2, [0, 0, -1]] = value
    return x


def projectors(decomposition):
    values, vectors = decomposition
    return values, vectors[..., :, None, :] * tw.conj(vectors)[..., None, :, :]


def eig_in_order(x):
    values, outer = projectors(linalg.eig(x))
    return tw.sum(tw.sin(values), -1), tw.sum(outer * tw.cos(values)[..., None, None, :], -1)


def complement(basis, rank):
    return basis[..., rank:] @ adjoint(basis[..., rank:])


def svd_parts(x, full):
    u, s, vh = linalg.svd(x, full_matrices=full)
    rank = s.shape[-1]
    null_spaces = complement(u, rank), complement(adjoint(vh), rank)
    u, vh = u[..., :rank], vh[..., :rank, :]
    return s, abs(u) ** 2, abs(vh) ** 2, u[..., None] * vh[..., None, :, :], *null_spaces


def complete_qr(x):
    q, r = linalg.qr(x, mode="complete")
    return q[..., : x.shape[-1]], r, complement(q, x.shape[-1])


def seeded(fn):
    def call(*tensors):
        tw.random.seed(1)
        return fn(*tensors)

    return call


# Elementwise
for name in ["abs", "asinh", "atan", "conj", "cos", "cosh", "exp", "expm1", "negative", "positive", "reciprocal"]:
    both(name, getattr(tw, name), (2, 3))
for name in ["sign", "sin", "sinh", "square", "tan", "tanh", "round", "real", "assign"]:
    both(name, getattr(tw, name), (2, 3))
    both(name, getattr(tw, name), ())
for names, low, high in ("acos asin atanh", -0.9, 0.9), ("acosh log log10 log1p log2 sqrt", 1.1, 3):
    for name in names.split():
        add(name, getattr(tw, name), real(2, 3, low=low, high=high))
        add(name, getattr(tw, name), cplx(4, 5))
for name in "ceil", "floor", "trunc", "erf":
    reals(name, getattr(tw, name), (2, 3))
for name in "relu", "sigmoid", "silu", "gelu":
    reals(name, getattr(nn, name), (2, 3))
reals("gelu", partial(nn.gelu, approximate=True), (2, 3))
add("imag", tw.imag, cplx(2, 3))
for name in "add", "subtract", "multiply", "divide":
    both(name, getattr(tw, name), (2, 1, 3), (4, 1))
    both(name, lambda x, name=name: (getattr(tw, name)(x, 1.5), getattr(tw, name)(2 - 1j, x)), (3,))
    reals(name, getattr(tw, name), (0, 3), ())
for name in ["atan2", "copysign", "floor_divide", "hypot", "logaddexp", "maximum", "minimum", "nextafter", "remainder"]:
    reals(name, getattr(tw, name), (2, 1, 3), (4, 1))
    reals(name, lambda x, name=name: (getattr(tw, name)(x, 0.7), getattr(tw, name)(-0.7, x)), (5,))
add("pow", tw.pow, real(2, 3, low=0.5), real(3))
add("pow", tw.pow, real(3, low=0.5), np.array([0.0, 1.0, 2.0]))
add("pow", tw.pow, cplx(2, 3), cplx(3))
add("pow", tw.pow, real(3, low=0.5), cplx(3))
add("pow", lambda x: (x**0, x**1, x**2, x**3, x ** tw.arange(3)), np.array([[0.0], [-1.5]]))
both("pow", lambda x: (2.0**x, (1 + 1j) ** x, x**-2), (3,))
both("where", partial(tw.where, np.array([True, False, True])), (2, 1), (3,))
reals("clip", tw.clip, (4, 5), (5,), (4, 1))
reals("clip", lambda x: (tw.clip(x, -1, 1), tw.clip(x, max=0.5)), (8,))
reals("clip", lambda x, bound: (tw.clip(x, bound), tw.clip(x, None, bound)), (8,), ())
both("astype", lambda x: tw.astype(x, "complex128", copy=False) * x.astype("float64"), (3,))
both("increment", lambda x: tw.increment(x, 2.5, inplace=False), (3,))
reals("increment", lambda x, step: tw.increment(x, step, inplace=False), (2, 3), (1,))
both("full", lambda value: tw.full((2, 3), value), ())
both("copy_to", lambda x: x.copy_to("cpu:1"), (3,))
both("set_layout", lambda x: x.to_layout("NHWC"), (1, 2, 3, 4))

# Indexing
_MASK = np.array([[True, False, True, True], [False, False, True, False], [True, False, False, False]])
for key, shape in [
    (1, (4,)),
    ((-1, -2), ()),
    (np.s_[::-2, None, 1:], (3,)),
    (np.s_[2:1], (4,)),
    ([0, -3, 2, 0], (4, 4)),
    (np.s_[:, [-1, 3, 1]], (3, 1)),
    (([[0], [0]], [1, -3, 2]), (2, 3)),
    (_MASK, (5,)),
    (0, (1, 1, 4)),
]:
    both("getitem", lambda x, key=key: x[key], (3, 4))
    reals("setitem", assigned(key), (3, 4), shape)
both("setitem", assigned_through_view, (3, 4), (2, 3))
for axis in 0, -1:
    both("take", lambda x, axis=axis: tw.take(x, [[2, -1], [0, 2]], axis=axis), (3, 3))
    both("take_along_axis", lambda x, axis=axis: tw.take_along_axis(x, [[0, -3, 0], [-1, 2, 1], [0] * 3], axis), (3, 3))
    for x, more in (real(3, 3), real(3)), (cplx(3, 3), real(3, 3)), (cplx(3, 3), cplx()):
        add("scatter_add", lambda x, more, axis=axis: tw.scatter_add(x, [2, -1, 0], more, axis), x, more)
reals("take_along_axis", lambda x: tw.take_along_axis(x, [[0, -3], [1, 2]], 1), (1, 3))
reals("take_along_axis", lambda x: tw.take_along_axis(x, [[0, -3]], 1), (2, 3))

# Manipulation
both("reshape", lambda x: tw.reshape(x.T, (2, -1)), (3, 4))
both("reshape_like", lambda x: apply("reshape_like", x, tw.zeros((6,))), (2, 3))
both("permute_dims", lambda x: tw.permute_dims(x, (-1, 0, 1)), (2, 3, 4))
both("broadcast_to", lambda x: tw.broadcast_to(x, (2, 3, 4)), (3, 1))
both("broadcast_like", lambda x: apply("broadcast_like", x, tw.zeros((2, 3, 4))), (3, 1))
both("sum_like", lambda x: apply("sum_like", x, tw.zeros((3, 1))), (2, 3, 4))
both("concat", lambda x, y: (tw.concat([x, y, x[:, :0], x], -1), tw.concat([x, y], None)), (2, 3), (2, 1))
both("stack", lambda x, y: (tw.stack([x, y, x], -1), tw.stack([x, y])), (2, 3), (2, 3))
both("roll", lambda x: (tw.roll(x, 4), tw.roll(x, (1, -2), (0, -1)), tw.roll(x, 1, (0, 1))), (3, 4))
both("tile", lambda x: (tw.tile(x, 2), tw.tile(x, (2, 1, 3)), tw.tile(x, (0, 1)), tw.tile(x[0, 0], ())), (2, 3))
both("repeat", lambda x: (tw.repeat(x, 2), tw.repeat(x, 3, -1), tw.repeat(x, 0, 0), tw.repeat(x, [2, 0], 0)), (2, 3))
for mode in "constant", "edge", "reflect", "symmetric", "wrap":
    both("pad", lambda x, mode=mode: tw.pad(x, ((1, 0), (4, 2)), mode), (2, 3))
for k in -1, 0, 2, 9:
    both("tril", partial(tw.tril, k=k), (2, 3, 4))
    both("triu", partial(tw.triu, k=k), (2, 3, 4))
    both("diagonal", partial(linalg.diagonal, offset=k), (2, 3, 4))

# Reductions and sorting
for axis, keepdims in (None, False), ((), False), (1, False), ((-1, 0), False), ((0, 2), True):
    over = {"axis": axis, "keepdims": keepdims}
    for name in "sum", "mean", "prod", "var", "std":
        both(name, partial(getattr(tw, name), **over), (2, 3, 2))
    for name in "max", "min":
        reals(name, partial(getattr(tw, name), **over), (2, 3, 2))
    both("vector_norm", partial(linalg.vector_norm, **over), (2, 3, 2))
for name in "sum", "mean", "prod", "max":
    reals(name, getattr(tw, name), ())
for name in "sum", "prod", "cumulative_sum", "cumulative_prod":
    reals(name, partial(getattr(tw, name), axis=0), (0, 2))
    reals(name, partial(getattr(tw, name), axis=0, dtype="complex128"), (3, 2))
for name in "var", "std":
    both(name, partial(getattr(tw, name), axis=-1, correction=1), (2, 4))
for order in 0, 1, 3, 0.5, -1, math.inf, -math.inf:
    both("vector_norm", partial(linalg.vector_norm, axis=0, ord=order), (3, 2))
_ZEROS = np.array([[1.5, 0, 2, -3, 0.5], [0, 2, 0, 3, 1], [0, 0, 0, 1, 2], [2, 3, -1, 0.5, 0]])
for axis in 0, -1:
    for name in "prod", "cumulative_prod":
        add(name, partial(getattr(tw, name), axis=axis), _ZEROS)
        add(name, partial(getattr(tw, name), axis=axis), _ZEROS * (1 - 2j))
    for name in "cumulative_sum", "cumulative_prod":
        both(name, partial(getattr(tw, name), axis=axis, include_initial=axis == 0), (3, 5))
    reals("sort", partial(tw.sort, axis=axis, descending=axis == 0), (3, 4))
    reals("top_k", lambda x, axis=axis: tw.top_k(x, 2, axis, largest=axis == 0), (3, 4))
reals("unique_all", lambda x: (tw.unique_values(x), tw.unique_all(tw.concat([x, x[:1]])).values), (2, 3))

# Linear algebra
for shapes in [
    [(3,), (3,)],
    [(2, 3), (3,)],
    [(3,), (2, 3, 4)],
    [(2, 4, 3), (3,)],
    [(2, 4, 3), (3, 2)],
    [(2, 1, 4, 3), (3, 3, 2)],
    [(2, 2, 0), (0, 3)],
]:
    both("matmul", tw.matmul, *shapes)
for equation, *shapes in [
    ("ij,jk->ik", (2, 3), (3, 4)),
    ("...ij,...jk", (2, 1, 2, 3), (3, 3, 2)),
    ("ii", (3, 3)),
    ("iji->ij", (3, 2, 3)),
    ("ij->", (2, 3)),
    ("ij,k->i", (2, 3), (4,)),
    ("ij,ij->i", (2, 1), (2, 3)),
    ("ii,i->", (1, 1), (3,)),
    ("i,ij,j", (2,), (2, 3), (3,)),
    (",i", (), (3,)),
]:
    both("einsum", partial(tw.einsum, equation), *shapes)
for shape in (1, 1), (3, 3), (2, 3, 3):
    for name in "inv", "det", "slogdet":
        both(name, getattr(linalg, name), shape)
    both("cofactor", partial(apply, "cofactor"), shape)
    both("cholesky", lambda x: [linalg.cholesky(positive_definite(x), upper=up) for up in (False, True)], shape)
    both("eigh", lambda x: projectors(linalg.eigh(hermitian(x))), shape)
    both("eigvalsh", lambda x: linalg.eigvalsh(hermitian(x)), shape)
    both("eig", eig_in_order, shape)
    both("eigvals", lambda x: tw.sum(tw.sin(linalg.eigvals(x)), -1), shape)
for shapes in [(3, 3), (3,)], [(2, 3, 3), (3,)], [(3, 3), (2, 3, 2)], [(2, 1, 3, 3), (2, 3, 1)]:
    both("solve", linalg.solve, *shapes)
for shape in (3, 3), (2, 4, 2), (2, 2, 4):
    both("qr", linalg.qr, shape)
    both("qr", complete_qr, shape)
    both("qr", lambda x: linalg.qr(x).R, shape)
    both("qr", lambda x: linalg.qr(x).Q, shape)
    both("svd", partial(svd_parts, full=False), shape)
    both("svd", partial(svd_parts, full=True), shape)
    both("svdvals", linalg.svdvals, shape)
    both("pinv", linalg.pinv, shape)
both("pinv", lambda x, y: linalg.pinv(x @ y, rtol=1e-9), (4, 2), (2, 3))

# Fourier transforms
for (s, axes), norm in zip(
    [(None, None), ((3,), (1,)), ((8,), (0,)), ((7, 2), (-1, 0)), ((2, 9), None), ((1,), (1,))],
    itertools.cycle(["backward", "ortho", "forward", "ortho"]),
):
    for name in "fftn", "ifftn", "irfftn":
        both(name, partial(getattr(fft, name), s=s, axes=axes, norm=norm), (4, 5))
    reals("rfftn", partial(fft.rfftn, s=s, axes=axes, norm=norm), (4, 5))

# Neural networks
for name, axis in itertools.product(("softmax", "log_softmax"), (0, -1)):
    reals(name, partial(getattr(nn, name), axis=axis), (3, 4))
reals("layer_norm", nn.layer_norm, (2, 4))
reals("layer_norm", nn.layer_norm, (2, 3, 4), (4,), (4,))
reals("layer_norm", nn.layer_norm, (2, 3, 4), (3, 4))
reals("layer_norm", lambda x, bias: nn.layer_norm(x, None, bias, eps=0.1), (2, 3, 4), (3, 4))
reals("normalize", lambda x, weight, bias: nn.batch_norm(x, None, None, weight, bias, True), (3, 2, 2), (2,), (2,))
reals("normalize", lambda x, weight, bias: nn.group_norm(x, 2, weight, bias), (2, 4, 2), (4,), (4,))
reals("normalize", lambda x, weight: nn.rms_norm(x, (2, 3), weight, 0.1), (2, 2, 3), (2, 3))
for centred in False, True:
    attrs = {"axis": (0, 2), "eps": 0.1, "centred": centred}
    reals("normalize", lambda *xs, attrs=attrs: tuple(dispatch("normalize", xs, attrs)), (2, 3, 2), (2,), (3, 1))
    inputs = real(2, 3, 2), real(2, 3, 2), real(1, 3, 1), real(1, 3, 1, low=0.5)
    add("normalize_gradient", lambda *xs, attrs=attrs: tuple(dispatch("normalize_gradient", xs, attrs)), *inputs)
both("embedding", partial(nn.embedding, [[0, 2], [2, 2]]), (4, 3))
reals("embedding_backward", partial(apply, "embedding_backward", np.array([[0, 2], [2, 2]]), rows=4), (2, 2, 3))
for reduction in "mean", "sum", "none":
    reals("cross_entropy", partial(nn.cross_entropy, labels=[[0, -100], [2, 2]], reduction=reduction), (2, 2, 3))
reals("cross_entropy", partial(nn.cross_entropy, labels=1), (3,))
reals("cross_entropy", partial(nn.cross_entropy, labels=[0, 2], axis=0), (3, 2))
for shape in (3,), (4, 3), (2, 4, 3):
    both("linear", nn.linear, shape, (2, 3))
    reals("linear", nn.linear, shape, (2, 3), (2,))
reals("dropout", seeded(partial(nn.dropout, p=0.4)), (4, 5))


def with_backward(name, fn, *shapes):
    """A sample of an op, and one of its gradient op."""

    def gradients(*inputs):
        return tw.grad(tw.sin(fn(*inputs)), list(inputs), create_graph=True)

    reals(name, fn, *shapes)
    reals(f"{'convolution' if name == 'conv2d' else name}_backward", gradients, *shapes)


_attend = nn.scaled_dot_product_attention
with_backward("attention", _attend, (2, 2, 3, 4), (2, 5, 4), (5, 2), (3, 5))
with_backward("attention", partial(_attend, is_causal=True, scale=0.3), (2, 3, 4), (2, 5, 4), (2, 5, 2))
with_backward("attention", partial(_attend, attn_mask=_MASK & [[True], [False], [True]]), (3, 2), (4, 2), (4, 2))
with_backward("attention", partial(_attend, enable_gqa=True), (4, 3, 2), (2, 3, 2), (2, 3, 2))
with_backward("attention", seeded(partial(_attend, dropout_p=0.3, is_causal=True)), (3, 2), (4, 2), (2, 4, 3), (4,))
reals("attention", partial(apply, "attention", scale=0.3), (3, 2), (4, 2), (4, 2))
_BOTH_RESULTS = {"scale": 0.3, "enable_gqa": True, "return_logsumexp": True}
reals("attention", lambda *xs: dispatch("attention", xs, _BOTH_RESULTS), (4, 3, 2), (2, 3, 2), (2, 2, 3, 2), (3,))
reals("attention_weights", partial(apply, "attention_weights", scale=0.3, is_causal=True), (2, 3, 4), (5, 4), (3, 5))
both("convolution", partial(nn.conv1d, stride=2, padding=1, groups=2), (2, 4, 5), (2, 2, 3), (2,))
with_backward("convolution", partial(nn.conv3d, padding="same"), (2, 3, 3, 4), (2, 2, 1, 2, 3), (2,))
with_backward("convolution", partial(nn.conv_transpose2d, stride=2, output_padding=(1, 0)), (2, 2, 3, 2), (2, 3, 2, 2))
with_backward("interpolate", partial(nn.interpolate, scale_factor=1.5), (2, 2, 5))
with_backward("interpolate", partial(nn.interpolate, size=(2, 7), mode="bicubic", antialias=True), (1, 2, 5, 4))
with_backward("interpolate", partial(nn.adaptive_avg_pool2d, output_size=(3, None)), (2, 5, 4))
reals("max_pool2d", partial(apply, "max_pool2d", kernel_size=(2,)), (1, 2, 4, 5))
for layout, shape in ("NCHW", (2, 4, 5, 6)), ("NHWC", (2, 5, 6, 4)):
    for options in {}, {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}:
        with_backward(
            "conv2d",
            lambda x, w, b, layout=layout, options=options: nn.conv2d(x, w, **options, layout=layout, bias=b),
            shape,
            (6, 4 // options.get("groups", 1), 2, 3),
            (6,),
        )
    for name in "max_pool2d", "avg_pool2d":
        for window in {"kernel_size": 2}, {"kernel_size": (3, 2), "stride": (2, 1), "padding": 1}:
            with_backward(name, partial(getattr(nn, name), **window, layout=layout), shape)
reals("conv2d", lambda x, w: nn.max_pool2d(nn.conv2d(x.to_layout("NHWC"), w), 2), (1, 2, 5, 5), (3, 2, 2, 2))
reals("conv2d", nn.conv2d, (0, 2, 3, 3), (3, 2, 2, 2))
_WINDOW = {"kernel_size": (2, 2), "stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
reals("unfold", partial(apply, "unfold", **_WINDOW), (2, 2, 4, 5))
reals("fold", partial(apply, "fold", size=(4, 5), **_WINDOW), (2, 2, 4, 3, 3))

# Functions that are composed on the client
composed = partial(both, table=COMPOSED)
composed("tensordot", partial(tw.tensordot, axes=((0, -1), (1, 0))), (2, 3, 4), (4, 2, 2))
composed("tensordot", partial(tw.tensordot, axes=0), (2,), (3,))
composed("dot", tw.dot, (2, 3), (2, 3, 2))
composed("vecdot", tw.vecdot, (2, 1, 3), (4, 3))
composed("vecdot", tw.vecdot, (2, 3), (3,))
composed("vecdot", partial(tw.vecdot, axis=-2), (3, 2), (3, 1))
composed("cross", linalg.cross, (2, 3), (3,))
composed("outer", linalg.outer, (2,), (3,))
composed("trace", partial(linalg.trace, offset=1), (2, 3, 4))
for order in "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf:
    composed("matrix_norm", partial(linalg.matrix_norm, ord=order, keepdims=order == 1), (2, 3, 4))
composed("norm", partial(linalg.norm, ord=1, axis=(2, 0), keepdims=True), (2, 3, 4))
for power in -2, 0, 1, 5:
    composed("matrix_power", lambda x, power=power: linalg.matrix_power(x / 2, power), (2, 3, 3))
for n, norm in (None, "backward"), (5, "ortho"), (10, "forward"):
    for name in "fft", "ifft", "irfft", "hfft":
        composed(name, partial(getattr(fft, name), n=n, axis=0, norm=norm), (4, 2))
    for name in "rfft", "ihfft":
        reals(name, partial(getattr(fft, name), n=n, norm=norm), (2, 6), table=COMPOSED)
composed("fftshift", lambda x: (fft.fftshift(x), fft.ifftshift(x, 1)), (2, 5))
composed("diff", lambda x, first: tw.diff(x, n=2, prepend=first), (2, 4), ())
composed("views", lambda x: (tw.flip(x), tw.squeeze(x, 1), tw.expand_dims(x, -1), *tw.unstack(x, axis=2)), (2, 1, 3))
composed("moveaxis", lambda x: (tw.moveaxis(x, 0, -1), tw.swapaxes(x, 0, 1), x.mT), (2, 3, 4))
for name in "normal", "uniform":
    reals(name, seeded(partial(getattr(tw.random, name), (2, 3))), (3,), (), table=COMPOSED)
composed("meshgrid", tw.meshgrid, (2,), (3,))
composed("broadcast_arrays", tw.broadcast_arrays, (2, 1), (3,))
composed("asarray", lambda x, y: tw.asarray([[x, y], [y, x]]), (), ())

# What tensorwire.numpy stands on
reals("select_ranks", lambda x: select_ranks(x, (2, 0, 2), 1), (2, 4, 3))
reals("bincount", lambda w: count_integers(tw.asarray([3, 0, 3, 1]), 5, w), (4,))
reals("histogram", lambda w: count_between(tw.asarray([-1, 0, 1.5, 2, 3]), tw.arange(3), w), (5,))
reals("refuse_if", lambda x: refuse_if(x, x > 9, "too large"), (3,))
for mode, shapes in itertools.product(("full", "valid"), [((5,), (2,)), ((2,), (5,)), ((3,), (3,))]):
    both("convolve", partial(convolve, mode=mode), *shapes)
both("lstsq", lambda a, b: least_squares(a, b, 1e-12)[:2], (4, 2), (4, 3), table=COMPOSED)
