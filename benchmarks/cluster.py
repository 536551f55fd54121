"""Principal components of a matrix that no one worker can hold, against the same job written in Dask."""

import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

import tensorwire as tw
from measuring import MIB, Memory, Row, Setting, memory_row, paired
from servers import serve

WORKER_BYTES, ROWS, COLUMNS, TOP = 2048 * MIB, 1_100_000, 256, 8


def covariance(xp: Any, x: Any) -> Any:
    centred = x - xp.mean(x, axis=0)
    return centred.T @ centred / (len(x) - 1)


def principal_components(setting: Setting) -> Iterator[Row]:
    import dask.array as da
    from distributed import Client, LocalCluster, wait

    matrix = np.random.default_rng(0).normal(3, np.linspace(1, 9, COLUMNS) ** 2, (ROWS, COLUMNS))
    assert matrix.nbytes > WORKER_BYTES
    expected = covariance(np, matrix)
    results: list[Any] = []

    def ours() -> None:
        cov = covariance(tw, resident).copy_to("cpu")
        results.append((cov.numpy(), tw.linalg.eigh(cov)[1][:, -TOP:].numpy()))

    def direct() -> None:
        cov = covariance(da, held).compute()
        results.append((cov, np.linalg.eigh(cov)[1][:, -TOP:]))

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options |= {"n_workers": 2, "memory_limit": WORKER_BYTES, "silence_logs": logging.ERROR}
    options["threads_per_worker"] = max(1, len(os.sched_getaffinity(0)) // 2)
    # Each side has a cluster of its own, since one could not hold the matrix twice.
    with (
        LocalCluster(**options) as first,
        LocalCluster(**options) as second,
        Client(second) as client,
        serve("--dask", first.scheduler_address, places="cluster,cpu") as server,
        tw.connect(server.url),
    ):
        memory = Memory.of(server)
        resident = tw.asarray(matrix)
        parts, workers = np.array_split(matrix, -(-matrix.nbytes // (32 * MIB))), list(client.nthreads())
        futures = [client.scatter(part, workers[n % 2], hash=False) for n, part in enumerate(parts)]
        held = da.concatenate([da.from_delayed(f, part.shape, part.dtype) for f, part in zip(futures, parts)]).persist()
        wait(held)
        times = paired(ours, direct, pairs=5, rest=1)
        assert np.array_equal(resident.numpy(), matrix)
        peak = memory.peak()
    for cov, vectors in results:
        np.testing.assert_allclose(cov, expected, atol=1e-8)
        np.testing.assert_allclose(np.abs(vectors), np.abs(np.linalg.eigh(expected)[1][:, -TOP:]), atol=1e-8)
    job = f"Principal components of {matrix.nbytes / (1 << 30):.1f} GiB on `cluster`: two workers of 2 GiB"
    yield times.at_most(job, "Dask itself", 1.25)
    yield memory_row("The server's whole memory for that, transfers included", peak, matrix.nbytes // 4)
