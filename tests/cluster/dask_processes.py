"""A Dask scheduler and its workers, each a child process on loopback, and a server that uses them."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from distributed import Client

from servers import serve

CHUNK = 128  # elements, so that small tensors have several chunks


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


class Cluster:
    def __init__(self, stack, memory):
        self._stack, self._memory = stack, memory
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.workers = []
        self.start_scheduler()

    def _start(self, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1"]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        process = self._stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=self._folder))
        self._stack.callback(process.kill)
        return process

    def start_scheduler(self, port=0):
        file = self._folder / f"scheduler-{port}.json"
        self.scheduler = self._start("scheduler", "--port", str(port), "--scheduler-file", file)
        eventually(lambda: file.exists() and file.read_text().endswith("}"), 60)
        self.address = json.loads(file.read_text())["address"]

    def start_worker(self):
        options = ["--no-nanny", "--nthreads", "1", "--memory-limit", self._memory, "--local-directory", self._folder]
        self.workers.append(self._start("worker", self.address, *options))

    @contextlib.contextmanager
    def workers_suspended(self):
        with contextlib.ExitStack() as stack:
            for worker in self.workers:
                worker.send_signal(signal.SIGSTOP)
                stack.callback(worker.send_signal, signal.SIGCONT)
            yield

    def ask(self, question):
        """Calls `question` on the scheduler's state."""
        with Client(self.address, set_as_default=False) as client:
            return client.run_on_scheduler(lambda dask_scheduler: eval(question, {"s": dask_scheduler}))


@contextlib.contextmanager
def dask_cluster(*flags, memory="2GiB"):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, memory)
        cluster.start_worker()
        cluster.start_worker()
        flags = "--dask", cluster.address, "--dask-chunk", 8 * CHUNK, *flags
        cluster.server = stack.enter_context(serve(*flags, places="cluster,cpu"))
        eventually(lambda: cluster.ask("len(s.workers)") == 2, 60)
        yield cluster
