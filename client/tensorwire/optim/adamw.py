"""Adam with decoupled weight decay."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorwire.autograd.engine import dense
from tensorwire.functions.creation import zeros_like
from tensorwire.functions.manipulation import stack
from tensorwire.functions.transcendental import sqrt
from tensorwire.optim.base import Batch, Optimizer, Setting
from tensorwire.optim.gradients import Gradient, gated
from tensorwire.optim.groups import Rules, State, zero_state
from tensorwire.optim.settings import amount, switch, two_fractions
from tensorwire.structured import SelectedRows
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.dispatch import apply
from tensorwire_shared import dtypes


class _Factors(NamedTuple):
    """The numbers that a whole batch steps by."""

    mean_kept: Tensor
    mean_added: Tensor
    square_kept: Tensor
    square_added: Tensor
    decay: Tensor
    gate: Tensor | None


class AdamW(Optimizer):
    """Adam with decoupled weight decay, with PyTorch's formulas.

    A sparse gradient gives the same step as its dense form, in which every row moves. With `lazy`, only its own rows
    move and decay, in time proportional to their number.
    """

    _rules = Rules({"lr": amount, "betas": two_fractions, "eps": amount, "weight_decay": amount, "lazy": switch})
    betas = Setting()
    eps = Setting()
    weight_decay = Setting()
    lazy = Setting()

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        lazy: bool = False,
    ) -> None:
        super().__init__(params, lr, betas=betas, eps=eps, weight_decay=weight_decay, lazy=lazy)
        # Each parameter has its own count of steps. Those of a batch are one vector, so that they share their ops.
        self._counts = [
            zeros_like(self.params[batch.members[0]], dtypes.int64, shape=len(batch.members)) for batch in self._batches
        ]

    def _initial_state(self, param: Tensor) -> State:
        return {"mean": zero_state(param), "square": zero_state(param)}

    def _step_batch(self, batch: Batch, grads: Mapping[int, Gradient], gate: Tensor | None) -> None:
        # The small ops come first, so that a parameter's large ones are one unbroken chain for the server to fuse.
        counts = self._counts[batch.number]
        steps: Any = 1 if gate is None else gate
        if len(grads) < len(batch.members):
            steps = steps * to_tensor(np.array([n in grads for n in batch.members]), near=counts)
        counts += steps
        sizes, epsilons = _corrected(batch, counts)
        factors = _factors(batch, gate)
        # A slice is a view on the server, where an element is a copy and costs a GPU a launch.
        keys = {n: (i, i + 1, 1) if self.params[n].ndim else i for i, n in enumerate(batch.members) if n in grads}
        own = {n: (_item(sizes, key), _item(epsilons, key)) for n, key in keys.items()}
        for n, grad in grads.items():
            whole = self.params[n], self._state[n]["mean"], self._state[n]["square"]
            if isinstance(grad, SelectedRows) and batch.group.relies_on("lazy"):
                parts = [x[grad.rows] for x in whole]
                _move(parts, grad.row_totals(), factors, *own[n])
                for x, part in zip(whole, parts):
                    x[grad.rows] = part  # a repeated row is given the same value each time
            else:
                _move(whole, dense(grad), factors, *own[n])

    def _saved_state(self) -> list[State]:
        states = super()._saved_state()
        for batch, counts in zip(self._batches, self._counts):
            for i, n in enumerate(batch.members):
                states[n] = {"step": _item(counts, i), **states[n]}
        return states

    def _load_state(self, states: Sequence[State]) -> None:
        for batch, counts in zip(self._batches, self._counts):
            counts[...] = stack([states[n].pop("step") for n in batch.members])
        super()._load_state(states)


def _item(vector: Tensor, position: int | tuple[int, int, int]) -> Tensor:
    """It shares no writes with the vector, and so costs the client nothing to keep up to date."""
    return apply("getitem", vector, index=(position,))


def _corrected(batch: Batch, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each parameter's rate and epsilon. They take in both bias corrections, which saves its loop a division."""
    (lr,), (eps,) = batch.group.tensors("lr", batch.place), batch.group.tensors("eps", batch.place)
    beta1, beta2 = batch.group.tensors("betas", batch.place)
    root = sqrt(1 - beta2**counts)
    sizes = lr * root / (1 - beta1**counts)
    return sizes.astype(batch.dtype, copy=False), (eps * root).astype(batch.dtype, copy=False)


def _factors(batch: Batch, gate: Tensor | None) -> _Factors:
    """They are worked out in float64, since 1 - 0.999 has few digits left in float32."""
    (lr,), (decay,) = batch.group.tensors("lr", batch.place), batch.group.tensors("weight_decay", batch.place)
    beta1, beta2 = batch.group.tensors("betas", batch.place)
    return _Factors(
        mean_kept=gated(gate, beta1, 1).astype(batch.dtype, copy=False),
        mean_added=(1 - beta1).astype(batch.dtype, copy=False),
        square_kept=gated(gate, beta2, 1).astype(batch.dtype, copy=False),
        square_added=(1 - beta2).astype(batch.dtype, copy=False),
        decay=(lr * decay).astype(batch.dtype, copy=False),
        gate=gate,
    )


def _move(targets: Sequence[Tensor], grad: Tensor, factors: _Factors, size: Tensor, eps: Tensor) -> None:
    """Each product takes its small factor first, so nothing overflows on the way to a result that fits."""
    param, mean, square = targets
    grad = gated(factors.gate, grad)
    mean *= factors.mean_kept
    mean += factors.mean_added * grad
    square *= factors.square_kept
    square += factors.square_added * grad * grad
    param -= gated(factors.gate, size * (mean / (sqrt(square) + eps)) + factors.decay * param)
