"""Local PyTorch, eager and with its default settings."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from libraries.base import DECAY, RATE, Arrays, Library, Loss


class PyTorch(Library):
    xp, nn = torch, torch.nn.functional

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self._device = torch.device(place.replace("gpu", "cuda") if self.on_gpu else "cpu")

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, device=self._device)

    def download(self, array: torch.Tensor) -> np.ndarray:
        return array.detach().float().cpu().numpy()

    def wait(self, results: Sequence[torch.Tensor]) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self._device)

    def bfloat16(self, array: torch.Tensor) -> torch.Tensor:
        return array.bfloat16()

    def normal(self, like: torch.Tensor) -> Callable[[], torch.Tensor]:
        return lambda: torch.randn_like(like)

    def dropout(self, x: torch.Tensor, p: float) -> Callable[[], torch.Tensor]:
        return lambda: self.nn.dropout(x, p)

    def layer_norm(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return self.nn.layer_norm(x, weight.shape, weight, bias)

    def trainer(self, loss_of: Loss, params: Arrays, stats: Arrays, *batch: torch.Tensor) -> Callable[[], torch.Tensor]:
        optimiser = torch.optim.AdamW([p.requires_grad_() for p in params.values()], lr=RATE, weight_decay=DECAY)

        def step() -> torch.Tensor:
            loss = loss_of(params, stats, *batch)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss

        return step
