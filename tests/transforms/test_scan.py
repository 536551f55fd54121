"""scan against the Python loop that it stands for."""

import numpy as np
import pytest

import tensorwire as tw
from gradients.finite_differences import check
from tensorwire import nn, static

rng = np.random.default_rng(0)
H, XS, W = rng.normal(size=3), rng.normal(size=(4, 3)), rng.normal(size=(3, 3))


def in_python(fn, carry, xs, reverse=False):
    ys = []
    for x in xs[::-1] if reverse else xs:
        carry, y = fn(carry, x)
        ys.append(y)
    return carry, tw.stack(ys[::-1] if reverse else ys)


def network(scan, h, xs, w, reverse=False):
    def cell(carry, x):
        h, count = carry
        h = static.cond(count % 2 == 0, lambda: tw.tanh(h @ w + x), lambda: h * x)
        return (h, count + 1), (h * x).sum()

    (h, _), ys = scan(cell, (h, tw.asarray(0)), xs, reverse=reverse)
    return h, ys


def loss(scan, reverse=False):
    return lambda *inputs: sum(tw.sin(out).sum() for out in network(scan, *inputs, reverse))


def close(found, expected):
    for one, other in zip(*tw.to_numpy([list(found), list(expected)]), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("wrap", [lambda f: f, tw.jit])
@pytest.mark.parametrize("reverse", [False, True])
def test_results_and_gradients_are_the_loops(wrap, reverse):
    inputs = list(map(tw.asarray, (H, XS, W)))
    close(wrap(lambda *xs: network(tw.scan, *xs, reverse))(*inputs), network(in_python, *inputs, reverse))
    expected = tw.value_and_grad(loss(in_python, reverse), (0, 1, 2))(*inputs)[1]
    close(wrap(tw.value_and_grad(loss(tw.scan, reverse), (0, 1, 2)))(*inputs)[1], expected)
    close(tw.value_and_grad(wrap(loss(tw.scan, reverse)), (0, 1, 2))(*inputs)[1], expected)


def test_second_order():
    check(lambda h, xs, w: network(tw.scan, h, xs, w), [H, XS, W])


def test_it_composes_with_vmap_and_hessian():
    batch, h, w = tw.asarray(np.stack([XS, XS * 2])), tw.asarray(H), tw.asarray(W)
    each = [tw.value_and_grad(loss(in_python), 2)(h, xs, w)[1] for xs in batch]
    close(tw.vmap(tw.value_and_grad(loss(tw.scan), 2), (None, 0, None))(h, batch, w)[1], each)
    total = tw.value_and_grad(lambda w: tw.vmap(loss(tw.scan), (None, 0, None))(h, batch, w).sum())(w)[1]
    close([total], [sum(each)])
    close([tw.hessian(loss(tw.scan))(h, batch[0], w)], [tw.hessian(loss(in_python))(h, batch[0], w)])
    close(tw.scan(lambda c, xs: (c + tw.vmap(tw.max)(xs), None), tw.zeros(4), batch)[:1], [3 * XS.max(1)])


def test_the_trace_does_not_grow_with_the_length():
    def size(length):
        with static.program_guard(program := static.Program()):
            xs = static.data("xs", (length, 3), "float64")
            xs.stop_gradient = False
            program.output("g", static.gradients(loss(tw.scan)(tw.asarray(H), xs, tw.asarray(W)), [xs])[0])
        return len(program.saved().block.packed)

    assert size(1000) == size(60_000)


def test_a_named_length():
    with static.program_guard(program := static.Program()):
        xs = static.data("xs", ("length",), "float64")
        xs.stop_gradient = False
        _, ys = tw.scan(lambda total, x: (total + x, total + x), 0.0, xs)
        (g,) = static.gradients(ys, [xs])
    for length in 0, 1, 4:
        found = static.Executor().run(program, {"xs": np.ones(length)}, [ys, g])
        close(found, [np.arange(1, length + 1), np.arange(length, 0, -1)])


def test_a_number_takes_the_dtype_that_the_step_gives_it():
    (total, count), ys = tw.scan(lambda c, x: ((c[0] + x, c[1] + 1), None), (0, 0), tw.ones(3, "float32") / 2)
    assert (total.dtype, total.item(), count.dtype, count.item(), ys) == (tw.float32, 1.5, tw.int64, 3, None)


def test_a_length_with_no_xs_and_a_write_to_the_carry():
    def step(state, _):
        state[:] = tw.stack([state[1], state.sum()])
        return state, {"first": state[0]}

    start = tw.asarray([0, 1])
    assert tw.scan(step, start, length=6)[1]["first"].tolist() == [1, 1, 2, 3, 5, 8]
    assert start.tolist() == [0, 1]


def test_each_step_draws_afresh_and_the_gradient_sees_the_same():
    def total(xs):
        ys = tw.scan(lambda c, x: (c, nn.dropout(x)), None, xs)[1]
        return ys.sum(), ys

    (_, ys), g = tw.to_numpy(tw.value_and_grad(total, has_aux=True)(tw.ones((3, 64))))
    assert len(np.unique(ys, axis=0)) == 3 and (g == ys).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.scan(lambda c, x: c + x, H, XS), r"must return \(carry, y\)"),
        (lambda: tw.scan(lambda c, x: (c + x, None), 0.0, XS), "must keep its shape and dtype"),
        (lambda: tw.scan(lambda c, x: ((c, c), None), H, XS), "must keep one structure"),
        (lambda: tw.scan(lambda c, x: (c, x), H, (XS, W)), "the lengths 4 and 3 differ"),
        (lambda: tw.scan(lambda c, x: (c, x), H, XS, length=3), "the length cannot be 3"),
        (lambda: tw.scan(lambda c, x: (c, x), H), "either xs or a length"),
    ],
)
def test_what_is_no_scan_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_carry_that_the_loss_does_not_use_stays_out_of_the_gradient():
    def total(w):
        def step(carry, x):
            size = static.while_loop(lambda v: v > 1, lambda v: v / 2, carry[2] + x[0])
            return (carry[0] + (w * x).sum() * carry[2], tw.sqrt(((w * x) ** 2).sum()), size), None

        loss, _, size = tw.scan(step, (0.0, 0.0, 1.0), tw.asarray([[1.0, 2], [0, 0]]))[0]
        assert size.stop_gradient
        return loss

    assert tw.value_and_grad(total)(0.5)[1].item() == 3


@pytest.mark.parametrize(
    ("init", "step"),
    [
        (0.0, lambda t, x: (t + 0.1, x * t)),
        (0, lambda i, x: (i + 1, x / (1 - 0.9 ** (i + 1)))),
        (0, lambda i, x: (i + 0.5, static.cond(i > 0, lambda: x * i, lambda: x))),
        ((0, 0), lambda c, x: ((c[1], c[0] + x), c[0] + x)),
        (300, lambda i, x: (i + 1, x.astype("int8") < i)),
    ],
)
def test_a_number_in_the_carry_promotes_as_it_does_in_a_loop(init, step):
    xs = tw.arange(4, dtype="float32")
    found, expected = (scan(step, init, xs)[1].numpy() for scan in (tw.scan, in_python))
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_what_would_differ_from_the_loop_is_refused():
    images, w = tw.asarray(np.ones((1, 2, 2, 2)), layout="NHWC"), tw.asarray(2.0)
    w.stop_gradient = False
    with pytest.raises(tw.ProgramError, match="NHWC"):
        tw.scan(lambda c, _: (c + images, None), tw.zeros(images.shape), length=1)
    with pytest.raises(tw.GradientError, match="an earlier step"):
        tw.scan(lambda c, _: (c * w, tw.grad(c * w, w, retain_graph=True)[0]), tw.ones(()), length=3)
    with pytest.raises(tw.ProgramError, match="None only where"):
        tw.scan(lambda c, x: (x, x), None, XS)
