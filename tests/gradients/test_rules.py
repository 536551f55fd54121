"""Every op has a gradient rule that finite differences confirm to second order, or is declared to have none."""

import numpy as np
import pytest

import tensorwire as tw
from gradients.finite_differences import check, leaves, recorded_ops
from gradients.rule_samples import COMPOSED, OP_SAMPLES, cplx, real
from ops.cases import CASES
from ops.drawing import Array, Draw
from tensorwire import linalg, nn
from tensorwire.tensor.dispatch import dispatch
from tensorwire.tensor.rules import NO_GRADIENT, REFUSED, RULES
from tensorwire_shared.errors import GradientError
from tensorwire_shared.ops import OPS

OWN_NODE = {"cond"}  # its backward pass is another cond, built from the branches


@pytest.fixture(scope="module", autouse=True)
def connected(server):
    with tw.connect(server.url):
        yield


def gradients(fn, *arrays):
    inputs = leaves(arrays)
    return tw.to_numpy(tw.grad(fn(*inputs), inputs))


def test_each_op_is_declared_exactly_once():
    assert sorted([*RULES, *NO_GRADIENT, *REFUSED, *OWN_NODE]) == sorted(OPS)
    assert set(OP_SAMPLES) == set(RULES)


@pytest.mark.parametrize("name", sorted(set(OPS) - NO_GRADIENT - set(REFUSED) - OWN_NODE))
def test_rule_matches_finite_differences(name):
    assert any(name in recorded_ops(*sample) for sample in OP_SAMPLES.get(name, ())), f"no sample reaches {name}"
    for fn, arrays in OP_SAMPLES[name]:
        check(fn, arrays)


@pytest.mark.parametrize("name", sorted(COMPOSED))
def test_composed_function_matches_finite_differences(name):
    for fn, arrays in COMPOSED[name]:
        check(fn, arrays)


@pytest.mark.parametrize("taken", [True, False])
def test_cond_matches_finite_differences(taken):
    program, point = tw.static.Program(), real(3, low=0.5)
    with tw.static.program_guard(program):
        x, flag = tw.static.data("x", (3,), "float64"), tw.static.data("flag", (), "bool")
        x.stop_gradient = False
        y = tw.static.cond(flag, lambda: tw.sin(x) * x, lambda: 1 / x)
        (first,) = tw.grad(y, x, create_graph=True)
        (second,) = tw.grad(first, x)
    below, at, above = (
        tw.static.Executor().run(program, feed={"x": point + step, "flag": taken}, fetch_list=[y, first, second])
        for step in (-1e-6, 0, 1e-6)
    )
    for order in 0, 1:
        np.testing.assert_allclose(at[order + 1], (above[order] - below[order]) / 2e-6, rtol=1e-6)


def test_a_missing_rule_raises(monkeypatch):
    monkeypatch.delitem(RULES, "sin")
    (x,) = leaves([real(3)])
    with pytest.raises(GradientError, match="sin has no gradient"):
        tw.sum(tw.sin(x) + x).backward()


def test_a_call_of_a_jit_function_matches_finite_differences():
    """It is the op `run`, under a node of its own."""
    check(tw.jit(lambda x, y: (tw.tanh(x @ y), tw.sum(x * x))), [real(2, 3), real(3)])


def test_a_loop_refuses_a_gradient():
    with tw.static.program_guard(tw.static.Program()):
        x = tw.static.data("x", (), "float64")
        x.stop_gradient = False
        with pytest.raises(GradientError, match=REFUSED["while_loop"]):
            tw.grad(tw.static.while_loop(lambda y: y < 9, lambda y: y * x, x) + x, x)


@pytest.mark.parametrize("name", sorted(NO_GRADIENT & set(CASES) - {"unique_values"}))
def test_an_op_without_a_gradient_never_makes_floats_from_floats(name):
    inputs, attrs = CASES[name].draw(Draw(0))
    arrays = [x.build(tw.int32 if "bitwise" in name else tw.float64) if isinstance(x, Array) else x for x in inputs]
    assert not inputs or all(out.dtype.kind in "biu" for out in dispatch(name, arrays, attrs))


@pytest.mark.parametrize("make", [lambda x: tw.linspace(0, x, 3), lambda x: tw.arange(x, 5)])
def test_a_range_does_not_drop_the_gradient_of_its_ends_in_silence(make):
    (x,) = leaves([np.array(2.0)])
    with pytest.raises(GradientError, match="detach"):
        make(x)
    assert make(x.detach()).size == 3


def test_an_integer_power_has_an_exact_gradient():
    assert gradients(lambda x: x ** tw.arange(4), np.full(4, 3))[0].tolist() == [0, 1, 6, 27]


def test_the_complex_gradient_is_the_direction_of_steepest_ascent():
    z = cplx(3)
    np.testing.assert_allclose(gradients(lambda z: abs(z) ** 2, z)[0], 2 * z)


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (tw.max, [1, 3, 3, 2], [0, 0.5, 0.5, 0]),
        (lambda x: tw.min(x, axis=1), [[1, 1], [2, 3]], [[0.5, 0.5], [1, 0]]),
        (lambda x: tw.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: tw.minimum(x, x), [1], [1]),
        (lambda x: tw.top_k(x, 1).values, [2, 2], [1, 0]),
        (lambda x: nn.max_pool2d(x, 2), [[[[1, 5], [5, 5]]]], [[[[0, 1], [0, 0]]]]),
        (lambda x: linalg.vector_norm(x, ord=np.inf), [2, -2, 1], [0.5, -0.5, 0]),
        (lambda x: tw.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (abs, [0], [0]),
        (nn.relu, [0], [0]),
        (tw.std, [2, 2], [0, 0]),
        (linalg.vector_norm, [0, 0], [0, 0]),
        (lambda x: tw.hypot(x, 0), [0], [0]),
        (lambda x: 0.0**x, [2], [0]),
        (lambda x: x ** tw.zeros(1), [0], [0]),
        (lambda x: tw.logaddexp(x[0], x[1]), [-np.inf, -np.inf], [0.5, 0.5]),
        (lambda x: tw.atan2(x[0], x[1]), [0, 0], [0, 0]),
        (tw.prod, [2, 0, 3], [0, 6, 0]),
        (tw.prod, [0, 0, 3], [0, 0, 0]),
        (tw.cumulative_prod, [2, 0, 3], [1, 8, 0]),
        (lambda x: x[[0, -3, 2, -1, 0]], [1, 2, 3], [3, 0, 2]),
        (lambda x: tw.sum(x, axis=()), [1, 2], [1, 1]),
        (linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (lambda x: linalg.eigh(x).eigenvalues, [[1, 0], [0, 1]], [[1, 0], [0, 1]]),
        (lambda x: tw.logaddexp(x, 1e20), [1e20, -np.inf, np.inf], [0.5, 0, 1]),
    ],
)
def test_ties_zeros_and_kinks(fn, x, expected):
    np.testing.assert_allclose(gradients(fn, np.array(x, float))[0], expected, atol=1e-12)


@pytest.mark.parametrize("make", [real, cplx])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_det_of_a_singular_matrix(make, rank):
    check(linalg.det, [make(2, 3, rank) @ make(2, rank, 3)], order=1)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", sorted(RULES))
def test_a_narrow_float_gets_a_gradient_of_its_own_dtype(name, dtype):
    for fn, arrays in OP_SAMPLES[name][:1]:
        inputs = leaves([array.astype(getattr(tw, dtype) if array.dtype == float else "complex64") for array in arrays])
        grads = tw.grad(fn(*inputs), inputs)
        for x, grad in zip(inputs, tw.to_numpy(grads)):
            assert (grad.shape, grad.dtype) == (x.shape, x.dtype)
            assert np.isfinite(grad.astype(complex)).all()


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (nn.gelu, [-6e4, -300, 300, 6e4]),
        (lambda x: nn.gelu(x, approximate=True), [-6e4, -300, 300, 6e4]),
        (nn.silu, [-6e4, 6e4]),
        (lambda x: tw.copysign(x, -1), [1e-4, -1e-4]),
        (lambda x: tw.atan2(x, x[::-1] * 2)[0], [300, 400]),
        (lambda x: tw.atan2(x, x[::-1] * 2)[0], [1e-4, 1e-4]),
        (lambda x: tw.hypot(x, x[::-1])[0] * 1000, [300, 400]),
        (lambda x: tw.logaddexp(x[0], x[1]), [3000, 3000]),
        (lambda x: tw.var(tw.pad(x, 99)) * 1000, [-100, 100]),
        (lambda x: tw.std(x), [4e4, -4e4]),
        (lambda x: nn.layer_norm(x)[0], [1000, 2000, 4000]),
        (lambda x: nn.cross_entropy(x, 1), [6e4, -6e4]),
    ],
)
def test_a_float16_gradient_that_fits_does_not_overflow_on_the_way(fn, x):
    x = np.array(x, "float16")
    np.testing.assert_allclose(gradients(fn, x)[0], gradients(fn, x.astype(float))[0], rtol=1e-2, atol=1e-6)
