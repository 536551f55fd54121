"""A program writes into an input in place, and takes it back if the run fails and the old value is still wanted."""

import numpy as np
import pytest

import tensorwire as tw
from servers import serve


@tw.jit
def remember(cache, row, check):
    cache[row] = cache[0] + 1
    cache.T[2:4][:, 5] += 10
    cache[row] *= 2
    return cache[:, 0][check]


def expected(cache, row):
    remember.__wrapped__(cache, row, 0)
    return cache


def test_it_needs_no_room_for_a_copy(place):
    with serve("--memory-limit", "12MiB", places=str(place)) as server, tw.connect(server.url) as session:
        cache, local = tw.zeros((1 << 17, 8)), np.zeros((1 << 17, 8))
        for row in [3], [4, 9]:
            assert remember(cache, tw.asarray(row), tw.asarray([3])).tolist() == [2]
            expected(local, row)
        cache[1] = local[1] = 7
        np.testing.assert_array_equal(cache.numpy(), local)
        assert session.stats().bytes == local.nbytes


def test_a_run_that_fails_afterwards_leaves_the_old_value(session):
    before = np.arange(800.0).reshape(100, 8)
    cache = tw.asarray(before)
    remember(cache, tw.asarray([5, 7]), tw.asarray([100]))
    with pytest.raises(IndexError):
        tw.synchronize()
    np.testing.assert_array_equal(cache.numpy(), before)


def test_other_holders_of_the_old_value_keep_it(session):
    before = np.arange(800.0).reshape(100, 8)
    for hold in (
        tw.Tensor.detach,
        lambda x: x.detach()[::-1][::-1],
        lambda x: (tw.publish("old", x), tw.lookup("old"))[1],
    ):
        cache = tw.asarray(before)
        held = hold(cache)
        remember(cache, tw.asarray([5, 7]), tw.asarray([0]))
        np.testing.assert_array_equal(held.numpy(), before)
        np.testing.assert_array_equal(cache.numpy(), expected(before.copy(), [5, 7]))
    tw.unpublish("old")


@pytest.mark.parametrize("second", [lambda x: x, lambda x: x[::-1], tw.Tensor.detach, lambda x: x + 1])
def test_an_input_that_is_dropped_at_once_is_overwritten_only_after_its_last_read(session, second):
    @tw.jit
    def step(a, b):
        doubled = a * 2
        return doubled @ b, doubled, b

    before = np.arange(20_000.0)
    for _ in range(3):
        pair = [tw.asarray(before)]
        pair.append(second(pair[0]))
        other = pair[1].numpy()
        pair[:] = step(*pair)
        for result, value in zip(pair, (before * 2 @ other, before * 2, other)):
            np.testing.assert_array_equal(result.numpy(), value)
