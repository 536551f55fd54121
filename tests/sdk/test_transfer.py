"""Arrays go up and come back unchanged, whatever their dtype, shape and memory layout."""

import numpy as np
import pytest

import tensorwire as tw
from sample_arrays import DTYPES, assert_same, sample


def test_every_dtype_and_shape_comes_back(any_session, place):
    for dtype in DTYPES:
        for shape in (), (0,), (2, 0, 3), (1,), (3, 4):
            array = sample(shape, dtype)
            x = tw.asarray(array)
            assert (x.place, x.layout, x.size, x.nbytes) == (place, tw.Layout.NCHW, array.size, array.nbytes)
            assert_same(x, array)
            assert_same(x + x, array + array)
            assert_same(tw.zeros(shape, dtype.name), np.zeros(shape, dtype))
            assert_same(tw.ones(shape, dtype), np.ones(shape, dtype))


@pytest.mark.parametrize("count", [256, 1 << 17, (1 << 20) + 16])
def test_every_bit_pattern_survives(any_session, count):
    data = np.random.default_rng(0).bytes(count)
    for dtype in DTYPES[1:]:
        assert tw.asarray(np.frombuffer(data, dtype)).numpy().tobytes() == data


ARRANGEMENTS = {
    "fortran": np.asfortranarray,
    "strided": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "read-only": lambda a: np.frombuffer(a.tobytes()).reshape(a.shape),
    "big-endian": lambda a: a.astype(">f8"),
    "big-endian complex, transposed": lambda a: (a + 2j).astype(">c8").T,
    "big-endian 0-d": lambda a: a.astype(">i4")[1, 1, ...],
    "field of a record": lambda a: np.rec.fromarrays([a.astype("u1"), a])["f1"],
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_any_memory_layout(any_session, name):
    for shape in (4, 6), (1000, 900):
        array = ARRANGEMENTS[name](np.arange(np.prod(shape), dtype="float64").reshape(shape))
        assert_same(tw.asarray(array), array.astype(array.dtype.newbyteorder("=")))
        assert_same(tw.asarray(array, "complex128"), array.astype("complex128"))


@pytest.mark.parametrize("count", [3, 1 << 14, 1 << 18])
def test_neither_end_shares_memory_with_the_other(any_session, count):
    array = np.ones(count)
    x = tw.asarray(array)
    array[:] = 2
    x.numpy()[:] = 3
    np.asarray(x)[:] = 4
    assert_same(x, np.ones(count))


@pytest.mark.parametrize(
    "data", [True, 3, 2.5, 1j, 2**63, [], [[]], [1, 2.5], ((1, 2), (3, 4)), range(4), [np.nan, -np.inf], np.float16(2)]
)
def test_python_data_gets_the_dtype_that_numpy_gives_it(session, data):
    assert_same(tw.asarray(data), data)


def test_numpy_scalars_as_values_axes_and_sizes(session):
    array = sample((2, 3), "float32")
    x = tw.asarray(array)
    for scalar in np.float32(2), np.float64(2), np.int8(2), np.uint64(2), np.True_, np.complex64(1j):
        assert_same(x * scalar, array * scalar)
        assert_same(scalar - x, scalar - array)
        assert_same(tw.full(np.int64(2), scalar), np.full(2, scalar))
    assert_same(tw.sum(x, axis=np.int32(1)), array.sum(1))
    assert_same(tw.argmax(x, axis=np.int8(-1)), array.argmax(-1))
    assert_same(tw.concat([x, x], axis=np.int64(1)), np.concat([array, array], 1))
    assert_same(x[np.int64(1), np.uint8(1) :], array[1, 1:])
    assert_same(tw.arange(np.int64(4)), np.arange(4))
    assert_same(tw.increment(x, np.int64(2)), array + 2)


def test_lists_and_arrays_as_shapes(session):
    for shape in [2, 3], np.array([2, 3]), (np.int16(2), np.uint64(3)):
        assert_same(tw.zeros(shape), np.zeros((2, 3)))
        assert_same(tw.reshape(tw.arange(6), shape), np.arange(6).reshape(2, 3))
        assert_same(tw.broadcast_to(tw.ones(3), shape), np.ones((2, 3)))
        assert tw.random.normal(shape).shape == (2, 3)


def test_conversions_to_python(session):
    assert (float(tw.asarray(2.5)), int(tw.asarray(2.5)), complex(tw.asarray(1j))) == (2.5, 2, 1j)
    assert (bool(tw.asarray(0)), tw.asarray([[7]]).item(), "abc"[tw.asarray(1)]) == (False, 7, "b")
    assert [row.tolist() for row in tw.eye(2)] == [[1, 0], [0, 1]]
    assert f"{tw.asarray(2.0):.2f}" == "2.00"


BAD_INPUT = {
    "object dtype": (TypeError, "object", lambda x: tw.asarray(np.array([{}, None]))),
    "strings": (TypeError, "dtype", lambda x: tw.asarray(["a"])),
    "unknown dtype": (TypeError, "float7", lambda x: x.astype("float7")),
    "ragged": (ValueError, "cannot make a tensor", lambda x: tw.asarray([[1], [2, 3]])),
    "negative size": (ValueError, "negative", lambda x: tw.zeros((2, -3))),
    "negative random size": (ValueError, "negative", lambda x: tw.random.normal(-1)),
    "fractional size": (TypeError, "integer", lambda x: tw.zeros(2.5)),
    "unknown place": (ValueError, "tpu", lambda x: x.copy_to("tpu:0")),
    "missing place": (ValueError, "cpu:9", lambda x: tw.ones(1, device="cpu:9")),
    "broadcast": (ValueError, r"\(2, 3\).*\(4,\)", lambda x: x + tw.ones(4)),
    "matmul": (ValueError, "matmul", lambda x: x @ x),
    "reshape": (ValueError, "reshape", lambda x: x.reshape(4, -1)),
    "axis": (ValueError, "axis", lambda x: x.sum(2)),
    "repeated axis": (ValueError, "ax", lambda x: tw.permute_dims(x, (0, 0))),
    "index": (IndexError, "index 2", lambda x: x[2]),
    "index list": (IndexError, "index 5", lambda x: x.__setitem__([0, 5], 9)),
    "float index": (IndexError, "index", lambda x: x[1.0]),
    "mask": (IndexError, "mask", lambda x: x[np.ones(3, bool)]),
    "empty concat": (ValueError, "concat", lambda x: tw.concat([])),
    "empty max": (ValueError, "max", lambda x: x[:0].max()),
    "in-place cast": (TypeError, "float64", lambda x: x.__iadd__(0.5)),
    "in-place growth": (ValueError, "shape", lambda x: x.__iadd__(tw.ones((2, 2, 3), "int8"))),
    "overflow": (OverflowError, "300", lambda x: x + 300),
    "stored overflow": (OverflowError, "300", lambda x: x.__setitem__(0, 300)),
    "truth": (ValueError, "ambiguous", bool),
}


@pytest.mark.parametrize("name", BAD_INPUT)
def test_bad_input_raises_at_once_and_loses_nothing(session, name):
    kind, message, mistake = BAD_INPUT[name]
    x = tw.ones((2, 3), "int8")
    with pytest.raises(kind, match=message) as caught:
        mistake(x)
    assert isinstance(caught.value, tw.TensorwireError)
    assert_same(x, np.ones((2, 3), "int8"))
