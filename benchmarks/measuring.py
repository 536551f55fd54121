"""Timing, memory readings, and what a benchmark reports."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
MIB = 1 << 20
OURS, PLAIN = "Tensorwire", "Without ATen"


@dataclass
class Row:
    job: str
    ours: str
    baseline: str
    figure: str
    target: str
    met: bool


@dataclass
class Comparison:
    """A job that several libraries ran."""

    job: str
    seconds: dict[str, float]  # by who did it
    ratio: float  # of our time to the faster peer's
    limit: float


@dataclass
class Setting:
    """The server under test, and the array library of its place for the local baselines."""

    server: Any
    place: str
    xp: Any
    headline: dict[str, dict[str, float]]  # seconds, by job and then by who did it
    pythons: Sequence[str]  # in which to look for peers

    @property
    def local(self) -> str:
        return "NumPy" if self.xp is np else "CuPy"

    def wait_local(self) -> None:
        if self.xp is not np:
            self.xp.cuda.Device().synchronize()

    def host(self, array: Any) -> Any:
        return array if self.xp is np else array.get()


def duration(seconds: float) -> str:
    unit, scale = next(pair for pair in [("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("µs", 0)] if seconds >= pair[1])
    return f"{seconds / (scale or 1e-6):.3g} {unit}".replace("1e+03", "1000")


@dataclass
class Paired:
    """Medians of two jobs that took turns, and of the ratios of their neighbouring runs."""

    ours: float
    baseline: float
    ratio: float

    @classmethod
    def of(cls, ours: Sequence[float], baseline: Sequence[float]) -> "Paired":
        return cls(*map(statistics.median, (ours, baseline, [x / y for x, y in zip(ours, baseline, strict=True)])))

    def at_most(self, job: str, baseline: str, limit: float) -> Row:
        return self._row(job, baseline, f"{self.ratio:.2f}x the time", f"at most {limit:g}x", self.ratio <= limit)

    def faster(self, job: str, baseline: str, factor: float) -> Row:
        speed = 1 / self.ratio
        return self._row(job, baseline, f"{speed:.2f}x the speed", f"at least {factor:g}x", speed >= factor)

    def _row(self, job: str, baseline: str, *verdict: Any) -> Row:
        return Row(job, duration(self.ours), f"{duration(self.baseline)}, {baseline}", *verdict)


def timed(job: Callable[[], Any]) -> float:
    """What the job returns is dropped after the clock stops."""
    start = time.perf_counter()
    result = job()
    seconds = time.perf_counter() - start
    del result
    return seconds


def paired(
    ours: Callable[[], Any], baseline: Callable[[], Any], pairs: int = 15, each: int = 1, rest: float = 0
) -> Paired:
    """`each` is how many units a run does. `rest` lets one side's threads stop spinning before the other's start."""
    times: list[list[float]] = [[], []]
    for _ in range(pairs + 1):
        for side, job in zip(times, (ours, baseline)):
            time.sleep(rest)
            side.append(timed(job) / each)
    return Paired.of(*(side[1:] for side in times))  # the first pair warms up


class Memory:
    """The sum of some processes' peaks of resident memory, as Linux records them, since this object was made."""

    def __init__(self, *pids: int) -> None:
        self._folders = [Path(f"/proc/{pid}") for pid in pids]
        for folder in self._folders:
            (folder / "clear_refs").write_text("5")
        self._start = self.peak()

    @classmethod
    def of(cls, server: Any) -> "Memory":
        return cls(*(process.pid for process in server.processes()))

    def peak(self) -> int:
        peaks = [(folder / "status").read_text().partition("VmHWM:")[2].split()[0] for folder in self._folders]
        return sum(map(int, peaks)) * 1024

    def extra(self) -> int:
        return self.peak() - self._start


def memory_row(job: str, nbytes: int, limit: int) -> Row:
    return Row(job, f"{max(0, nbytes) / MIB:.0f} MiB", "", "", f"at most {limit / MIB:.0f} MiB", nbytes <= limit)


@contextlib.contextmanager
def child(script: str, *arguments: object, python: str = sys.executable) -> Iterator[str]:
    """Run a script from this folder, and give the first line that it prints."""
    with subprocess.Popen([python, HERE / script, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().strip()
        finally:
            process.kill()
