"""The CPU's generated matrix product. It is right on any processor, though only some choose it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire_server.backends.cpu.buffers import Buffers
from tensorwire_server.backends.cpu.products import few_rows_kernel, product_kernel
from tensorwire_server.backends.cpu.vector_product import vector_kernel
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.places import CPU
from tensorwire_shared.specs import spec_of

LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: np.repeat(x, 3, axis=-1)[..., ::3],
    lambda x: np.repeat(x.T, 2, axis=-1)[..., ::2].T,
]


def kernel_for(name, *arrays, lowered=product_kernel):
    call, specs = Call(name, {}), tuple(spec_of(x.shape, dtypes.as_dtype(x.dtype), CPU) for x in arrays)
    return lowered(Buffers(), call, specs, call.infer(specs))


@pytest.mark.parametrize(
    ("rows", "terms", "columns"),
    [((6,), 4096, 64), ((7,), 515, 127), ((265,), 8, 128), ((531,), 9, 100), ((3, 2, 17), 257, 193), ((97,), 61, 1000)],
)
def test_it_is_accurate_and_its_bits_do_not_depend_on_strides(rows, terms, columns):
    draw = np.random.default_rng(0)
    x, weight, bias = (draw.standard_normal(s, "float32") for s in ((*rows, terms), (columns, terms), columns))
    exact, bound = x.astype(float) @ weight.T, 4e-7 * (abs(x) @ abs(weight.T) + abs(bias))
    matmul, linear = kernel_for("matmul", x, weight.T).fn, kernel_for("linear", x, weight, bias).fn
    plain, shifted = matmul(x, weight.T), linear(x, weight, bias)
    assert (abs(plain - exact) <= bound).all() and (abs(shifted - exact - bias) <= bound).all()
    for first in LAYOUTS:
        for second in LAYOUTS:
            np.testing.assert_array_equal(matmul(first(x), second(weight.T)), plain)
            np.testing.assert_array_equal(linear(first(x), second(weight), second(bias)), shifted)


@pytest.mark.parametrize(("rows", "terms", "columns"), [((16,), 384, 97), ((2, 13), 515, 301), ((96,), 9, 1000)])
def test_few_rows_by_a_large_weight(rows, terms, columns):
    draw = np.random.default_rng(0)
    x, weight, bias = (draw.standard_normal(s, "float32") for s in ((*rows, terms), (columns, terms), columns))
    exact, bound = x.astype(float) @ weight.T, 4e-7 * (abs(x) @ abs(weight.T) + abs(bias))
    linear = kernel_for("linear", x, weight, bias, lowered=few_rows_kernel).fn
    shifted = linear(x, weight, bias)
    assert (abs(linear(x, weight) - exact) <= bound).all() and (abs(shifted - exact - bias) <= bound).all()
    for first in LAYOUTS:
        for second in LAYOUTS:
            np.testing.assert_array_equal(linear(first(x), second(weight), second(bias)), shifted)


def test_broadcasts_and_values_that_are_not_finite():
    x, weight = np.zeros((50, 70), "float32"), np.broadcast_to(np.float32(2), (70, 100))
    x[3, 69], x[49, 0], x[20] = np.inf, np.nan, 1
    np.testing.assert_array_equal(kernel_for("matmul", x, weight).fn(x, weight), np.tile(2 * x.sum(1)[:, None], 100))


@pytest.mark.parametrize(
    "shapes", [((5, 900), (900, 64)), ((900, 7), (7, 64)), ((900, 64), (64, 63)), ((2, 64, 64), (2, 64, 64))]
)
def test_it_leaves_what_its_tiles_do_not_fit(shapes):
    assert kernel_for("matmul", *(np.zeros(shape, "float32") for shape in shapes)) is None


def test_a_helper_that_finds_no_task_touches_no_array():
    """Its block names arrays at address 0, which stand for those that have been freed."""
    late = (
        "from tensorwire_server.backends.cpu import products; products._code(products._NARROW).run(products._Block())"
    )
    assert subprocess.run([sys.executable, "-c", late]).returncode == 0


@pytest.mark.parametrize(("terms", "columns"), [(64, 1024), (577, 191), (8200, 8), (16383, 13), (79, 4099)])
def test_a_vector_by_a_matrix(terms, columns):
    draw = np.random.default_rng(0)
    x, weight, bias = (draw.standard_normal(s, "float32") for s in ((1, 1, terms), (columns, terms), columns))
    exact, bound = x.astype(float) @ weight.T, 4e-7 * (abs(x) @ abs(weight.T) + abs(bias))
    linear = kernel_for("linear", x, weight, bias, lowered=vector_kernel).fn
    matmul = kernel_for("matmul", x, weight.T, lowered=vector_kernel).fn
    padded = np.pad(weight, ((0, 0), (3, 5)), constant_values=np.nan)[:, 3:-5]
    for first in LAYOUTS:
        for matrix in padded, weight[::-1].copy()[::-1], *(layout(weight) for layout in LAYOUTS):
            assert (abs(linear(first(x), matrix, first(bias)) - exact - bias) <= bound).all()
            assert (abs(matmul(first(x), matrix.T) - exact) <= bound).all()


def test_vectors_of_several_sessions_at_once_get_their_own_bits():
    draw = np.random.default_rng(0)
    weight, vectors = draw.standard_normal((1031, 300), "float32"), draw.standard_normal((40, 300), "float32")
    linear = kernel_for("linear", vectors[0], weight, lowered=vector_kernel).fn
    alone = [linear(x, weight) for x in vectors]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda x: linear(x, weight), np.tile(vectors, (50, 1))))
    np.testing.assert_array_equal(together, alone * 50)


@pytest.mark.parametrize("shapes", [((2, 512), (512, 512)), ((512,), (2, 512, 512)), ((512, 512), (512,))])
def test_the_vector_kernel_leaves_other_products(shapes):
    assert kernel_for("matmul", *(np.zeros(shape, "float32") for shape in shapes), lowered=vector_kernel) is None
