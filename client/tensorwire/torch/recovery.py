"""After an error or Ctrl-C, an optimiser's state may have failed. Each later update would then be skipped."""

import weakref
from typing import Any

from torch import Tensor
from torch.optim import optimizer
from torch.utils import _pytree as pytree

from tensorwire.connection.channel import Channel
from tensorwire.connection.sites import warn
from tensorwire.core.session import Remote
from tensorwire.torch import backend
from tensorwire.torch.emitting import torch_errors
from tensorwire.torch.storage import held, unturned

_looked_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # the count of setbacks at that time


def _values_in(state: Any) -> list[Remote]:
    tensors = [x for x in pytree.tree_leaves(state) if isinstance(x, Tensor) and x.device.type == backend.NAME]
    values = [unturned(held(x)) for x in tensors]
    return [value for value in values if type(value) is Remote]


def _drop_failed_state(optimiser: optimizer.Optimizer, *ignored: Any) -> None:
    """It waits, but only in the first step after an error or Ctrl-C."""
    if _looked_at.get(optimiser, 0) == Channel.setbacks:
        return
    values = {parameter: _values_in(state) for parameter, state in optimiser.state.items()}
    every, failed = [value for each in values.values() for value in each], set()
    with torch_errors():
        for session in {value.owner for value in every}:
            failed |= session.failed_among([value for value in every if value.owner is session])
    for parameter, each in values.items():
        if failed.intersection(each):
            del optimiser.state[parameter]
    _looked_at[optimiser] = Channel.setbacks
    if failed:
        warn("an optimiser's state for some parameters came from a step that failed, so it starts afresh for those")


optimizer.register_optimizer_step_pre_hook(_drop_failed_state)
