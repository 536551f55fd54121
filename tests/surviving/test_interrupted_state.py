"""Ctrl-C at every point where Python can deliver it: on entering a function, and after a call into C."""

import contextlib
import itertools
import sys

import pytest

import tensorwire as tw
from tensorwire.tensor.scope import EAGER, grad_enabled, scope

# Python reports an exception in a weak reference's callback, and drops it.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupted(work, point):
    """The KeyboardInterrupt, whose traceback a notebook would keep alive, or None if `work` ended before the point."""
    points = itertools.count()

    def press(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__ and next(points) == point:
            raise KeyboardInterrupt

    sys.setprofile(press)
    try:
        work()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    return None if next(points) <= point else "dropped"


def add_one(target):
    target += 1


def add_to_both(x, y):
    x += 1
    y += 1


WRITES = {
    "the root": lambda x, y, row: add_one(x),
    "a fresh view": lambda x, y, row: add_one(row),
    "a stale view": lambda x, y, row: (add_one(x), add_one(row)),
    "an element": lambda x, y, row: x.__setitem__((0, 0), x[0, 0] + 1),
    "jit": lambda x, y, row, step=tw.jit(add_to_both): step(x, y),  # noqa: B008
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_happens_or_not_and_views_follow(session, write):
    x, y = tw.zeros((2, 2)), tw.zeros((2, 2))
    row, column = x[0], x[:, 0]
    WRITES[write](x, y, row)
    for point in itertools.count():
        before = tw.to_numpy([x, row, column])[0][0, 0]
        kept = interrupted(lambda: WRITES[write](x, y, row), point)
        whole, other, first, second = tw.to_numpy([x, y, row, column])
        assert 0 <= whole[0, 0] - before <= 2
        assert (first.tolist(), second.tolist()) == (whole[0].tolist(), whole[:, 0].tolist())
        assert write != "jit" or other.tolist() == whole.tolist()
        add_to_both(x, y)
        assert row.tolist() == (whole[0] + 1).tolist()
        assert grad_enabled.get() and scope.get() is EAGER
        if kept is None:
            break
    assert point > 20


@pytest.mark.parametrize(
    "context",
    [tw.no_grad, lambda: tw.device_guard("cpu"), lambda: tw.static.program_guard(tw.static.Program())],
    ids=["no_grad", "device_guard", "program_guard"],
)
@pytest.mark.parametrize("decorates", [False, True])
def test_no_context_stays_on(context, decorates):
    def block():
        with context():
            abs(1)

    work = context()(lambda: abs(1)) if decorates else block
    for point in itertools.count():
        kept = interrupted(work, point)
        assert grad_enabled.get() and scope.get() is EAGER
        if kept is None:
            break
    assert point > 4


def test_a_backward_pass_leaves_gradients_on(session):
    w = tw.ones(2)
    w.stop_gradient = False
    for point in itertools.count(0, 3):
        kept = interrupted((w * w).sum().backward, point)
        assert not (w * 2).stop_gradient
        if kept is None:
            break


def test_dropping_a_tensor_runs_no_python_that_could_swallow_it(session):
    held = [tw.ones(2) + 1]
    with contextlib.suppress(KeyboardInterrupt):
        assert interrupted(held.clear, 0) is None
    assert session.stats().tensors == 0


def test_a_view_outlasts_a_cancel_of_the_op_that_took_it_afresh(session):
    x = tw.zeros((2, 2))
    row = x[0]
    x += 1
    tw.synchronize()
    with session.channel._lock:  # so that the op is still queued
        assert row.shape == (2,)
        session.channel.cancel()
    assert row.tolist() == [1, 1]
