"""A worker's process, from the outside: starting it, its socket, and how it ended.

This imports little, so that the first worker can start while the front process is still loading.
"""

import contextlib
import functools
import os
import queue
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorwire_server.worker import board, channel
from tensorwire_shared.limits import MAX_CONNECTIONS

_STOP = object()


class WorkerProcess:
    """Make one on the main thread only: on Linux it is killed when the thread that started it ends."""

    def __init__(self) -> None:
        _allow_many_sockets()
        self._memory_kills = _memory_kills()
        self._outbox: queue.SimpleQueue[tuple[Any, int | None]] = queue.SimpleQueue()
        environment = {name: value for name, value in os.environ.items() if name != "TENSORWIRE_TOKEN"}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # the very code that runs here
        self._socket, far = socket.socketpair()
        with far, open(board.new_file(), "rb") as page:
            self.board = board.Board(page.fileno())
            inherited = far.fileno(), page.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tensorwire_server.worker", *map(str, (os.getpid(), *inherited))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                pass_fds=inherited,
                start_new_session=True,  # Ctrl-C is for the front process
            )
        self.pid = self._process.pid

    @property
    def backlog(self) -> int:
        return self._outbox.qsize()

    def listen(self, on_message: Callable[[Any], object], on_exit: Callable[[str], object]) -> None:
        """Both are called on another thread. `on_exit` comes last, with the cause, and nothing may be sent after it."""
        threading.Thread(target=self._write, name=f"to-{self.pid}", daemon=True).start()
        threading.Thread(target=self._read, args=(on_message, on_exit), name=f"from-{self.pid}", daemon=True).start()

    def send(self, message: Any, descriptor: int | None = None) -> None:
        """It never waits, and takes over `descriptor`."""
        self._outbox.put((message, descriptor))

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._outbox.put((_STOP, None))

    def _write(self) -> None:
        with self._socket:
            while (item := self._outbox.get())[0] is not _STOP:
                try:
                    channel.send(self._socket, *item)
                except OSError:  # it would wait for ever for the rest of the message
                    self.kill()

    def _read(self, on_message: Callable[[Any], object], on_exit: Callable[[str], object]) -> None:
        try:
            while True:
                on_message(channel.receive(self._socket)[0])
        except EOFError:
            on_exit(self._cause(self._process.wait()))

    def _cause(self, status: int) -> str:
        if status >= 0:
            return f"it exited with status {status}"
        if -status == signal.SIGKILL and _memory_kills() != self._memory_kills:
            return "the system ran out of memory, and killed it with SIGKILL"
        names = {number.value: number.name for number in signal.Signals}
        return f"it was killed by {names.get(-status, f'signal {-status}')}"


@functools.cache
def _allow_many_sockets() -> None:
    """For this process, and so for its workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * MAX_CONNECTIONS
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted if hard < 0 else min(hard, wanted)), hard))


def _memory_kills() -> list[str]:
    """Linux's count of the processes that it has killed for lack of memory."""
    counters = Path("/proc/vmstat")
    return [line for line in counters.read_text().splitlines() if "oom_kill" in line] if counters.exists() else []
