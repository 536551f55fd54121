"""Clients that end, idle or lose their server, and the memory that they leave."""

import contextlib
import gc
import itertools
import re
import shlex
import subprocess
import time

import pytest

import tensorwire as tw
from relay import Relay
from servers import COMMAND, clean_environment, serve
from surviving.harness import LEASE, client, get, noise, state_of, until, used

MIB = 1 << 20
HOLD = "x = tw.ones(1 << 20); tw.synchronize(); print(session.id); input()\n"
LOOP = "tw.jit(lambda x: tw.static.while_loop(lambda y: y >= 0, lambda y: y + 1, [x]))(tw.zeros(()))\n"


def test_the_default_lease_is_ten_minutes(server):
    assert get(server, "/v1/info").json()["lease"] == 600


@pytest.mark.parametrize("ending", ["", "1 / 0", LOOP + "sys.exit(3)"], ids=["end", "exception", "work queued"])
def test_a_client_that_exits_is_freed_at_once(server, transport, ending):
    with client(HOLD + ending, server.url, transport) as process:
        id = process.stdout.readline().strip()
        assert state_of(server, id) == "idle"
        process.communicate("\n")
    until(lambda: state_of(server, id) is None)  # long before its lease could run out


def kill_at_work(server, relay, process):
    id = process.stdout.readline().strip()
    assert id, process.stderr.read()
    relay.stall_after(MIB)
    print(file=process.stdin, flush=True)
    until(lambda: process.poll() is not None or relay.stalled or state_of(server, id) == "busy")
    process.kill()


def test_clients_that_vanish_are_freed_by_the_lease_and_idle_ones_are_not(brisk):
    until(lambda: used(brisk) == 0)
    with contextlib.ExitStack() as stack:
        transports, idle = ("stream", "http"), []
        for transport in transports:
            stack.enter_context(tw.connect(brisk.url, transport=transport))
            idle.append(tw.arange(4))
            tw.synchronize()
        since = time.monotonic()
        endings = "os._exit(0)", LOOP + "tw.synchronize()", "tw.asarray(np.ones(1 << 22))", "x.numpy()"
        doomed = []
        for ending, transport in itertools.product(endings, transports):
            relay = stack.enter_context(Relay(brisk.port))
            doomed.append((relay, stack.enter_context(client(HOLD + ending, relay.url, transport))))
        for relay, process in doomed:
            kill_at_work(brisk, relay, process)
        until(lambda: used(brisk) == 2 * 32)
        time.sleep(max(0, since + 2 * LEASE - time.monotonic()))
        assert [x.tolist() for x in idle] == [[0, 1, 2, 3]] * 2


@pytest.fixture(scope="module")
def small(place):
    """Its lease is long but its heartbeat quick, so it soon misses a client on the HTTP transport."""
    quick = "from tensorwire_server.service import service; service.heartbeat_for = lambda lease: 1.0"
    with serve("--memory-limit", "12MiB", places=str(place), everywhere=quick) as running:
        yield running


def test_running_out_of_memory_names_disconnected_sessions_and_a_command_that_works(small, transport):
    with client(HOLD, small.url, transport) as process, tw.connect(small.url):
        id = process.stdout.readline().strip()
        with pytest.raises(tw.OutOfMemoryError) as caught:
            tw.ones(MIB).numpy()
        assert "disconnected" not in str(caught.value)
        process.kill()
        until(lambda: state_of(small, id) == "disconnected")
        for attempt in lambda: tw.ones(MIB).numpy(), lambda: tw.asarray(noise(8 * MIB)):
            with pytest.raises(tw.OutOfMemoryError, match=r"disconnected sessions hold 8\.0 MiB") as caught:
                attempt()
        program, *arguments = shlex.split(re.search("`(.*)`", str(caught.value))[1])
        assert (program, arguments[-1]) == ("tensorwire", id)
        subprocess.run([*COMMAND, *arguments], env=clean_environment(TENSORWIRE_URL=small.url), check=True)
        assert tw.ones(MIB).sum().item() == MIB


def test_after_a_restart_old_tensors_are_lost_and_harm_no_new_one(place, transport):
    with serve(places=str(place)) as first, Relay(first.port) as relay, tw.connect(relay.url, transport=transport):
        old = [tw.full(2, n) for n in range(20)]
        tw.synchronize()
        first.process.kill()
        with serve(places=str(place)) as second:
            relay.target = second.port
            for use in old[0].numpy, lambda: (old[1] + 1).numpy(), tw.synchronize:
                with pytest.raises(tw.SessionLostError, match="restarted"):
                    use()
            new = [tw.full(2, -n) for n in range(20)]  # in a session that opens by itself, with the same ids
            with tw.current_session() as session:
                assert (session.transport, old[0].initialized) == (transport, False)
                with pytest.raises(tw.SessionLostError):
                    old[0] + new[0]
                old.clear()
                gc.collect()
                assert [x.tolist() for x in new] == [[-n, -n] for n in range(20)]


def test_a_private_server_that_dies_is_reported_at_once():
    with tw.connect() as session:
        x = tw.ones(2)
        session.server._process.kill()
        with pytest.raises(tw.SessionLostError, match="private server has exited"):
            x.numpy()
