"""Loops with reductions, over seeded shapes, axes and strides: right values, and the same bits fused or not."""

import itertools
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from loops.groups import DEVICE, HOST, assert_close, looped, one_by_one
from tensorwire_server.backends.cpu import geometry
from tensorwire_server.backends.cpu.buffers import Buffers
from tensorwire_server.backends.cpu.loops import HostLoops
from tensorwire_server.backends.cpu.threads import TEAM
from tensorwire_server.backends.loops.assembly import Loop, Store
from tensorwire_server.backends.loops.graph import Graph, Stream
from tensorwire_shared import dtypes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
# Short and long rows, columns, middle axes, and reductions that are cut into segments.
SHAPES = [
    ((37, 3), (1,)),
    ((5, 1, 2100), (2,)),
    ((70_001,), (0,)),
    ((2, 140_003), (1,)),
    ((9001, 3, 5), (0, 1, 2)),
    ((6, 5, 7, 7), (0, 2, 3)),
    ((300, 2, 500), (0, 2)),
    ((19, 45), (0,)),
    ((50_000, 3), (0,)),
    ((40, 4200), (0,)),
    ((3, 11, 4, 5), (1,)),
    ((4, 3, 5, 2, 6), (0, 3)),
]
IDS = [f"{shape}-{axes}".replace(" ", "") for shape, axes in SHAPES]


def scattered(x, rng):
    """The same elements, with the axes in another order in memory, some reversed and some with gaps."""
    order, steps = rng.permutation(x.ndim), rng.choice([1, 1, -1, 2], x.ndim)
    room = np.full([2 * x.shape[axis] for axis in order], np.nan).astype(x.dtype).transpose(np.argsort(order))
    view = room[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, x.shape))]
    view[...] = x
    return view


def bits(arrays):
    return [(x.dtype, x.shape, x.tobytes()) for x in arrays]


@pytest.mark.parametrize(("shape", "axes"), SHAPES, ids=IDS)
def test_a_norm_in_plain_arithmetic(target, shape, axes):
    rng, over = np.random.default_rng(0), {"axis": axes, "keepdims": True}
    x, scale = rng.normal(3, 1, shape).astype("float32"), rng.uniform(1, 2, shape[-1:]).astype("float32")
    steps = [("multiply", (0, 1)), ("max", (3,), over), ("subtract", (3, 4)), ("exp", (5,)), ("mean", (6,), over)]
    steps += [("add", (7, 2)), ("sqrt", (8,)), ("divide", (6, 9))]
    inputs = [x, scale, 0.5]
    found = looped(target, inputs, steps)
    for step, one, other in zip(steps, found, one_by_one([x, scale, 0.5], steps), strict=True):
        assert_close(one, other, 8 if step[0] in ("multiply", "max", "subtract", "exp") else 2000, label=str(step))
    assert bits(found) == bits(one_by_one(inputs, steps, target))
    assert bits(found[-2:]) == bits(looped(target, [scattered(x, rng), scale, 0.5], steps, (9, 10)))
    overwritten = x.copy()
    looped(target, [overwritten, scale, 0.5], steps, (7, 10), [None, overwritten])
    assert bits([overwritten]) == bits(found[-1:])


@pytest.mark.parametrize(("shape", "axes"), SHAPES, ids=IDS)
def test_a_sum_of_what_is_also_stored(target, shape, axes):
    rng = np.random.default_rng(1)
    x, y = rng.integers(-9, 9, shape).astype("float64"), rng.integers(-9, 9, (*shape[:-1], 1)).astype("int16")
    steps = [("multiply", (0, 1)), ("sum", (2,), {"axis": axes}), ("negative", (3,))]
    expected = one_by_one([x, y], steps)
    found = looped(target, [x, scattered(y, rng)], steps, (2, 4), [x, None])
    for one, other in zip(found, expected[::2], strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_each_reduction(target, dtype, axis):
    rng, dtype = np.random.default_rng(2), dtypes.as_dtype(dtype)
    x = rng.integers(0 if dtype.kind in "bu" else -2, 3, (21, 35)).astype(dtype)
    if dtypes.KIND[dtype] == "f":
        x[3, 4], x[3, 30], x[5, 6], x[7, 8], x[9] = np.nan, np.nan, np.inf, -np.inf, -np.inf
    names = ["sum", "max", "min", "any", "all", "count_nonzero", "mean", "var", "std"]
    names += [] if dtypes.KIND[dtype] == "f" else ["prod"]
    steps = [(name, (0,), {"axis": (axis,)}) for name in names]
    steps += [("sum", (0,), {"axis": (axis,), "dtype": "float16"})] if dtype.itemsize < 8 else []
    steps += [("vector_norm", (0,), {"axis": (axis,), "ord": order}) for order in (0, 1, 2, 3, np.inf, -np.inf)]
    steps += [(name, (0,), {"axis": axis}) for name in ("argmax", "argmin", "softmax", "log_softmax")]
    for step, found, expected in zip(steps, looped(target, [x], steps), one_by_one([x], steps), strict=True):
        assert_close(found, expected, 16, scale=1, label=str(step))


@pytest.mark.parametrize("axis", [None, (0,), (2,), (0, 1)])
def test_a_transposed_operand_is_reduced_alike_alone_and_in_a_group(target, axis):
    rng = np.random.default_rng(6)
    x = np.broadcast_to(rng.normal(size=(50, 1, 3, 70)).astype("float32").transpose(3, 2, 0, 1), (70, 3, 50, 2))
    steps = [("sum", (0,), {"axis": axis, "keepdims": True}), ("subtract", (0, 1)), ("max", (2,), {"axis": axis})]
    found = looped(target, [x], steps)
    assert bits(found) == bits(one_by_one([x], steps, target)) and all(y.flags.c_contiguous for y in found)
    steps += [("argmax", (0,), {"axis": axis and axis[0]})]
    for one, other in zip(found + looped(target, [x], steps[3:]), one_by_one([x], steps), strict=True):
        assert_close(one, other, 64, scale=100)


def test_a_group_that_reduces_a_transposed_operand_stores_no_intermediates():
    x = np.random.default_rng(7).normal(size=(1000, 600)).astype("float32").T
    rows = {"axis": (1,), "keepdims": True}
    steps = [("mean", (0,), rows), ("max", (0,), rows), ("subtract", (0, 1)), ("divide", (3, 2)), ("sum", (4,), rows)]
    looped(HOST, [x], steps, (2, 5))  # it compiles
    tracemalloc.start()
    try:
        found = looped(HostLoops(Buffers()), [x], steps, (2, 5))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert bits(found) == bits(one_by_one([x], steps, HOST)[1::3])


def transposed(x, order, step=1):
    """The same elements, with the axes in this order in memory, and this step along the last of them."""
    room = np.zeros([x.shape[axis] * (abs(step) if axis == order[-1] else 1) for axis in order], x.dtype)
    view = room[..., ::step].transpose(np.argsort(order))
    view[...] = x
    return view


@pytest.mark.parametrize(
    ("shape", "order", "axes", "mode", "dtype", "step"),
    [
        ((259, 515), (1, 0), (), "R", "uint8", 1),
        ((9, 3, 258), (2, 1, 0), (), "R", "float64", -1),
        ((70, 1027), (1, 0), (1,), "R", "float32", 1),
        ((9, 140_003), (1, 0), (1,), "R", "float16", 2),
        ((131, 11, 1030), (0, 2, 1), (0, 2), "R", "float32", 1),
        ((13, 21, 259), (0, 2, 1), (0,), "R", "float32", 1),
        ((12_001, 9, 20), (0, 2, 1), (0,), "R", "float64", 1),
        ((203, 1030), (1, 0), (0, 1), "M", "float32", -2),
        ((9001, 260), (1, 0), (0,), "M", "float32", 1),
    ],
    ids=str,
)
def test_a_transposed_operand_is_read_from_tiles_with_the_same_bits(shape, order, axes, mode, dtype, step, monkeypatch):
    monkeypatch.setattr(TEAM, "size", min(2, TEAM.size))  # more would leave each less room
    x, y = np.random.default_rng(10).uniform(0, 3, (2, *shape)).astype(dtype)
    steps = [("subtract", (0, 1)), *[("var", (2,), {"axis": axes, "keepdims": True}), ("add", (0, 3))] * bool(axes)]
    expected, modes, original = bits(looped(HOST, [x, y], steps)), [], geometry.geometry_of
    monkeypatch.setattr(geometry, "geometry_of", lambda *args: modes.append((walk := original(*args)).modes) or walk)
    assert bits(looped(HOST, [transposed(x, order, step), transposed(y, order)], steps)) == expected
    assert modes[0].startswith(2 * mode)


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize("length", [1000, 200_000, 3_000_000])
def test_tiles_are_bounded(threads, length):
    x = np.lib.stride_tricks.as_strided(np.zeros(1, "float32"), (512, length), (4, 2048))
    graph = Graph()
    total = graph.load(Stream(0, (0, 1), x.dtype)).apply("reduce", data="sum")
    loop = Loop(x.shape, (1,), graph, (Store(total.id, Stream(1, (0,), x.dtype)),))
    assert geometry.geometry_of(loop, [x, None], [4, 4], threads).fields.scratch_at <= max(16, threads) << 20


def test_the_first_extreme_wins_across_segments(target):
    x = np.zeros((700, 300), "float32")
    x[[400, 650], [7, 2]] = 1
    for array, position in (x, 400 * 300 + 7), (x.T, 2 * 700 + 650):
        assert looped(target, [array], [("argmax", (0,))])[0] == position


@pytest.mark.parametrize("axes", [(1,), (0, 2), (2,)])
def test_the_whole_norm_ops(target, axes):
    rng, attrs = np.random.default_rng(3), {"axis": axes, "centred": axes != (1,)}
    x, g, weight = (rng.normal(size=shape).astype("float32") for shape in [(6, 5, 40), (6, 5, 40), (5, 1)])
    steps = [("normalize", (0, 2, 3), attrs), ("normalize_gradient", (1, 0, 5, 6), attrs)]
    inputs = [x, g, weight, 0.5]
    for found, expected in zip(looped(target, inputs, steps), one_by_one(inputs, steps), strict=True):
        assert_close(found, expected, 32, scale=4)


@pytest.mark.parametrize("dtype", sorted(dtypes.HALVES, key=str), ids=str)
def test_a_vector_times_a_16_bit_matrix(target, dtype):
    rng = np.random.default_rng(4)
    inputs = [
        rng.integers(-3, 4, shape).astype(dtype) for shape in [(50,), (1, 50), (50, 70), (70, 50), (70,), (50, 1)]
    ]
    for step in [("matmul", slots) for slots in [(0, 2), (1, 2), (3, 0), (3, 5), (0, 0)]] + [("linear", (1, 3, 4))]:
        assert_close(looped(target, inputs, [step])[0], one_by_one(inputs, [step])[0], scale=1)


@pytest.mark.parametrize("seed", range(12))
def test_any_strides(target, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 2, 3, 7, 18, 70], rng.integers(1, 5)).tolist())
    shapes = shape, [rng.choice([1, size]) for size in shape[rng.integers(len(shape)) :]]
    x, y = (scattered(rng.normal(size=each).astype(dtype), rng) for each, dtype in zip(shapes, ["float16", "float64"]))
    steps = [("add", (0, 1)), ("dropout", (4, 2, 3), {"p": 0.5}), ("less", (5, 1))]
    assert bits(looped(target, [x, y, 1, 2], steps)) == bits(one_by_one([x, y, 1, 2], steps))


@pytest.mark.parametrize("shape", [(1 << 24,), (1 << 22, 2)])
def test_a_long_sum_keeps_its_digits(shape):
    x = np.full(shape, 0.1, "float32")
    (found,) = looped(HOST, [x], [("sum", (0,), {"axis": (0,)})])
    np.testing.assert_allclose(found, float(x.flat[0]) * shape[0], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [100, 1000, 4096, 30_000, 200_000])
def test_sums_of_equal_terms_are_as_accurate_as_pairwise_ones(target, dtype, count):
    values = np.random.default_rng(8).uniform(1, 2000, 40).astype(dtype)
    x = np.repeat(values[:, None], count, 1)

    def worst(sums):
        errors = [abs(Fraction(float(one)) - Fraction(float(value)) * count) for one, value in zip(sums, values)]
        return max(np.array(errors, float) / np.spacing(sums))

    assert worst(looped(target, [x], [("sum", (0,), {"axis": (1,)})])[0]) <= min(2.5, worst(x.sum(1)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_values_pass_through_long_sums_and_variances(target, dtype):
    x, largest = np.ones((6, 3000), dtype), np.finfo(dtype).max
    x[0, 5], x[1, 5], x[2, [5, 2900]], x[4, 7] = np.inf, np.nan, [np.inf, -np.inf], largest / 2
    x[3, ::2] = -largest / 100
    steps = [(name, (0,), {"axis": (1,)}) for name in ("sum", "var")]
    for found, expected in zip(looped(target, [x], steps), one_by_one([x], steps), strict=True):
        assert_close(found, expected, 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("shape", "axes"), SHAPES, ids=IDS)
def test_an_offset_changes_no_variance_and_no_norm(target, shape, axes, dtype):
    """The elements are equal, or else a few of the dtype's steps apart."""
    steps = [("var", (0,), {"axis": axes, "keepdims": True}), ("normalize", (0, 1, 2), {"axis": axes})]
    for offset, reach in itertools.product(np.array([0.1, 1000.1, 1e8 + 8], dtype), [0, 3]):
        small = np.random.default_rng(9).integers(-reach, reach + 1, shape) * float(np.spacing(offset))
        inputs, mean = [(offset + small).astype(dtype), 1, 0], small.mean(axes, keepdims=True)
        variance = small.var(axes, keepdims=True)
        unit = (small - mean) / np.sqrt(variance + 1e-5)
        for found in looped(target, inputs, steps), one_by_one(inputs, steps):
            for one, other in zip(found, [variance, unit, (offset + mean).astype(dtype), variance], strict=True):
                np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-5 * abs(other).max())


@pytest.mark.parametrize(("shape", "axes"), [((1 << 21,), (0,)), ((1 << 15, 64), (0,)), ((64, 1 << 15), (1,))])
def test_the_number_of_threads_changes_no_bit(shape, axes, monkeypatch):
    x, found = np.random.default_rng(5).normal(size=shape).astype("float32"), []
    for size in 1, TEAM.size:
        monkeypatch.setattr(TEAM, "size", size)
        found.append(bits(looped(HOST, [x], [("tanh", (0,)), ("var", (1,), {"axis": axes})])))
    assert found[0] == found[1]


def test_a_reduction_with_few_results_fills_a_card():
    for sizes, reduced in ((1 << 24,), (0,)), ((1 << 24, 3), (0,)), ((4096, 4095), (0, 1)):
        assert DEVICE.strategy(sizes, reduced).segments >= 512
