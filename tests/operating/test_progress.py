"""Progress bars: on a real terminal and in a real notebook kernel, and nowhere else."""

import contextlib
import io
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel

import tensorwire as tw
from relay import Relay
from servers import clean_environment

TRANSFER = """
import numpy as np, tensorwire as tw
{before}
tw.connect({url!r})
array = np.arange(1 << 19, dtype="float64")
x = tw.asarray(array)
assert (x.numpy() == array).all()
{after}
"""
AT_ONCE = "import tensorwire.core.progress; tensorwire.core.progress.DELAY_SECONDS = 0"


def script(url, before=AT_ONCE, after=""):
    return TRANSFER.format(url=url, before=before, after=after)


def on_terminal(source):
    """What a script writes to standard error, when that is a terminal."""
    ours, theirs = pty.openpty()
    environment, written = clean_environment(TERM="xterm", COLUMNS="120"), b""
    with subprocess.Popen(
        [sys.executable, "-c", source], stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as child:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # which is how it ends
            while chunk := terminal.read(4096):
                written += chunk
        assert child.stdout.read() == b""
    assert child.returncode == 0, written
    return written.decode()


def test_a_slow_transfer_has_a_bar_that_moves_and_is_then_erased(server):
    with Relay(server.port, rate=2 << 20) as relay:
        written = on_terminal(script(relay.url, before=""))
    done = [int(percent) for percent in re.findall(r"download: +(\d+)%[^\r]*/4\.00M", written)]
    assert done and done == sorted(done) and done[0] < done[-1] <= 100
    assert written.endswith("\r" + " " * 119 + "\r") and "\n" not in written


def test_a_file_has_one_bar_with_its_name_as_text(server, tmp_path):
    path = str(tmp_path / "[bold]\x1b]0;a.npz")
    written = on_terminal(script(server.url, after=f"tw.save({path!r}, dict(a=x, b=x + 1))"))
    assert re.search(r"upload: .*/4\.00M", written)
    assert re.search(r"\[bold\]\?\]0;a\.npz: .*/8\.00M", written) and "\x1b]" not in written


def test_a_transfer_that_ends_within_the_delay_has_none(server):
    assert on_terminal(script(server.url, before=AT_ONCE.replace("= 0", "= 100"))) == ""


def closed_file():
    file = io.StringIO()
    file.close()
    return file


@pytest.mark.parametrize("stderr", [io.StringIO, closed_file, object, lambda: None])
def test_there_is_none_without_a_terminal(session, monkeypatch, stderr):
    monkeypatch.setattr("tensorwire.core.progress.DELAY_SECONDS", 0)
    with contextlib.redirect_stderr(stderr()) as written:
        assert (tw.asarray(np.ones(1 << 19)).numpy() == 1).all()
    assert stderr is not io.StringIO or written.getvalue() == ""


def test_a_notebook_shows_a_bar_and_then_empties_it(server, tmp_path):
    messages = []
    manager, kernel = start_new_kernel(120, env=clean_environment(IPYTHONDIR=str(tmp_path)))
    try:
        reply = kernel.execute_interactive(script(server.url), output_hook=messages.append, timeout=120)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    assert [message for message in messages if message["msg_type"] == "stream"] == []
    bars = {}
    for content in (message["content"] for message in messages if "display_data" in message["msg_type"]):
        bars.setdefault(content["transient"]["display_id"], []).append(content["data"]["text/plain"])
    up, down = bars.values()
    assert "upload" in up[0] and "download" in down[0] and "/4.00M" in down[0]
    assert up[-1] == down[-1] == ""
