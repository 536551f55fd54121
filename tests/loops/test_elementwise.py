"""Every elementwise recipe, in every dtype and at every special value, gives what the reference kernel does."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from loops.groups import HOST, assert_close, case_of, looped, one_by_one, specs_of
from tensorwire_server.backends.loops.recipes import RECIPES, find
from tensorwire_shared import dtypes
from tensorwire_shared.errors import TensorwireError
from tensorwire_shared.ops import OPS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
REAL = [dtype for dtype, kind in dtypes.KIND.items() if kind != "c"]
NAMES = sorted(name for name in RECIPES if OPS[name].elementwise)
EITHER_ZERO = ("maximum", "minimum", "clip", "relu")
CANCELS = ("gelu", "logaddexp")


def samples(dtype):
    rng = np.random.default_rng(0)
    if dtype == dtypes.bool_:
        return rng.random(37) < 0.5
    if dtype in dtypes.INTEGER_RANGE:
        info = np.iinfo(dtype)
        edges = np.array([0, 1, 2, info.bits - 1, info.bits, info.max - 1, info.max, info.min, info.min + 1], dtype)
        return np.concatenate([edges, np.array([-1]).astype(dtype), rng.integers(-70, 70, 27).astype(dtype)])
    info = ml_dtypes.finfo(dtype)
    edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, np.inf, float(info.max), float(info.smallest_subnormal), 0.1, 300]
    return np.array([*edges, *(-float(x) for x in edges), np.nan, *rng.normal(0, 3, 12)]).astype(dtype)


def with_a_loop(inputs, steps):
    specs, found = specs_of(inputs), []
    for name, slots, *attrs in steps:
        try:
            if find(case_of(name, tuple(specs[n] for n in slots), *attrs)):
                found.append((name, slots, *attrs))
        except TensorwireError:
            pass
    return found


def check(target, inputs, steps):
    steps = with_a_loop(inputs, steps)
    for start in range(0, len(steps), 40):
        some = steps[start : start + 40]
        for step, found, expected in zip(some, looped(target, inputs, some), one_by_one(inputs, some), strict=True):
            name, slots, *attrs = step
            is_exact = RECIPES[name].exact(case_of(name, specs_of([inputs[n] for n in slots]), *attrs))
            scale = 4 if name in CANCELS else 1e-30 if name in EITHER_ZERO else 0
            if name in ("sigmoid", "silu"):  # where the reference's exponential overflows, it loses the subnormals
                scale = 1e-30 if found.dtype != dtypes.float64 else 1e-290
            assert_close(found, expected, 0 if is_exact else 8, scale, f"{step} on {specs_of(inputs)}")
    return {name for name, *_ in steps}


def grid(first, second):
    return [x.copy() for x in np.broadcast_arrays(samples(first)[:, None], samples(second))]


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_each_op_on_tensors(target, dtype):
    x, y = grid(dtype, dtype)
    steps = [(name, (0, 1, 2)[: OPS[name].max_inputs]) for name in NAMES]
    checked = check(target, [x, y, np.roll(y, 5)], [*steps, ("gelu", (0,), {"approximate": True})])
    if dtype == dtypes.float32:
        assert {name for name in NAMES if not name.startswith("bitwise")} - checked == {"astype"}


@pytest.mark.parametrize(
    "dtype", [dtypes.uint8, dtypes.int64, dtypes.float16, dtypes.bfloat16, dtypes.float32], ids=str
)
def test_each_op_with_a_python_number(target, dtype):
    binary = [name for name in NAMES if OPS[name].max_inputs == 2]
    steps = [(name, slots) for name in binary for slots in [(0, 1), (2, 0)]]
    check(target, [samples(dtype), 0.1, 3, True], [*steps, ("where", (0, 1, 0)), ("clip", (0, 3, 2)), ("add", (0, 3))])


def test_two_dtypes_meet_as_in_numpy(target):
    pairs = [("bool", "float16"), ("int8", "uint8"), ("int32", "float32"), ("uint64", "int64"), ("int8", "bfloat16")]
    for first, second in [*pairs, ("float16", "bfloat16"), ("float32", "float64"), ("uint32", "int16")]:
        x, y = grid(dtypes.as_dtype(first), dtypes.as_dtype(second))
        steps = [(name, (0, 1)) for name in ("add", "divide", "less", "equal", "maximum", "logical_and", "remainder")]
        check(target, [x, y], [*steps, ("where", (1, 0, 1)), ("clip", (1, 0, 1)), ("clip", (0, 1, 1))])


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_casts(target, dtype):
    x = samples(dtype)
    to_floats = [("astype", (0,), {"dtype": to}) for to in REAL if dtypes.KIND[to] in "bf" or dtypes.KIND[dtype] != "f"]
    check(target, [x], to_floats)
    if dtypes.KIND[dtype] == "f":  # beyond an integer's range, NumPy's own result depends on the processor
        within = np.abs(x[np.abs(x.astype(float)) < 100])
        check(target, [within], [("astype", (0,), {"dtype": to}) for to in dtypes.INTEGER_RANGE])
        check(target, [-within], [("astype", (0,), {"dtype": to}) for to in ("int8", "int64")])


@pytest.mark.parametrize("dtype", sorted(dtypes.HALVES, key=str), ids=str)
def test_every_16_bit_float_and_every_tie_rounds_to_even(target, dtype):
    every = np.arange(1 << 16, dtype="uint16").view(dtype)
    wide = every.astype("float32")
    between = (wide[:-1] / 2 + wide[1:] / 2).astype("float32")
    check(target, [every], [("astype", (0,), {"dtype": "float32"})])
    for x in between, np.nextafter(between, 0), np.nextafter(between, np.inf):
        check(target, [x], [("astype", (0,), {"dtype": dtype})])


def test_any_integer_can_be_compared_but_not_added(target):
    for dtype, number in itertools.product(["int8", "uint8", "uint64"], [-(1 << 63), -1, 300, (1 << 64) - 1]):
        check(target, [samples(np.dtype(dtype)), number], [("less", (0, 1)), ("less", (1, 0)), ("not_equal", (0, 1))])
    with pytest.raises(OverflowError):
        looped(target, [np.zeros(3, "int8"), 300], [("add", (0, 1))])


@pytest.mark.parametrize("exponent", [-1, -0.5, 0, 0.5, 1, 2, 3, 4, 1.5])
def test_a_power_with_a_short_cut_keeps_the_standards_special_values(target, exponent):
    x = samples(dtypes.float32)
    (found,) = looped(target, [x, exponent], [("pow", (0, 1))])
    assert_close(found, np.float_power(x, np.full(x.shape, exponent)).astype("float32"), 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(), (1003,), (5, 2, 77)])
def test_a_draw_gives_the_reference_kernels_numbers(target, dtype, shape):
    attrs = {"shape": shape, "dtype": dtype}
    steps = [("random_uniform", (1, 2), {**attrs, "low": -1.5, "high": 2}), ("dropout", (0, 1, 2, 2), {"p": 0.3})]
    inputs = [np.ones(shape[::-1], dtype).T, (1 << 64) - 1, 7]
    for found, expected in zip(looped(target, inputs, steps), one_by_one(inputs, steps), strict=True):
        assert_close(found, expected)
    steps = [("random_normal", (1, 2), {**attrs, "mean": 1, "std": 3})]
    assert_close(looped(target, inputs, steps)[0], one_by_one(inputs, steps)[0], 4, scale=8)


def test_drawn_integers_are_the_reference_kernels(target):
    ranges = [(0, 1), (-5, 7), (0, (1 << 24) + 1), (0, 3 << 40), (-(1 << 62), 1 << 62)]
    steps = [("random_integers", (0, 1), {"shape": (999,), "low": low, "high": high}) for low, high in ranges]
    for found, expected in zip(looped(target, [3, 4], steps), one_by_one([3, 4], steps), strict=True):
        assert_close(found, expected)


def test_a_float_out_of_range_becomes_the_lowest_integer():
    x = np.array([np.nan, np.inf, -np.inf, 1e30])
    assert set(looped(HOST, [x], [("astype", (0,), {"dtype": "int32"})])[0].tolist()) == {-(1 << 31)}
