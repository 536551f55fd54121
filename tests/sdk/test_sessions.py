"""Connecting, counting what a session holds and waits for, and closing."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tensorwire as tw
from servers import clean_environment


def test_a_chain_of_ops_waits_once(any_session, place):
    x = tw.zeros(4)
    for _ in range(5000):
        x = x + 1
    assert (x.shape, x.dtype, x.place, x.initialized) == ((4,), tw.float64, place, True)
    assert any_session.stats().round_trips == 0
    assert x.tolist() == [5000] * 4
    assert any_session.stats() == (1, 32, 1)
    tw.synchronize()
    assert any_session.stats().round_trips == 2


def test_stats_count_shared_storage_once_and_follow_releases(any_session):
    x = tw.zeros(1000)
    view = x[:500]
    assert any_session.stats()[:2] == (2, 8000)
    x += 1
    assert view.sum().item() == 500
    assert any_session.stats().bytes == 8000
    del x, view
    assert any_session.stats()[:2] == (0, 0)


def test_threads_lose_no_update(session):
    x = tw.zeros(2, "int64")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: tw.increment(x), range(400)))
    assert x.tolist() == [400, 400]


def test_an_op_runs_in_the_session_of_its_inputs(server, session):
    x = tw.ones(2)
    with tw.connect(server.url) as second:
        y = tw.ones(2)
        assert (tw.current_session(), (x + [1, 2]).tolist()) == (second, [2, 3])
        with pytest.raises(ValueError, match="different sessions"):
            x + y
    assert (tw.current_session(), x.initialized, y.initialized) == (session, True, False)
    for use in y.numpy, lambda: y + 1:
        with pytest.raises(tw.SessionLostError, match="closed"):
            use()


@pytest.mark.parametrize("transport", ["stream", "http"])
@pytest.mark.parametrize("form", ["http://127.0.0.1:{}/", "127.0.0.1:{}", "localhost:{}/", " HTTP://127.0.0.1:{}\n"])
def test_forms_of_a_url_with_a_proxy_set(server, monkeypatch, form, transport):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        for name in "http_proxy", "HTTP_PROXY", "all_proxy":
            monkeypatch.setenv(name, f"http://127.0.0.1:{refusing.getsockname()[1]}")
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        with tw.connect(form.format(server.port), transport=transport) as session:
            assert (session.transport, tw.ones(3).sum().item()) == (transport, 3)


def test_the_url_defaults_to_the_environment(server, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_URL", server.url)
    with tw.connect() as session:
        assert (session.url, session.transport) == (server.url, "stream")


def test_a_server_that_is_not_there_is_named(session):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        with pytest.raises(tw.UnavailableError, match=address):
            tw.connect(address)
    assert tw.current_session() is session


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_the_first_op_starts_a_private_server_that_ends_with_its_parent(ending):
    script = "import sys, tensorwire as tw; print(tw.arange(4).sum().item(), flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=clean_environment(), **pipes) as parent:
        assert parent.stdout.readline() == "6\n"
        (child,) = psutil.Process(parent.pid).children()
        if ending == "kill":
            parent.kill()
    for _ in range(200):
        try:
            if child.status() == psutil.STATUS_ZOMBIE:  # ended, where nothing reaps orphans
                return
            psutil.wait_procs([child], timeout=0.1)
        except psutil.NoSuchProcess:
            return
    child.kill()
    pytest.fail("the private server outlived its parent")
