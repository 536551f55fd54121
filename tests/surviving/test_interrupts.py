"""Ctrl-C, as a real SIGINT. Each wait here could never end by itself, so returning at all shows that it is prompt."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire as tw
from relay import Relay
from surviving.harness import PATIENCE, endless, interrupted, noise, run_client, state_of, status, until

MIB = 1 << 20


def test_an_endless_loop_is_cancelled_with_what_was_queued_behind_it(server, any_session):
    done, w = tw.arange(3), tw.ones(2)
    tw.synchronize()
    never = endless()
    w += 1
    later = done * 2
    with interrupted(lambda: state_of(server, any_session.id) == "busy"):
        never.item()
    tw.synchronize()
    assert (done.tolist(), w.tolist(), (w + 1).tolist()) == ([0, 1, 2], [1, 1], [2, 2])
    for tensor in never, later:
        with pytest.raises(tw.TensorwireError, match="cancelled"):
            tensor.numpy()


def test_a_running_kernel_finishes_and_keeps_its_result(brisk, gate, transport):
    with tw.connect(brisk.url, transport=transport) as session:
        running, queued = gate.hold(7.0), gate.hold(8.0)
        with interrupted(gate.runs):
            tw.synchronize()
        until(lambda: session.channel._cancel_delivered >= 0)
        gate.open()
        assert (running.item(), gate.runs()) == (7, 1)
        with pytest.raises(tw.TensorwireError, match="cancelled"):
            queued.item()


@pytest.mark.parametrize("moving", ["upload", "download"])
def test_a_transfer_is_dropped_and_not_taken_up_again(relay, relayed, moving):
    data = noise(48 * MIB)
    x = tw.asarray(data)
    tw.synchronize()  # over a link that seems far, the data may still be on its way
    relay.stall_after(2 * MIB)
    with interrupted(lambda: relay.stalled):
        tw.asarray(data) if moving == "upload" else x.numpy()
    before = sum(relay.carried.values())
    assert relayed.stats()[:2] == (1, data.nbytes)
    assert sum(relay.carried.values()) - before < MIB
    assert np.array_equal(x.numpy(), data)


def test_a_full_queue_can_be_interrupted(server, any_session):
    x = tw.zeros(100_000)
    tw.synchronize()
    endless()
    issued = [0]

    def stuck():
        seen = issued[0]
        time.sleep(0.5)
        return issued[0] == seen and any_session.channel.entered

    with interrupted(stuck):
        while True:
            x += tw.asarray(np.ones(100_000))
            issued[0] += 1
    assert (x.sum().item(), any_session.stats().bytes) == (0, 800_000)


def test_a_cancel_while_the_tunnel_is_dead_arrives_once_it_is_back(brisk, transport):
    with Relay(brisk.port) as relay, tw.connect(relay.url, transport=transport) as session:
        x, never = tw.ones(2), endless()
        until(lambda: any(s["id"] == session.id and s["ops"] > 10 for s in status(brisk)["sessions"]))
        relay.refuse()
        with interrupted(lambda: True):
            never.item()
        relay.resume()
        until(lambda: state_of(brisk, session.id) == "idle")  # with no further call from the user
        assert x.tolist() == [1, 1]


def test_a_wait_behind_another_threads_wait_can_be_interrupted(server, any_session):
    x = tw.ones(2)
    tw.synchronize()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(endless().item)
        with interrupted(lambda: state_of(server, any_session.id) == "busy"):
            x.numpy()
        assert "cancelled" in str(waiting.exception(PATIENCE))
    assert x.tolist() == [1, 1]


def test_interrupts_at_any_moment_leave_the_session_sound(server, transport):
    script = """
        import random, signal

        def press(*_):
            if armed:
                raise KeyboardInterrupt

        armed = False
        signal.signal(signal.SIGALRM, press)
        sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 0.001, 1)  # Python drops one in a __del__
        generator, data = random.Random(0), np.arange(1 << 17)
        kept, count = tw.asarray(data), tw.zeros(2, "int64")
        for _ in range(120):
            confirmed = issued = count.numpy()[0]
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, 0.01), 1)
                while True:
                    issued += 1
                    count += 1
                    confirmed = count.numpy()[0]
                    assert confirmed == issued
                    if generator.random() < 0.2:
                        assert np.array_equal(tw.asarray(data).numpy(), data)
            except KeyboardInterrupt:
                armed = False
            assert confirmed <= count.numpy()[1] <= issued
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(np.array_equal(kept.numpy(), data))
    """
    assert run_client(script, server.url, transport) == "True\n"


def test_batches_that_interrupts_left_unsent_do_not_end_the_session(any_session):
    x = tw.zeros(1)
    with any_session.channel._lock:
        for _ in range(200):
            x = x + 1
            any_session.channel._seal(len(any_session.queue))
    assert x.item() == 200
