"""The kernels that replace CuPy's own functions, run on NumPy arrays, give NumPy's results. No GPU is involved."""

import itertools

import numpy as np
import pytest

from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_server.backends.cuda.overrides import GPU_KERNELS
from tensorwire_server.backends.reference.lowering import definition_for, lower
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.places import CPU, Layout
from tensorwire_shared.specs import WEAK_BY_KIND, spec_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INTEGERS = list(dtypes.INTEGER_RANGE)
FLOATS = [dtypes.float16, dtypes.float32, dtypes.float64]


class WithGpuKernels(CpuBackend):
    overrides = GPU_KERNELS


def run(name, *operands, **attrs):
    backend, call = WithGpuKernels(CPU), Call(name, attrs)
    inputs = tuple(
        spec_of(x.shape, x.dtype, CPU, Layout.NCHW)
        if isinstance(x, np.ndarray)
        else WEAK_BY_KIND[np.asarray(x).dtype.kind]
        for x in operands
    )
    outputs = call.infer(inputs)
    assert definition_for(backend, name, outputs[0]) is GPU_KERNELS[name]
    return lower(backend, call, inputs, outputs).fn(*operands)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def samples(dtype):
    rng = np.random.default_rng(0)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        edges = [0, 1, 2, limits.bits - 1, limits.bits, limits.bits + 1, limits.max - 1, limits.max, limits.min]
        return np.concatenate([np.array(edges, dtype), rng.integers(-70, 70, 20).astype(dtype)])
    edges = [0.0, -0.0, 1.0, -1.0, 0.1, -0.1, 3.0, 1e-30, 1e30, np.inf, -np.inf, np.nan]
    values = np.concatenate([edges, rng.normal(size=60) * 10.0 ** rng.integers(-3, 9, 60)])
    return (np.append(values, [1j, -2 + 1j]) if dtype.kind == "c" else values).astype(dtype)


def reference(name):
    """With an infinite operand, the standard's floor_divide is the plain quotient."""

    def floor_divide(x, y):
        infinite = np.isinf(np.asarray(x, np.result_type(x, y))) | np.isinf(np.asarray(y, np.result_type(x, y)))
        return np.where(infinite, np.divide(x, y), np.floor_divide(x, y))

    return floor_divide if name == "floor_divide" else np.remainder


@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_float_division(name):
    function = reference(name)
    for first, second in itertools.product(FLOATS, [*FLOATS, dtypes.int8, dtypes.int64]):
        x, y = samples(first)[:, None], samples(second)
        assert_same(run(name, x, y), function(x, y))
        assert_same(run(name, y, x), function(y, x))
    for dtype, number in itertools.product(FLOATS[1:], [0.1, -0.0, 3, -np.inf]):
        x = samples(dtype)
        assert_same(run(name, x, number), function(x, number))
        assert_same(run(name, number, x), function(number, x))
    assert_same(run(name, np.array(1.0), np.array(0.1)), np.asarray(function(1.0, 0.1)))


@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_bfloat16_division_rounds_once(name):
    x = samples(dtypes.bfloat16)
    wide = x.astype(np.float32)
    actual, expected = run(name, x[:, None], x), reference(name)(wide[:, None], wide).astype(x.dtype)
    assert actual.dtype == x.dtype
    assert_same(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [dtypes.bool_, dtypes.uint8, dtypes.int64, *FLOATS, dtypes.complex64], ids=str)
def test_logic(dtype):
    x = samples(dtype)
    assert_same(run("logical_not", x), np.logical_not(x))
    for name in "logical_and", "logical_or", "logical_xor":
        for y in samples(dtypes.complex128)[:, None], 0, 2.5, True:
            assert_same(run(name, x, y), getattr(np, name)(x, y))


@pytest.mark.parametrize("name", ["bitwise_left_shift", "bitwise_right_shift"])
def test_shifts(name):
    function = getattr(np, name)
    for first, second in itertools.product(INTEGERS, INTEGERS):
        if np.result_type(first, second).kind != "f":
            x, y = samples(first)[:, None], samples(second)
            assert_same(run(name, x, y), function(x, y))
    for dtype, number in itertools.product(INTEGERS, [0, 3, 64, 100]):
        x = samples(dtype)
        assert_same(run(name, x, number), function(x, number))
        assert_same(run(name, number, x), function(number, x))


@pytest.mark.parametrize("invert", [False, True])
def test_isin(invert):
    for first, second in itertools.product([*INTEGERS, dtypes.float32, dtypes.complex128], repeat=2):
        x, y = samples(first), samples(second)[::2]
        expected = (x[:, None] == y).any(axis=1) != invert  # np.isin matches large integers that round alike
        assert_same(run("isin", x, y, invert=invert), expected)


@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (3, 0)])
def test_scans(name, shape):
    for dtype, axis in itertools.product([dtypes.int8, dtypes.float32], [0, 1]):
        x = np.random.default_rng(0).integers(-5, 5, shape).astype(dtype)
        assert_same(run(name, x, axis=axis), getattr(np, name)(x, axis=axis))
