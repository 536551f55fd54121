"""What large ops cost in memory and in compiling, and a matrix product against the place's own array library."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import tensorwire as tw
from measuring import MIB, Memory, Row, Setting, duration, memory_row, paired, timed
from workloads import CENTRES, CHAIN, FEATURES, POINTS, gaussian, squared_distances

Link = Callable[[Any, Any], Any]
LINKS: list[Link] = [
    lambda xp, x: xp.tanh(0.7 * x + 0.1),
    lambda xp, x: xp.exp(-x * x) - 0.5,
    lambda xp, x: x / xp.sqrt(1 + x * x),
]


def matmul(setting: Setting) -> Iterator[Row]:
    side = 2048 if setting.xp is np else 8192  # so that it is a large op on a GPU too
    arrays = np.random.default_rng(0).random((2, side, side), np.float32)
    (a, b), (local_a, local_b) = map(tw.asarray, arrays), map(setting.xp.asarray, arrays)
    np.testing.assert_allclose((a @ b).numpy(), setting.host(local_a @ local_b), rtol=1e-5)
    times = paired(lambda: (a @ b, tw.synchronize()), lambda: (local_a @ local_b, setting.wait_local()), rest=0.3)
    yield times.at_most(f"{side}x{side} float32 matmul", setting.local, 1.05)


def freeing(setting: Setting) -> Iterator[Row]:
    x = one = tw.ones(MIB, dtype="float32")
    assert (x * 3)[-1].item() == 3  # loads the compiler, whose memory is not the chain's
    memory = Memory.of(setting.server)
    for _ in range(256):
        x = x + one
    assert x[-1].item() == 257
    yield memory_row("256 dependent adds on 4 MiB: the server's extra memory", memory.extra(), 32 * MIB)


def distances_memory(setting: Setting) -> Iterator[Row]:
    """On a new server, since one that had kept freed buffers could hide a temporary in them."""
    if setting.xp is not np:
        return
    points, centres = gaussian(POINTS, FEATURES), gaussian(CENTRES, FEATURES, seed=1)
    remote = tw.asarray(points), tw.asarray(centres)
    squared_distances(remote[0][:1000], remote[1]).numpy()  # loads the compiler
    memory = Memory.of(setting.server)
    result = squared_distances(*remote).numpy()
    extra = memory.extra() - result.nbytes
    np.testing.assert_allclose(result, squared_distances(points, centres), rtol=1e-5)
    job = (
        f"Squared distances: the server's extra memory, where one temporary is {result.nbytes * FEATURES / MIB:.0f} MiB"
    )
    yield memory_row(job, extra, 16 * MIB)


def _through(links: Sequence[Link], xp: Any, x: Any) -> Any:
    for link in links:
        x = link(xp, x)
    return x


def _first_and_second(links: Sequence[Link], values: np.ndarray) -> list[float]:
    x = tw.asarray(values)
    tw.synchronize()
    times = [timed(lambda: (_through(links, tw, x), tw.synchronize())) for _ in range(2)]
    np.testing.assert_allclose(_through(links, tw, x).numpy(), _through(links, np, values), atol=1e-5)
    return times


def first_call(setting: Setting) -> Iterator[Row]:
    """Each order of the links is a chain of 11 ops that the server has not seen, and too large to run uncompiled."""
    values = gaussian(CHAIN)
    times = [_first_and_second(links, values) for links in itertools.permutations(LINKS)]
    first, second = map(statistics.median, zip(*times))
    extra = statistics.median(a - b for a, b in times)
    job = f"The first call of a new fused chain ({duration(times[0][0])} for a server's very first)"
    figure = f"{duration(max(extra, 0))} more"
    yield Row(job, duration(first), f"{duration(second)}, its second", figure, "at most 50 ms more", extra <= 0.05)
