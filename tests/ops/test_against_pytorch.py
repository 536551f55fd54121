"""Seeded calls of tw.nn beside local PyTorch: values, gradients, and the gradients of those."""

import functools
import os

import numpy as np
import pytest
import torch
from torch.nn import functional

import tensorwire as tw
from gradients.finite_differences import leaves
from ops import torch_nn
from ops.drawing import Draw
from tensorwire import nn

SEEDS = range(int(os.environ.get("NN_SEEDS", "24")))  # raise it for a longer search
TOLERANCE = {"float32": 2e-4, "float64": 1e-9}
pytestmark = [pytest.mark.usefixtures("connected"), pytest.mark.filterwarnings("ignore:Using padding='same'")]
seeded = pytest.mark.parametrize("seed", SEEDS)


def derivatives(fn, inputs, noise, grad, constant):
    """The result, the gradients of a loss that is not linear in it, and the gradients of a sum over those."""
    out = fn(*inputs)
    first = grad((out * out * constant(noise(out))).sum(), inputs, create_graph=True)
    return [out, *first, *grad(sum((g * constant(noise(g))).sum() for g in first), inputs)]


def compare(ours, theirs, arrays, seed):
    dtype = ("float32", "float64")[seed % 2]
    arrays = [x.astype(dtype) for x in arrays]

    def noise(like):
        return np.random.default_rng(seed).normal(size=tuple(like.shape)).astype(dtype)

    found = tw.to_numpy(derivatives(ours, leaves(arrays), noise, tw.grad, tw.asarray))
    local = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = [x.detach().numpy() for x in derivatives(theirs, local, noise, torch.autograd.grad, torch.tensor)]
    for n, (one, other) in enumerate(zip([*found, ours(*arrays).numpy()], [*expected, expected[0]], strict=True)):
        margin = TOLERANCE[dtype] * max(1, abs(other).max(initial=0))
        np.testing.assert_allclose(one, other, rtol=0, atol=margin, strict=True, err_msg=f"result {n}")


def same_call(name, arrays, seed, **options):
    compare(*(functools.partial(getattr(module, name), **options) for module in (nn, functional)), arrays, seed)


def normal(d, *shape):
    return d.rng.normal(size=shape)


def sizes(d, rank, low, high):
    return d.pick(d.integer(low, high), d.integers(rank, low, high))


def batch(d):
    return d.pick((), (1,), (3,))


def channels_last(fn):
    return lambda x, *more: fn(tw.asarray(x).to_layout("NHWC"), *more).to_layout("NCHW")


@seeded
@pytest.mark.parametrize("rank", [1, 3])
def test_conv1d_and_conv3d(rank, seed):
    d = Draw(seed)
    (groups, inputs, outputs), padding = d.integers(3, 1, 3), d.pick("same", "valid", sizes(d, rank, 0, 3))
    x = normal(d, *batch(d), groups * inputs, *d.integers(rank, 7, 9))
    arrays = [x, normal(d, groups * outputs, inputs, *d.integers(rank, 1, 4)), normal(d, groups * outputs)]
    options = {"stride": 1 if padding == "same" else sizes(d, rank, 1, 3), "dilation": sizes(d, rank, 1, 2)}
    same_call(f"conv{rank}d", arrays[: d.integer(2, 3)], seed, padding=padding, groups=groups, **options)


@seeded
def test_conv2d(seed):
    d = Draw(seed)
    groups, inputs, outputs = d.integers(3, 1, 4)
    x = normal(d, d.integer(1, 3), groups * inputs, *d.integers(2, 7, 12))
    arrays = [x, normal(d, groups * outputs, inputs, *d.integers(2, 1, 4)), normal(d, groups * outputs)]
    options = {"stride": sizes(d, 2, 1, 3), "padding": sizes(d, 2, 0, 3), "dilation": sizes(d, 2, 1, 2)}

    def ours(x, weight, bias):
        return nn.conv2d(x, weight, bias=bias, groups=groups, **options)

    compare(
        d.pick(ours, channels_last(ours)), functools.partial(functional.conv2d, groups=groups, **options), arrays, seed
    )


@seeded
def test_conv_transpose2d(seed):
    d = Draw(seed)
    (groups, inputs, outputs), stride, dilation = d.integers(3, 1, 3), d.integers(2, 1, 3), d.integers(2, 1, 3)
    x = normal(d, *batch(d), groups * inputs, *d.integers(2, 5, 7))
    arrays = [x, normal(d, groups * inputs, outputs, *d.integers(2, 1, 4)), normal(d, groups * outputs)]
    options = {"stride": stride, "padding": sizes(d, 2, 0, 2), "dilation": dilation, "groups": groups}
    options["output_padding"] = tuple(d.integer(0, max(pair) - 1) for pair in zip(stride, dilation))
    ours = functools.partial(nn.conv_transpose2d, **options)

    def theirs(x, weight, bias):
        """As the gradient of a convolution, since PyTorch's second derivative fails for some output padding."""
        (top, left), (below, right) = np.broadcast_to(options["padding"], 2).tolist(), options["output_padding"]
        whole = functional.conv_transpose2d(x, weight, stride=stride, dilation=dilation, groups=groups)
        return functional.pad(whole, (-left, right - left, -top, below - top)) + bias[:, None, None]

    np.testing.assert_allclose(ours(*arrays), functional.conv_transpose2d(*map(torch.tensor, arrays), **options))
    compare(channels_last(ours) if x.ndim == 4 and d.flag() else ours, theirs, arrays, seed)


@seeded
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_pooling(name, seed):
    d = Draw(seed)
    x, window = normal(d, 2, d.pick(1, 3, 20), *d.integers(2, 4, 9)), d.integers(2, 1, 4)
    options = {"kernel_size": window, "stride": d.pick(None, sizes(d, 2, 1, 3))}
    options["padding"] = tuple(d.integer(0, n // 2) for n in window)
    ours, theirs = (functools.partial(getattr(module, name), **options) for module in (nn, functional))
    compare(d.pick(ours, channels_last(ours)), theirs, [x.round() if d.flag() else x], seed)


@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("values", [[-np.inf], [-np.inf, 0], [-np.inf, np.inf, np.nan, 1, 1]], ids=str)
def test_max_pooling_chooses_alike_among_infinities_nans_and_ties(values, layout, channels):
    x = np.random.default_rng(0).choice(values, (2, channels, 6, 7)).astype("float32")
    (ours,), theirs = leaves([x]), torch.tensor(x, requires_grad=True)
    out, expected = (
        nn.max_pool2d(ours.to_layout(layout), 3, 2, 1).to_layout("NCHW"),
        functional.max_pool2d(theirs, 3, 2, 1),
    )
    g = np.arange(1, out.size + 1, dtype="float32").reshape(out.shape)
    np.testing.assert_array_equal(out.numpy(), expected.detach())
    np.testing.assert_array_equal(tw.grad(out, ours, g)[0], torch.autograd.grad(expected, theirs, torch.tensor(g))[0])


@seeded
def test_adaptive_avg_pool2d(seed):
    d = Draw(seed)
    x = normal(d, *batch(d), 3, *d.integers(2, 1, 11))
    size = d.pick(1, sizes(d, 2, 1, 13), (None, d.integer(1, 5)), [d.integer(1, 5), None])
    ours, theirs = (functools.partial(module.adaptive_avg_pool2d, output_size=size) for module in (nn, functional))
    compare(channels_last(ours) if x.ndim == 4 and d.flag() else ours, theirs, [x], seed)


def as_linear_map(fn, shape):
    """`fn` as its matrix, since with some factors PyTorch's gradient is not that of its own result."""

    def apply(x):
        basis = torch.eye(int(np.prod(shape)), dtype=x.dtype).reshape(-1, 1, *shape)
        return torch.tensordot(x.flatten(2), fn(basis)[:, 0], 1)

    return apply


@seeded
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic"])
def test_interpolate(mode, seed):
    d = Draw([seed, len(mode)])
    rank = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode, d.integer(1, 3))
    x, factors = normal(d, 2, 2, *d.integers(rank, 3, 9)), (0.4, 0.5, 1, 1.1, 1.5, 2, 2.1, 3, 4)
    factor = d.pick(d.pick(*factors), tuple(float(d.pick(*factors)) for _ in range(rank)))
    options = d.pick({"size": sizes(d, rank, 1, 14)}, {"scale_factor": factor, "recompute_scale_factor": d.flag()})
    if "linear" in mode or mode == "bicubic":
        options |= {"align_corners": d.pick(None, False, True), "antialias": rank == 2 and d.flag()}
        if nn.interpolate(x, mode=mode, **options).shape[-1] == 1:  # PyTorch then repeats the first row
            options["antialias"] = False
    ours, theirs = (functools.partial(module.interpolate, mode=mode, **options) for module in (nn, functional))
    ours = channels_last(ours) if rank == 2 and d.flag() else ours
    compare(ours, as_linear_map(theirs, x.shape[2:]), [x], seed)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_to_one_column_is_that_to_one_row_transposed(mode):
    x = normal(Draw(0), 2, 2, 5, 4)
    expected = functional.interpolate(torch.tensor(x).mT, (1, 3), mode=mode, antialias=True).mT
    np.testing.assert_allclose(nn.interpolate(x, (3, 1), mode=mode, antialias=True), expected)


@pytest.mark.parametrize(("seed", "dtype"), [(0, "int64"), (1, "uint8"), (2, "int16"), (3, "uint64")])
def test_a_large_embedding(seed, dtype):
    d = Draw(seed)
    ids = d.rng.integers(0, 90, (40, 100))
    ours, theirs = (
        functools.partial(nn.embedding, ids.astype(dtype)),
        functools.partial(functional.embedding, torch.tensor(ids)),
    )
    compare(ours, theirs, [normal(d, 100, 70)], seed)


def attention_call(d, rows, columns):
    outer, (depth, value_depth), options = d.shape(0, 2), d.integers(2, 1, 9), {"is_causal": d.flag()}
    if d.flag():
        shared, options["enable_gqa"] = d.integer(1, 2), True
        heads = shared * d.integer(1, 3)
        batches = [(*d.broadcastable(outer), n) for n in (heads, shared, d.pick(shared, shared, 1))]
        weights = (*np.broadcast_shapes(batches[0][:-1], batches[1][:-1]), heads, rows, columns)
    else:
        batches = [d.broadcastable((*outer, 2)) for _ in range(3)]
        weights = (*np.broadcast_shapes(*batches[:2]), rows, columns)
    ends = (rows, depth), (columns, depth), (columns, d.pick(depth, value_depth))
    arrays, kind = (
        [normal(d, *first, *last) for first, last in zip(batches, ends)],
        d.pick(None, "bool", "fixed", "learnt"),
    )
    allowed = np.asarray(d.rng.random(d.broadcastable(weights)) < 0.7)
    added = np.where(allowed, normal(d, *allowed.shape), -np.inf)
    options["scale"] = d.pick(0.3, 0.3, 1.0, -0.5)
    return [*arrays, added] if kind == "learnt" else arrays, {"bool": allowed, "fixed": added}.get(kind), options


def compare_attention(arrays, mask, options, seed):
    def theirs(query, key, value, learnt=None):
        fixed = None if mask is None else torch.tensor(mask, dtype=None if mask.dtype == bool else query.dtype)
        return torch_nn.attend(torch, query, key, value, fixed if learnt is None else learnt, **options)[0]

    def ours(query, key, value, learnt=None):
        return nn.scaled_dot_product_attention(query, key, value, mask if learnt is None else learnt, **options)

    compare(ours, theirs, arrays, seed)


@pytest.mark.parametrize("seed", range(4 * len(SEEDS)))
def test_attention(seed):
    d = Draw(seed)
    compare_attention(*attention_call(d, *d.integers(2, 1, 7)), seed)


@pytest.mark.parametrize("seed", range(len(SEEDS) // 2))
def test_attention_of_several_blocks(seed):
    d = Draw(seed)
    compare_attention(*attention_call(d, *d.pick((700, 530), (530, 700), (300, 290))), seed)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("low", [-1e9, float(np.finfo("float32").min)])
def test_a_row_that_a_float_mask_lowers_as_a_whole_has_the_right_gradient(low, is_causal):
    d, mask = Draw(0), np.zeros((2, 1, 6, 6), "float32")
    mask[0, :, :2], mask[0, :, :, :2] = low, low
    arrays = [normal(d, 2, heads, 6, 4) for heads in (4, 2, 2)]
    compare_attention(arrays, mask, {"scale": 0.5, "is_causal": is_causal, "enable_gqa": True}, seed=0)


@pytest.mark.parametrize("poisoned", range(3))
def test_attention_passes_a_nan_on(poisoned):
    arrays = [normal(Draw(n), 1, 2, 40, 8).astype("float32") for n in range(3)]
    arrays[poisoned][0, 1, 3, 2] = np.nan
    expected = torch_nn.attention(*arrays, scale=0.5)
    np.testing.assert_allclose(nn.scaled_dot_product_attention(*arrays, scale=0.5), expected, atol=1e-5)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(3, 3), (3, 40), (15, 15), (16, 16), (17, 17), (40, 7), (3, 515)])
def test_a_query_with_a_nan_gives_nans_however_few_the_keys(rows, columns, is_causal):
    query, key = np.ones((1, 4, rows, 8), "float32"), np.ones((1, 2, columns, 8), "float32")
    query[0, 3, [0, -1], 2] = np.nan
    out = nn.scaled_dot_product_attention(query, key, key, is_causal=is_causal, enable_gqa=True)
    np.testing.assert_allclose(out, np.broadcast_to(query[..., 2:3], query.shape), rtol=1e-5)
