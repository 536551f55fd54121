"""A 0-d integer tensor in an index gives a view, as the NumPy scalar that it stands for does."""

import numpy as np
import pytest

import tensorwire as tw
from sample_arrays import assert_same, sample

CUBE = np.arange(60.0).reshape(3, 4, 5)


def edit(x, scores):
    best, worst = scores.argmax(), scores.argmin()
    plane = x[best]
    plane[0] = -1
    x[best] *= 2
    x[::-1][worst].T[best][1:] += 100
    x[:, worst].reshape(3, 1, 5)[best, 0, worst] = -7
    x[worst][[0, 2]] = plane[1]
    x += 1
    return plane + 0


@pytest.mark.parametrize("wrap", [lambda f: f, tw.jit], ids=["eager", "jit"])
def test_writes_land_without_a_wait(session, wrap):
    array, x, run = CUBE.copy(), tw.asarray(CUBE), wrap(edit)
    scores = [np.array([1, 5, 2]), np.array([3, 2, 9])]
    planes = [run(x, tw.asarray(row)) for row in scores]
    assert session.stats().round_trips == 0
    for plane, row in zip(planes, scores):
        assert_same(plane, edit(array, row))
    assert_same(x, array)


def test_in_a_static_program(session):
    array, x = CUBE.copy(), tw.asarray(CUBE)
    with tw.static.program_guard(program := tw.static.Program()):
        plane = edit(x, tw.static.data("scores", (None,), "int64"))
    (found,) = tw.static.Executor().run(program, feed={"scores": np.array([1, 5, 2])}, fetch_list=[plane])
    np.testing.assert_array_equal(found, edit(array, np.array([1, 5, 2])))
    assert_same(x, array)


def test_a_view_taken_outside_a_jit_function_is_written_inside(session):
    x = tw.zeros((2, 2))
    row = x[tw.asarray(1)]
    for add in tw.jit(lambda: row.__iadd__(1)), tw.jit(lambda: row[1:].fill(5)), lambda: tw.jit(tw.increment)(row):
        add()
    assert x.tolist() == [[0, 0], [2, 6]]


def test_the_view_keeps_the_position_that_it_was_taken_at(session):
    x, position = tw.zeros((3, 2)), tw.asarray(0)
    row = x[position]
    position += 1
    row += 1
    x[position] = row
    x *= 2
    assert (x.tolist(), row.tolist()) == ([[2, 2], [2, 2], [0, 0]], [2, 2])


def test_a_position_out_of_range_leaves_the_base(session):
    x = tw.ones((2, 2))
    x[tw.asarray(2)][0] = 5
    with pytest.raises(IndexError, match="out of range"):
        tw.synchronize()
    assert x.tolist() == [[1, 1], [1, 1]]


def test_gradients_follow_the_write(session):
    def loss(x, value, position):
        y = x * 2
        y[position][1:] = value * y[position][:1]
        return (y * y).sum()

    x, value = tw.asarray(sample((3, 3))), tw.asarray([2.0, 3.0])
    x.stop_gradient = value.stop_gradient = False
    found, expected = (tw.grad(loss(x, value, position), [x, value]) for position in (tw.asarray(1), 1))
    assert [g.tolist() for g in found] == [g.tolist() for g in expected]


def test_under_a_guard_the_view_and_its_base_keep_their_place(session, place, other):
    x = tw.zeros((2, 2))
    with tw.device_guard(other):
        row = x[tw.argmax(tw.arange(2))]
        row[0] = 5
    assert (row.place, x.place, x.tolist(), row.tolist()) == (place, place, [[0, 0], [5, 0]], [5, 0])


def test_a_loop_writes_to_the_row_at_its_counter(session):
    def body(i, x):
        x[i][1:] += x[i - 1][:-1]
        return i + 1, x

    array = sample((4, 3))
    _, found = tw.static.while_loop(lambda i, x: i < 4, body, [tw.asarray(1), tw.asarray(array)])
    for i in range(1, 4):
        body(i, array)
    assert_same(found, array)
