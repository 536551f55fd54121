"""A kernel that fails is reported once, at the next wait, and costs nothing that did not depend on it."""

import inspect
import operator
import warnings

import pytest

import tensorwire as tw
from servers import serve


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno})"


def failed(dtype="float64"):
    """Three elements that only the server can find to be out of range."""
    return tw.ones(3, dtype)[tw.asarray([0, 1, 7])]


@pytest.mark.parametrize("wait", [tw.Tensor.numpy, lambda x: tw.synchronize(), lambda x: x.copy_to("cpu")])
def test_the_next_wait_raises_once_with_the_op_and_its_line(any_session, wait):
    x = tw.arange(3)
    for _ in range(2):  # the second time, inference is cached
        bad, site = x ** (x - 1), here()
        derived, independent = bad + 1, x * 2
        with pytest.raises(ValueError, match="pow") as caught:
            wait(independent)
        assert site in str(caught.value) and isinstance(caught.value, tw.TensorwireError)
        tw.synchronize()
        assert independent.tolist() == [0, 2, 4]
        for tensor in bad, derived, bad:
            with pytest.raises(ValueError, match="pow") as caught:
                tensor.numpy()
            assert site in str(caught.value)


def test_the_line_survives_many_later_batches(any_session):
    x = tw.zeros(3)
    _, site = x[tw.asarray([7])], here()
    for _ in range(5000):
        x = x + 1
    with pytest.raises(IndexError, match="index 7") as caught:
        x.numpy()
    assert site in str(caught.value)
    assert x.tolist() == [5000] * 3


def test_what_is_computed_later_from_a_failure_fails_too(session):
    bad = failed()
    with pytest.raises(IndexError):
        tw.synchronize()
    with pytest.raises(IndexError, match="index 7"):
        (bad * 2).sum().item()
    tw.synchronize()


def test_close_raises_an_unseen_failure_and_still_closes(any_session):
    failed()
    with pytest.raises(IndexError, match="index 7"):
        any_session.close()
    assert any_session.closed


def under_a_guard(w):
    with tw.device_guard("cpu:1"):
        w += failed("int32")


WRITES = {
    "failed operand": lambda w: operator.isub(w, 2 * failed("int32")),
    "failed operand of a wider dtype": lambda w: operator.iadd(w, failed("int64")),
    "failed value": lambda w: operator.setitem(w, ..., failed()),
    "failed mask": lambda w: operator.setitem(w, failed() > 0, 0),
    "through a view": lambda w: operator.iadd(w[::-1], failed("int32")),
    "bad position": lambda w: operator.setitem(w, tw.asarray([0, 7]), 9),
    "failing kernel": lambda w: operator.ipow(w, tw.asarray([2, 2, -1], "int32")),
    "assign": lambda w: tw.assign(failed("int32"), w),
    "fractional increment": lambda w: tw.increment(w, tw.asarray(0.5)),
    "on another place": under_a_guard,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_failed_write_leaves_the_old_value(any_session, name):
    w = tw.asarray([1, 2, 3], "int32")
    view = w[1:]
    WRITES[name](w)
    w += 10
    with pytest.raises(tw.TensorwireError):
        tw.synchronize()
    assert (w.tolist(), view.tolist()) == ([11, 12, 13], [12, 13])


def test_a_failed_write_that_would_change_the_spec_fails_its_target(session):
    w = tw.zeros(5)
    tw.assign(failed(), w)
    for _ in range(2):
        with pytest.raises(IndexError):
            w.numpy()


def test_running_out_of_memory_in_an_update_keeps_the_weights(place):
    with serve("--memory-limit", "20MiB", places=str(place)) as small, tw.connect(small.url):
        w, g = tw.ones(1 << 20), tw.ones(1 << 20)
        step = 0.5 * g  # named, or it would be fused into the update and need no memory
        w -= step
        with pytest.raises(tw.OutOfMemoryError, match="multiply") as caught:
            tw.synchronize()
        assert isinstance(caught.value, MemoryError)
        assert w.sum().item() == 1 << 20


def test_the_sync_variable_raises_on_the_line_itself(server, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_SYNC", "1")
    with tw.connect(server.url):
        w, positions = tw.ones(3), tw.asarray([7])
        for _ in range(2):
            with pytest.raises(IndexError):
                w[positions]
            with pytest.raises(IndexError):
                w[positions] = 0
        assert w.tolist() == [1, 1, 1]


@pytest.mark.parametrize("wrap", [lambda step: step, tw.jit])
def test_a_write_that_an_old_failure_skips_is_warned_of(any_session, wrap):
    w, momentum = tw.ones(3, "float64"), failed()

    @wrap
    def step(w, momentum):
        w -= 0.1 * momentum

    with warnings.catch_warnings(action="error"):
        step(w, momentum)
        with pytest.raises(IndexError):  # which accounts for that write
            tw.synchronize()
        w += 1
        momentum *= 0.9  # reading it raises
        assert w.tolist() == [2, 2, 2]
    step(w, momentum)
    with pytest.warns(RuntimeWarning, match=r"write at .*test_deferred_errors.py:\d+ changed nothing.*index 7"):
        assert w.tolist() == [2, 2, 2]
    step(w, momentum)
    tw.arange(3) ** tw.asarray(-1)
    with pytest.raises(ValueError, match=r"pow[^;]*$"):  # a new error comes first, and alone
        tw.synchronize()
