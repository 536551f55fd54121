"""Optimisers. Their whole state, the learning rate included, is tensors, so a step can be traced into a program."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorwire as tw
from tensorwire import tree
from tensorwire.autograd.engine import dense
from tensorwire.scope import no_grad
from tensorwire.tensor import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError

__all__ = ["SGD", "AdamW", "Optimizer"]


class Optimizer:
    """Updates `params` in place: a tensor, or nested lists, tuples and dicts of them."""

    def __init__(self, params: Any, lr: float, **settings: Any) -> None:
        self.params, self._structure = tree.flatten(
            list(params) if isinstance(params, Iterator | type({}.values())) else params
        )
        if not self.params or not all(isinstance(p, Tensor) and dtypes.KIND[p.dtype] == "f" for p in self.params):
            raise InvalidTypeError("an optimiser needs parameters, and they must be tensors of a real floating dtype")
        if len(set(map(id, self.params))) != len(self.params):
            raise InvalidArgumentError("a parameter is listed twice, so it would be updated twice")
        for name, value in {"lr": lr, **settings}.items():
            if not value >= 0:
                raise InvalidArgumentError(f"{name} cannot be negative: {value}")
        self._settings, self._lr = settings, float(lr)
        self._rates = {self._kind(p): self._zeros(p, ()) for p in {self._kind(p): p for p in self.params}.values()}
        self._state: list[dict[str, Tensor]] = [{} for _ in self.params]
        self.lr = lr

    @staticmethod
    def _kind(param: Tensor) -> tuple[Any, ...]:
        return param.place, dtypes.working(param.dtype)

    @staticmethod
    def _zeros(param: Tensor, shape: Any = None) -> Tensor:
        """State is float32 for a 16-bit parameter."""
        return tw.zeros_like(param, dtypes.working(param.dtype), shape=shape)

    @property
    def lr(self) -> float:
        """The learning rate. Setting it also reaches steps that have been traced already."""
        return self._lr

    @lr.setter
    def lr(self, lr: Any) -> None:
        for rate in self._rates.values():
            rate[...] = lr
        self._lr = self._lr if isinstance(lr, Tensor) else float(lr)

    def step(self, grads: Any = None) -> None:
        """Update each parameter that has a gradient: its `.grad`, or its entry in `grads`, nested like the parameters."""
        listed = (
            [p.grad for p in self.params] if grads is None else tree.aligned(grads, self._structure, "the gradients")
        )
        for param, grad in zip(self.params, listed):
            if grad is not None and grad.shape != param.shape:
                raise InvalidArgumentError(
                    f"a gradient of shape {grad.shape} does not fit a parameter of shape {param.shape}"
                )
        if all(grad is None for grad in listed):
            raise InvalidArgumentError("no parameter has a gradient; set stop_gradient = False and call backward()")
        with no_grad():
            for param, grad, state in zip(self.params, listed, self._state):
                if grad is not None:
                    self._update(param, grad, state, self._rates[self._kind(param)], **self._settings)

    def _update(self, param: Tensor, grad: Any, state: dict[str, Tensor], lr: Tensor, **settings: Any) -> None:
        raise NotImplementedError

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` back to None."""
        for param in self.params:
            param.clear_grad()

    clear_grad = zero_grad

    def state_dict(self) -> dict[str, Any]:
        """The present state, as containers that `tw.save` takes. Later steps do not change it."""
        state = [{name: x.detach() for name, x in entry.items()} for entry in self._state]
        return {"lr": next(iter(self._rates.values())).detach(), "state": state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. The other settings stay as they were given to this optimiser."""
        current, structure = tree.flatten(self._state)
        loaded = tree.aligned(saved["state"], structure, "the optimiser's state")
        for old, new in zip(current, loaded):
            if old.shape != new.shape:
                raise InvalidArgumentError(f"a saved state of shape {new.shape} does not fit one of shape {old.shape}")
        self.lr = float(saved["lr"])
        for old, new in zip(current, loaded):
            old[...] = tw.asarray(new, device=old.place)


class SGD(Optimizer):
    """Gradient descent, with PyTorch's formulas.

    With no momentum or weight decay, a sparse gradient costs time in proportion to its rows.
    """

    def __init__(
        self, params: Any, lr: float = 1e-3, momentum: float = 0, weight_decay: float = 0, nesterov: bool = False
    ) -> None:
        super().__init__(params, lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)
        if momentum:
            self._state = [{"velocity": self._zeros(param)} for param in self.params]

    def _update(self, param: Tensor, grad: Any, state: dict[str, Tensor], lr: Tensor, **settings: Any) -> None:
        momentum, decay = settings["momentum"], settings["weight_decay"]
        if decay:
            grad = grad + decay * param
        if momentum:
            state["velocity"] *= momentum
            state["velocity"] += grad
            grad = grad + momentum * state["velocity"] if settings["nesterov"] else state["velocity"]
        param -= lr * grad


class AdamW(Optimizer):
    """Adam with decoupled weight decay, with PyTorch's formulas. A sparse gradient gives the same step as its dense form."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if not max(betas) < 1:
            raise InvalidArgumentError(f"the betas must be below 1: {betas}")
        super().__init__(params, lr, beta1=betas[0], beta2=betas[1], eps=eps, weight_decay=weight_decay)
        self._state = [
            {"step": tw.zeros_like(p, dtypes.int64, shape=()), "mean": self._zeros(p), "square": self._zeros(p)}
            for p in self.params
        ]

    def _update(self, param: Tensor, grad: Any, state: dict[str, Tensor], lr: Tensor, **settings: Any) -> None:
        beta1, beta2, mean, square = settings["beta1"], settings["beta2"], state["mean"], state["square"]
        step, grad = tw.increment(state["step"]), dense(grad).astype(lr.dtype, copy=False)
        # The small factors come first, so that the large ops are one unbroken chain for the server to fuse.
        size, unbias = lr / (1 - beta1**step).astype(lr.dtype), tw.sqrt(1 - beta2**step).astype(lr.dtype)
        decay = lr * settings["weight_decay"]
        mean += (1 - beta1) * (grad - mean)
        square += (1 - beta2) * (grad * grad - square)
        param -= size * mean / (tw.sqrt(square) / unbias + settings["eps"]) + decay * param
