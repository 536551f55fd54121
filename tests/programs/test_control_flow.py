"""Branches and loops, and gradients through them."""

import numpy as np
import pytest

import tensorwire as tw
from tensorwire.static import Executor, cond, data, gradients, program_guard, while_loop


def watched(name, shape=()):
    x = data(name, shape)
    x.stop_gradient = False
    return x


def test_only_the_branch_taken_runs(program, run):
    with program_guard(program):
        x = data("x", (1, 1))
        result = cond(x != 0, lambda: {"y": tw.linalg.inv(x), "n": 1}, lambda: {"n": 0, "y": x})
    assert run(result["y"], result["n"], x=[[4]]) == [[[0.25]], 1]
    assert run(result["y"], result["n"], x=[[0]]) == [[[0]], 0]


def test_a_number_takes_the_dtype_of_the_other_branch(program, run):
    with program_guard(program):
        x = data("x", (), "float32")
        results = cond(x > 0, lambda: x, lambda: 0), cond(x > 0, lambda: 0, lambda: x)
    assert [y.dtype for y in results] == [tw.float32] * 2
    assert (run(*results, x=2), run(*results, x=-2)) == ([2, 0], [0, -2])


def test_two_numbers_meet_in_the_wider_dtype_and_equal_text_passes(program, run):
    with program_guard(program):
        flag = data("flag", (), "bool")
        first, second, text = cond(flag, lambda: (0.5, 1, "same"), lambda: (0, 1.5, "same"))
    assert (run(first, second, flag=True), run(first, second, flag=False), text) == ([0.5, 1], [0, 1.5], "same")


def test_gradients_through_cond_to_third_order(program, run):
    with program_guard(program):
        x = watched("x")
        found = [cond(x > 0, lambda: x**4, lambda: tw.sin(x)) * x]
        for _ in range(3):
            found += gradients(found[-1], x)
    assert run(*found, x=2) == [32, 80, 160, 240]
    s, c = np.sin(-1), np.cos(-1)
    assert run(*found, x=-1) == pytest.approx([-s, s - c, 2 * c + s, c - 3 * s])


def test_second_order_through_nested_conds_with_an_open_size(program, run):
    w = tw.asarray(3.0)
    w.stop_gradient = False
    with program_guard(program):
        x = watched("x", (None,))
        total = tw.sum(x)
        y = cond(total > 0, lambda: cond(total > 10, lambda: x, lambda: (x * w) ** 2), lambda: x**3)
        dx, dw = gradients(y, [x, w])
        fetches = [dx, dw, *gradients(dx, [x, w])]
    assert run(*fetches, x=[20]) == [[1], 0, [0], 0]
    assert run(*fetches, x=[1, 2]) == [[18, 36], 30, [18, 18], 36]
    assert run(*fetches, x=[-1, -2, 0]) == [[3, 12, 0], 0, [-6, -12, 0], 0]


def test_the_other_branch_cannot_spoil_a_gradient(program, run):
    with program_guard(program):
        x, unused = watched("x"), watched("unused")
        y, _ = cond(x > 0, lambda: (tw.sqrt(x), unused * 2), lambda: (x * 0, unused))
        dx, by_unused = gradients(y, [x, unused])
    assert by_unused is None
    assert (run(dx, x=4, unused=0), run(dx, x=-4, unused=0)) == ([0.25], [0])


def test_a_gradient_through_cond_uses_the_same_random_draw(program, run):
    with program_guard(program):
        x = watched("x", (32,))
        y = cond(tw.sum(x) > 0, lambda: tw.nn.dropout(x), lambda: x)
        (dx,) = gradients(y, x)
    tw.random.seed(0)
    value, grad = run(y, dx, x=np.ones(32))
    assert value == grad and set(value) == {0, 2}


def test_a_gradient_through_a_branch_on_another_place(program, run, other):
    def there():
        with tw.device_guard(other):
            return x * x

    with program_guard(program):
        x = watched("x")
        (dx,) = gradients(cond(x > 0, there, lambda: -x), x)
    assert (run(dx, x=3), run(dx, x=-3)) == ([6], [-1])


def collatz(n):
    def body(n, state):
        state["steps"] += 1
        return cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), state

    return while_loop(lambda n, state: n > 1, body, (n, {"steps": 0}))[1]["steps"]


def test_a_loop_means_the_same_eagerly_and_in_a_program(program, run):
    with program_guard(program):
        steps = collatz(data("n", (), "int64"))
    assert [run(steps, n=n)[0] for n in (1, 6, 27)] == [0, 8, 111]
    assert collatz(tw.asarray(6)).item() == 8


def test_a_loop_leaves_its_initial_values_and_captures_alone(program, run):
    def body(i, x):
        x[i] = start[i] + tw.sum(x)
        return i + 1, x

    start = tw.ones(3)
    with program_guard(program):
        _, y = while_loop(lambda i, x: i < 3, body, (0, start))
    assert run(y) == run(y) == [[4, 7, 13]]
    assert start.tolist() == [1, 1, 1]


def test_each_iteration_draws_afresh(program, run):
    def body(i, x):
        x[i] = tw.random.uniform(())
        return i + 1, x

    with program_guard(program):
        _, y = while_loop(lambda i, x: i < 4, body, (0, tw.zeros(4)))
    tw.random.seed(0)
    assert len({*run(y)[0], *run(y)[0]}) == 8


def test_a_gradient_through_a_loop_is_refused(program):
    with program_guard(program):
        x = watched("x")
        for body, start in (lambda y: y * 2, x), (lambda y: y * x, 1.0):
            y = while_loop(lambda y: y < 10, body, start)
            with pytest.raises(tw.GradientError, match="while_loop has no gradient"):
                gradients(y + x, x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: cond(x[0] > 0, lambda: x, lambda: x[:1]), "both branches must keep one shape"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: x.astype("float32")), "both branches must keep one shape"),
        (lambda x: cond(x[0] > 0, lambda: (x, x), lambda: x), "both branches must keep one structure"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: (x, x)), "both branches must keep one structure"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: None), "None"),
        (lambda x: cond(x[0] > 0, lambda: "a", lambda: "b"), "'a' where the other gives 'b'"),
        (lambda x: cond(x[0] > 0, lambda: tw.argmax(x), lambda: 0.5), "both branches must keep one shape and dtype"),
        (lambda x: while_loop(lambda i: i < 9, lambda i: 9.5, [0]), "loop variables must keep one"),
        (lambda x: while_loop(lambda i: i < 9, lambda i: None, [0]), "must return the loop variables"),
        (lambda x: cond(x > 0, lambda: x, lambda: x), "one element"),
        (lambda x: while_loop(lambda y: y[0] < 9, lambda y: tw.concat([y, y]), [x]), "loop variables must keep one"),
        (lambda x: while_loop(lambda i: i < 9, lambda i: i + 0.5, [0]), "loop variables must keep one"),
        (lambda x: while_loop(lambda y, i: i < 9, lambda y, i: (y,), [x, 0]), "loop variables must keep one"),
        (lambda x: while_loop(lambda y, i: i < 9, lambda y, i: ([y, y], i), [x, 0]), "must keep one structure"),
        (lambda x: cond(x[0] > 0, lambda: data("late", ()), lambda: x), "top level"),
        (lambda x: x[x > 0], "depends on the data"),
    ],
)
def test_mistakes_are_reported_while_building(program, build, message):
    with program_guard(program), pytest.raises(tw.TensorwireError, match=message):
        build(data("x", (2,)))


@pytest.mark.parametrize(
    "write", [tw.increment, lambda x: x.__setitem__(0, 1), lambda x: x[:1].__iadd__(1), lambda x: tw.assign(x * 2, x)]
)
def test_a_block_cannot_write_to_an_outer_tensor(session, program, write):
    eager = tw.zeros(2)
    with program_guard(program):
        x = data("x", (2,))
        for outer in x, eager:
            with pytest.raises(tw.ProgramError, match="cannot write to a tensor from outside"):
                cond(x[0] > 0, lambda outer=outer: write(outer), lambda: x)
            with pytest.raises(tw.ProgramError, match="cannot write to a tensor from outside"):
                while_loop(lambda i: i < 3, lambda i, outer=outer: (write(outer), i + 1)[1], [0])
    assert Executor().run(program, {"x": [1, 2]}, [x])[0].tolist() == [1, 2]
    assert eager.tolist() == [0, 0]


def test_a_tensor_cannot_leave_its_branch(program):
    leaked = []
    with program_guard(program):
        x = data("x", ())
        cond(x > 0, lambda: leaked.append(x * 2) or x, lambda: x)
        with pytest.raises(tw.ProgramError, match="branch"):
            leaked[0] + 1
