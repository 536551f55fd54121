"""A Python number meets a 16-bit float in float32, so results and gradients are those of float32, rounded."""

import operator

import numpy as np
import pytest

import tensorwire as tw
from gradients.finite_differences import leaves
from servers import serve
from tensorwire import linalg, nn

pytestmark = pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16], ids=str)
WRAPS = pytest.mark.parametrize("wrap", [lambda fn: fn, tw.jit], ids=["eager", "jit"])
POINTS = [0, 2**-14, 2**-7, 0.1, 0.5, 1, 3, 300, 1000, -0.1, -2]
NUMBERS = [1e-8, 0.1, 1.0003, 70000.0, 70001]  # lost, rounded or infinite in 16 bits
BINARY = "add subtract multiply divide floor_divide remainder pow maximum minimum hypot atan2 logaddexp copysign"
FUNCTIONS = {
    **{name: getattr(tw, name) for name in BINARY.split()},
    **{f"reversed {name}": lambda x, n, name=name: getattr(tw, name)(n, x) for name in BINARY.split()},
    "clip below": lambda x, n: tw.clip(x, n),
    "clip above": lambda x, n: tw.clip(x, None, n),
    "clip between": lambda x, n: tw.clip(x, x * 0, n),
    "where": lambda x, n: tw.where(x > 0.75, x, n),
    "increment": lambda x, n: tw.increment(x * 1, n),
    **{
        name: lambda x, n, name=name: getattr(operator, name)(x * 1, n)
        for name in ("iadd", "isub", "imul", "itruediv", "ipow", "imod")
    },
}
SETTINGS = {  # a function of a 4 x 4 matrix, with a number that 16 bits would lose
    "layer_norm": lambda x: nn.layer_norm(x * 2**-12, eps=2e-8),
    "rms_norm": lambda x: nn.rms_norm(x * 2**-12, 4, eps=2e-8),
    "group_norm": lambda x: nn.group_norm(x * 2**-12, 1, eps=2e-8),
    "batch_norm": lambda x: nn.batch_norm(x * 2**-12, None, None, training=True, eps=2e-8),
    "running batch_norm": lambda x: nn.batch_norm(x * 2**-12, *tw.zeros((2, 4), dtype=x.dtype), eps=2e-8),
    "attention": lambda x: nn.scaled_dot_product_attention(x * 2**-9, x * 2**-9, x, scale=70000.0),
    "var": lambda x: tw.var(x * 2**-6, correction=15.999, keepdims=True) * tw.ones_like(x),
    "std": lambda x: tw.std(x, correction=15.999, keepdims=True) * tw.ones_like(x),
    "round": lambda x: tw.round(x, 5) + x,
    "pinv": lambda x: linalg.pinv(x, rtol=1e-8),
}


@pytest.fixture(scope="module", autouse=True, params=["default", "plain"])
def connected(request, server, place):
    if request.param == "default":
        with tw.connect(server.url):
            yield
    else:
        with serve("--kernels", "plain", places=str(place)) as plain, tw.connect(plain.url):
            yield


def with_gradient(fn, x, *arguments, weight=1):
    (leaf,) = leaves([x])
    out = fn(leaf, *arguments)
    return tw.to_numpy([out, *tw.grad(out, leaf, [np.broadcast_to(weight, out.shape)])])


def assert_rounded(found, wide, units, where=True, **options):
    with np.errstate(over="ignore"):
        expected = wide.astype(found.dtype).astype(float)
    info, found = tw.finfo(found.dtype), np.where(where, found.astype(float), expected)
    np.testing.assert_allclose(found, expected, rtol=units * info.eps, **{"atol": info.tiny * info.eps, **options})


@WRAPS
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_elementwise_op_and_its_gradient(dtype, name, wrap):
    x, fn, info = np.array(POINTS).astype(dtype), wrap(FUNCTIONS[name]), tw.finfo(dtype)
    for number in NUMBERS:
        (out, grad), (wide, wide_grad) = (with_gradient(fn, each, number) for each in (x, x.astype("float32")))
        assert out.dtype == grad.dtype == dtype
        assert_rounded(out, wide, 1, err_msg=f"with {number}")
        is_in_range = (abs(wide) < info.max) & ((wide == 0) | (abs(wide) > info.tiny))  # a rule may use the result
        assert_rounded(grad, wide_grad, 3, is_in_range, err_msg=f"the gradient with {number}")


@WRAPS
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_and_its_gradient(dtype, name, wrap):
    x, weight = np.random.default_rng(0).integers(-8, 9, (2, 4, 4)) / 4
    found, wide = (with_gradient(wrap(SETTINGS[name]), x.astype(each), weight=weight) for each in (dtype, "float32"))
    for one, expected in zip(found, wide):
        assert_rounded(one, expected, 0, atol=4 * tw.finfo(dtype).eps * abs(expected).max())


def test_dropout_keeps_the_digits_of_its_probability(dtype):
    for found in with_gradient(lambda x: nn.dropout(x, 0.9999), np.ones(400_000, dtype)):
        assert set(found.astype(float)) == {0, float(dtype.type(10000))}


def test_batch_norm_keeps_the_digits_of_its_momentum(dtype):
    mean, variance = tw.zeros(1, dtype=dtype), tw.zeros(1, dtype=dtype)
    nn.batch_norm(tw.asarray([[16384], [32768]], dtype=dtype), mean, variance, training=True, momentum=1e-8)
    assert_rounded(np.concatenate(tw.to_numpy([mean, variance])), np.array([24576e-8, 2**27 * 1e-8]), 1)


@pytest.mark.parametrize(
    ("fn", "x"), [(tw.atan, 300), (tw.log10, 60000), (tw.reciprocal, 8000), (lambda x: x**-1.5, 2000)]
)
def test_a_scaled_gradient_survives_a_slope_that_is_too_small(dtype, fn, x):
    x = np.array([x]).astype(dtype)
    (_, found), (_, expected) = (with_gradient(fn, each, weight=32768) for each in (x, x.astype("float32")))
    assert_rounded(found, expected, 3)
