"""Training that goes on after an error or Ctrl-C.

The exception comes at a later line than it would on the CPU. By then gradients and an optimiser's state may have
failed, which would skip every later update, and a `GradScaler` may be in the middle of a step.
"""

import functools
import math
import weakref
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import optimizer
from torch.utils import _pytree as pytree

from tensorwire.connection.channel import Channel
from tensorwire.connection.sites import warn
from tensorwire.core.session import Remote
from tensorwire.torch import backend
from tensorwire.torch.emitting import torch_errors
from tensorwire.torch.storage import held, unturned
from tensorwire.torch.ties import tie

_looked_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # the count of setbacks at that time
_unscaled: weakref.WeakSet[optimizer.Optimizer] = weakref.WeakSet()  # a scaler knows only their ids
_scale, _unscale = GradScaler.scale, GradScaler._unscale_grads_


def _is_due(holder: Any) -> bool:
    """Whether there has been a setback since it was last looked at."""
    return _looked_at.get(holder, 0) != Channel.setbacks


def _values_in(state: Any) -> list[Remote]:
    """Those of sessions that have had a setback."""
    tensors = [x for x in pytree.tree_leaves(state) if isinstance(x, Tensor) and x.device.type == backend.NAME]
    values = [unturned(held(x)) for x in tensors]
    return [value for value in values if type(value) is Remote and value.owner.channel.told]


def _with_failures(states: Iterable[tuple[Tensor, Any]]) -> list[Tensor]:
    """The parameters that are paired with something that has failed. It waits."""
    values = {parameter: _values_in(state) for parameter, state in states}
    every, failed = [value for each in values.values() for value in each], set()
    with torch_errors():
        for session in {value.owner for value in every}:
            failed |= session.failed_among([value for value in every if value.owner is session])
    return [parameter for parameter, each in values.items() if failed.intersection(each)]


def _parameters(optimiser: optimizer.Optimizer) -> list[Tensor]:
    return [x for group in optimiser.param_groups for x in group["params"] if x.device.type == backend.NAME]


def _with_failed_gradients(optimiser: optimizer.Optimizer) -> list[Tensor]:
    return _with_failures((x, x.grad) for x in _parameters(optimiser))


def _drop_failed_state(optimiser: optimizer.Optimizer) -> None:
    if _is_due(optimiser) and (restarted := _with_failures(optimiser.state.items())):
        for parameter in restarted:
            del optimiser.state[parameter]
        warn("an optimiser's state for some parameters came from a step that failed, so it starts afresh for those")


def _ready_gradients(optimiser: optimizer.Optimizer) -> None:
    """They are tied: if one fails then so does their norm, and clipping leaves the others as they were."""
    skipped = _with_failed_gradients(optimiser) if _is_due(optimiser) else []
    for parameter in skipped:
        parameter.grad = None
    _looked_at[optimiser] = Channel.setbacks
    if skipped:
        warn("some gradients hold an earlier failure, so this step leaves their parameters and drops them")
    tie(optimiser, [x.grad for group in optimiser.param_groups for x in group["params"] if x.grad is not None])


class _Readying:
    """Stands for a step's closure, attributes and all."""

    __slots__ = ("__wrapped__", "_readied", "__dict__", "__weakref__")

    def __init__(self, closure: Any, optimiser: optimizer.Optimizer) -> None:
        self.__wrapped__, self._readied, self.__dict__ = closure, optimiser, getattr(closure, "__dict__", {})

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __copy__(self, *memo: Any) -> "_Readying":
        """As a function is its own copy."""
        return self

    __deepcopy__ = __copy__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.__wrapped__(*args, **kwargs)
        _ready_gradients(self._readied)
        return loss


def _before_step(optimiser: optimizer.Optimizer, args: Any, kwargs: Any) -> Any:
    _drop_failed_state(optimiser)
    closure = kwargs.get("closure", args[1] if args[1:] else None)
    if not isinstance(closure, FunctionType | MethodType | functools.partial | _Readying) or not _parameters(optimiser):
        return _ready_gradients(optimiser)
    readying = _Readying(closure, optimiser)
    return (args, kwargs | {"closure": readying}) if "closure" in kwargs else ((args[0], readying, *args[2:]), kwargs)


def _forget_at_next_gradient(states: dict[int, Any], optimiser: optimizer.Optimizer) -> None:
    def forget(gradient: Tensor) -> None:
        states.pop(id(optimiser), None)
        for handle in handles:
            handle.remove()

    handles = [x.register_hook(forget) for x in _parameters(optimiser) if x.requires_grad]


@functools.wraps(_scale)
def _scale_afresh(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    """Its step is often the first wait. If that raised, it would take the next gradients to be unscaled already."""
    if scaler._enabled and _is_due(scaler):
        for optimiser in _unscaled:
            if id(optimiser) in scaler._per_optimizer_states:
                _forget_at_next_gradient(scaler._per_optimizer_states, optimiser)
        _looked_at[scaler] = Channel.setbacks
    return _scale(scaler, *args, **kwargs)


def _unscale_what_is_left(scaler: GradScaler, optimiser: optimizer.Optimizer, *args: Any) -> Any:
    """A gradient that holds an earlier failure becomes NaN, for which the scaler skips the step."""
    _unscaled.add(optimiser)
    if _is_due(optimiser) and (skipped := _with_failed_gradients(optimiser)):
        for parameter in skipped:
            parameter.grad = torch.full_like(parameter, math.nan)
        warn("some gradients hold an earlier failure, so this step is skipped")
    return _unscale(scaler, optimiser, *args)


optimizer.register_optimizer_step_pre_hook(_before_step)
GradScaler.scale, GradScaler._unscale_grads_ = _scale_afresh, _unscale_what_is_left  # type: ignore[method-assign, assignment]
