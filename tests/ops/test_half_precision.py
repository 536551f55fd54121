"""float16 and bfloat16 accumulate in float32 and round once. Adding in 16 bits would stall or overflow in each case."""

import numpy as np
import pytest

import tensorwire as tw
from gradients.finite_differences import leaves
from tensorwire import linalg, nn

N = 4096  # past 2048 and 256, where adding 1 no longer changes a float16 and a bfloat16
pytestmark = [
    pytest.mark.usefixtures("connected"),
    pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16], ids=str),
]
ZEROS = np.zeros(N, int)
OF_ONES = {  # a function of N x 2 ones, and what each element of its result is
    "sum": (lambda x: tw.sum(x, 0), N),
    "sum with dtype": (lambda x: tw.sum(x.astype("float32"), 0, dtype=x.dtype), N),
    "mean": (lambda x: tw.mean(x * 512, 0), 512),
    "std": (lambda x: tw.std(tw.concat([x, -x]) * 512, 0), 512),
    "prod": (lambda x: tw.prod(tw.concat([x[:20] * 4, x[:20] / 4]), 0), 1),
    "cumulative_sum": (lambda x: tw.cumulative_sum(x, axis=0)[-1], N),
    "vector_norm": (lambda x: linalg.vector_norm(x * 512, axis=0), 512 * 64),
    "matmul": (lambda x: x.T @ x, N),
    "vecdot": (lambda x: tw.vecdot(x, x, axis=0), N),
    "tensordot": (lambda x: tw.tensordot(x, x), 2 * N),
    "einsum": (lambda x: tw.einsum("ij,ik,ij->jk", x * 512, x * 512, x / 512 / N), 512),
    "scatter_add": (lambda x: tw.scatter_add(x[:1] * 0, ZEROS, x), N),
    "selected rows": (lambda x: tw.SelectedRows(ZEROS, x, 1).to_dense(), N),
    "linear": (lambda x: nn.linear(x.T * 16, x.T, x[0] * -32768), 32768),
    "conv2d": (lambda x: nn.conv2d(x.reshape(1, 2, 64, 64), x.reshape(1, 2, 64, 64)), 2 * N),
    "avg_pool2d": (lambda x: nn.avg_pool2d(x.reshape(1, 2, 64, 64) * 512, 64), 512),
    "softmax": (lambda x: nn.softmax(x, 0), 1 / N),
    "layer_norm": (lambda x: abs(nn.layer_norm(tw.concat([x, -x]).T * 512)), 1),
    "cross_entropy": (lambda x: nn.cross_entropy(x * tw.asarray([0, 64], dtype=x.dtype), ZEROS), 64),
    "attention": (lambda x: nn.scaled_dot_product_attention(x[:1] * 512, x * 512, x), 1),
}
GRADIENTS = {  # a function of one 1 x 1 parameter and N ones, which uses the parameter N times
    "broadcast": lambda w, x: x * w,
    "matmul": lambda w, x: x @ w,
    "bias": lambda w, x: nn.linear(x, w.detach(), w[0]),
    "embedding": lambda w, x: nn.embedding(ZEROS, w),
    "index": lambda w, x: w[ZEROS],
    "conv2d": lambda w, x: nn.conv2d(x.reshape(N, 1, 1, 1), w[None, None]),
}


@pytest.mark.parametrize("name", OF_ONES)
@pytest.mark.parametrize("wrap", [lambda fn: fn, tw.jit], ids=["eager", "jit"])
def test_a_long_sum_is_exact(dtype, name, wrap):
    fn, expected = OF_ONES[name]
    found = wrap(fn)(tw.ones((N, 2), dtype=dtype)).numpy()
    assert found.dtype == dtype
    assert set(found.astype(float).flat) == {expected}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_that_is_a_long_sum_is_exact(dtype, name):
    (w,) = leaves([np.ones((1, 1), dtype)])
    (grad,) = tw.grad(GRADIENTS[name](w, tw.ones((N, 1), dtype=dtype)), w)
    assert (grad.dtype, grad.item()) == (dtype, N)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: linalg.cross(x, x[::-1]),
        lambda x: linalg.matrix_power(x, 5),
        lambda x: linalg.matrix_power(x, -2),
        lambda x: linalg.matrix_norm(x, ord="nuc"),
        lambda x: linalg.matrix_norm(x, ord=1),
        lambda x: tw.round(x * 1024, 2),
        lambda x: nn.scaled_dot_product_attention(x, x[::-1], x),
    ],
)
def test_a_function_of_several_ops_rounds_once(dtype, fn):
    x = tw.asarray(np.random.default_rng(0).normal(size=(8, 3, 3)) + 3 * np.eye(3), dtype=dtype)
    found, wide = tw.to_numpy([fn(x), fn(x.astype("float32"))])
    assert found.dtype == dtype
    np.testing.assert_array_equal(found.astype(float), wide.astype(dtype).astype(float))


def test_the_default_cutoff_for_singular_values_keeps_a_large_matrix_and_drops_rounding(dtype):
    eye, line = tw.eye(130, dtype=dtype), np.linspace(1, 2, 130)
    assert linalg.matrix_rank(eye).item() == tw.sum(linalg.pinv(eye)).item() == 130
    assert linalg.matrix_rank(tw.asarray(np.outer(line, line) * 1000, dtype=dtype)).item() == 1
