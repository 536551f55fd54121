"""The state of the device's random numbers. It is the process's, as a GPU's is, so seeding needs no session."""

import threading
from typing import Any

import torch

from tensorwire.core.sink import Operand
from tensorwire.torch.emitting import recording


class Keys:
    def __init__(self) -> None:
        self.state = torch.initial_seed() % 2**63, 0  # the seed, and the draws since
        self._lock = threading.Lock()

    def take(self, draws: int) -> tuple[int, int]:
        with self._lock:
            seed, counter = self.state
            self.state = seed, counter + draws
        return seed, counter


KEYS = Keys()


def next_key(generator: torch.Generator | None = None) -> tuple[Operand, Operand]:
    """PyTorch cannot make a generator for this device, so one of the CPU's gives the seed."""
    if generator is not None:
        return int(torch.randint(2**63 - 1, (), generator=generator, device="cpu")), 0
    graph = recording.get()
    return KEYS.take(1) if graph is None else graph.next_key()


def packed(key: tuple[Any, Any]) -> torch.Tensor:
    """A key as a CPU tensor, which autograd can keep for a backward pass. In a recording its numbers are not known."""
    if (graph := recording.get()) is None:
        return torch.tensor(key, device="cpu")
    x = torch.empty(2, dtype=torch.int64, device="cpu")
    graph.packed_keys[x.untyped_storage()] = key
    return x


def unpacked(x: torch.Tensor) -> Any:
    graph = recording.get()
    return tuple(x.tolist()) if graph is None else graph.packed_keys[x.untyped_storage()]
