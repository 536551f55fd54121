"""jit around gradients, inside them, and with the optimisers."""

import numpy as np
import pytest

import tensorwire as tw
from tensorwire.static import cond, while_loop

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def leaf(data):
    x = tw.asarray(data, "float64")
    x.stop_gradient = False
    return x


def slope(fn):
    return lambda x: tw.value_and_grad(fn)(x)[1]


def test_jit_of_a_training_step(any_session):
    @tw.jit
    def step(w, x):
        loss, grad = tw.value_and_grad(lambda w: tw.sum((w - x) ** 2))(w)
        return loss, w - 0.25 * grad

    w, x = tw.zeros(2), tw.asarray([4.0, 8.0])
    for _ in range(2):
        loss, w = step(w, x)
    assert (loss.item(), w.tolist()) == (20, [3, 6])


def test_inside_and_around_value_and_grad_to_any_order(any_session, op_by_op):
    jit = tw.jit
    power = jit(lambda x: x**4)
    for third in slope(slope(slope(power))), slope(jit(slope(slope(power)))), jit(slope(jit(slope(slope(power))))):
        assert [third(x).item() for x in (2.0, 3.0)] == [48, 72]
    assert not op_by_op()


def test_backward_through_a_call_reaches_arguments_and_captures(same_as_eager):
    def scenario(jit):
        w, x, unused = leaf([1, 2]), leaf([3, 4]), leaf(0)
        w.register_hook(lambda grad: grad * 10)
        fn = jit(lambda x, unused, scale: (tw.sum(w * x * w) * scale, tw.argmax(x), unused * 2))
        for scale in 1.0, 2.0:
            loss, position, _ = fn(x * 2, unused, scale)
            loss.backward()
        with tw.no_grad():
            plain = fn(x, unused, 1.0)
        return w.grad, x.grad, unused.grad, position, plain

    same_as_eager(scenario)


def test_backward_uses_the_values_and_draws_of_the_call(same_as_eager):
    def scenario(jit):
        x, scale = leaf(np.ones(16)), tw.full(16, 3.0)
        fn = jit(lambda x: tw.nn.dropout(x) * scale)
        y, _ = fn(x), fn(x)
        scale += 100
        y.backward()
        return y, x.grad

    y, grad = same_as_eager(scenario)
    assert y.tolist() == grad.tolist() and set(y.tolist()) == {0, 6}


def test_gradients_pass_through_a_write(same_as_eager):
    def scenario(jit):
        x, total = leaf([2]), tw.ones(1)
        fn = jit(lambda total, x: total.__imul__(x * x))
        fn(total, x), fn(total, x)
        total.backward()
        return total, x.grad

    assert same_as_eager(scenario)[1].item() == 32


def test_a_leaf_may_be_written_only_under_no_grad(session):
    w, fn = leaf([1]), tw.jit(tw.increment)
    with tw.no_grad():
        fn(w)
    with pytest.raises(tw.GradientError, match="no_grad"):
        fn(w)
    assert (w.item(), w.is_leaf, w.stop_gradient) == (2, True, False)


def test_backward_inside_accumulates(same_as_eager, op_by_op):
    def scenario(jit):
        w, seen = leaf([1, 2]), []
        fn = jit(lambda x: tw.sum(w * w * x).backward())
        for clear in False, False, True, False:
            fn(np.array([3.0, 4.0]))
            seen.append(w.grad.copy())
            if clear:
                w.clear_grad()
        return seen

    assert [grad.tolist() for grad in same_as_eager(scenario)] == [[6, 16], [12, 32], [18, 48], [6, 16]]
    assert not op_by_op()


def test_a_gradient_can_be_clipped_in_place(same_as_eager):
    def scenario(jit):
        @jit
        def clip(params):
            for grad in [p.grad for p in params]:
                grad /= tw.max(grad)
                grad[0] = 0

        params = [leaf([1, 2, 4])]
        (params[0] ** 2).backward()
        clip(params)
        return params[0].grad

    assert same_as_eager(scenario).tolist() == [0, 0.5, 1]


def test_a_result_that_was_made_a_leaf_is_one(same_as_eager):
    def scenario(jit):
        @jit
        def step(w):
            w = (w - 1).detach()
            w.stop_gradient = False
            return w

        w = step(step(leaf([3, 4])))
        (w * w).backward()
        return w, w.grad

    same_as_eager(scenario)


def test_a_sparse_gradient_stays_sparse(same_as_eager):
    def scenario(jit):
        outside, inside = leaf(np.ones((4, 1))), leaf(np.ones((4, 1)))
        jit(lambda ids: tw.nn.embedding(ids, outside, sparse=True))(np.array([1, 1])).backward()
        jit(lambda ids: tw.nn.embedding(ids, inside, sparse=True).backward())(np.array([2, 1]))
        return outside.grad, inside.grad

    assert all(isinstance(grad, tw.SelectedRows) for grad in same_as_eager(scenario))


def test_a_custom_backward_reads_what_it_captures_afresh(same_as_eager):
    def scenario(jit):
        class Scaled(tw.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad * scale)

        x, scale, fn = leaf([1]), tw.asarray([5.0]), jit(Scaled.apply)
        fn(x).backward()
        scale += 1
        fn(x).backward()
        return x.grad

    assert same_as_eager(scenario).item() == 11


def hooked(x):
    x.register_hook(lambda grad: grad * 10)
    return x


def watch(x):
    x.stop_gradient = False
    return x * x


@pytest.mark.parametrize(
    "use",
    [
        lambda jit, x: jit(lambda a, b: tw.grad(a * b, b))(x, x),
        lambda jit, x: jit(lambda a, b: tw.grad(a * b, b))(x * x, x),
        lambda jit, x: jit(lambda a: (a * 2).backward())(x[:1]),
        lambda jit, x: jit(lambda a: (a * 2).backward())(hooked(x)),
        lambda jit, x: jit(lambda a: setattr(a, "stop_gradient", True))(x),
        lambda jit, x: (setattr(x, "stop_gradient", True), jit(watch)(x).backward()),
    ],
    ids=["twice", "history", "view", "hook", "stops", "starts"],
)
def test_what_a_trace_cannot_follow_runs_op_by_op(same_as_eager, op_by_op, use):
    def scenario(jit):
        x = leaf([2, 3])
        return use(jit, x), x, x.grad

    same_as_eager(scenario)
    assert len(op_by_op()) == 1


def test_backward_inside_cannot_go_on_outside(session):
    x = leaf(2)
    with pytest.raises(tw.GradientError, match="call it outside"):
        tw.jit(lambda y: (y * 2).backward())(x * x)
    assert x.grad is None


def test_with_branches_and_loops(any_session):
    def kink(x):
        return cond(x > 0, lambda: x * x, lambda: -x)

    for fn in slope(tw.jit(kink)), tw.jit(slope(kink)):
        assert [fn(x).item() for x in (2.0, -2.0)] == [4, -1]

    @tw.jit
    def descend(w):
        gradient = slope(lambda w: (w - 8) ** 2)
        return while_loop(lambda w, n: n < 3, lambda w, n: (w - 0.25 * gradient(w), n + 1), (w, 0))[0]

    assert descend(tw.zeros(())).item() == 7
    with pytest.raises(tw.GradientError, match="while_loop"):
        slope(descend)(0.0)


@pytest.mark.parametrize("use", [lambda w: w.grad, lambda w: w.clear_grad()])
def test_a_branch_cannot_use_an_outer_grad(session, use):
    w = leaf(1)
    with pytest.raises(tw.ProgramError, match=r"\.grad"):
        tw.jit(lambda flag: cond(flag, lambda: use(w), lambda: None))(tw.asarray(True))


OPTIMISERS = {
    "SGD": lambda params: tw.optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda params: tw.optim.AdamW(params, 0.1),
}


@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.parametrize("style", ["backward", "value_and_grad", "the step alone"])
def test_with_the_optimisers(any_session, same_as_eager, op_by_op, name, style):
    def loss(params, x):
        return tw.sum((params["w"] * x + params["b"] - 1) ** 2)

    def scenario(jit):
        params = {"w": leaf([1, 2]), "b": leaf(0)}
        optimiser, held = OPTIMISERS[name](params), []
        update = jit(optimiser.step)

        def step(x):
            if style == "value_and_grad":
                return update(tw.value_and_grad(loss)(params, x)[1])
            loss(params, x).backward()
            update()
            optimiser.zero_grad()

        step = step if style == "the step alone" else jit(step)
        for n in range(1, 9):
            step(np.array([0.5, 1 / n]))
            optimiser.lr = 0.1 / n
            held.append(any_session.stats().tensors)
        assert held[-1] <= held[0]
        return params, optimiser.state_dict()

    same_as_eager(scenario)
    assert not op_by_op()
