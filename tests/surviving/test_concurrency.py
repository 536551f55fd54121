"""Threads, forks and the garbage collector."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire as tw
from surviving.harness import PATIENCE, endless, noise, run_client, state_of, until


def test_threads_share_a_session_through_cuts(relay, relayed):
    total = tw.zeros((), "int64")
    relay.cut_randomly(seed=6, count=40, longest=100_000)

    def work(seed):
        data, mine = noise(1 << 20, seed), tw.zeros((), "int64")
        for step in range(1, 301):
            tw.increment(total)
            mine = mine + seed
            if step % 20 == 0:
                assert mine.item() == step * seed
            if step % 150 == 0:
                assert np.array_equal(tw.asarray(data).numpy(), data)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    gc.collect()  # the errors of a cut are cycles, which can hold the frames that they came through
    assert (total.item(), relayed.stats().tensors, relay.cuts) == (1800, 1, 40)


def test_ending_a_session_wakes_a_thread_that_waits_on_it(server, transport):
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError), tw.connect(server.url, transport=transport) as session:
            waiting = pool.submit(endless().item)
            until(lambda: state_of(server, session.id) == "busy")
            raise ZeroDivisionError
        assert isinstance(waiting.exception(PATIENCE), tw.SessionLostError)


def test_a_closed_session_leaves_no_thread(server, transport):
    before = set(threading.enumerate())
    with tw.connect(server.url, transport=transport):
        tw.ones(2).numpy()
    until(lambda: set(threading.enumerate()) <= before)


def test_a_forked_child_gets_a_session_of_its_own_and_harms_nothing(server, transport):
    script = """
        import gc, signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        kept, count, stop = [tw.full(3, n) for n in range(5)], tw.zeros(()), threading.Event()

        def keep_busy():  # so that forks happen while locks are held
            while not stop.is_set():
                tw.increment(count).item()

        thread = threading.Thread(target=keep_busy)
        thread.start()
        for round in range(6):
            if not (pid := os.fork()):
                signal.alarm(60)
                for use in kept[0].numpy, lambda: kept[0] + 1, lambda: tw.increment(count):
                    try:
                        use()
                        os._exit(2)
                    except tw.SessionLostError as error:
                        assert "parent process" in str(error)
                kept.clear()
                gc.collect()
                if round % 3 == 1:
                    session.close()
                if round % 3:
                    assert tw.arange(4).sum().item() == 6 and tw.current_session().id != session.id
                os._exit(0) if round < 3 else sys.exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        stop.set()
        thread.join()
        print([x.tolist()[0] for x in kept], session.stats().tensors)
    """
    assert run_client(script, server.url, transport) == "[0, 1, 2, 3, 4] 6\n"


def test_a_pool_of_forked_workers_can_use_a_private_server():
    script = """
        import multiprocessing

        def work(n):
            return (tw.lookup("shared") * n).sum().item()

        x = tw.ones(3)
        tw.publish("shared", x)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(work, range(4)), x.tolist())
    """
    assert run_client(script, None, "auto") == "[0.0, 3.0, 6.0, 9.0] [1.0, 1.0, 1.0]\n"


def test_collection_at_every_allocation_on_every_thread(server, transport):
    script = """
        import gc, time
        from concurrent.futures import ThreadPoolExecutor
        x = tw.zeros(2)

        class Cycle:
            def __init__(self):
                self.me, self.tensor = self, x + 1

        def work(_):
            for step in range(100):
                Cycle()
                if step % 10 == 0:
                    x.numpy()

        gc.freeze()
        gc.set_threshold(1, 1, 1)
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(3)))
        gc.collect()
        print(session.stats().tensors)
    """
    assert run_client(script, server.url, transport) == "1\n"


def test_finalizers_that_use_the_session_cannot_deadlock(server, transport):
    script = """
        import gc, threading, time
        count, other, calls, armed = tw.zeros(()), tw.zeros(()), [], True

        class Phoenix:  # one is finalized at nearly every collection
            def __init__(self):
                self.me = self

            def __del__(self):
                if armed and threading.current_thread() is not threading.main_thread() and len(calls) < 2000:
                    tw.increment(other)
                    calls.append(1)
                if armed:
                    Phoenix()

        gc.freeze()
        gc.set_threshold(1, 1, 1)
        Phoenix()
        for _ in range(3):
            for _ in range(1000):
                count += 1
            time.sleep(0.3)
        armed = False
        time.sleep(0.1)
        print(count.item(), bool(calls))
    """
    assert run_client(script, server.url, transport) == "3000.0 True\n"


def test_a_finalizer_that_writes_on_the_flushing_thread_cannot_deadlock(any_session):
    """The flusher holds the channel and wants the write lock; a writer with a full queue wants the opposite."""
    x, holding = tw.zeros(()), threading.Event()

    def flusher():
        with any_session.channel._lock:
            holding.set()
            until(lambda: len(any_session.queue) >= 1024)
            time.sleep(0.05)
            tw.increment(x)

    thread = threading.Thread(target=flusher, daemon=True)
    thread.start()
    holding.wait()
    for _ in range(1000):
        x += 1
    thread.join()
    assert x.item() == 1001
