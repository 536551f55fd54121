"""The same line of code, once with NumPy and once with tensorwire.numpy, on seeded inputs."""

import os

import numpy
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tensorwire as tw
import tensorwire.numpy
from gradients.finite_differences import check
from numpy_namespace.calls import CALLS, NO_INPUT, calls_in
from ops.drawing import Draw
from tensorwire.functions.searching import select_ranks

EXAMPLES = int(os.environ.get("OP_EXAMPLES", "6"))  # raise it for a longer search
DTYPES = {"b": ["bool"], "i": ["int32", "int64"], "u": ["uint8"], "f": ["float32", "float64"], "c": ["complex128"]}
pytestmark = pytest.mark.filterwarnings("ignore")


def inputs(seed, dtype, special):
    d, dtype = Draw(seed), numpy.dtype(dtype)
    shape, length, side = d.shape(1), d.integer(1, 6), d.size()
    shapes = {"a": shape, "b": shape, "m": d.shape(2, 2), "v": (length,), "u": (length,), "w": (d.integer(1, 6),)}
    found = {name: d.array(sizes, special=special and d.flag()).build(dtype) for name, sizes in shapes.items()}
    found["s"] = d.array((side, side), prepare=lambda x: x + numpy.diag(20 * numpy.arange(2, side + 2))).build(dtype)
    return found | {
        "mask": d.rng.random(shape) < 0.6,
        "i": d.rng.integers(-length, length, 5),
        "ax": d.axis(len(shape)),
    }


def uploaded(given):
    return {name: tensorwire.numpy.array(x) if isinstance(x, numpy.ndarray) else x for name, x in given.items()}


def same(found, expected, tolerance=1e-9):
    if isinstance(expected, tuple | list):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            same(*pair, tolerance)
    elif expected is not None:
        assert isinstance(found, tw.Tensor) or not isinstance(expected, numpy.ndarray)
        found, expected = numpy.asarray(found), numpy.asarray(expected)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        tolerance = max(tolerance, {2: 2e-3, 4: 1e-4}.get(found.real.itemsize, 0)) if found.dtype.kind in "fc" else 0
        numpy.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_gives_what_numpys_does(call):
    (kinds, special), compared = CALLS[call], []

    @settings(max_examples=EXAMPLES, phases=[Phase.generate], report_multiple_bugs=False)
    @given(Draw.seeds, st.sampled_from([dtype for kind in kinds[::-1] for dtype in DTYPES[kind][::-1]]))
    def agrees(seed, dtype):
        theirs = inputs(seed, dtype, special)
        ours = uploaded(theirs)
        try:
            expected = eval(call, {"np": numpy, **theirs})
        except (TypeError, ValueError):
            return
        tolerance = 1e-4 if dtype == "float32" else 1e-9
        same(eval(call, {"np": tensorwire.numpy, **ours}), expected, tolerance)
        same(
            [ours[name] for name in "abmsvu" if name in call],
            [theirs[name] for name in "abmsvu" if name in call],
            tolerance,
        )
        compared.append(call)

    agrees()
    assert compared


@pytest.mark.parametrize("call", calls_in(NO_INPUT))
def test_what_is_made_from_nothing(call):
    same(eval(call, {"np": tensorwire.numpy}), eval(call, {"np": numpy}))


TRACED = """
np.median(a, 0); np.percentile(a, [10, 75], 1); np.nanmedian(a); np.nanquantile(a, 0.3, 0); np.nanmean(a, 0)
np.nanstd(a); np.nanmax(a, 1); np.average(a, 0, np.exp(a)); np.cov(a); np.corrcoef(a)
np.gradient(a, 0.5, edge_order=2)[1]; np.interp(a[0], np.cumsum(np.exp(a[1])) - 3, a[2])
np.convolve(a[0], a[1, :3], "same"); np.pad(a, 2, "mean"); np.histogram(a, 3, (-9, 9), weights=a * a)[0]
np.bincount(np.arange(4) // 2, a[0], 3); np.maximum.accumulate(a, 1); np.linalg.lstsq(a.T, a[0] ** 2)[0]
np.polyval(a[0], a); np.polyfit(a[0], a[1], 1); np.cbrt(a); np.sinc(a); np.fmax(a, 0)
np.array([[1, 0], [np.cos(a[0, 0]), a[1, 1]]]); np.linspace(a[0], 1, 3); np.insert(a, 1, a[0], 0)
np.delete(a, [0, 2], 1); np.subtract.accumulate(a); np.trapezoid(a, a[0]); np.select([a > 1, a < 0], [a * a, -a])
np.kron(a, a[0]); np.sort(a, 0)
"""


@pytest.mark.parametrize("call", calls_in(TRACED))
def test_a_call_has_a_gradient_and_runs_under_jit_and_vmap(call):
    stack = numpy.random.default_rng(0).normal(size=(2, 3, 4))

    def fn(a):
        return eval(call, {"np": tensorwire.numpy, "a": a})

    expected = numpy.stack([eval(call, {"np": numpy, "a": a}) for a in stack])
    same(tw.jit(fn)(stack[0]), expected[0])
    same(tw.vmap(fn)(stack), expected)
    check(fn, [stack[0]])


LARGE = """
np.median(x, 1); np.percentile(x, [0, 1, 50, 99.5, 100], 1); np.median(x[:, :999], 1); np.median(np.sort(x, None))
np.histogram(x, 1000); np.histogram(gappy, 40, (-1000, 1000)); np.histogram(x, np.r_[-9:9] ** 3, weights=x % 2 // 1)
np.histogram(x, np.arange(8)); np.signbit(np.sort(x, stable=True)); np.sort(x, 1)
"""


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_large_inputs_take_the_fast_kernels_to_the_same_results(dtype):
    x = (numpy.random.default_rng(0).normal(size=(3, 140_001)) * 1000).astype(dtype)
    x[1, :50] = x[1, 50:90_000] = -0.0 if dtype == "float32" else 7
    gappy = numpy.where(x > 800, numpy.nan, x)
    for call in calls_in(LARGE):
        ours = {"np": tensorwire.numpy, "x": tw.asarray(x), "gappy": tw.asarray(gappy)}
        same(eval(call, ours), eval(call, {"np": numpy, "x": x, "gappy": gappy}), 1e-6)
    ranks = [0, 3, 70_000, int((x[0] <= 800).sum()) - 1, 139_000]
    same(select_ranks(tw.asarray(gappy), ranks, 1), numpy.sort(gappy)[:, ranks])
