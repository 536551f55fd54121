"""`tw.connect("ssh://...")`, against OpenSSH's own client and server."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

import tensorwire as tw
from laptop.homes import MIB, noise
from laptop.sshd import gpu_box
from servers import clean_environment, serve
from sharing.members import until


@pytest.fixture(scope="module")
def _path(tmp_path_factory):
    with gpu_box(tmp_path_factory.mktemp("ssh")) as path:
        yield path


@pytest.fixture(autouse=True)
def _own_ssh(_path, monkeypatch):
    monkeypatch.setenv("PATH", _path)


def ssh_of(pid=None):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * (child.name() == "ssh")
    return found


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_session_outlasts_its_tunnels(server, transport):
    url, data = f"ssh://GPU-box?port={server.port}", noise(3 * MIB)
    with tw.connect(url, transport=transport) as session:
        assert session.url == url
        x = tw.asarray(data)
        for _ in range(3):
            (ssh,) = ssh_of()
            x += 1
            ssh.kill()
            until(lambda ssh=ssh: is_gone(ssh))
            data += 1
            assert np.array_equal(x.numpy(), data)
    until(lambda: not ssh_of())


def test_a_new_session_after_a_restart_goes_through_ssh_too():
    with serve() as first:
        tw.connect(f"ssh://GPU-box?port={first.port}")
        tw.synchronize()
    with serve(port=first.port):
        assert tw.ones(2).sum().item() == 2
        with tw.current_session() as session:
            assert session.url.startswith("ssh://")
    until(lambda: not ssh_of())


def test_sshs_own_errors_are_shown(server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        causes = {
            f"ssh://stranger?port={server.port}": "Permission denied",
            f"ssh://GPU-box:{port}": "Connection refused",
            f"ssh://GPU-box?port={port}": f"nothing answers on that machine's 127.0.0.1:{port}.*open failed",
        }
        for url, cause in causes.items():
            with pytest.raises(tw.UnavailableError, match=cause):
                tw.connect(url)
    until(lambda: not ssh_of())
    monkeypatch.setenv("PATH", "")
    with pytest.raises(tw.UnavailableError, match="no ssh on the PATH"):
        tw.connect("ssh://GPU-box")


@pytest.mark.parametrize(
    "rest", ["", "-oProxyCommand=x", "-l@box", "a b", "box;id", "u:secret@box", "box/x", "box?p=1"]
)
def test_a_url_is_never_more_than_a_host(rest):
    with pytest.raises(tw.InvalidArgumentError, match="must look like ssh://gpu-box") as caught:
        tw.connect(f"ssh://{rest}")
    assert "secret" not in str(caught.value)


def test_ctrl_c_spares_the_tunnel_and_a_kill_ends_it(server):
    script = """if True:
        import signal, sys, tensorwire as tw
        signal.signal(signal.SIGINT, lambda *_: None)
        x = tw.ones(3)
        for _ in range(3):
            print(x.sum().item(), flush=True)
            sys.stdin.readline()
    """
    environment = clean_environment(TENSORWIRE_URL=f"ssh://GPU-box?port={server.port}", TENSORWIRE_SESSION_LEASE="5")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, start_new_session=True, **pipes) as client:
        assert client.stdout.readline() == "3.0\n"
        (ssh,) = ssh_of(client.pid)
        os.killpg(client.pid, signal.SIGINT)
        print(file=client.stdin, flush=True)
        assert client.stdout.readline() == "3.0\n" and ssh_of(client.pid) == [ssh]
        client.kill()
    until(lambda: is_gone(ssh))
