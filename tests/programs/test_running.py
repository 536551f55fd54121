"""Building and running programs: feeds, fetches, captures, places and cost."""

import numpy as np
import pytest

import tensorwire as tw
from servers import serve
from tensorwire.static import Executor, Program, data, gradients, program_guard


def test_increment_in_a_program_starts_afresh_each_run(program, run):
    with program_guard(program):
        y = tw.increment(tw.full((1,), 5, dtype="int64"), 3)
        z = tw.increment(tw.asarray([1.0]))
        x = tw.increment(data("x", (1,)))
    fed = tw.zeros(1)
    assert not y.initialized
    assert run(y, z, x, x=fed) == run(y, z, x, x=fed) == [[8], [2], [1]]


def test_gradient_through_increments_of_an_integer(any_session, program):
    with program_guard(program):
        y = x = tw.full((1,), 1, dtype="int64")
        x.stop_gradient = False
        for _ in range(4):
            y = tw.increment(y, 1.0, inplace=False)
        dx = gradients(y, x)
    results = Executor("cpu").run(program, fetch_list=[y, dx])
    assert [(r.dtype, r.tolist()) for r in results] == [(np.int64, [5]), (np.int64, [1])]


def test_device_guard_moves_an_in_place_operand(any_session, other, monkeypatch):
    monkeypatch.setattr("tensorwire.static.program._default", Program())
    with program_guard():
        with tw.device_guard(other):
            x = tw.full((1,), 0, dtype="float32")
        with tw.device_guard(any_session.places[0]):
            x = tw.increment(x)
    assert "copy_to" in [op.name for op in tw.static.default_main_program().ops]
    assert x.place == other
    assert Executor(other).run(fetch_list=[x])[0].tolist() == [1]


def test_ops_outside_a_guard_run_on_the_executors_place(any_session, program, place, other):
    weight = tw.ones(2)
    with program_guard(program):
        with tw.static.device_guard(place):
            pinned = data("x", (2,)) + weight
        free = pinned * 2
        weight += free
    results = Executor(other).run(program, {"x": [1, 2]}, [pinned, free], return_numpy=False)
    assert [(x.place, x.tolist()) for x in (*results, weight)] == [(place, [2, 3]), (other, [4, 6]), (place, [5, 7])]


def test_any_batch_size_and_a_captured_tensor_that_is_written(program, run):
    calls, weight = tw.zeros((), dtype="int64"), tw.ones((3, 2))
    with program_guard(program):
        y = data("x", (None, 3), "float64") @ weight
        tw.increment(calls)
    assert (y.shape, calls.item()) == ((None, 2), 0)
    for rows in 1, 5, 0:
        assert run(y, x=np.ones((rows, 3))) == [[[3, 3]] * rows]
    weight *= 2
    assert (run(y, x=np.ones((1, 3))), calls.item()) == ([[[6, 6]]], 4)


LOSSES = {
    "mean": lambda x, w: tw.mean(tw.tanh(x @ w) ** 2),
    "broadcast": lambda x, w: tw.sum((x + w[:, 0]) * tw.sum(x, axis=1, keepdims=True)),
    "centred": lambda x, w: tw.sum(tw.exp(x - tw.mean(x, axis=0)) @ w),
    "softmax": lambda x, w: tw.sum(tw.nn.softmax(tw.nn.linear(x, w.T, w[0])) ** 2),
    "entropy": lambda x, w: tw.nn.cross_entropy(x @ w, tw.argmax(x[:, :2], axis=1)),
    "views": lambda x, w: tw.sum(tw.reshape(x[:, 1:].T, (-1,)) ** 3) * w[0, 0],
    "joined": lambda x, w: tw.sum(tw.max(tw.concat([x, x @ w], axis=1), axis=0) ** 2),
    "normalised": lambda x, w: tw.sum(tw.var(tw.nn.layer_norm(x, w[:, 0]), axis=0)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_with_an_open_batch_size_match_eager_ones(session, program, name):
    def derivatives(x, grad):
        first = grad(LOSSES[name](x, w), [x, w])
        return first + grad(tw.sum(first[0] ** 2) + tw.sum(first[1] ** 2), [w])

    rng = np.random.default_rng(0)
    w = tw.asarray(rng.normal(size=(3, 2)))
    w.stop_gradient = False
    with program_guard(program):
        x = data("x", (None, 3))
        x.stop_gradient = False
        fetches = derivatives(x, gradients)
    for rows in 1, 3, 4:
        x = tw.asarray(rng.normal(size=(rows, 3)))
        x.stop_gradient = False
        expected = derivatives(x, lambda y, xs: tw.grad(y, xs, create_graph=True))
        for got, want in zip(Executor().run(program, {"x": x}, fetches), expected, strict=True):
            np.testing.assert_allclose(got, want.numpy(), atol=1e-10, strict=True)


def test_gradients_take_a_cotangent_and_give_none_for_the_unreachable(program, run):
    with program_guard(program):
        x, unused, plain = data("x", (2,)), data("unused", ()), data("plain", ())
        x.stop_gradient = unused.stop_gradient = False
        grads = gradients(x * x * plain, [x, unused, plain], tw.asarray([1.0, 10.0]))
    assert grads[1:] == [None, None]
    assert run(grads[0], x=[1, 2], plain=2) == [[4, 80]]


@pytest.mark.parametrize("use", [len, lambda x: tw.zeros(x.shape), lambda x: tw.reshape(x, (x.shape[0], 1, 3)), list])
def test_an_op_that_needs_an_open_size_refuses(program, use):
    with program_guard(program), pytest.raises(tw.TensorwireError, match=r"None|open"):
        use(data("x", (None, 3)))


def test_open_sizes_are_checked_against_each_other_when_run(program, run):
    with program_guard(program):
        y = data("a", (None,)) + data("b", (None,))
    with pytest.raises(ValueError, match=r"add.*\(2,\).*\(3,\)"):
        run(y, a=[1, 2], b=[1, 2, 3])
    assert run(y, a=[1], b=[1, 2]) == [[2, 3]]


def test_fetches_may_repeat_and_be_feeds_views_or_captures(program, run):
    weight = tw.asarray([1.0, 2.0])
    with program_guard(program):
        x = data("x", (2,))
        y = x * weight
        head = y[:1]
        y += 1
    assert run(y, y, x, "x", weight, head, x=[3, 4]) == [[4, 9], [4, 9], [3, 4], [3, 4], [1, 2], [4]]
    assert run() == []


def test_a_write_does_not_reach_other_holders_of_the_old_value(program, run):
    weight = tw.ones(2)
    twin = weight.detach()
    with program_guard(program):
        x = data("x", (2,))
        weight += 1
        y = x + twin + weight
    assert run(y, x=weight) == [[4, 4]]
    assert run(y, x=weight) == [[6, 6]]
    (kept,) = Executor().run(program, fetch_list=[weight], return_numpy=False)
    run()
    assert (twin.tolist(), kept.tolist(), weight.tolist()) == ([1, 1], [4, 4], [5, 5])


def test_captured_tensors_can_be_swapped_and_written_through_views(program, run):
    a, b = tw.zeros(2), tw.ones(2)
    last = a[1:]
    with program_guard(program):
        old = a.copy()
        tw.assign(b, a)
        tw.assign(old, b)
        last += 5
    run()
    assert (a.tolist(), b.tolist(), last.tolist()) == ([1, 6], [0, 0], [6])


def test_assigning_another_shape_leaves_views_the_old_value(program, run):
    x = tw.arange(3)
    last = x[2:]
    with program_guard(program):
        tw.assign(tw.zeros(1), x)
    run()
    assert (x.tolist(), last.tolist()) == ([0], [2])
    with pytest.raises(tw.ProgramError, match=r"captured as int64\[3\].*has become float64\[1\]"):
        run()


def test_a_failed_run_leaves_captured_tensors_as_they_were(program, run):
    weight = tw.ones(3)
    with program_guard(program):
        weight += 1
        y = weight[data("i", (1,), "int64")]
    with pytest.raises(IndexError):
        run(y, i=[7])
    assert run(y, i=[0]) == [[2]]


def test_each_run_draws_what_eager_code_would(program, run):
    with program_guard(program):
        y = tw.random.normal((2,)) + tw.random.uniform((2,))
    tw.random.seed(1)
    drawn = [run(y)[0] for _ in range(2)]
    tw.random.seed(1)
    assert drawn == [(tw.random.normal((2,)) + tw.random.uniform((2,))).tolist() for _ in range(2)]


def test_structured_feeds_and_fetches(any_session, program):
    with program_guard(program):
        array = data("array", [(None,), (2, 2)], kind=tw.TensorArray)
        sparse = data("sparse", (5, 2), kind=tw.SelectedRows)
        fetches = [tw.assign(array), tw.assign(sparse) * 2, sparse.to_dense()]
    feed = {"array": tw.TensorArray([[1.0], np.eye(2)]), "sparse": tw.SelectedRows([3, 3], np.eye(2), 5)}
    array, sparse, dense = Executor().run(program, feed, fetches)
    assert isinstance(array, tw.TensorArray) and [item.tolist() for item in array] == [[1], [[1, 0], [0, 1]]]
    assert (sparse.rows.tolist(), sparse.value.tolist(), sparse.height) == ([3, 3], [[2, 0], [0, 2]], 5)
    assert dense[3].tolist() == [1, 1]
    assert Executor().run(program, {"sparse": sparse}, fetches[2])[0][3].tolist() == [2, 2]
    assert sparse.merge().value.tolist() == [[2, 2]]
    for name, wrong in ("array", tw.TensorArray([[1.0]])), ("sparse", tw.SelectedRows([0], [[1.0, 1.0]], 4)):
        with pytest.raises(tw.ProgramError, match=name):
            Executor().run(program, {**feed, name: wrong}, fetches)


def test_a_program_is_sent_once_and_a_run_is_one_round_trip(any_session, program, run, monkeypatch):
    with program_guard(program):
        n = data("n", (), "int64")
        (count,) = tw.static.while_loop(lambda i: i < n, lambda i: i + 1, [0])
        double = count * 2
    sent, submit = [], any_session.submit
    monkeypatch.setattr(
        any_session, "submit", lambda item, *rest: (sent.append(type(item).__name__), submit(item, *rest))[1]
    )
    assert [run(count, n=50), run(count, double, n=3), run(double, n=0)] == [[50], [3, 6], [0]]
    assert (sent.count("Define"), any_session.stats().round_trips) == (1, 3)


def test_what_is_not_needed_is_not_run(program, run):
    with program_guard(program):
        x = data("x", (2, 2))
        inverse, y = tw.linalg.inv(x), x + 1
        data("spare", ()) * 2
    assert run(y, x=np.zeros((2, 2))) == [[[1, 1], [1, 1]]]
    with pytest.raises(np.linalg.LinAlgError):
        run(inverse, x=np.zeros((2, 2)))


def test_each_value_is_freed_after_its_last_use(place, program):
    with program_guard(program):
        x = tw.ones(1 << 17)  # 1 MiB
        for _ in range(40):
            x = tw.roll(x, 1) + 1
        total = tw.sum(x)
    with serve("--memory-limit", "6MiB", places=str(place)) as small, tw.connect(small.url) as session:
        assert Executor().run(program, fetch_list=[total])[0] == 41 << 17
        assert session.stats().bytes < 1 << 20


@pytest.mark.parametrize("read", [tw.Tensor.numpy, tw.Tensor.item, bool, float, np.asarray, lambda x: x + 1])
def test_reading_a_symbolic_tensor(session, program, read):
    with program_guard(program):
        x = data("x", ())
    with pytest.raises(tw.ProgramError, match="symbolic"):
        read(x)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, "'x' is missing"),
        ({"x": [[1, 2, 3]]}, r"'x' must have the shape \(None, 2\), not \(1, 3\)"),
        ({"x": [1, 2]}, "'x' must have the shape"),
        ({"x": [[1.5, 2]]}, "'x' must be int8"),
        ({"x": [[1, 300]]}, "'x' has values that do not fit"),
        ({"x": [[1], [1, 2]]}, "'x'"),
        ({"x": [[1, 2]], "y": 1}, "no input 'y'"),
    ],
)
def test_a_wrong_feed_is_named(session, program, feed, message):
    with program_guard(program):
        y = data("x", (None, 2), "int8") + 1
    with pytest.raises(tw.TensorwireError, match=message):
        Executor().run(program, feed, [y])


def test_a_fetch_must_belong_to_the_program(program, run):
    with program_guard(Program()):
        foreign = tw.ones(1)
    for fetch, message in (foreign, "another program"), (tw.ones(1), "eager"), ("y", "no output 'y'"):
        with pytest.raises(tw.ProgramError, match=message):
            run(fetch)
    with program_guard(program), pytest.raises(tw.ProgramError, match="another program"):
        foreign + 1


def test_arguments_of_the_wrong_type(program):
    for wrong in (
        lambda: Executor().run("model.twp"),
        lambda: Executor().run(program, [1]),
        program_guard("main").__enter__,
    ):
        with pytest.raises(TypeError, match=r"Program|dict"):
            wrong()


def test_the_listing(session, program):
    weight = tw.ones(2)
    with program_guard(program):
        x = data("x", (None, 2))
        y = tw.sum(x * weight, axis=1)
        program.output("y", tw.static.cond(tw.any(y > 0), lambda: -y, lambda: y))
        weight += 1
    text = str(program)
    for part in "data('x')", "captured", "multiply(%0, %1)", "axis=(1,)", "then(", "negative(", "write", "output 'y'":
        assert part in text
    assert "?" not in text.replace("[?", "")
