"""Optimisers. Their whole state, the learning rate included, is tensors, so a step can be traced into a program."""

import math
from collections.abc import Iterator, Mapping, ValuesView
from typing import Any

from tensorwire import tree
from tensorwire.autograd.engine import dense
from tensorwire.functions.creation import asarray, zeros_like
from tensorwire.functions.placement import increment
from tensorwire.functions.transcendental import sqrt
from tensorwire.structured import SelectedRows
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.scope import no_grad, scope
from tensorwire_shared import dtypes
from tensorwire_shared.errors import GradientError, InvalidArgumentError, InvalidTypeError

__all__ = ["SGD", "AdamW", "Optimizer"]

State = dict[str, Tensor]


def _setting(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise InvalidArgumentError(f"{name} must be a finite number that is not negative, not {value!r}")
    return number


def _zeros(param: Tensor, shape: Any = None) -> Tensor:
    """State is float32 for a 16-bit parameter."""
    return zeros_like(param, dtypes.working(param.dtype), shape=shape)


def _kind(param: Tensor) -> tuple[Any, ...]:
    return param.place, dtypes.working(param.dtype)


def _working(grad: Any, param: Tensor) -> Any:
    """A gradient, dense or sparse, in the dtype that the step is computed in."""
    if isinstance(grad, SelectedRows):
        return grad.with_value(_working(grad.value, param))
    return grad.astype(dtypes.working(param.dtype), copy=False)


class Optimizer:
    """Updates `params` in place: a tensor, or nested lists, tuples and dicts of them."""

    def __init__(self, params: Any, lr: float) -> None:
        self.params, self._structure = tree.flatten(
            list(params) if isinstance(params, Iterator | ValuesView) else params
        )
        if not self.params or not all(isinstance(p, Tensor) and dtypes.KIND[p.dtype] == "f" for p in self.params):
            raise InvalidTypeError("an optimiser needs parameters, and they must be tensors of a real floating dtype")
        if len(set(map(id, self.params))) != len(self.params):
            raise InvalidArgumentError("a parameter is listed twice, so it would be updated twice")
        self._rates = {kind: _zeros(p, ()) for kind, p in {_kind(p): p for p in self.params}.items()}
        self._rate = max(self._rates.values(), key=lambda rate: rate.dtype.itemsize)
        self._known: tuple[Any, float] = None, math.nan  # a value of `_rate`, and the number that it was made from
        self._state = [self._initial_state(param) for param in self.params]
        self.lr = lr

    def _initial_state(self, param: Tensor) -> State:
        return {}

    def _update(self, param: Tensor, grad: Any, state: State, lr: Tensor) -> None:
        raise NotImplementedError

    @property
    def lr(self) -> Any:
        """The learning rate: a float, or a tensor inside a trace. Setting it also reaches steps traced already."""
        if scope.get().region is not None:
            return self._rate.detach()
        return self._known[1] if self._known[0] is self._rate._value else float(self._rate)

    @lr.setter
    def lr(self, lr: Any) -> None:
        lr = lr if isinstance(lr, Tensor) else _setting("lr", lr)
        with no_grad():
            for rate in self._rates.values():
                rate[...] = lr
        if not isinstance(lr, Tensor) and scope.get().region is None:
            self._known = self._rate._value, lr

    def step(self, grads: Any = None) -> None:
        """Update each parameter that has a gradient: its `.grad`, or its entry in `grads`, nested as they are."""
        listed = self._own_gradients() if grads is None else self._given_gradients(grads)
        if all(grad is None for grad in listed):
            raise InvalidArgumentError("no parameter has a gradient; set stop_gradient = False and call backward()")
        with no_grad():
            for param, grad, state in zip(self.params, listed, self._state):
                if grad is not None:
                    self._update(param, _working(grad, param), state, self._rates[_kind(param)])

    def _own_gradients(self) -> list[Any]:
        if not all(param.is_leaf for param in self.params):
            raise GradientError(
                "a parameter was computed from another tensor, so it never gets a .grad; "
                "set stop_gradient = False after its last cast, copy or scaling"
            )
        return [param.grad for param in self.params]

    def _given_gradients(self, grads: Any) -> list[Any]:
        """All are checked before any parameter changes."""
        listed = []
        for param, grad in zip(self.params, tree.aligned(grads, self._structure, "the gradients")):
            if grad is not None:
                grad = grad if isinstance(grad, SelectedRows) else to_tensor(grad, near=param)
                elsewhere = scope.get().region is None and grad.place != param.place
                if grad.shape != param.shape or elsewhere or dtypes.KIND[grad.dtype] == "c":
                    raise InvalidArgumentError(
                        f"a gradient of {grad.dtype}{list(grad.shape)} on {grad.place} does not fit a parameter of "
                        f"{param.dtype}{list(param.shape)} on {param.place}"
                    )
            listed.append(grad)
        return listed

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` back to None."""
        for param in self.params:
            param.clear_grad()

    clear_grad = zero_grad

    def state_dict(self) -> dict[str, Any]:
        """The rate, and the state nested like the parameters, for `tw.save`. Later steps do not change it."""
        entries = [{name: x.detach() for name, x in entry.items()} for entry in self._state]
        return {"lr": self.lr, "state": tree.unflatten(self._structure, entries)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. The other settings stay as they were given to this optimiser."""
        if not isinstance(saved, Mapping) or not {"lr", "state"} <= saved.keys():
            raise InvalidArgumentError('an optimiser\'s state is a dict with "lr" and "state", from state_dict()')
        current, structure = tree.flatten(tree.unflatten(self._structure, self._state))
        loaded = tree.aligned(saved["state"], structure, "the optimiser's state")
        loaded = [asarray(to_tensor(new, near=old), device=old.place) for old, new in zip(current, loaded)]
        for old, new in zip(current, loaded):
            if old.shape != new.shape:
                raise InvalidArgumentError(f"a saved state of shape {new.shape} does not fit one of shape {old.shape}")
        self.lr = saved["lr"]
        with no_grad():
            for old, new in zip(current, loaded):
                old[...] = new


class SGD(Optimizer):
    """Gradient descent, with PyTorch's formulas.

    With no momentum or weight decay, a sparse gradient costs time in proportion to its rows.
    """

    def __init__(
        self, params: Any, lr: float = 1e-3, momentum: float = 0, *, weight_decay: float = 0, nesterov: bool = False
    ) -> None:
        self._momentum, self._decay = _setting("momentum", momentum), _setting("weight_decay", weight_decay)
        self._nesterov = nesterov
        super().__init__(params, lr)

    def _initial_state(self, param: Tensor) -> State:
        return {"velocity": _zeros(param)} if self._momentum else {}

    def _update(self, param: Tensor, grad: Any, state: State, lr: Tensor) -> None:
        if self._decay:
            grad = grad + self._decay * _working(param, param)
        if self._momentum:
            state["velocity"] *= self._momentum
            state["velocity"] += grad
            grad = grad + self._momentum * state["velocity"] if self._nesterov else state["velocity"]
        param -= lr * grad


class AdamW(Optimizer):
    """Adam with decoupled weight decay, with PyTorch's formulas.

    A sparse gradient gives the same step as its dense form, in which every row moves. With `lazy`, only its own rows
    move and decay, in time proportional to their number.
    """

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
        self._betas = [_setting("a beta", beta) for beta in betas]
        if len(self._betas) != 2 or max(self._betas) >= 1:
            raise InvalidArgumentError(f"betas must be two numbers below 1, not {betas}")
        self._eps, self._decay, self._lazy = _setting("eps", eps), _setting("weight_decay", weight_decay), lazy
        super().__init__(params, lr)

    def _initial_state(self, param: Tensor) -> State:
        return {"step": zeros_like(param, dtypes.int64, shape=()), "mean": _zeros(param), "square": _zeros(param)}

    def _update(self, param: Tensor, grad: Any, state: State, lr: Tensor) -> None:
        step, whole = increment(state["step"]), (param, state["mean"], state["square"])
        if self._lazy and isinstance(grad, SelectedRows):
            parts = [x[grad.rows] for x in whole]
            self._move(grad.row_totals(), step, lr, *parts)
            for x, part in zip(whole, parts):
                x[grad.rows] = part  # a repeated row is given the same value each time
        else:
            self._move(dense(grad), step, lr, *whole)

    def _move(self, grad: Tensor, step: Tensor, lr: Tensor, *targets: Tensor) -> None:
        (param, mean, square), (beta1, beta2) = targets, self._betas
        # The small factors come first, so that the large ops are one unbroken chain for the server to fuse.
        size, unbias = lr / (1 - beta1**step).astype(lr.dtype), sqrt(1 - beta2**step).astype(lr.dtype)
        decay = lr * self._decay
        mean += (1 - beta1) * (grad - mean)
        square += (1 - beta2) * (grad * grad - square)
        param -= size * mean / (sqrt(square) / unbias + self._eps) + decay * param
