"""Links that stall, crawl or die, told apart from kernels that take long."""

import contextlib
import http.server
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire as tw
from relay import Relay
from surviving.harness import LEASE, PATIENCE, noise, state_of, until
from tensorwire.core.context import setting
from tensorwire.core.current import home

MIB = 1 << 20


def on_both_transports(scenario):
    """At the same time, since these scenarios are mostly waiting. Each makes its tensors inside `connected`."""
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(scenario, ["stream", "http"], timeout=2 * PATIENCE))


@contextlib.contextmanager
def connected(relay, transport):
    with tw.connect(relay.url, transport=transport) as session, setting(home, session):
        yield session


def notices(caplog, relay):
    return [message for message in caplog.messages if f"{relay.url} " in message]


def test_a_silent_link_is_replaced_and_what_it_held_does_not_run_again(brisk):
    def scenario(transport):
        with Relay(brisk.port) as relay, connected(relay, transport) as session:
            x = tw.zeros(())
            x.item()
            relay.stall()
            x += 1
            kept = tw.ones(())
            assert x.item() == 1
            x += 1
            del kept
            assert x.item() == 2
            relay.resume()  # the stale connection now delivers its copy of the first batch
            time.sleep(0.2)
            assert (x.item(), session.stats().tensors) == (2, 1)

    on_both_transports(scenario)


def test_a_link_that_stalls_within_a_transfer_is_replaced(brisk):
    def scenario(transport):
        data = noise(24 * MIB)
        with Relay(brisk.port) as relay, connected(relay, transport):
            relay.stall_after(2 * MIB)
            x = tw.asarray(data)
            relay.stall_after(2 * MIB)
            assert np.array_equal(x.numpy(), data)

    on_both_transports(scenario)


def test_a_slow_link_that_buffers_is_not_taken_for_a_silent_one(brisk):
    def scenario(transport):
        data = noise(MIB)
        with Relay(brisk.port, rate=400_000) as relay, connected(relay, transport):
            assert tw.asarray(data).sum().item() == data.sum()

    on_both_transports(scenario)


def test_a_kernel_may_outlast_the_lease_and_cuts_far_apart(brisk, gate):
    def interfere(relay):
        until(lambda: gate.runs() == 2)
        relay.cut()
        time.sleep(LEASE + 1)
        relay.cut()
        time.sleep(0.2)
        gate.open()

    def scenario(transport):
        with Relay(brisk.port) as relay, connected(relay, transport), ThreadPoolExecutor(1) as pool:
            pool.submit(interfere, relay)
            assert gate.hold(7.0).item() == 7

    on_both_transports(scenario)
    assert gate.runs() == 2


def test_an_upload_may_wait_behind_a_long_kernel(brisk, gate):
    def scenario(transport):
        data = noise(24 * MIB)
        with Relay(brisk.port) as relay, connected(relay, transport):
            held = gate.hold(7.0)
            assert np.array_equal(tw.asarray(data).numpy(), data)
            assert held.item() == 7

    opener = threading.Thread(target=lambda: (until(lambda: gate.runs() == 2), time.sleep(2), gate.open()))
    opener.start()
    on_both_transports(scenario)
    opener.join()


def test_a_dead_tunnel_is_retried_with_one_notice(server, caplog):
    def scenario(transport):
        with Relay(server.port) as relay, connected(relay, transport), ThreadPoolExecutor(1) as pool:
            x = tw.ones(3)
            tw.synchronize()
            relay.refuse()
            x += 1
            reading = pool.submit(x.tolist)
            until(lambda: notices(caplog, relay))
            time.sleep(1)
            relay.resume()
            assert reading.result(PATIENCE) == [2, 2, 2]
            (notice,) = notices(caplog, relay)
            assert "retrying for up to 600 s" in notice

    on_both_transports(scenario)


def test_retrying_ends_with_the_lease(brisk, caplog):
    def scenario(transport):
        with Relay(brisk.port) as relay, connected(relay, transport) as session:
            x, start = tw.ones(3), time.monotonic()
            relay.refuse()
            with pytest.raises(tw.SessionLostError, match="could not be reached"):
                x.numpy()
            assert time.monotonic() - start >= LEASE
            assert len(notices(caplog, relay)) == 1
            until(lambda: state_of(brisk, session.id) is None)

    on_both_transports(scenario)


@pytest.mark.parametrize("code", [404, 502, 530])
def test_the_error_page_of_a_tunnel_whose_far_end_is_down_is_retried(relay, relayed, server, code):
    class Offline(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            relay.target = server.port
            self.send_error(code)

        do_POST = do_GET

    x = tw.ones(3)
    tw.synchronize()
    with http.server.HTTPServer(("127.0.0.1", 0), Offline) as page:
        threading.Thread(target=page.handle_request, daemon=True).start()
        relay.target = page.server_port
        relay.cut()
        assert x.tolist() == [1, 1, 1]
        assert relay.target == server.port
