"""The kernels that replace CuPy's own functions, run on NumPy arrays, give NumPy's results. No GPU is involved."""

import itertools
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_server.backends.cuda import scatter
from tensorwire_server.backends.cuda.overrides import GPU_KERNELS
from tensorwire_server.backends.reference.lowering import definition_for, lower
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import OPERAND
from tensorwire_shared.calls import Call
from tensorwire_shared.places import CPU, Layout
from tensorwire_shared.specs import WEAK, spec_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INTEGERS = list(dtypes.INTEGER_RANGE)
FLOATS = [dtypes.float16, dtypes.float32, dtypes.float64]


def atomic_add_at(target, key, value):
    assert target.dtype.name in ("int32", "int64", "uint32", "uint64", "float32", "float64")  # all that CuPy takes
    np.add.at(target, key, value)


def irfft_that_uses_every_part(x, n, axis, norm):
    """cuFFT promises nothing for a spectrum that no real signal has."""
    return np.fft.irfft(x, n, axis, norm) + (x[..., :1].imag + x[..., n // 2 : (n + 2) // 2 - n % 2].imag.sum())


class WithGpuKernels(CpuBackend):
    overrides = GPU_KERNELS
    xp = SimpleNamespace(**vars(np))
    xp.add, xp.fft = (
        SimpleNamespace(at=atomic_add_at),
        SimpleNamespace(ifft=np.fft.ifft, irfft=irfft_that_uses_every_part),
    )

    def add_at(self, target, key, value):
        scatter.add_at(self.xp, target, key, value)


def kernel_for(name, *operands, **attrs):
    backend, call = WithGpuKernels(CPU), Call(name, attrs)
    inputs = tuple(
        spec_of(x.shape, x.dtype, CPU, Layout.NCHW) if isinstance(x, np.ndarray) else WEAK[type(x)] for x in operands
    )
    outputs = call.infer(inputs)
    assert definition_for(backend, name, outputs[0]) is GPU_KERNELS[name]
    return lower(backend, call, inputs, outputs)


def run(name, *operands, **attrs):
    return kernel_for(name, *operands, **attrs).fn(*operands)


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


@pytest.mark.parametrize("name", ["divide", "atan2", "hypot", "copysign", "logaddexp"])
def test_a_python_int_is_a_float_where_the_result_is(name):
    for dtype, number in itertools.product([dtypes.int64, dtypes.uint32, dtypes.float32], [2**63, -5]):
        x = samples(dtype)
        assert_same(run(name, x, number), getattr(np, name)(x, number))
        assert_same(run(name, number, x), getattr(np, name)(number, x))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize(("s", "axes"), [((8,), (2,)), ((7,), (2,)), ((20,), (1,)), ((1,), (0,)), ((5, 6), (2, 1))])
def test_irfft_ignores_what_no_real_signal_has(s, axes, norm):
    x = np.random.default_rng(0).normal(size=(3, 4, 5, 2)).view(complex)[..., 0]
    before = x.copy()
    np.testing.assert_allclose(run("irfftn", x, s=s, axes=axes, norm=norm), np.fft.irfftn(x, s, axes, norm), atol=1e-12)
    assert_same(x, before)


ROWS, COLUMNS = np.array([[3, -1, 3], [199, 3, 0]]), np.array([1, -3, 1])
KEYS = [(ROWS,), (ROWS, slice(None, None, -2), COLUMNS), (ROWS, 2, None, COLUMNS), (..., COLUMNS), (7, ..., COLUMNS)]


@pytest.mark.parametrize("dtype", dtypes.KIND, ids=str)
@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_add_at_takes_the_dtypes_that_cupy_does_not(dtype, key):
    rng, working = np.random.default_rng(0), dtypes.working(dtype)
    x = rng.integers(0, 3 if dtype.kind == "b" else 127, (200, 5, 4))
    step = rng.integers(0, 3 if dtype.kind == "b" else 127, x[key].shape[-1:])
    x, step = ((part * (1 + 2j) if dtype.kind == "c" else part).astype(dtype) for part in (x, step))
    expected = x.astype(working)
    np.add.at(expected, key, step.astype(working))
    WithGpuKernels(CPU).add_at(x, key, step)
    np.testing.assert_array_equal(x, expected.astype(dtype))


@pytest.mark.parametrize("count", [1000, 50_000, 1 << 20])
def test_a_narrow_scatter_add_stays_within_its_reservation(count):
    operands = np.zeros(1 << 20, np.int8), np.ones(count, np.int8), np.arange(count)
    kernel = kernel_for("scatter_add", *operands, index=(OPERAND,))
    tracemalloc.start()
    try:
        kernel.mutate(*operands)
        assert tracemalloc.get_traced_memory()[1] <= kernel.workspace + 20_000
    finally:
        tracemalloc.stop()
    assert operands[0].sum() == count
    assert kernel.workspace <= 60 * count
