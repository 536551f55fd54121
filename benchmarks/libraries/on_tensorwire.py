"""A client of the server in TENSORWIRE_URL."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tensorwire as tw
from libraries.base import DECAY, RATE, Arrays, Library, Loss


class Tensorwire(Library):
    xp, nn = tw, tw.nn

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self._session = tw.connect()

    def upload(self, values: np.ndarray) -> tw.Tensor:
        return tw.asarray(values)

    def download(self, array: tw.Tensor) -> np.ndarray:
        return array.astype("float32").numpy()

    def wait(self, results: Sequence[tw.Tensor]) -> None:
        tw.synchronize()

    def prepare(self, fn: Callable[..., Any], jit: bool = False, donate: Sequence[int] = ()) -> Callable[..., Any]:
        return tw.jit(fn) if jit else fn

    def bfloat16(self, array: tw.Tensor) -> tw.Tensor:
        return array.astype(tw.bfloat16)

    def normal(self, like: tw.Tensor) -> Callable[[], tw.Tensor]:
        return lambda: tw.random.normal(like.shape, dtype=like.dtype)

    def dropout(self, x: tw.Tensor, p: float) -> Callable[[], tw.Tensor]:
        return lambda: tw.nn.dropout(x, p)

    def layer_norm(self, x: tw.Tensor, weight: tw.Tensor, bias: tw.Tensor) -> tw.Tensor:
        return tw.nn.layer_norm(x, weight, bias)

    def trainer(self, loss_of: Loss, params: Arrays, stats: Arrays, *batch: tw.Tensor) -> Callable[[], tw.Tensor]:
        for param in params.values():
            param.stop_gradient = False
        optimiser = tw.optim.AdamW(params, lr=RATE, weight_decay=DECAY)

        @tw.jit
        def step(*batch: tw.Tensor) -> tw.Tensor:
            loss = loss_of(params, stats, *batch)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss

        return lambda: step(*batch)
