"""Zeros, ties, infinities and padding, against PyTorch and known values."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import tensorwire as tw
from gradients.finite_differences import check, leaves
from servers import serve
from tensorwire import linalg, nn


@pytest.fixture(scope="module", autouse=True, params=["default", "plain"])
def connected(request, server, place):
    if request.param == "default":
        with tw.connect(server.url):
            yield
    else:
        with serve("--kernels", "plain", places=str(place)) as plain, tw.connect(plain.url):
            yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def gradient(fn, x):
    (leaf,) = leaves([np.asarray(x)])
    return tw.grad(fn(leaf), leaf)[0].numpy()


def assert_as_pytorch(rng, ours, theirs, *arrays):
    """The first gradients, and the gradient of their product with a direction for the result's weights."""
    inputs, twins = leaves(arrays), [torch.tensor(x, requires_grad=True) for x in arrays]
    out, directions = ours(*inputs), [rng.normal(size=x.shape) for x in arrays]
    weights = rng.normal(size=out.shape)
    (g,), twin_g = leaves([weights]), torch.tensor(weights, requires_grad=True)
    found = tw.grad(out, inputs, [g], create_graph=True)
    expected = torch.autograd.grad(theirs(*twins), twins, twin_g, create_graph=True)
    found += tw.grad(found, [g], directions)
    expected += torch.autograd.grad(expected, twin_g, list(map(torch.tensor, directions)))
    for one, other in zip(tw.to_numpy(found), expected, strict=True):
        np.testing.assert_allclose(one, other.detach().numpy(), atol=1e-10)


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 1, 1), (3, 2, 1), (3, 1, 1), (5, 2, 2)])
@pytest.mark.parametrize("values", [[-np.inf], [-np.inf, -1], [-np.inf, np.nan, 0, 1], [0], [-2, -1]], ids=str)
def test_max_pooling_gives_nothing_to_the_padding(rng, values, size, stride, padding):
    def channels_last(x):
        pooled = nn.max_pool2d(tw.permute_dims(x, (0, 2, 3, 1)), size, stride, padding, "NHWC")
        return tw.permute_dims(pooled, (0, 3, 1, 2))

    x = rng.choice(np.array(values, float), (2, 2, 5, 6))
    for ours in channels_last, lambda x: nn.max_pool2d(x, size, stride, padding):
        assert_as_pytorch(rng, ours, lambda x: functional.max_pool2d(x, size, stride, padding), x)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_windows_that_are_mostly_padding(rng, size):
    x = rng.normal(size=(1, 2, 3, 2))
    for pool in nn.max_pool2d, nn.avg_pool2d:
        check(lambda x, pool=pool: pool(x, size, 2, size - 1), [x - 9])
    lowest = np.full(x.shape, -np.inf)
    windows = nn.max_pool2d(lowest, size, 1, size - 1).size
    assert gradient(lambda x: nn.max_pool2d(x, size, 1, size - 1), lowest).sum() == windows


@pytest.mark.parametrize(("stride", "padding", "dilation"), list(itertools.product([1, 3], [1, 4], [1, 2])))
def test_a_convolution_that_reaches_into_its_padding(rng, stride, padding, dilation):
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    x, weight = rng.normal(size=(2, 2, 3, 4)), rng.normal(size=(3, 2, 3, 2))
    assert_as_pytorch(
        rng, lambda x, w: nn.conv2d(x, w, **geometry), lambda x, w: functional.conv2d(x, w, **geometry), x, weight
    )


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3)])
def test_padding_that_is_wider_than_the_tensor(rng, mode, shape):
    check(lambda x: tw.pad(x, [(5, 0), (4, 7)], mode), [rng.normal(size=shape)])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("is_float", [False, True])
def test_a_fully_masked_row_of_attention_adds_nothing(rng, is_float, is_causal):
    allowed = rng.random((4, 4)) < 0.7
    allowed[0, 0], allowed[2] = False, False
    mask = np.where(allowed, rng.normal(size=(4, 4)), -np.inf) if is_float else allowed
    arrays = list(rng.normal(size=(3, 2, 4, 3)))
    check(lambda *qkv: nn.scaled_dot_product_attention(*qkv, mask, is_causal=is_causal), arrays)
    if is_float:
        check(lambda mask: nn.scaled_dot_product_attention(*arrays, mask, is_causal=is_causal), [mask])


@pytest.mark.parametrize("fn", [tw.prod, tw.cumulative_prod])
def test_products_with_zeros(rng, fn):
    x = rng.normal(size=(16, 4)) * list(itertools.product([0, 1], repeat=4))
    check(lambda x: fn(x, axis=1), [x], order=3)


@pytest.mark.parametrize("power", [0, 1, 2, 3])
def test_whole_powers_of_zero(power):
    check(lambda x: (x**power, x ** tw.full(1, float(power))), [np.zeros(1)], order=3)


def test_zero_to_a_power():
    check(lambda y: (0.0**y, tw.zeros(1) ** y), [np.array([0.5, 1, 3])])


@pytest.mark.parametrize(
    "fn",
    [tw.std, linalg.vector_norm, lambda x: linalg.vector_norm(x, ord=3), lambda x: tw.hypot(x[0], x[1]), abs],
)
def test_the_square_of_a_length_is_flat_at_zero(fn):
    assert not gradient(lambda x: fn(x) ** 2, np.zeros(3)).any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [3, 7, 100])
def test_std_of_equal_elements_whose_mean_is_rounded(rng, size, dtype):
    x = np.repeat(rng.normal(size=(50, 1)), size, 1).astype(dtype)
    np.testing.assert_allclose(gradient(lambda x: tw.std(x, 1), x), 0, atol=1e-6)


@pytest.mark.parametrize("order", [-1, -2, -0.5])
def test_a_zero_makes_a_norm_of_negative_order_flat_in_the_other_elements(order):
    assert gradient(lambda x: linalg.vector_norm(x, ord=order), [0.0, 2, -3]).tolist() == [0, 0, 0]


@pytest.mark.parametrize("order", [np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_the_extreme_magnitude_is_always_found(rng, order, dtype):
    x = (rng.normal(size=(5000, 4)) + 1j * rng.normal(size=(5000, 4))).astype(dtype)
    found = gradient(lambda x: linalg.vector_norm(x, axis=1, ord=order), x)
    np.testing.assert_allclose(abs(found).sum(1), 1, rtol=1e-5)


@pytest.mark.parametrize("order", [1, 2, np.inf, "fro", "nuc"])
@pytest.mark.parametrize("x", [np.zeros((3, 3)), np.eye(3), np.ones((3, 3))], ids=["zeros", "eye", "ones"])
def test_a_matrix_norm_gives_a_subgradient_at_a_kink(rng, x, order):
    found, others = gradient(lambda x: linalg.matrix_norm(x, ord=order), x), x + rng.normal(size=(200, 3, 3)) / 100
    rise = np.linalg.matrix_norm(others, ord=order) - np.linalg.matrix_norm(x, ord=order)
    assert (rise >= (found * (others - x)).sum((1, 2)) - 1e-12).all()
