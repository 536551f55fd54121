"""vmap, jacobian and hessian as users call them."""

import gc

import numpy as np
import pytest

import tensorwire as tw
from gradients.finite_differences import check
from tensorwire import nn, static

rng = np.random.default_rng(0)
XS, W = rng.normal(size=(5, 3)), rng.normal(size=(3, 4))


def close(found, expected):
    np.testing.assert_allclose(found.numpy(), np.asarray(expected), rtol=1e-9, atol=1e-12)


def looped(fn, *arrays):
    return np.stack([fn(*map(tw.asarray, row)).numpy() for row in zip(*arrays)])


def test_axes_may_be_nested_like_the_arguments_and_results():
    def fn(params, x, *, scale):
        return {"y": tw.tanh(x @ params["w"]) * scale + params["b"], "w": params["w"], "name": "layer"}

    mapped = tw.vmap(fn, ({"w": None, "b": 0}, -1), {"y": 1, "w": None, "name": None})
    found = mapped({"w": tw.asarray(W), "b": np.arange(5.0)}, XS.T, scale=np.arange(5))
    close(found["y"], (np.tanh(XS @ W) * np.arange(5)[:, None] + np.arange(5)[:, None]).T)
    close(found["w"], W)
    assert found["name"] == "layer"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.vmap(tw.add)(XS, W), "the lengths 5 and 3 differ"),
        (lambda: tw.vmap(tw.add)(XS, 2.0), "cannot slice a number"),
        (lambda: tw.vmap(tw.add, (0,))(XS, XS), "in_axes has"),
        (lambda: tw.vmap(tw.exp, None)(XS), "no tensor to slice"),
        (lambda: tw.vmap(tw.exp, out_axes=None)(XS), "differs between the examples"),
        (lambda: tw.vmap(lambda x: x if x[0] > 0 else -x)(XS), "cannot read a symbolic tensor"),
        (lambda: tw.vmap(lambda x: x[x > 0])(XS), "depends on the data"),
        (lambda: tw.vmap(lambda x: x.fill(0))(XS), "cannot write to the slice"),
        (
            lambda: (lambda total: tw.vmap(lambda x: total.fill(x[0]))(XS))(tw.zeros(())),
            "cannot write to a tensor from outside",
        ),
    ],
)
def test_what_cannot_be_mapped_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_it_nests_and_composes_with_jit():
    def distance(a, b):
        return tw.sqrt(((a - b) ** 2).sum())

    expected = np.linalg.norm(XS[:, None] - XS[:2], axis=-1)
    for inner, outer in (lambda f: f, tw.jit), (tw.jit, lambda f: f):
        close(outer(tw.vmap(tw.vmap(inner(distance), (None, 0)), (0, None)))(XS, XS[:2]), expected)


def test_neither_the_trace_nor_the_waits_grow_with_the_batch(connected):
    def ops_for(count):
        with static.program_guard(program := static.Program()):
            tw.vmap(lambda x: tw.searchsorted(tw.sort(x), x))(static.data("x", (count, 3)))
        return [op.name for op in program.region.ops]

    assert ops_for(2) == ops_for(2000) and "while_loop" in ops_for(2)
    before = connected.stats().round_trips
    ranks = tw.vmap(lambda x: tw.searchsorted(tw.sort(x), x))(XS)
    assert connected.stats().round_trips == before
    close(ranks, XS.argsort().argsort())


def test_a_named_batch_with_its_gradient():
    w = tw.asarray(W)
    w.stop_gradient = False
    with static.program_guard(program := static.Program()):
        y = tw.vmap(lambda x: (x @ w)[tw.searchsorted(tw.sort(x), x)].sum())(static.data("x", ("batch", 3), "float64"))
        (g,) = static.gradients(y, [w])
    for count in 0, 1, 5:
        values, grads = static.Executor().run(program, {"x": XS[:count]}, [y, g])
        np.testing.assert_allclose(values, (XS[:count] @ W)[:, :3].sum(1))
        np.testing.assert_allclose(grads, XS[:count].sum(0)[:, None] * [1, 1, 1, 0])


def test_gradients_through_it_to_second_order():
    check(lambda x, w: tw.vmap(lambda row: tw.tanh(row @ w) * w[tw.argmax(row)])(x), [XS, W])
    check(lambda x, w: tw.vmap(lambda a: tw.vmap(lambda b: tw.sin(a * b).sum(), 1)(w))(x), [XS, W])


def test_detach_and_a_gradient_of_ones_own_hold_inside():
    class Doubling(tw.Function):
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, g: g * factor)

    factor = tw.asarray(2.0)
    _, g = tw.value_and_grad(lambda x: tw.vmap(lambda row: Doubling.apply(row) * row.detach())(x).sum())(XS)
    close(g, 2 * XS)


def test_a_gradient_inside_that_would_miss_a_path_is_refused():
    w = tw.asarray(W)
    w.stop_gradient = False
    doubled = 2 * w
    close(tw.vmap(lambda x: tw.grad((x @ w).sum(), w)[0])(XS), np.repeat(XS[:, :, None], 4, 2))
    with pytest.raises(tw.GradientError, match="computed from it outside"):
        tw.vmap(lambda x: tw.grad((x @ w @ doubled.T).sum(), w)[0])(XS)


def test_a_later_write_does_not_reach_the_backward_pass():
    x, scale = tw.asarray(XS), tw.full(3, 2.0)
    x.stop_gradient = False
    y = tw.vmap(lambda row: row * scale)(x)
    scale += 1
    close(tw.grad(y, x)[0], np.full((5, 3), 2))


def collatz(n):
    def step(n, count):
        return static.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return static.while_loop(lambda n, count: n > 1, step, [n, 0])[1]


def guarded(i):
    return static.cond(i < 5, lambda: tw.asarray(XS)[i].sum(), lambda: tw.zeros(()))


def halved(n):
    return static.while_loop(lambda x: x > 1, lambda x: x / 2, n * 1.0)


@pytest.mark.parametrize(
    "fn", [collatz, guarded, halved, lambda n: static.cond(tw.asarray(True), lambda: n, lambda: -n)]
)
def test_branches_and_loops_go_each_examples_own_way(fn):
    close(tw.vmap(fn)(np.arange(1, 9)), looped(fn, np.arange(1, 9)))


def test_a_branch_that_is_not_taken_leaves_no_nan_in_the_gradient():
    root = tw.vmap(lambda x: static.cond(x > 0, lambda: tw.sqrt(x), lambda: -x))
    close(tw.value_and_grad(lambda x: root(x).sum())(np.array([-1.0, 4.0]))[1], [-1, 0.25])


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x * tw.random.normal(3),
        lambda x: x * tw.random.permutation(300)[:3],
        lambda x: nn.dropout(tw.tile(x, 9)),
        lambda x: static.cond(x[0] > 0, lambda: x * tw.random.uniform(3), lambda: x * tw.random.normal(3)),
    ],
)
def test_each_example_draws_its_own_numbers_and_the_gradient_sees_them(draw):
    runs = []
    for wrap in (lambda f: f), tw.jit:
        tw.random.seed(0)
        step = wrap(tw.value_and_grad(lambda x: ((y := tw.vmap(draw)(x)).sum(), y), has_aux=True))
        for _ in range(2):
            (_, y), g = tw.to_numpy(step(tw.ones((4, 3))))
            np.testing.assert_allclose(g, y.reshape(4, -1, 3).sum(1))
            runs.append(y)
    assert len(np.unique(np.concat(runs[:2]), axis=0)) == 8
    np.testing.assert_array_equal(runs[:2], runs[2:])


def test_an_eager_call_keeps_nothing_on_the_server(connected):
    gc.collect()
    gc.disable()
    try:
        before, w = connected.stats().tensors, tw.asarray(W)
        tw.vmap(tw.value_and_grad(lambda x, w=w: (x @ w).sum()))(XS)
        tw.hessian(lambda x, w=w: tw.sin(x @ w).sum())(XS[0])
        tw.value_and_grad(lambda xs, w=w: tw.scan(lambda c, x: (c + (x @ w).sum(), None), 0.0, xs)[0])(XS)
        del w
        assert connected.stats().tensors == before
    finally:
        gc.enable()


def test_jacobians_are_nested_as_results_and_arguments():
    found = tw.jacobian(lambda p, x: (tw.tanh(x @ p["w"]), {"n": x.sum()}), (0, 1))({"w": W}, XS[0])
    slope = 1 / np.cosh(XS[0] @ W) ** 2
    close(found[0][0]["w"], np.einsum("j,i,jk->jik", slope, XS[0], np.eye(4)))
    close(found[0][1], slope[:, None] * W.T)
    close(found[1]["n"][0]["w"], np.zeros((3, 4)))
    close(found[1]["n"][1], np.ones(3))


@pytest.mark.parametrize("wrap", [lambda f: f, tw.jit])
def test_hessians_alone_and_mapped(wrap):
    def energy(x):
        return tw.exp(x @ W).sum()

    expected = np.einsum("nk,ik,jk->nij", np.exp(XS @ W), W, W)
    close(wrap(tw.hessian(energy))(XS[0]), expected[0])
    close(wrap(tw.vmap(tw.hessian(wrap(energy))))(XS), expected)
    close(wrap(tw.jacobian(lambda x: tw.value_and_grad(energy)(x)[1]))(XS[0]), expected[0])


def test_a_jacobian_has_a_gradient():
    check(lambda x, w: tw.jacobian(lambda y: tw.sin(y @ w))(x), [XS[0], W])


def test_every_row_of_a_jacobian_has_the_same_dropout():
    found = tw.jacobian(lambda x: tw.tile(nn.dropout(x).sum(), 3))(np.ones(64)).numpy()
    assert set(found[0]) == {0, 2} and (found == found[0]).all()


def test_a_jacobian_needs_floats():
    with pytest.raises(TypeError, match="an argument is int64"):
        tw.jacobian(tw.sin)(np.arange(3))
    with pytest.raises(TypeError, match="real and imag apart"):
        tw.jacobian(lambda x: x * 1j)(XS[0])


def test_none_passes_through_a_jacobian():
    found = tw.jacobian(lambda p: tw.scan(lambda c, x: (c * x, None), 1.0, p["x"]))(
        {"x": np.array([2.0, 3]), "b": None}
    )
    assert (found[0]["x"].tolist(), found[0]["b"], found[1]) == ([3, 2], None, None)


def test_a_shared_result_of_an_empty_batch():
    close(tw.vmap(lambda x, w: (x, w * 2), (0, None), (0, None))(tw.ones((0, 2)), tw.asarray(W))[1], W * 2)


def test_a_condition_on_another_place(other):
    signed = tw.vmap(lambda v, u: static.cond(u > 0, lambda: v, lambda: -v))
    close(signed(tw.asarray(XS, device=other), XS[:, 0] * tw.ones(())), XS * np.sign(XS[:, :1]))
