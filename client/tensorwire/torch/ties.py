"""Making tensors fail together. They pass through a program with no ops, which fails whole if any input has."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.recording import Recording
from tensorwire.core.session import Remote, Session
from tensorwire.static.runner import Runner
from tensorwire.torch.emitting import torch_errors
from tensorwire.torch.storage import Turned
from tensorwire_shared.caches import Cache

_MAX_PROGRAMS = 2  # of one owner. Each takes the user's memory on the server, and its tensors may differ at every step.
_held: weakref.WeakKeyDictionary[Any, Cache[Hashable, Runner]] = weakref.WeakKeyDictionary()
_runners: weakref.WeakValueDictionary[Hashable, Runner] = weakref.WeakValueDictionary()  # so that owners share them


def tie(owner: Any, tensors: Iterable[Tensor]) -> None:
    """Those that are on the device. It takes one instruction, and copies nothing."""
    holders: defaultdict[Session, dict[int, Any]] = defaultdict(dict)
    for x in tensors:
        storage = x.untyped_storage() if x.layout is torch.strided and not x.is_cpu else None
        value = getattr(storage, "value", None)
        holder: Any = value if type(value) is Turned else storage
        if value is not None and type(holder.value) is Remote:
            holders[holder.value.owner][id(holder)] = holder
    for session, found in holders.items():
        if len(found) > 1:
            _pass_through(session, list(found.values()), _held.setdefault(owner, Cache(_MAX_PROGRAMS)))


def _pass_through(session: Session, holders: list[Any], held: Cache[Hashable, Runner]) -> None:
    values = [holder.value for holder in holders]
    specs = tuple([value.spec for value in values])
    if (runner := _runners.get(key := (session.id, specs))) is None:
        program = Recording(session)
        params = list(map(program.new_parameter, specs))
        runner = _runners[key] = Runner(program.block(params, params))
    held.put(key, runner)
    ids = tuple(runner.block.params)
    with torch_errors():
        draft = runner.draft(session, specs[0].place, ids, values, ids)
        session.overwrite(draft, [], [(holder, "value", new) for holder, new in zip(holders, draft.results)])
