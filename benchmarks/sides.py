"""One library in a process of its own, which runs workloads when asked. Run as a script, this is that process."""

import contextlib
import importlib
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from measuring import timed
from workloads import Call

CLASSES = {
    "Tensorwire": ("libraries.on_tensorwire", "Tensorwire"),
    "PyTorch": ("libraries.on_torch", "PyTorch"),
    "JAX": ("libraries.on_jax", "Jax"),
    "NumPy": ("libraries.base", "Library"),
}
TURN_SECONDS = 0.05
GPU_CALLS_PER_WAIT = 20  # a wait takes longer than most of these kernels do on a card


class Runner:
    """The far end of a `Side`."""

    _call: Call

    def __init__(self, library: str, place: str) -> None:
        module, name = CLASSES[library]
        self._lib = getattr(importlib.import_module(module), name)(place)

    def load(self, workload: Callable[[Any], Call], calls: int, kind: str) -> list[np.ndarray]:
        """Make this the workload, and give the results of its first calls."""
        self._call = workload(self._lib)
        return [self._lib.host(result, kind) for _ in range(calls) for result in self._call()]

    def turn(self) -> float:
        """The median seconds of a call, over a burst of them."""
        count = GPU_CALLS_PER_WAIT if self._lib.on_gpu else 1

        def run() -> None:
            for _ in range(count):
                results = self._call()
            self._lib.wait(results)

        times, end = [timed(run)], time.perf_counter() + TURN_SECONDS
        if times[0] < TURN_SECONDS:  # waking threads and filling caches would count for much in so short a call
            times.clear()
            while not times or time.perf_counter() < end:
                times.append(timed(run))
        return statistics.median(times) / count

    def unload(self) -> None:
        del self._call
        self._lib.wait([])


class Side:
    def __init__(self, name: str, connection: Connection) -> None:
        self._name, self._connection = name, connection

    def ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of the `Runner`."""
        try:
            self._connection.send((method.__name__, arguments))
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise SystemExit(f"the {self._name} process ended, for the reason above") from None


@contextlib.contextmanager
def start(library: str, place: str, environment: Mapping[str, str]) -> Iterator[Side]:
    near, far = socket.socketpair()
    command = [sys.executable, __file__, library, place, str(far.fileno())]
    with (
        Connection(near.detach()) as connection,
        subprocess.Popen(command, pass_fds=[far.fileno()], env=environment) as process,
    ):
        far.close()
        try:
            yield Side(library, connection)
        finally:
            process.kill()


def main() -> None:
    runner, connection = Runner(*sys.argv[1:3]), Connection(int(sys.argv[3]))
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(runner, method)(*arguments))


if __name__ == "__main__":
    main()
