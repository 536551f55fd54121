"""Gradient descent with momentum."""

from collections.abc import Mapping
from typing import Any

from tensorwire.autograd.engine import dense
from tensorwire.functions.logic import where
from tensorwire.optim.base import Batch, Optimizer, Setting
from tensorwire.optim.gradients import Gradient, cast, gated
from tensorwire.optim.groups import Rules
from tensorwire.optim.settings import amount, switch
from tensorwire.tensor.base import Tensor


class SGD(Optimizer):
    """Gradient descent, with PyTorch's formulas.

    With no momentum or weight decay, a sparse gradient costs time in proportion to its rows.
    """

    _rules = Rules(
        {"lr": amount, "momentum": amount, "weight_decay": amount, "nesterov": switch},
        terms=("momentum", "weight_decay"),
        buffers=(("momentum", "velocity"),),
        needs=(("nesterov", "momentum"),),
    )
    momentum = Setting()
    weight_decay = Setting()
    nesterov = Setting()

    def __init__(
        self, params: Any, lr: float = 1e-3, momentum: float = 0, *, weight_decay: float = 0, nesterov: bool = False
    ) -> None:
        super().__init__(params, lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)

    def _step_batch(self, batch: Batch, grads: Mapping[int, Gradient], gate: Tensor | None) -> None:
        lr = batch.setting("lr")
        decay = batch.setting("weight_decay") if batch.group.relies_on("weight_decay") else None
        momentum = _Momentum(batch, gate) if batch.group.relies_on("momentum") else None
        for n, grad in grads.items():
            param = self.params[n]
            if decay is not None:
                grad = grad + decay * cast(param, batch.dtype)
            if momentum is not None:
                grad = momentum.direction(grad, self._state[n]["velocity"])
            param -= gated(gate, lr * grad)


class _Momentum:
    """As in PyTorch, the velocity rests while the momentum is 0. In a trace, only the server knows whether it is."""

    def __init__(self, batch: Batch, gate: Tensor | None) -> None:
        self._momentum, self._nesterov = batch.setting("momentum"), batch.group.relies_on("nesterov")
        self._moves = gate
        if batch.group.known("momentum") is None:
            self._moves = gated(gate, self._momentum) != 0
        self._kept = gated(self._moves, self._momentum, 1)

    def direction(self, grad: Gradient, velocity: Tensor) -> Any:
        velocity *= self._kept
        velocity += gated(self._moves, grad)
        if self._nesterov:
            return grad + self._momentum * velocity
        return velocity if self._moves is None else where(self._moves, velocity, dense(grad))
