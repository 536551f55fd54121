"""Tensors meet NumPy and Python's own protocols as arrays do."""

import copy
import math
import operator
import pickle

import numpy as np
import pytest

import tensorwire as tw
from sample_arrays import DTYPES, NUMPY_DTYPES, assert_same, sample
from servers import serve

pytestmark = pytest.mark.usefixtures("session")
OPERATORS = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift lt le gt ge eq ne"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_array_of_a_tensor_is_a_writable_copy(dtype):
    expected = sample((2, 3), dtype)
    x = tw.asarray(expected)
    for array in np.asarray(x), np.array(x), np.array([x, x])[1]:
        np.testing.assert_array_equal(array, expected, strict=True)
        array[...] = 0
    assert_same(x, expected)
    np.testing.assert_array_equal(np.asarray(x, "complex128"), expected.astype("complex128"), strict=True)


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4)], ids=str)
@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
def test_dlpack_both_ways(dtype, shape, other):
    array = sample(shape, dtype).T
    x = tw.from_dlpack(array, device=other)
    assert x.place == other
    assert_same(x, array)
    np.testing.assert_array_equal(np.from_dlpack(x.T), array.T, strict=True)
    assert_same(tw.from_dlpack(x), array)


def test_a_conversion_that_forbids_copying_is_refused():
    x = tw.ones(3)
    for convert, source in (np.from_dlpack, x), (tw.from_dlpack, np.ones(3)):
        with pytest.raises(BufferError, match="server"):
            convert(source, copy=False)
    for convert, source in (np.asarray, x), (tw.asarray, np.ones(3)):
        with pytest.raises(ValueError, match="server"):
            convert(source, copy=False)


@pytest.mark.parametrize("name", OPERATORS.split())
def test_an_array_on_either_side_of_an_operator_stays_remote(name, session, other):
    function, first = getattr(operator, name), sample((3, 3), "int32")
    x = tw.asarray(first, device=other)
    operands = [sample((3, 3), "int64", seed=1), sample((3,), "uint8")]
    operands += [] if name == "matmul" else [np.int64(2), np.array(3, "int8")]
    results = [(function(x, y), function(first, y)) for y in operands]
    results += [(function(y, x), function(y, first)) for y in operands]
    assert session.stats().round_trips == 0
    for found, expected in results:
        assert found.place == other
        assert_same(found, expected)


def test_in_place_operators_write_to_their_left_side():
    array, x = np.ones(3), tw.arange(3.0)
    before = array
    x += array
    array += x
    assert array is before
    assert (x.tolist(), array.tolist()) == ([1, 2, 3], [2, 3, 4])


def test_numpy_functions(session):
    array = sample((3, 4))
    x = tw.asarray(array)
    calls = [np.exp, np.sum, np.mean, np.std, np.argmax, np.transpose, np.squeeze, np.round, np.cumsum, np.real]
    calls += [lambda a: np.maximum(a, 2), lambda a: np.max(a, axis=0), lambda a: np.clip(a, 2, 4)]
    calls += [lambda a: np.reshape(a, (2, 6)), lambda a: np.take(a, [1, 0], axis=1)]
    calls += [lambda a: np.argsort(a, stable=True)]
    results = [call(x) for call in calls]
    assert session.stats().round_trips == 0
    for found, call in zip(results, calls):
        assert_same(found, call(array), exact=False)
    for call in np.median, np.cbrt, np.add.reduce, np.sort, lambda a: np.concatenate([a, a]):
        np.testing.assert_array_equal(call(x), call(array), strict=True)
    with pytest.raises(TypeError):
        np.add(array, 1, out=x)


def test_length_and_iteration(session):
    array = sample((3, 2))
    x = tw.asarray(array)
    rows, backwards = list(x), list(reversed(x))
    assert (len(x), len(x.T), list(tw.zeros((0, 2))), session.stats().round_trips) == (3, 2, [], 0)
    assert [row.tolist() for row in rows] == [row.tolist() for row in backwards[::-1]] == array.tolist()
    for row in x:
        row += 1
    assert_same(x, array + 1)
    assert array[0, 0] + 1 in x and -1 not in x
    for function in len, iter:
        with pytest.raises(TypeError):
            function(x[0, 0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tolist_gives_python_numbers(dtype):
    for shape in (), (0,), (2, 3):
        assert repr(tw.asarray(sample(shape, dtype)).tolist()) == repr(sample(shape, dtype).tolist())


@pytest.mark.parametrize(
    ("value", "spec"),
    [(2.5, ".3f"), (2.5, ""), (0.25, ">8.1%"), (255, "#x"), (10**6, ","), (1 + 2j, ".1f"), (True, "")],
)
def test_format(value, spec):
    assert format(tw.asarray(value), spec) == format(np.asarray(value), spec)


def test_only_one_element_takes_a_format():
    x = tw.arange(3.0)
    assert f"{x}" == str(x)
    with pytest.raises(TypeError):
        format(x, ".2f")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_are_independent_and_stay_remote(duplicate, session, other):
    x = tw.asarray(sample((1, 2, 3, 4)), device=other, layout="NHWC")
    whole, part = duplicate(x), duplicate(x[0, 1])
    x += 1
    part += 2
    assert (whole.place, whole.layout, session.stats().round_trips) == (other, tw.Layout.NHWC, 0)
    assert_same(whole, sample(x.shape))
    assert_same(part, sample(x.shape)[0, 1] + 2)
    assert_same(x, sample(x.shape) + 1)


def test_a_deep_copy_keeps_ties_and_gets_its_own_gradient():
    weight = tw.ones(2)
    weight.stop_gradient = False
    model = copy.deepcopy({"in": weight, "out": [weight]})
    assert model["in"] is model["out"][0]
    (3 * model["in"]).sum().backward()
    assert (model["in"].grad.tolist(), weight.grad) == ([3, 3], None)


HABITS = """
    x.sum(); x.sum(0); x.sum(axis=(0, 2), keepdims=True); x.prod(1); x.mean(-1); x.var(0, ddof=1); x.std(); x.max(1)
    x.min(); x.argmax(); x.argmin(axis=1); x.all(0); x.any(); x.cumsum(); x.cumprod(1); x.reshape(4, 6); x.reshape(-1)
    x.reshape((2, -1)); x.T; x.mT; x.transpose(); x.transpose(1, 0, 2); x.swapaxes(0, 2); x.ravel(); x.T.flatten()
    x[:1].squeeze(); x.repeat(2, axis=1); x.take([5, 0]); x.real; x.imag; x.conj(); x.conjugate(); x[0].dot(x[1].T)
    (x / 3).round(1); x.clip(2, 4); x.clip(max=3); x.argsort(kind="stable"); x.astype("int8"); x.astype(float); x.copy()
    x.diagonal(); x.diagonal(1, 1, 2); x.trace(); x[0].trace(-1); x.ravel().cumsum().searchsorted(20.0)
    x.reshape(4, 6, order="F"); x.T.reshape((-1, 3), order="F"); x.ravel("F"); x.flatten(order="F")
    x.argsort(None, "stable"); x.mean(dtype="float32"); x.mean(dtype="int64"); round(x.sum() / 7, 2)
"""


@pytest.mark.parametrize("code", [code.strip() for code in HABITS.strip().replace("\n", ";").split(";")])
def test_methods_typed_by_habit(code, session):
    array = sample((2, 3, 4))
    found = eval(code, {"x": tw.asarray(array)})
    assert session.stats().round_trips == 0
    assert_same(found, eval(code, {"x": array}), exact=False)


def test_one_element_rounds_as_a_number_does():
    for number in 2.5, -2.7, 2**62 + 1:
        for function in round, math.trunc, math.floor, math.ceil:
            assert repr(function(tw.asarray(number))) == repr(function(number))


def test_item_takes_a_position():
    array = np.arange(6).reshape(2, 3).T
    x = tw.asarray(array.T).T
    assert (x.item(1), x.item(2, 1)) == (array.item(1), array.item(2, 1))


def test_bytes_and_orders():
    array = sample((2, 3))
    assert tw.asarray(array).T.tobytes() == array.T.tobytes()
    with pytest.raises(ValueError, match="no memory order"):
        tw.asarray(array).ravel("K")


def test_methods_that_write():
    array = sample((3, 4))
    x = tw.asarray(array)
    for target in array, x:
        assert target[0].fill(7) is target.sort(axis=0) is target[1].sort() is None
    assert_same(x, array)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pickling_keeps_the_value_place_and_layout(dtype, other):
    array = sample((1, 2, 3, 4), dtype)
    x = pickle.loads(pickle.dumps(tw.asarray(array, device=other, layout="NHWC")))
    assert (x.place, x.layout) == (other, tw.Layout.NHWC)
    assert_same(x, array)


def test_a_pickle_holds_no_token_and_outlives_its_server(server, place):
    with serve("--token", "open-sesame", places="cpu:2") as private, tw.connect(private.url, "open-sesame") as first:
        x = tw.arange(4.0)
        x.stop_gradient = False
        data = pickle.dumps({"x": x, "twice": 2 * x, "array": tw.TensorArray([x.detach()])})
        with pytest.raises(TypeError):
            pickle.dumps(first)
    assert b"open-sesame" not in data and b"127.0.0.1" not in data
    with tw.connect(server.url):
        loaded = pickle.loads(data)
        assert (loaded["x"].place, loaded["x"].stop_gradient) == (place, False)
        assert (loaded["twice"].tolist(), loaded["array"][0].tolist()) == ([0, 2, 4, 6], [0, 1, 2, 3])
