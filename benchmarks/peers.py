"""One peer's times for the headline jobs, as a line of JSON. Each runs in a process of its own, on loopback.

This file needs only NumPy and the peer, so that it can run in another environment.
"""

import contextlib
import importlib.metadata
import json
import logging
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

CHAIN = 500


class Peer(NamedTuple):
    upload: Callable[[Any], Any]  # returns once the array has arrived
    add_and_read: Callable[[Any, Any], Any]
    add: Callable[[Any, Any], Any]  # does not wait
    read: Callable[[Any], Any]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


@contextlib.contextmanager
def rgpu() -> Iterator[Peer]:
    port = free_port()
    os.environ["RGPU_OPSERVER"] = f"127.0.0.1:{port}"
    import rgpu  # noqa: F401
    import torch

    def upload(array: Any) -> Any:
        tensor = torch.from_numpy(array).to("rgpu")
        torch.rgpu.synchronize()
        return tensor

    command = [sys.executable, "-m", "rgpu.server", "--device", "cpu", "--bind", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            next(line for line in server.stdout or () if "serving" in line)
            yield Peer(upload, lambda a, b: (a + b).cpu().numpy(), torch.add, lambda x: x.cpu().numpy())
        finally:
            server.kill()


def _add_held(first: Any, second: Any) -> Any:
    return first.local_value() + second.local_value()


def _held(tensor: Any) -> Any:
    return tensor


def _size_of(held: Any) -> int:
    return int(held.local_value().numel())


def _join_rpc(rank: int, port: int) -> None:
    from torch.distributed import TCPStore, rpc
    from torch.distributed.rpc import backend_registry

    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"], _channels=["basic"])  # TCP, and no shared memory
    # What `init_rpc` does, but with a store that listens on loopback rather than on every interface.
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    store = TCPStore("127.0.0.1", port, 2, rank == 0, master_listen_fd=listener)
    sys.modules["torch.distributed.autograd"]._init(rank)
    rpc._init_rpc_backend(backend_registry.BackendType.TENSORPIPE, store, f"rank{rank}", rank, 2, options)


@contextlib.contextmanager
def torch_rpc() -> Iterator[Peer]:
    import torch
    from torch.distributed import rpc

    def upload(array: Any) -> Any:
        held = rpc.remote("rank1", _held, (torch.from_numpy(array),))
        assert rpc.rpc_sync("rank1", _size_of, (held,)) == array.size
        return held

    port = free_port()
    with subprocess.Popen([sys.executable, __file__, "far end of rpc", str(port)]) as worker:
        try:
            _join_rpc(0, port)
            yield Peer(
                upload,
                lambda a, b: rpc.rpc_sync("rank1", _add_held, (a, b)).numpy(),
                lambda a, b: rpc.remote("rank1", _add_held, (a, b)),
                lambda x: x.to_here().numpy(),
            )
        finally:
            worker.kill()


@contextlib.contextmanager
def dask() -> Iterator[Peer]:
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, silence_logs=logging.ERROR, **options) as cluster,
        Client(cluster, direct_to_workers=True) as client,
    ):
        yield Peer(
            lambda array: client.scatter(array, hash=False),
            lambda a, b: client.submit(np.add, a, b, pure=False).result(),
            lambda a, b: client.submit(np.add, a, b, pure=False),
            lambda x: x.result(),
        )


PEERS = {"rgpu": ("rgpu", rgpu), "torch.distributed.rpc": ("torch", torch_rpc), "Dask": ("distributed", dask)}


def median_seconds(job: Callable[[], Any], runs: int, rest: float = 0) -> float:
    times = []
    for _ in range(runs + 1):
        time.sleep(rest)
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times[1:])


def measure(peer: Peer) -> list[float]:
    one, array = peer.upload(np.ones(16)), np.random.default_rng(0).random(1 << 26, np.float32)

    def chain() -> None:
        x = one
        for _ in range(CHAIN):
            x = peer.add(x, one)
        assert peer.read(x)[0] == CHAIN + 1

    assert peer.add_and_read(one, one)[0] == 2
    times = [median_seconds(lambda: peer.add_and_read(one, one), 500), median_seconds(chain, 5) / CHAIN]
    held = peer.upload(array)
    assert np.array_equal(peer.read(held), array)
    return [*times, median_seconds(lambda: peer.upload(array), 7, 0.1), median_seconds(lambda: peer.read(held), 7, 0.1)]


def main() -> None:
    if sys.argv[1] not in PEERS:
        _join_rpc(1, int(sys.argv[2]))
        time.sleep(3600)
    package, start = PEERS[sys.argv[1]]
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        print("null")
        return
    with start() as peer:
        print(json.dumps({"version": version, "seconds": measure(peer)}), flush=True)
    os._exit(0)  # rpc would wait for its far end


if __name__ == "__main__":
    main()
