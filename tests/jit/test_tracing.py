"""What is an input, what is static, when a function is traced, and what a call costs."""

import collections
import dataclasses
import functools
import gc
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire as tw
from tensorwire.static import cond, while_loop
from tensorwire.tracing.jit import MAX_TRACES

many_traces = pytest.mark.filterwarnings("ignore:.*has been traced")


@pytest.fixture(autouse=True)
def no_retracing(request):
    with warnings.catch_warnings():
        if not request.node.get_closest_marker("filterwarnings"):
            warnings.simplefilter("error", RuntimeWarning)
        yield


def counted(fn):
    """`fn` under jit, and a list that grows by one for each trace."""
    traces = []
    return tw.jit(functools.wraps(fn)(lambda *args, **kwargs: traces.append(0) or fn(*args, **kwargs))), traces


def test_a_call_is_one_instruction_and_no_wait(any_session, monkeypatch):
    fn, traces = counted(lambda x, rate: tw.sum(tw.tanh(x) * (1 - rate) + x))
    x, sent, submit = tw.zeros(3), [], any_session.submit
    fn(x, 0.5)
    monkeypatch.setattr(any_session, "submit", lambda item, *rest: (sent.append(item), submit(item, *rest))[1])
    before = next(any_session.ids)
    results = [fn(x, rate) for rate in (0.1, 0.2, 0.3)]
    assert next(any_session.ids) - before - 1 == 3 >= len(sent)
    assert (len(traces), any_session.stats().round_trips) == (1, 0)
    assert tw.to_numpy(results) == [0, 0, 0]


def test_tensors_arrays_and_floats_are_inputs(any_session):
    fn, traces = counted(lambda x, array, number, scalar: x * array + number * scalar)
    for n in range(3):
        assert fn(tw.full(2, n), np.array([1, n]), n + 0.5, np.float32(n)).tolist() == [
            n * (n + 1.5),
            n * (2 * n + 0.5),
        ]
    assert len(traces) == 1


@many_traces
def test_everything_else_is_static(session):
    fn, traces = counted(lambda x, option: (x + 1, option))
    options = [1, 2, True, "1", None, np.int64(1), np.True_, tw.float32, len, range(2)]
    for option in options * 2:
        assert repr(fn(tw.ones(1), option)[1]) == repr(option)
    assert len(traces) == len(options)
    assert tw.jit(tw.sum)(tw.ones((2, 3)), axis=np.int64(1)).tolist() == [3, 3]


@many_traces
def test_a_new_shape_dtype_place_or_layout_is_a_new_trace(session, other):
    fn, traces = counted(lambda x: x + x)
    ones = np.ones((1, 1, 1, 2))
    inputs = [ones[0], ones, tw.asarray(ones, "int8"), tw.asarray(ones, device=other), tw.asarray(ones, layout="NHWC")]
    for x in list(map(tw.asarray, inputs)) * 2:
        y = fn(x)
        assert (y.dtype, y.place, y.layout, y.tolist()) == (x.dtype, x.place, x.layout, (x * 2).tolist())
    assert len(traces) == len(inputs)


class Attributes(dict):
    __getattr__ = dict.__getitem__


def test_containers_keep_their_types(same_as_eager):
    Pair = collections.namedtuple("Pair", "a b")

    def scenario(jit):
        def fn(pair, settings, *, array, sparse):
            return Pair(pair.b, [pair.a * settings.scale]), collections.OrderedDict(
                array=array[::-1], sparse=sparse * 2
            )

        array, sparse = tw.TensorArray([[1], [2, 3]]), tw.SelectedRows([1], [[1.0]], 2)
        return jit(fn)(Pair(tw.ones(2), None), Attributes(scale=3.0), sparse=sparse, array=array)

    same_as_eager(scenario)


FLOAT_USES = {
    "arithmetic": lambda x, a: (x * (2 * a + 1), x**a, x / (1 - a) ** 2, -a * x, x * abs(a % 1)),
    "comparisons": lambda x, a: (x * (a == 0.5), x * (a != 0.5), x * (a > 1)),
    "counting": lambda x, a: (x * ((a > 0) + (a > 1)), x * ((a > 1) - (a < 1)), x * -(a > 1), x * (True + (a > 1))),
    "operands": lambda x, a: (tw.clip(x, 0.0, a), tw.where(x > a, a, x), tw.maximum(x, a), x * np.sqrt(a)),
    "creation": lambda x, a: (tw.full(2, a), tw.full_like(x, a), tw.asarray(a, "float32"), tw.asarray([a, a])),
    "increment": lambda x, a: tw.increment(x, a, inplace=False),
    "a loop variable": lambda x, a: while_loop(lambda y: y < 10, lambda y: y * 2, a),
    "a branch's result": lambda x, a: cond(x[0] > a, lambda: x[0], lambda: a * 2),
}


@pytest.mark.parametrize("use", FLOAT_USES)
def test_a_float_input_promotes_as_a_python_float_does(same_as_eager, use):
    def scenario(jit):
        fn, x = jit(FLOAT_USES[use]), tw.asarray([1, 2], "float32")
        results = [fn(x, a) for a in (0.5, 1.5, 0.25, 2.0, 3.0, 4.0, 5.0)]  # so many that retracing would warn
        return [tw.asarray(y, "float32") for y in results] if use == "a branch's result" else results

    same_as_eager(scenario)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, p: x if p > 0.3 else -x,
        lambda x, p: x * math.copysign(1, 2 * p),
        lambda x, p: x * {0.5: 3}.get(p, 1),
        lambda x, p: x.astype("float32") * round(p / 3, 2),
        lambda x, p: x * p.is_integer(),
        lambda x, p: tw.nn.dropout(x, p),
        lambda x, p: tw.random.normal(2, std=p),
        lambda x, p: cond(x[0] > 0, lambda: x * math.exp(p / 2), lambda: x),
    ],
)
def test_a_float_whose_value_is_needed_becomes_static_and_the_others_do_not(same_as_eager, use):
    def scenario(jit):
        fn = jit(lambda x, settings: use(x, settings["p"]) * settings["scale"])
        return [fn(tw.ones(8), {"p": p, "scale": n + 0.5}) for n in range(6) for p in (0.5, 0.0, -0.0)]

    same_as_eager(scenario)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda n: ((tw.ones(1), n), {}), "argument step went from 4 to 5"),
        (lambda n: ((tw.ones(n), 0), {}), r"argument x went from float64\[4\].* to float64\[5\]"),
        (lambda n: ((tw.ones(1),), {"step": {"name": str(n)}}), r"argument step\['name'\] went from '4' to '5'"),
        (lambda n: ((tw.ones(1), [0.0] * n), {}), r"argument step\[4\] went from nothing to a float"),
        (lambda n: ((tw.ones(1), float(n)), {}), r"argument step went from 4\.0 to 5\.0.*reads its value"),
    ],
)
def test_repeated_retracing_warns_once_and_names_the_argument(session, arguments, message):
    @tw.jit
    def shifted(x, step):
        return x + 1 if step else x

    with pytest.warns(RuntimeWarning, match=f"shifted has been traced 6 times.*{message}") as caught:
        for args, kwargs in map(arguments, range(9)):
            shifted(*args, **kwargs)
    assert [warning.filename for warning in caught] == [__file__]


@many_traces
def test_the_cache_is_bounded_and_keeps_what_was_used_last(session):
    fn, traces = counted(lambda x, n: x + n)
    x, held = tw.zeros(1), []
    for n in range(3 * MAX_TRACES):
        fn(x, n), fn(x, 0)
        if n % MAX_TRACES == MAX_TRACES - 1:
            gc.collect()
            held.append(session.stats().tensors)
    assert len(traces) == 3 * MAX_TRACES and len(set(held)) == 1
    assert (fn(x, 1).item(), len(traces)) == (1, 3 * MAX_TRACES + 1)


def test_a_trace_does_not_hold_its_arguments(session):
    fn = tw.jit(lambda x, y: x + y)
    fn(tw.zeros(1 << 15), np.zeros(1 << 15))
    assert session.stats().bytes < 1 << 17


def test_one_function_serves_many_sessions(server):
    fn = tw.jit(lambda x: x + np.array([1, 2]))
    for n in range(7):
        with tw.connect(server.url):
            assert fn(tw.full(2, n)).tolist() == [n + 1, n + 2]


def test_one_function_serves_many_threads(session):
    fn = tw.jit(lambda x, a: x * a)
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: fn(tw.ones(()), float(n)).item(), range(100))) == list(range(100))


def test_methods_and_partials(same_as_eager):
    def scenario(jit):
        class Scale:
            def __init__(self, weight):
                self.weight = weight

            @jit
            def __call__(self, x):
                return x * self.weight

        two, three, x = Scale(tw.asarray(2)), Scale(tw.asarray(3)), tw.ones(1)
        return two(x), three(x), two(x), jit(three)(x), jit(functools.partial(tw.add, 4.0))(x)

    same_as_eager(scenario)


def test_random_ops_draw_what_they_would_eagerly(same_as_eager):
    def scenario(jit):
        fn = jit(lambda x: (tw.random.normal(2), tw.random.permutation(9), tw.nn.dropout(x)))
        return fn(tw.ones(16)), tw.random.uniform(1), fn(tw.ones(16))

    first, _, second = same_as_eager(scenario)
    assert all(x.tolist() != y.tolist() for x, y in zip(first, second))


def test_branches_and_loops_run_on_the_server(any_session, other):
    @tw.jit
    def collatz(n):
        def step(n, count):
            return cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return while_loop(lambda n, count: (n > 1) & (count < 1000), step, (n, 0))[1]

    counts = [collatz(tw.asarray(n, device=other)) for n in (1, 6, 27)]
    assert (tw.to_numpy(counts), counts[0].place, any_session.stats().round_trips) == ([0, 8, 111], other, 1)


def test_places(same_as_eager, place, other):
    def scenario(jit):
        fn = jit(lambda x, array: (x * array, x.copy_to(place), tw.ones(1), tw.ones_like(x)))
        with tw.device_guard(other):
            guarded = fn(tw.ones(1, device=place), np.ones(1))
        return guarded, fn(tw.ones(1, device=other), np.ones(1)), fn(tw.ones(1), np.ones(1))

    same_as_eager(scenario)


def test_inside_another_trace_it_is_inlined(session):
    double = tw.jit(lambda x: x * 2)
    with tw.static.program_guard(tw.static.Program()) as program:
        y = double(tw.static.data("x", (None,)))
    assert tw.static.Executor().run(program, {"x": [1, 2]}, [y])[0].tolist() == [2, 4]
    assert tw.jit(lambda x: double(double(x)))(tw.ones(())).item() == 4


@dataclasses.dataclass
class Settings:
    size: int


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x[0] > 0 else -x, "symbolic.*cond"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: tw.random.seed(0), "seed"),
        (lambda x: Settings(x), "not a Settings"),
        (lambda x: tw.static.Executor().run(tw.static.Program()), "inside a jit function"),
        (lambda x: x + tw.ones(3), r"add.*\(2,\).*\(3,\)"),
    ],
)
def test_what_cannot_be_traced_says_why_and_changes_nothing(session, fn, message):
    x = tw.ones(2)
    with pytest.raises(tw.TensorwireError, match=message):
        tw.jit(lambda x: fn(tw.increment(x)))(x)
    assert (x + 0).tolist() == [1, 1]


def test_an_unhashable_argument_is_named(session):
    with pytest.raises(TypeError, match=r"options\[1\] is static.*Settings"):
        tw.jit(lambda x, options: x)(tw.ones(1), [1, Settings(2)])


def test_captured_tensors_decide_the_session(server, session):
    count = tw.zeros(2)

    @tw.jit
    def step(by):
        count[...] += by
        return count * tw.asarray([1.0, 10.0])

    with tw.connect(server.url):
        assert [step(np.ones(2)).tolist() for _ in range(2)] == [[1, 10], [2, 20]]
    assert step(np.ones(2)).tolist() == [3, 30]
