"""PyTorch code on the tensorwire device, against the same code on the local CPU.

Run as a script, this is rgpu's side, which needs a process of its own since PyTorch has one slot for such a device.
"""

import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import networks
import peers
import tensorwire as tw
from libraries.base import Arrays, Loss
from libraries.on_torch import PyTorch
from measuring import Paired, Row, Setting, duration, paired, timed
from training import DELAY

DEVICE, MODEL = "tensorwire", "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAIN, TOKENS, PAIRS = 2000, 32, 21
_WARMING_SECONDS = 4  # the server compiles a small eager group only once it has run many times
Job = Callable[[], Any]  # gives what the two sides must agree on


class OnDevice(PyTorch):
    def __init__(self, device: str, compiled: bool = False) -> None:
        super().__init__("cpu")
        self._device, self._compiled = torch.device(device), compiled

    def trainer(self, loss_of: Loss, params: Arrays, stats: Arrays, *batch: torch.Tensor) -> Callable[[], torch.Tensor]:
        self.batch = batch
        forward = torch.compile(loss_of, backend=DEVICE, fullgraph=True) if self._compiled else loss_of
        return super().trainer(forward, params, stats, *batch)


def _chain(device: str) -> Job:
    one = torch.ones(16).to(device)

    def run() -> float:
        x = one
        for _ in range(CHAIN):
            x = x + one
        return float(x[0])

    return run


def _generation(device: str) -> Job:
    transformers = importlib.import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)("The history of the bicycle", return_tensors="pt").to(
        device
    )
    return lambda: model.generate(**prompt, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS).tolist()


def _steps(network: Callable[[Any], Any], device: str, compiled: bool = False, count: int = 3) -> Job:
    step = network(OnDevice(device, compiled))
    return lambda: [step()[0].detach() for _ in range(count)][-1].item()


RGPU_JOBS: dict[str, Callable[[str], Job]] = {
    "chain": _chain,
    "generation": _generation,
    "resnet": lambda device: _steps(networks.resnet, device),
    "transformer": lambda device: _steps(networks.transformer, device),
}


def _beside(setting: Setting, build: Callable[[str], Job], pairs: int, each: int = 1) -> Paired:
    importlib.import_module("tensorwire.torch")
    remote, local = build(DEVICE), build("cuda" if setting.xp is not np else "cpu")
    np.testing.assert_allclose(remote(), local(), rtol=5e-3)
    end = time.monotonic() + _WARMING_SECONDS
    while time.monotonic() < end:
        remote()
    return paired(remote, local, pairs, each, rest=0.1)


def _with_rgpu(setting: Setting, row: Row, name: str, each: int) -> tuple[Row, float | None]:
    runs = (subprocess.check_output([python, __file__, name]) for python in setting.pythons)
    seconds = next(filter(None, (json.loads(run.splitlines()[-1]) for run in runs)), None)
    row.baseline += f"; {duration(seconds / each)}, rgpu" if seconds else ""
    return row, seconds and seconds / each


def torch_small_ops(setting: Setting) -> Iterator[Row]:
    times = _beside(setting, _chain, 15, CHAIN)
    row, rgpu = _with_rgpu(setting, times.at_most("Dependent small adds, each", "PyTorch", 6), "chain", CHAIN)
    yield row
    if rgpu:
        yield Paired(times.ours, rgpu, times.ours / rgpu).at_most("The same", "rgpu", 0.1)


def torch_generation(setting: Setting) -> Iterator[Row]:
    row = _beside(setting, _generation, 5).at_most(
        f"SmolLM2-135M: {TOKENS} greedy tokens from `generate`", "PyTorch", 1.5
    )
    yield _with_rgpu(setting, row, "generation", 1)[0]


def torch_training(setting: Setting) -> Iterator[Row]:
    for name, title in ("resnet", "ResNet-18"), ("transformer", "a transformer"):
        network = getattr(networks, name)
        eager = _beside(setting, lambda device, network=network: _steps(network, device), PAIRS, 3)  # type: ignore[misc]
        yield _with_rgpu(setting, eager.at_most(f"Training step: {title}", "PyTorch", 1.15), name, 3)[0]
        compiled = _beside(setting, lambda device, network=network: _steps(network, device, device == DEVICE), PAIRS, 3)  # type: ignore[misc]
        yield compiled.at_most("The same under `torch.compile`", "PyTorch eager", 1)


def torch_far_away(setting: Setting) -> Iterator[Row]:
    importlib.import_module("tensorwire.torch")
    relays = importlib.import_module("relay")  # of the tests, which rgpu's side does not have on its path
    with relays.Relay(setting.server.port, delay=DELAY / 2) as relay, tw.connect(relay.url):
        library = OnDevice(DEVICE)
        step = networks.resnet(library)
        images = library.batch[0].cpu()

        def until_a_read(delay: float) -> None:
            relay.delay = delay / 2
            for n in range(25):
                library.batch[0].copy_(images.roll(n, -1))
                (loss,) = step()
            assert loss.item() < 1

        times = paired(lambda: until_a_read(DELAY), lambda: until_a_read(0), pairs=4)
    job = "100 ResNet-18 steps with 50 ms of latency, each with a fresh batch of 4.6 MiB, reading every 25th loss"
    yield Paired(4 * times.ours, 4 * times.baseline, times.ratio).at_most(job, "no delay", 1.15)


if __name__ == "__main__":
    if importlib.util.find_spec("rgpu") is None:
        print("null")
    else:
        with peers.rgpu():
            job = RGPU_JOBS[sys.argv[1]]("rgpu")
            job()
            print(statistics.median(timed(job) for _ in range(1 if sys.argv[1] == "generation" else 3)))
