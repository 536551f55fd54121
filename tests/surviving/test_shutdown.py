"""The server's ways down, and its pool. The GPU here is the NumPy stand-in, so this checks our logic and not CUDA."""

import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tensorwire as tw
from relay import Relay
from servers import serve
from surviving.harness import PATIENCE, Gate, client, get, until

STAND_IN = """
import sys
sys.path.insert(0, {folder!r})
from stand_in import Machine, install
from tensorwire_server.cli import main
from tensorwire_server.worker import engine

modules = Machine().modules()
modules["cupy"].get_default_memory_pool().free_all_blocks = lambda: print("pool emptied", file=sys.stderr)
install(modules)
engine.TRIM_AFTER_SECONDS = 0.5
main()
""".format(folder=str(Path(__file__).parents[1] / "gpu"))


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


def test_sigterm_lets_a_slow_download_end(place, transport):
    script = "x = tw.ones(6 << 20, 'uint8'); print(x.numpy().sum()); os._exit(0)"
    with serve(places=str(place)) as server, Relay(server.port) as relay:
        relay.stall_after(1 << 16)
        with client(script, relay.url, transport) as process:
            until(lambda: relay.stalled)
            server.process.terminate()
            time.sleep(2)
            relay.resume()
            assert process.communicate(timeout=PATIENCE)[0] == f"{6 << 20}\n"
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


def test_a_poisoned_stand_in_device_fails_readiness_and_ends_the_process(transport):
    script = """
        try:
            tw.tan(tw.asarray(np.ones(1 << 17))).numpy()  # the stand-in's tan makes an illegal access
        except tw.TensorwireError as error:
            print(error)
        os._exit(0)
    """
    with serve(places="gpu:0,cpu", command=[sys.executable, "-c", STAND_IN]) as server:
        with client(script, server.url, transport) as process:
            until(lambda: get(server, "/readyz").status_code == 503)
            assert "CUDA status 700" in process.stdout.readline()
        assert server.process.wait(PATIENCE) == 1


def test_an_idle_stand_in_device_gets_its_pool_back_while_another_place_is_busy():
    with serve(places="gpu:0,cpu", command=[sys.executable, "-c", STAND_IN]) as server, tw.connect(server.url):
        busy = tw.zeros((), device="cpu")
        for _ in range(2):
            x = tw.asarray(np.ones(1000))
            tw.synchronize()
            time.sleep(0.3)
            del x
            tw.synchronize()
            before = server.log().count("pool emptied")
            until(lambda: tw.increment(busy).item() and server.log().count("pool emptied") > before)  # noqa: B023
