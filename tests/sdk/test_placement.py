"""Places, copy_to, assign and increment."""

import numpy as np
import pytest

import tensorwire as tw
from sample_arrays import DTYPES, assert_same, sample

GRID = np.arange(12).reshape(3, 4)


@pytest.mark.parametrize("copy_to", [tw.copy_to, tw.Tensor.copy_to])
def test_copy_to_and_back_keeps_everything(any_session, copy_to, place, other):
    for via in "cpu", place, other:
        there = copy_to(tw.asarray(GRID, dtype="int64"), via, False)
        back = copy_to(there, tw.Place("cpu"), True)
        assert there.place == there.device == tw.Place(via)
        assert back.is_cpu and not back.is_gpu and back.initialized and back.layout is tw.Layout.NCHW
        assert_same(back, GRID)


def test_copy_to_takes_every_dtype_and_view(session, place, other):
    for dtype in DTYPES:
        for array in sample((), dtype), sample((0, 2), dtype), sample((2, 3), dtype):
            assert_same(tw.asarray(array).T.copy_to(other, blocking=False).copy_to(place), array.T)


def test_only_a_blocking_copy_waits_and_both_stay_in_order(any_session, other):
    x = tw.ones(1 << 16)
    copy = x.copy_to(other, blocking=False)
    x += 1
    copy *= 5
    assert any_session.stats().round_trips == 0
    later = x.copy_to(other)
    assert any_session.stats().round_trips == 1
    assert_same(copy + later, np.full(1 << 16, 7.0))


def test_a_copy_on_the_same_place_is_independent(session, place):
    x = tw.zeros(2)
    copy = x.copy_to(place)
    x += 1
    copy[0] = 5
    assert (x.tolist(), copy.tolist()) == ([1, 1], [5, 0])


def test_copy_to_keeps_the_layout(session, other):
    assert tw.asarray(np.ones((1, 2, 2, 3)), layout="NHWC").copy_to(other).layout is tw.Layout.NHWC


def test_copy_to_a_missing_place_names_the_ones_there_are(any_session):
    with pytest.raises(ValueError, match=r"gpu:63.*cpu"):
        tw.ones(1).copy_to("gpu:63")


def test_spellings_of_a_place(session):
    assert {str(tw.Place(name)) for name in ("gpu", "gpu:0", "GPU:0", "cuda:0", "cuda")} == {"gpu:0"}
    assert str(tw.ones(1, device="CPU").place) == "cpu"


def test_mixing_places_names_both_unless_a_guard_moves_the_inputs(session, place, other):
    x, y = tw.ones(2), tw.ones(2, device=other)
    with pytest.raises(ValueError, match=f"{place} and {other}|{other} and {place}"):
        x + y
    with tw.device_guard(other):
        total = x + y
        x += y
        x[0] += y[0]
    assert (total.place, total.tolist(), x.place, x.tolist()) == (other, [2, 2], place, [3, 2])


def test_assign_is_an_independent_copy(any_session):
    x = tw.asarray(GRID, dtype="int32")
    y = tw.assign(x)
    x[0, 0] = 99
    output = tw.zeros(1)
    assert tw.assign(y, output) is output
    y += 1
    assert_same(output, GRID.astype("int32"))


def test_assign_to_a_view_writes_through(session):
    x = tw.zeros((2, 2))
    tw.assign(np.array([1.0, 2.0]), x[1])
    assert x.tolist() == [[0, 0], [1, 2]]


def test_increment_is_in_place_unless_told_otherwise(any_session):
    x = tw.ones((1,), dtype="int64")
    assert tw.increment(x, 1) is x
    assert (tw.increment(x, 3.0, inplace=False).tolist(), x.tolist()) == ([5], [2])


def test_increment_keeps_the_dtype_at_any_size(session):
    for dtype in DTYPES[1:]:
        for shape in (), (0,), (2, 3):
            assert_same(tw.increment(tw.ones(shape, dtype), 2.0), np.full(shape, 3, dtype))


def test_increment_of_an_empty_tensor(any_session):
    assert_same(tw.increment(tw.random.normal((0,)).astype("int64"), 1), np.zeros(0, "int64"))


def test_increment_of_integers_is_exact_and_refuses_a_fraction(session):
    x = tw.asarray([2**62 + 1])
    with pytest.raises(ValueError, match="fractional"):
        tw.increment(x, 0.5)
    assert tw.increment(x, 1.0).tolist() == [2**62 + 2]
