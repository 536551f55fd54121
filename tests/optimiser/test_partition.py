"""Which ops run as one, in a program and in an eager batch, and that waiting in a group changes nothing else."""

import numpy as np
import pytest

import tensorwire as tw
from servers import serve

both_ways = pytest.mark.parametrize("wrap", [lambda fn: fn, tw.jit], ids=["eager", "jit"])
ROWS = np.random.default_rng(0).normal(size=(512, 256)).astype("float32")


def kernels_of(fn, *arrays):
    """What ran, leaving out views. An idle moment can send a batch early, so this is the fewest of several tries."""
    tensors, tries = [tw.asarray(x) for x in arrays], []
    for _ in range(8):
        with tw.profile() as profile:
            results = fn(*tensors)
        tries.append([event.name for event in profile.op_events if event.name not in ("getitem", "reshape")])
        del results
    return min(tries, key=len)


@both_ways
def test_chains_are_grouped_by_dependence(session, wrap):
    def interleaved(x, y):
        a, b = x * 2, y + 1
        product = x @ x.T
        a, b = tw.tanh(a), tw.sqrt(abs(b))
        return a - x, b, product

    found = set(kernels_of(wrap(interleaved), ROWS, ROWS[:300]))
    assert found == {"fused(multiply, tanh, subtract)", "fused(add, abs, sqrt)", "matmul", "permute_dims"}


def layer_norm(x):
    centred = x - x.mean(-1)[:, None]
    return centred / tw.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * x[0]


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - tw.log(tw.exp(shifted).sum(-1, keepdims=True))


@both_ways
@pytest.mark.parametrize("fn", [layer_norm, log_softmax, lambda x: tw.nn.dropout(tw.nn.softmax(x / 8)) + x])
def test_a_row_reduction_takes_in_its_producers_and_consumers(session, wrap, fn):
    assert len([name for name in kernels_of(wrap(fn), ROWS) if name != "add"]) == 1  # a program adds to its random key


@both_ways
def test_a_reduced_result_that_meets_another_axis_is_not_taken_for_a_row(session, wrap):
    x = ROWS[:256]
    found = wrap(lambda x: [x - x.sum(1), x - x.sum(0, keepdims=True).T, (x + 1).sum(0) * (x + 2).sum(1)])(
        tw.asarray(x)
    )
    for one, other in zip(found, [x - x.sum(1), x - x.sum(0, keepdims=True).T, (x + 1).sum(0) * (x + 2).sum(1)]):
        np.testing.assert_allclose(one.numpy(), other, rtol=1e-5, atol=1e-4)


@pytest.fixture(scope="module")
def small(place):
    with serve("--memory-limit", "24MiB", places=str(place)) as server:
        yield server


def test_a_broadcast_that_is_reduced_is_never_stored(small):
    points, centres = np.resize(ROWS, (20_000, 32)), ROWS[:64, :32]
    with tw.connect(small.url):
        distances = tw.jit(lambda p, c: ((p[:, None] - c) ** 2).sum(-1))(tw.asarray(points), tw.asarray(centres))
        np.testing.assert_allclose(distances[-9:], ((points[-9:, None] - centres) ** 2).sum(-1), rtol=1e-5)


def test_a_broadcast_that_would_take_days_is_refused(small):
    with tw.connect(small.url), pytest.raises(tw.OutOfMemoryError):
        tw.jit(lambda x: (x[:, None, None] + x[:, None] + x).sum())(tw.ones(100_000)).item()


@both_ways
def test_waiting_ops_keep_no_more_alive_than_running_them_would(small, wrap):
    def totals(x):
        sums, running = [], 0
        for shift in range(20):  # each roll is 4 MiB
            sums.append(tw.roll(x, shift + 1).sum())
            running = running + tw.roll(x, -shift - 1)
        return tw.stack(sums), running[0]

    with tw.connect(small.url):
        sums, first = wrap(totals)(tw.ones(1 << 20, dtype="float32"))
        assert (sums.tolist(), first.item()) == ([1 << 20] * 20, 20)


def test_an_op_that_waits_reads_the_value_from_before_a_later_write(session):
    for _ in range(5):
        x = tw.asarray(ROWS)
        doubled, total = x * 2, (x + 0).max()
        x += 1
        tripled = x * 3
        x[0] = 100
        assert total.item() == ROWS.max()
        np.testing.assert_array_equal(tw.to_numpy([doubled, tripled]), [ROWS * 2, (ROWS + 1) * 3])


def test_ops_that_wait_fail_in_order_and_a_failed_write_keeps_its_old_value(small):
    with tw.connect(small.url):
        x = tw.ones(2 << 20, dtype="float32")
        wide = x[:, None] + tw.ones(4, dtype="float32")  # 32 MiB
        x += wide.sum(1)
        x *= 3
        tw.linalg.inv(tw.zeros((2, 2)))
        with pytest.raises(tw.OutOfMemoryError, match="add"):
            tw.synchronize()
        assert x.min().item() == x.max().item() == 3
        with pytest.raises(tw.OutOfMemoryError):
            wide.numpy()
