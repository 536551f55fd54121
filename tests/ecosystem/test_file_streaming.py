"""Large files: the client's memory, a save that is killed, and the progress bar."""

import contextlib
import os
import pty
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import tensorwire as tw
from servers import clean_environment

MIB = 1 << 20


@contextlib.contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_the_client_holds_only_a_part(suffix, any_session, tmp_path):
    path, x = tmp_path / f"x{suffix}", tw.arange(24 * MIB, dtype="int32").reshape(2, -1)
    with allocating_under(x.nbytes):
        tw.save(path, x)
    with allocating_under(x.nbytes):
        loaded = tw.load(path)
    assert path.stat().st_size > x.nbytes
    assert tw.all(loaded == x)
    path.unlink()


def test_converting_a_file_holds_only_a_part(session, tmp_path):
    np.savez_compressed(tmp_path / "x.npz", x=np.ones((4096, 2048), ">f8", order="F"))
    with allocating_under(4096 * 2048 * 8):
        x = tw.load(tmp_path / "x.npz")["x"]
    assert x.shape == (4096, 2048)
    assert tw.all(x == 1)


def script(code, server, *arguments, **options):
    command = [sys.executable, "-c", f"import sys, tensorwire as tw\n{code}", *arguments]
    environment = clean_environment(TENSORWIRE_URL=server.url, TERM="xterm", COLUMNS="100")
    return subprocess.Popen(command, env=environment, **options)


def test_a_process_that_dies_while_saving_leaves_the_old_file(server, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3))
    code = """
import resource, signal
x = tw.ones(1 << 20)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
tw.save(sys.argv[1], x)
"""
    assert script(code, server, tmp_path / "x.npy").wait() < 0
    assert sorted(path.stat().st_size for path in tmp_path.iterdir())[-1] == MIB
    assert np.load(tmp_path / "x.npy").tolist() == [0, 1, 2]


TRANSFERS = """
tw.core.progress.DELAY_SECONDS = float(sys.argv[2])
tw.save(sys.argv[1], tw.ones(1 << 20))
print("saved", file=sys.stderr, flush=True)
tw.load(sys.argv[1])
"""


def on_a_terminal(server, *arguments):
    reader, writer = pty.openpty()
    shown = b""
    with script(TRANSFERS, server, *arguments, stderr=writer) as process, open(reader, "rb", 0) as terminal:
        os.close(writer)
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while data := terminal.read(4096):
                shown += data
    assert process.returncode == 0, shown
    return shown.decode()


def test_a_terminal_gets_a_bar_each_way(server, tmp_path):
    for shown in on_a_terminal(server, tmp_path / "[model].npy", "0").split("saved"):
        assert "[model].npy" in shown and "/8.00M" in shown
        assert shown.endswith(" \r"), "the bar is left on the line"


def test_a_transfer_that_ends_before_the_delay_gets_no_bar(server, tmp_path):
    assert on_a_terminal(server, tmp_path / "x.npy", "600") == "saved\r\n"


def test_a_pipe_gets_no_bar(server, tmp_path):
    process = script(TRANSFERS, server, tmp_path / "x.npy", "0", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert process.communicate() == (b"", b"saved\n")
