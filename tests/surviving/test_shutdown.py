"""The server's ways down, and its pool. The GPU here is the NumPy stand-in, so this checks our logic and not CUDA."""

import io
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import certificates
import tensorwire as tw
from gpu import stand_in
from relay import Relay
from servers import serve
from surviving.harness import PATIENCE, Gate, client, get, noise, status, until

NPY = "application/x-npy"
STAND_IN = """
    from stand_in import Machine, install
    from tensorwire_server.worker import upkeep

    modules = Machine().modules()
    modules["cupy"].get_default_memory_pool().free_all_blocks = lambda: print("pool emptied", file=sys.stderr)
    install(modules)
    upkeep.TRIM_AFTER_SECONDS = 0.5
"""


def test_sigterm_finishes_accepted_work_and_takes_no_new_session(tmp_path, place, transport):
    gate = Gate(tmp_path)
    with gate.serve(place=place) as server:
        script = "print((tw.tan(tw.asarray(7.0, device='cpu')) + 1).item()); os._exit(0)"
        with client(script, server.url, transport) as process:
            until(gate.runs)
            server.process.terminate()
            until(lambda: get(server, "/readyz").status_code == 503)
            assert get(server, "/healthz").status_code == 200
            with pytest.raises(tw.UnavailableError, match="shutting down"):
                tw.connect(server.url)
            time.sleep(0.6)
            gate.open()
            assert process.stdout.readline() == "8.0\n"
        assert server.process.wait(PATIENCE) == 0


@pytest.fixture(params=["http", "https"])
def slow_link(request, tmp_path, place):
    """A server, a relay to it that stalls early in a download, the relay's URL and the authority's file."""
    tls, ca = certificates.for_loopback(tmp_path)
    flags = tls if request.param == "https" else []
    with serve("--grace", 1000, *flags, places=str(place)) as server, Relay(server.port, window=1 << 16) as relay:
        relay.stall_after(1 << 16)
        yield server, relay, f"{request.param}://127.0.0.1:{relay.port}", ca


def trusting(ca):
    return httpx.Client(verify=ssl.create_default_context(cafile=ca), trust_env=False, timeout=PATIENCE)


def stop_while_stalled(server, relay):
    until(lambda: relay.stalled)
    server.process.terminate()
    time.sleep(2)
    is_running = server.process.poll() is None
    relay.resume()
    assert is_running or sys.platform != "linux"  # no other system is asked what it has yet to send


# The server can write all of the smaller one to its buffers, and they may go with it.
@pytest.mark.parametrize("nbytes", [1 << 20, 6 << 20])
def test_sigterm_lets_a_slow_download_end(slow_link, transport, nbytes):
    server, relay, url, ca = slow_link
    script = f"x = tw.ones({nbytes}, 'uint8'); print(x.numpy().sum()); os._exit(0)"
    with client(script, url, transport, TENSORWIRE_CA_FILE=str(ca)) as process:
        stop_while_stalled(server, relay)
        assert process.communicate(timeout=PATIENCE)[0] == f"{nbytes}\n"
    assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_sigterm_lets_a_slow_rest_download_end(slow_link, connection):
    server, relay, url, ca = slow_link
    data, file = noise(1 << 20), io.BytesIO()
    np.save(file, data)
    with trusting(ca) as http, ThreadPoolExecutor(1) as pool:
        tensors = f"/v1/sessions/{http.post(f'{server.url}/v1/sessions').json()['id']}/tensors"
        uploaded = http.post(server.url + tensors, content=file.getvalue(), headers={"Content-Type": NPY})
        headers = {"Accept": NPY, "Connection": connection}
        reply = pool.submit(http.get, f"{url}{tensors}/{uploaded.json()['id']}/data", headers=headers)
        stop_while_stalled(server, relay)
        assert np.array_equal(np.load(io.BytesIO(reply.result().content)), data)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("ended", ["connection", "session"])
def test_the_buffered_reply_of_what_has_ended_does_not_hold_the_server(slow_link, transport, ended):
    server, relay, url, ca = slow_link
    with client("tw.ones(1 << 20, 'uint8').numpy()", url, transport, TENSORWIRE_CA_FILE=str(ca)):
        until(lambda: relay.stalled)
    if ended == "connection":
        relay.refuse()
    else:
        (session,) = status(server)["sessions"]
        with trusting(ca) as http:
            http.delete(f"{server.url}/v1/sessions/{session['id']}").raise_for_status()
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(("grace", "signals"), [(0.5, 1), (1000, 2)])
def test_the_grace_period_or_a_second_signal_ends_the_wait(tmp_path, place, grace, signals):
    gate = Gate(tmp_path)
    script = "tw.tan(tw.asarray(7.0, device='cpu')).item()"
    with gate.serve("--grace", grace, place=place) as server, client(script, server.url, "stream"):
        until(gate.runs)
        server.process.terminate()
        if signals == 2:
            until(lambda: get(server, "/readyz").status_code == 503)
            server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_a_stand_in_device_that_is_gone_fails_readiness_and_ends_the_process(tmp_path, transport):
    script = """
        try:
            tw.tan(tw.asarray(np.ones(1 << 17))).numpy()  # the stand-in's tan makes an illegal access
        except tw.SessionLostError as error:
            print(error)
        os._exit(0)
    """
    gone = tmp_path / "gone"
    with serve(places="gpu:0,cpu", in_workers=stand_in.PRELUDE, env={"STAND_IN_GONE": str(gone)}) as server:
        gone.touch()
        with client(script, server.url, transport) as process:
            assert "CUDA status 700" in process.stdout.readline()
            until(lambda: get(server, "/readyz").status_code == 503)
        state = status(server)
        assert state["state"] == "failed" and "CUDA status 100" in state["places"][0]["problem"]
        assert server.process.wait(PATIENCE) == 1
        assert "gpu:0 is unusable" in server.log()


def test_an_idle_stand_in_device_gets_its_pool_back_while_another_place_is_busy():
    with serve(places="gpu:0,cpu", in_workers=STAND_IN) as server, tw.connect(server.url):
        busy = tw.zeros((), device="cpu")
        for _ in range(2):
            x = tw.asarray(np.ones(1000))
            tw.synchronize()
            time.sleep(0.3)
            del x
            tw.synchronize()
            before = server.log().count("pool emptied")
            until(lambda: tw.increment(busy).item() and server.log().count("pool emptied") > before)  # noqa: B023
