"""What these tests share: patient waiting, a view of the server from outside, child clients and endless work."""

import contextlib
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import tensorwire as tw
from servers import clean_environment, serve

PATIENCE = 60
LEASE = 4  # short enough to wait for, and long enough for a heartbeat to get through on a loaded machine


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def interrupted(when):
    def press():
        until(when)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(press)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


_http = httpx.Client(trust_env=False, verify=False, timeout=PATIENCE, limits=httpx.Limits(max_keepalive_connections=0))


def get(server, path):
    return _http.get(server.url + path)


def status(server):
    """This renews no lease."""
    return get(server, "/v1/status").json()


def used(server):
    return status(server)["places"][0]["used"]


def state_of(server, id):
    return next((entry["state"] for entry in status(server)["sessions"] if entry["id"] == id), None)


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8)


def endless():
    """Issue a loop that never ends."""
    return tw.jit(lambda x: tw.static.while_loop(lambda y: y >= 0, lambda y: y + 1, [x])[0])(tw.zeros(()))


class Gate:
    """Holds up the kernel that `hold` issues until `open`, on a server from `serve`."""

    def __init__(self, folder):
        self._folder = folder
        self.reset()

    def serve(self, *flags, place):
        variables = {"GATE": str(self._folder)}
        return serve(*flags, places=f"{place},cpu", env=variables, in_workers="import surviving.gated_kernel")

    def hold(self, value=7.0):
        return tw.tan(tw.asarray(value, device="cpu"))

    def runs(self):
        return len((self._folder / "runs").read_text())

    def open(self):
        (self._folder / "open").touch()

    def reset(self):
        (self._folder / "open").unlink(missing_ok=True)
        (self._folder / "runs").write_text("")


@contextlib.contextmanager
def client(script, url, transport, **variables):
    """A Python process that has connected as `session`, and then runs the script."""
    start = f"import os, sys, numpy as np, tensorwire as tw\nsession = tw.connect({url!r}, transport={transport!r})\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-u", "-c", start + textwrap.dedent(script)]
    with subprocess.Popen(command, env=clean_environment(**variables), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def run_client(script, url, transport):
    """What the script prints. If it hangs, the failure shows where."""
    watchdog = textwrap.dedent(f"""
        import faulthandler, threading
        watchdog = threading.Timer({2 * PATIENCE}, lambda: (faulthandler.dump_traceback(), os._exit(1)))
        watchdog.daemon = True
        watchdog.start()
    """)
    with client(watchdog + textwrap.dedent(script), url, transport) as process:
        output, errors = process.communicate(timeout=3 * PATIENCE)
    assert process.returncode == 0, errors
    return output
