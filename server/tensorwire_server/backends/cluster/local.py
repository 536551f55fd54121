"""`--dask local`: a scheduler and workers on loopback, in a child process that ends with the server.

The scheduler is kept out of the server's process, where it would compete with sessions for the interpreter lock.
"""

import logging
import subprocess
import sys

from tensorwire_server.backends import machine
from tensorwire_shared.errors import UnavailableError


class LocalWorkers:
    def __init__(self) -> None:
        command = [sys.executable, "-m", __name__]
        # In a session of its own, so that Ctrl-C leaves it running for the server's grace period.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        assert self._process.stdout is not None
        self.address = self._process.stdout.readline().strip()
        if not self.address:
            raise UnavailableError("the local Dask workers did not start; the lines above say why")

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()


def main() -> None:
    from distributed import LocalCluster
    from distributed.deploy.utils import nprocesses_nthreads

    workers, threads = nprocesses_nthreads(machine.cpu_count())
    with LocalCluster(
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        n_workers=workers,
        threads_per_worker=threads,
        memory_limit=machine.memory_bytes() // 2 // workers,
        silence_logs=logging.ERROR,
    ) as cluster:
        print(cluster.scheduler_address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
