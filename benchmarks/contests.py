"""The jobs that Tensorwire, PyTorch and JAX all run, and how their results are checked and their times compared."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import networks
import sides
import workloads
from measuring import OURS, PLAIN, Comparison, Paired, Row
from servers import clean_environment, serve
from sides import Runner, Side

REST_SECONDS = 0.1  # longer than any of these libraries' threads spin after their last work
GPU_LIMIT, BFLOAT16_TOLERANCE = 1.05, 0.03
Results = Sequence[np.ndarray]


def same_values(actual: Results, expected: Results, tolerance: float) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape, f"the shape is {ours.shape}, not {theirs.shape}"
        error = np.abs(ours - theirs).max() / np.abs(theirs).max()
        assert error <= tolerance, f"off by {error:.2g} of the largest value"


def same_losses(actual: Results, expected: Results, tolerance: float) -> None:
    """Rounding compounds from step to step, since AdamW moves a parameter as far for a gradient that is only noise."""
    assert actual[-1] < actual[0], "the loss did not fall"
    same_values([np.array(actual)], [np.array(expected)], max(tolerance, 2e-3))


def same_distribution(actual: Results, expected: Results, tolerance: float) -> None:
    """Each library has its own generator, so only the statistics of the draws can agree."""
    assert not np.array_equal(*actual), "two draws were the same"
    ours, theirs = (
        [np.mean(draws[0] == 0), *np.quantile(draws[0][::4], [0.05, 0.25, 0.5, 0.75, 0.95])]
        for draws in (actual, expected)
    )
    np.testing.assert_allclose(ours, theirs, atol=max(tolerance, 0.015))


@dataclass
class Contest:
    title: str
    workload: Callable[[Any], workloads.Call]
    limit: float = 1.1  # times the faster peer's time, on a CPU
    check: Callable[[Results, Results, float], None] = same_values
    checked_calls: int = 1
    tolerance: float = 1e-4
    kind: str = ""  # the layout of the result
    peers: Sequence[str] = ("PyTorch", "JAX")
    cpu_only: bool = False
    numpy_factor: float | None = None  # how many times as fast as NumPy it should be


def _draw(title: str, workload: Callable[[Any], workloads.Call]) -> Contest:
    return Contest(title, workload, check=same_distribution, checked_calls=2)


def _chain(title: str, workload: Callable[..., workloads.Call], factor: float, jit: bool = False) -> Contest:
    title = f"{title} in plain arithmetic on 2^24" + (", under `jit`" if jit else "")
    return Contest(title, functools.partial(workload, jit=jit), numpy_factor=factor)


def _step(title: str, workload: Callable[[Any], workloads.Call], **more: Any) -> Contest:
    return Contest(f"Training step: {title}", workload, limit=1, check=same_losses, checked_calls=4, **more)


CONTESTS = {
    "softmax": Contest("Softmax of (4096, 1024)", workloads.softmax),
    "layer_norm": Contest("Layer norm of (4096, 1024)", workloads.layer_norm),
    "gelu": Contest("GELU of (4096, 1024)", workloads.gelu),
    "dropout": _draw("Dropout of (4096, 1024)", workloads.dropout),
    "normal": _draw("`normal` of (4096, 1024)", workloads.normal),
    "gelu_chain": _chain("GELU", workloads.gelu_chain, 8),
    "gelu_chain_jit": _chain("GELU", workloads.gelu_chain, 8, jit=True),
    "adam_chain": _chain("Adam", workloads.adam_chain, 5),
    "adam_chain_jit": _chain("Adam", workloads.adam_chain, 5, jit=True),
    "distances": Contest("Squared distances of 20,000 points to 64 centres, by broadcasting", workloads.distances),
    "convolution": Contest("Convolution of (16, 64, 56, 56) by 3x3", workloads.convolution, kind="images"),
    "attention": Contest("Causal attention on (1, 12, 1024, 64)", workloads.attention, kind="heads"),
    "vector_matrix": Contest("bfloat16 `v @ W`, 4096x4096", workloads.vector_matrix, tolerance=BFLOAT16_TOLERANCE),
    "vector_linear": Contest("bfloat16 `linear(v, W)`", workloads.vector_linear, tolerance=BFLOAT16_TOLERANCE),
    "mlp": _step("an MLP", networks.mlp),
    "cnn": _step("a CNN with batch norm", networks.cnn),
    "transformer": _step("a transformer", networks.transformer),
    "resnet": _step("fine-tuning ResNet-18", networks.resnet, peers=["PyTorch"], cpu_only=True),
}


class Arena(contextlib.ExitStack):
    """The sides of one run. Each starts when first needed, and sleeps between its turns."""

    def __init__(self, place: str, repeats: int, plain: bool) -> None:
        super().__init__()
        self._place, self._repeats, self._plain = place, repeats, plain
        self._sides: dict[str, Side] = {}

    def _side(self, name: str) -> Side:
        if name not in self._sides:
            library, environment = name, clean_environment(JAX_PLATFORMS="cpu")
            if name in (OURS, PLAIN):
                server = serve("--kernels", "auto" if name == OURS else "plain", places=f"{self._place},cpu")
                library, environment = OURS, clean_environment(TENSORWIRE_URL=self.enter_context(server).url)
            self._sides[name] = self.enter_context(sides.start(library, self._place, environment))
        return self._sides[name]

    def _load(self, contest: Contest, entrants: dict[str, Side], tolerance: float) -> None:
        request = Runner.load, contest.workload, contest.checked_calls, contest.kind
        expected = entrants["PyTorch"].ask(*request)
        for name in [name for name in entrants if name != "PyTorch"]:
            try:
                contest.check(entrants[name].ask(*request), expected, tolerance)
            except AssertionError as error:
                raise SystemExit(f"{contest.title}: {name} does not agree with PyTorch: {error}") from None

    def _take_turns(self, entrants: dict[str, Side]) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in entrants}
        for turn in range(self._repeats):
            for name, side in entrants.items():
                if name != PLAIN or turn % 3 == 0:  # it has no target, and can be many times slower
                    time.sleep(REST_SECONDS)
                    times[name].append(side.ask(Runner.turn))
        return times

    def run(self, contest: Contest) -> Iterator[Comparison | Row]:
        on_gpu = self._place.startswith("gpu")
        if on_gpu and contest.cpu_only:
            return
        peers, factor = (["PyTorch"], None) if on_gpu else (contest.peers, contest.numpy_factor)
        names = [OURS, *peers]
        if self._plain:
            names.append(PLAIN)
        if factor:
            names.append("NumPy")
        entrants = {name: self._side(name) for name in names}
        self._load(contest, entrants, BFLOAT16_TOLERANCE if on_gpu else contest.tolerance)
        times = self._take_turns(entrants)
        for side in entrants.values():
            side.ask(Runner.unload)
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        ratio = Paired.of(times[OURS], times[min(peers, key=medians.__getitem__)]).ratio
        yield Comparison(contest.title, medians, ratio, GPU_LIMIT if on_gpu else contest.limit)
        if factor:
            yield Paired.of(times[OURS], times["NumPy"]).faster(contest.title, "NumPy", factor)
