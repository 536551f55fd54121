"""What a trace depends on: its arguments' kinds, and what it captures."""

import collections
import dataclasses
import datetime
import decimal
import types
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import tensorwire as tw
from tensorwire import nn


@dataclasses.dataclass(frozen=True)
class Config:
    value: object
    hidden: object = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


ZONES = [datetime.timezone(datetime.timedelta(hours=n)) for n in (0, 1)]
EQUAL = [
    (2, 2.0),
    (1, True),
    (0.0, -0.0),
    (np.float32(1), np.float64(1)),
    (complex(0, 0.0), complex(0, -0.0)),
    (decimal.Decimal("1.0"), decimal.Decimal("1.00")),
    (range(0), range(3, 3)),
    (datetime.datetime(2026, 1, 1, 0, tzinfo=ZONES[0]), datetime.datetime(2026, 1, 1, 1, tzinfo=ZONES[1])),
]
WRAPPERS = {
    "a field": Config,
    "a field that is not compared": lambda x: Config(0, [x]),
    "a slot": Slotted,
    "nested": lambda x: Config((Slotted(frozenset([x])),)),
    "a key": lambda x: {"outer": {x: None}},
}


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("pair", EQUAL, ids=str)
def test_equal_values_that_behave_differently_are_traced_apart(session, wrap, pair):
    traces = []
    fn = tw.jit(lambda static: traces.append(static) or repr(static))
    given = [WRAPPERS[wrap](x) for x in pair * 2]
    assert list(map(fn, given)) == list(map(repr, given))
    assert len(traces) == 2


@pytest.mark.parametrize("make", [torch.ones, np.ones], ids=["torch", "numpy"])
def test_another_librarys_array_is_read_at_each_call(session, make):
    batch = make(4)
    as_argument, as_capture = tw.jit(lambda x: tw.asarray(x) * 2), tw.jit(lambda: tw.asarray(batch[:2]) * 2)
    for value in 1, 2, 3:
        assert as_argument(batch).tolist() == [2 * value] * 4
        assert as_capture().tolist() == [2 * value] * 2
        batch += 1
    batch = make(2)
    assert as_capture().tolist() == [2, 2]


FOREIGN = {
    "a parameter": lambda: torch.nn.Parameter(torch.ones(2)),
    "bfloat16": lambda: torch.ones(2, dtype=torch.bfloat16),
    "8-bit floats": lambda: torch.ones(2).to(torch.float8_e5m2),
    "a series": lambda: pd.Series([1.0, 1.0]),
    "a mixed frame": lambda: pd.DataFrame({"a": [1.0], "b": [1]}),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_captured_data_that_numpy_cannot_view_is_watched_too(session, kind):
    data = FOREIGN[kind]()
    total = tw.jit(lambda: tw.asarray(data).sum())
    assert total().item() == 2
    with torch.no_grad():
        getattr(data, "iloc", data)[:] = 4
    assert total().item() == 8
    data = FOREIGN[kind]()
    assert total().item() == 2


def test_a_large_captured_array_is_named_in_a_warning(session):
    table = np.ones(1 << 18)
    with pytest.warns(RuntimeWarning, match="holds a copy of the array table"):
        tw.jit(lambda: tw.asarray(table).sum())()
    table.flags.writeable = False
    with warnings.catch_warnings(action="error"):
        tw.jit(lambda: tw.asarray(table).sum())()


class InSlot:
    __slots__ = ("w",)


GLOBAL = types.SimpleNamespace()


class UsesGlobal:
    def weight(self):
        return GLOBAL.w


def holders():
    """An object whose attribute `w` holds a weight, and a function that reaches it."""
    plain, slot, module = types.SimpleNamespace(), InSlot(), types.ModuleType("settings")
    beside = types.SimpleNamespace(rows=[[float(n) for n in range(30)] for _ in range(5000)], layers=[plain])
    queue, user = collections.deque([plain]), UsesGlobal()
    return {
        "beside a data set": (plain, lambda: beside.layers[0].w),
        "a slot": (slot, lambda: slot.w),
        "a module": (module, lambda: module.w),
        "a deque": (plain, lambda: queue[0].w),
        "a default": (plain, lambda layer=plain: layer.w),
        "a method's global": (GLOBAL, lambda: user.weight()),
    }


@pytest.mark.parametrize("way", list(holders()))
def test_a_replaced_tensor_is_noticed(session, way):
    holder, reach = holders()[way]
    for fn in tw.jit(lambda: reach() * 2), tw.jit(reach):
        for value in 1, 5:
            holder.w = tw.full(1, value)
            assert fn().item() in (value, 2 * value)


@pytest.mark.parametrize("change", ["append", "replace", "add a key"])
def test_a_captured_container_that_grows_is_noticed(same_as_eager, change):
    def scenario(jit):
        model = types.SimpleNamespace(layers=[tw.ones(1)], extras={0: tw.ones(1)})
        fn = jit(lambda: sum(model.extras.values(), model.layers[-1]))
        results = [fn()]
        for n in 1, 2:
            if change == "append":
                model.layers.append(tw.full(1, 10.0 * n))
            elif change == "replace":
                model.layers = [*model.layers, tw.full(1, 10.0 * n)]
            else:
                model.extras[n] = tw.full(1, 10.0 * n)
            results.append(fn())
        return results

    same_as_eager(scenario)


def test_a_tensor_that_is_reached_unseen_gives_one_warning(session):
    class Model:
        w = tw.ones(1)

    fn = tw.jit(lambda x: x * Model.w + np.ones(1))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in 1, 1, 2:
            fn(tw.ones(size))
    (warning,) = caught
    assert "float64[1]" in str(warning.message) and warning.filename == __file__


def test_running_op_by_op_gives_one_warning(session):
    fn, x = tw.jit(lambda a, b: a.__iadd__(b)), tw.ones(2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fn(x, x)
        fn(x, x[::-1])
    (warning,) = caught
    assert "runs op by op" in str(warning.message) and warning.filename == __file__
    assert x.tolist() == [4, 4]


def test_a_pandas_argument_keeps_its_labels_and_methods(session, op_by_op):
    frame = pd.DataFrame([[1.0, 2.0], [3.0, 4.0]])
    assert tw.jit(lambda frame: tw.asarray(frame[0]))(frame).tolist() == [1, 3]
    assert tw.jit(lambda column: tw.asarray(column.var()))(frame[0]).item() == 2
    assert len(op_by_op()) == 2


def only_real_floats(x, p):
    if not isinstance(p, float):
        raise TypeError("a float, please")
    return x * p


TAKES_A_FLOAT = {
    "pad": lambda x, p: tw.pad(x, 1, constant_values=p),
    "pad, each side": lambda x, p: tw.pad(x, 1, constant_values=(p, 2 * p)),
    "Scalar": lambda x, p: x + tw.Scalar(p, "float32"),
    "full": lambda x, p: tw.full((2,), p, "float32"),
    "arange": lambda x, p: tw.arange(0, 1, p),
    "linspace": lambda x, p: tw.linspace(p, 1, 3),
    "asarray": lambda x, p: tw.asarray([p, 1]),
    "clip": lambda x, p: tw.clip(x, p, 1),
    "increment": lambda x, p: tw.increment(x, p, inplace=False),
    "var": lambda x, p: tw.var(x, correction=p),
    "diff": lambda x, p: tw.diff(x, prepend=p),
    "vector_norm": lambda x, p: tw.linalg.vector_norm(x, ord=p),
    "pinv": lambda x, p: tw.linalg.pinv(x[0, 0], rtol=p),
    "fftfreq": lambda x, p: tw.fft.fftfreq(4, d=p),
    "layer_norm": lambda x, p: nn.layer_norm(x, eps=p),
    "attention": lambda x, p: nn.scaled_dot_product_attention(x, x, x, scale=p),
    "interpolate": lambda x, p: nn.interpolate(x, scale_factor=8 * p),
    "dropout": lambda x, p: nn.dropout(x, p),
    "the user's own check": only_real_floats,
}


@pytest.mark.parametrize("use", TAKES_A_FLOAT)
def test_a_float_goes_wherever_it_goes_eagerly(same_as_eager, use):
    def scenario(jit):
        fn, x = jit(TAKES_A_FLOAT[use]), tw.arange(4, dtype="float32").reshape(1, 1, 2, 2)
        return [fn(x, p) for p in (0.25, 0.5)]

    same_as_eager(scenario)


def test_an_error_leaves_the_floats_as_inputs(session):
    traces = []
    fn = tw.jit(lambda x, p: traces.append(0) or (x + tw.ones(2)) * p)
    with pytest.raises(tw.InvalidArgumentError):
        fn(tw.ones(3), 0.5)
    traces.clear()
    assert [fn(tw.ones(2), p).tolist() for p in (0.5, 2.0)] == [[1, 1], [4, 4]]
    assert len(traces) == 1
