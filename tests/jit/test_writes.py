"""Writes to arguments and captured tensors, and names that are given other tensors."""

import types

import numpy as np
import pytest

import tensorwire as tw

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WRITES = {
    "operator": lambda x: x.__imul__(3),
    "item": lambda x: x.__setitem__(0, x[1] * 2),
    "mask": lambda x: x.__setitem__(x > 1, 0.5),
    "view": lambda x: x[::-1][:1].__iadd__(5),
    "assign": lambda x: tw.assign(x[::-1] + 1, x),
    "increment": tw.increment,
    "sparse": lambda x: x.__isub__(tw.SelectedRows([1, 1], [1.0, 2.0], 2)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("target", ["argument", "captured", "a view as argument", "a captured view"])
def test_a_write_takes_effect_at_each_call(same_as_eager, op_by_op, write, target):
    def scenario(jit):
        base = tw.asarray([1.0, 2.0, 3.0] if "view" in target else [1.0, 2.0])
        x, view, copy = base[1:] if "view" in target else base, base[:], base.detach()
        fn = jit(lambda given: (WRITES[write](x if given is None else given), None)[1])
        for _ in range(3):
            fn(x if "argument" in target else None)
        return base, x, view, copy

    same_as_eager(scenario)
    assert not op_by_op()


def test_a_captured_tensor_is_read_at_each_call(same_as_eager):
    def scenario(jit):
        weight = tw.ones(2)
        head = weight[:1]
        fn = jit(lambda: (weight * 2, head * 2))
        results = [fn()]
        weight += 1
        results.append(fn())
        tw.assign(tw.ones(3, "int8"), weight)
        return results, fn()

    same_as_eager(scenario)


def test_results_are_independent_of_later_calls(same_as_eager):
    def scenario(jit):
        total = tw.zeros(2)
        fn = jit(lambda: (tw.increment(total).copy(), tw.asarray([1, 2]), total))
        first = fn()
        first[1][0] = 9
        return first, fn(), first[2] is total

    same_as_eager(scenario)


def test_a_result_can_be_a_view(same_as_eager, op_by_op):
    def scenario(jit):
        @jit
        def fn(x):
            double, first = tw.increment(x) * 2, x[:1]
            return {"first": first, "again": first, "row": grid.T[0], "double": double, "last": double[-1:]}

        x, grid = tw.arange(4.0), tw.zeros((2, 2))
        results = [fn(x[1:]), fn(x[:3])]
        for result in results:
            for name in "first", "row", "last":
                result[name] += 10
        x *= 2
        return results, x, grid

    same_as_eager(scenario)
    assert not op_by_op()


def test_inputs_that_share_elements_with_a_written_one_run_op_by_op(same_as_eager, op_by_op):
    def scenario(jit):
        x = tw.asarray([1.0, 2.0])
        pair, captured = jit(lambda a, b: tw.increment(a) * b), jit(lambda a: tw.increment(x) * a)
        return pair(x, x.copy()), pair(x, x), pair(x[:1], x), captured(x.copy()), captured(x[::-1]), x

    same_as_eager(scenario)
    assert len(op_by_op()) == 3


def test_assigning_another_shape_leaves_views_the_old_value(same_as_eager, op_by_op):
    def scenario(jit):
        x = tw.arange(3.0)
        last = x[2:]
        jit(lambda x: tw.assign(x[:1] + 5, x))(x)
        return x, last

    same_as_eager(scenario)


def test_changes_to_a_list_or_dict_argument_reach_the_caller(same_as_eager):
    def scenario(jit):
        @jit
        def step(history, state):
            state["x"] = state["x"] + 1
            state["calls"] += 1
            history.append(state["x"] * 2)

        history, state = [], {"x": tw.zeros(1), "calls": 0}
        step(history, state), step(history, state)
        return history, state

    same_as_eager(scenario)


def test_a_container_that_is_moved_dropped_or_replaced_keeps_its_items(session):
    @tw.jit
    def step(state, queue):
        state["old"], state["new"] = state["new"], [state["new"][0] + 1]
        first = queue.pop(0)
        first["seen"] = True
        return first, state

    for start in 1.0, 5.0:
        old, new = [tw.asarray(0.0)], [tw.asarray(start)]
        first, second = {"x": tw.asarray(10.0)}, {"x": tw.asarray(20.0)}
        state, queue = {"old": old, "new": new}, [first, second]
        popped, returned = step(state, queue)
        assert [x[0].item() for x in (old, new, state["new"])] == [0, start, start + 1]
        assert (first["x"].item(), first["seen"], second["x"].item(), len(queue)) == (10, True, 20, 1)
        assert state["old"] is new and queue[0] is second and popped is first and returned is state


def test_a_list_that_is_given_twice_is_one_list(session, op_by_op):
    @tw.jit
    def step(written, read):
        written[0] = written[0] + 1
        return read[0] * 2

    items = [tw.asarray(1.0)]
    assert (step(items, list(items)).item(), op_by_op()) == (2, [])
    assert (step(items, items).item(), items[0].item(), len(op_by_op())) == (6, 3, 1)


def test_a_numpy_array_in_a_changed_dict_stays_one(session):
    batch = {"x": (array := np.ones(2))}
    tw.jit(lambda batch: batch.update(y=batch["x"] * 2))(batch)
    assert batch["x"] is array and batch["y"].tolist() == [2, 2]


def test_changes_to_a_structured_argument_reach_the_caller(same_as_eager):
    def scenario(jit):
        array, sparse = tw.TensorArray([[1.0]]), tw.SelectedRows([1], [[1.0]], 2)
        jit(lambda array, sparse: (array.append(array[0] * 2), tw.assign(sparse * 2, sparse), None)[2])(array, sparse)
        return array, sparse

    same_as_eager(scenario)


def test_a_failed_call_leaves_what_it_writes_as_it_was(any_session):
    x, fn = tw.ones(2), tw.jit(lambda x, index: tw.increment(x)[index])
    with pytest.raises(IndexError, match=r"test_writes\.py"):
        fn(x, np.array([5])).numpy()
    assert (fn(x, np.array([1])).tolist(), x.tolist()) == ([2], [2, 2])


def test_a_numpy_argument_cannot_be_written(session):
    with pytest.raises(tw.ProgramError, match="NumPy"):
        tw.jit(tw.increment)(np.ones(1))


def test_a_name_that_is_given_another_tensor_between_calls_is_followed(same_as_eager, monkeypatch):
    def scenario(jit):
        monkeypatch.setitem(globals(), "OFFSET", tw.zeros(1))
        scale, model = tw.ones(1), types.SimpleNamespace(layers=[{"w": tw.ones(1)}])
        fn = jit(lambda: model.layers[0]["w"] * scale + OFFSET)  # noqa: F821
        results = [fn()]
        scale = scale * 2
        results.append(fn())
        model.layers[0]["w"] = tw.full(1, 3.0)
        results.append(fn())
        model.layers = [{"w": tw.full(1, 4.0)}]
        results.append(fn())
        monkeypatch.setitem(globals(), "OFFSET", tw.ones(1))
        return [*results, fn()]

    assert [y.item() for y in same_as_eager(scenario)] == [1, 2, 6, 8, 9]


def test_a_new_container_of_the_same_tensors_needs_no_new_trace(session):
    weights, traces = [tw.ones(1)], []
    fn = tw.jit(lambda: traces.append(0) or weights[0] * 2)
    for _ in range(3):
        weights = list(weights)
        assert fn().item() == 2
    assert len(traces) == 1


def test_replacing_a_captured_tensor_at_every_call_warns(session):
    weight = tw.ones(1)
    fn = tw.jit(lambda: weight * 2)
    with pytest.warns(RuntimeWarning, match="captures was replaced"):
        for _ in range(7):
            weight = fn()
    assert weight.item() == 128


def test_rebinding_state_inside_is_refused_and_loses_nothing(session):
    class Model:
        def __init__(self):
            self.params = {"w": tw.ones(1)}

        @tw.jit
        def rebinds(self):
            self.params = {"w": self.params["w"] - 1}

        @tw.jit
        def writes(self):
            self.params["w"] -= 1

    model = Model()
    with pytest.raises(tw.ProgramError, match=r"rebinds gives the name self\.params\['w'\].*-="):
        model.rebinds()
    model.writes(), model.writes()
    assert model.params["w"].item() == -1
