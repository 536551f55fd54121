"""Connections that are cut: the client reconnects by itself, and every op runs exactly once."""

import gc
import random
import time

import numpy as np
import pytest

import certificates
import tensorwire as tw
from relay import DOWN, UP, Relay
from servers import serve
from surviving.harness import noise, status, until
from tensorwire.core import transfer

MIB = 1 << 20


def test_ten_thousand_increments_through_two_hundred_cuts(relay, relayed):
    x = tw.zeros((), "int64")
    relay.cut_randomly(seed=1, count=200, longest=2000)
    for count in range(1, 10_001):
        tw.increment(x)
        if count % 25 == 0:
            assert x.item() == count
    assert (relay.cuts, x.item()) == (200, 10_000)


def test_cuts_among_batches_that_nobody_waits_for(relay, relayed):
    x = tw.zeros((), "int64")
    relay.cut_randomly(seed=2, count=200, longest=8000)
    for _ in range(10_000):
        x += 1
    assert (x.item(), relay.cuts) == (10_000, 200)


def test_a_backlog_gets_through_a_link_that_never_lasts(relay, relayed):
    x = tw.zeros(10_000)
    relay.cut_after(*[400_000] * 200)
    for _ in range(60):
        x += tw.asarray(np.ones(10_000))
        relayed.channel.flush()
    assert x.tolist() == [60] * 10_000
    assert relay.cuts < 200


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_cut_at_each_byte_of_an_exchange_and_within_the_reconnection(relay, relayed, direction):
    x, count = tw.zeros((), "int64"), 0

    def exchange(*gaps):
        nonlocal count
        before, count = relay.carried[direction], count + 1
        relay.cut_after(*gaps, direction=direction)
        assert tw.increment(x).item() == count
        return relay.carried[direction] - before

    for position in range(exchange()):
        exchange(position)
    for position in range(0, exchange(0), 11):
        exchange(0, position)
    assert relay.cuts > 50
    relay.cut_after()


def test_cuts_in_uploads_and_downloads(relay, relayed):
    generator = random.Random(3)
    for round in range(8):
        data = noise(generator.randint(MIB, 10 * MIB), round)
        middle = generator.randrange(data.nbytes - 120)
        gaps = (
            generator.randint(0, 60),
            middle,
            data.nbytes - middle - generator.randint(60, 120),
        )  # the last, near its end
        relay.cut_after(*gaps, direction=UP)
        x = tw.asarray(data)
        tw.synchronize()  # over a link that seems far, the data may still be on its way
        x += 1
        relay.cut_after(*gaps, direction=DOWN)
        assert np.array_equal(x.numpy(), data + 1)
    gc.collect()  # the errors of a cut are cycles, which can hold the frames that they came through
    assert (relay.cuts, relayed.stats().bytes) == (48, data.nbytes)


def test_uploads_that_nobody_waits_for_survive_cuts_and_changes_to_their_arrays(relay, relayed):
    data, total = np.zeros(MIB // 4), tw.zeros(MIB // 4)
    relay.cut_randomly(seed=2, count=8, longest=9 * MIB)
    for n in range(1, 13):
        data[:] = n
        total += tw.Tensor(transfer.upload_ahead(relayed, data, total._value.spec))
        data[:] = -1
    assert (total.min().item(), total.max().item()) == (78, 78) and relay.cuts > 2


def test_an_upload_whose_reply_is_lost_is_stored_once(relay, relayed):
    data = noise(2 * MIB)
    relay.cut_after(0, direction=DOWN)
    x = tw.asarray(data)
    assert np.array_equal(x.numpy(), data)
    assert (relay.cuts, relayed.stats().bytes) == (1, data.nbytes)


def test_a_failure_whose_reply_is_lost_is_raised_once(relay, relayed):
    relay.cut_after(0, direction=DOWN)
    tw.ones(3)[tw.asarray([7])]
    with pytest.raises(IndexError, match=r"test_cuts\.py:\d+\)$"):
        tw.synchronize()
    tw.synchronize()


def test_work_issued_while_the_link_is_down_runs_without_a_wait(brisk, transport):
    with Relay(brisk.port) as relay, tw.connect(relay.url, transport=transport) as session:
        relay.refuse()
        x = tw.ones(1000)
        time.sleep(0.05)
        relay.resume()
        until(lambda: any(entry["id"] == session.id and entry["bytes"] for entry in status(brisk)["sessions"]))
        assert x.sum().item() == 1000


def test_cut_connections_leave_no_sockets_or_threads_behind(server, relay, relayed):
    def held():
        return np.sum([(process.num_fds(), process.num_threads()) for process in server.processes()], axis=0)

    x = tw.zeros(8 * MIB, "uint8")
    x.numpy()
    before = held()
    relay.cut_after(*[MIB] * 20, direction=DOWN)
    x.numpy()
    until(lambda: (held() <= before + 4).all())


def test_a_download_that_the_client_cannot_hold_costs_nothing_else(relayed, monkeypatch):
    x, count = tw.ones(MIB), tw.zeros(())

    def no_room(*arguments):
        tw.increment(count)  # as another thread might
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(np, "empty", no_room)
        x.numpy()
    assert (count.item(), x.numpy().sum()) == (1, MIB)


def test_cuts_under_tls(tmp_path, place):
    tls, ca = certificates.for_loopback(tmp_path)
    data = noise(2 * MIB)
    with serve(*tls, places=str(place)) as secure, Relay(secure.port) as relay:
        for transport in "stream", "http":
            with tw.connect(f"https://127.0.0.1:{relay.port}", transport=transport, ca_file=ca):
                relay.cut_randomly(seed=4, count=15, longest=6000)
                x = tw.asarray(data)
                relay.cut_randomly(seed=5, count=5, longest=MIB // 4)
                x += 1
                assert np.array_equal(x.numpy(), data + 1)
        assert relay.cuts == 40
