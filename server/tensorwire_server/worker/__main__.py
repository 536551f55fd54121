"""A worker process, as the front process starts it: with its id, a socket to it, and the board's file."""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import sys
from pathlib import Path

from threadpoolctl import ThreadpoolController

from tensorwire_server import logs
from tensorwire_server.backends import machine
from tensorwire_server.backends.places import UnusableDevice
from tensorwire_server.worker.board import Board
from tensorwire_server.worker.front import Front
from tensorwire_server.worker.host import Host
from tensorwire_shared.errors import TensorwireError

log = logging.getLogger("tensorwire")
_SET_PARENT_DEATH_SIGNAL = 1


def _end_with(parent: int) -> None:
    """Elsewhere than on Linux, a worker ends when it sees its socket close, which takes the interpreter lock."""
    for number in signal.SIGINT, signal.SIGTERM:  # a supervisor may send them to all; the front process decides
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
        with contextlib.suppress(OSError):  # when memory runs out, the system should pick a worker
            Path("/proc/self/oom_score_adj").write_text("500")
    if os.getppid() != parent:
        sys.exit()


def _limit_blas_threads() -> None:
    """BLAS counts the machine's cores, of which a container may be allowed few."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(machine.cpu_count()))  # for SciPy's own, which loads later
    for library in ThreadpoolController().lib_controllers:
        library.set_num_threads(min(library.num_threads, machine.cpu_count()))


def main() -> None:
    parent, line, board = map(int, sys.argv[1:])
    _end_with(parent)
    _limit_blas_threads()
    front = Front(socket.socket(fileno=line))
    start, _ = front.inbox.get()
    logs.configure(start.log_format, start.quiet)
    try:
        Host(front, Board(board), start).serve()
    except UnusableDevice as error:
        front.die(str(error), error.place)
    except MemoryError:
        front.die("it ran out of memory")
    except TensorwireError as error:
        front.die(str(error))
    except Exception as error:
        log.exception("a worker failed")
        front.die(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
