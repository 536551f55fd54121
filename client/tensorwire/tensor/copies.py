"""Copies of several tensors for one wait."""

from collections.abc import Sequence
from typing import Any

from tensorwire.core.session import session_of
from tensorwire.tensor import ties
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.ops import destination, issue, read
from tensorwire.tensor.scope import scope
from tensorwire_shared.places import Place


def copies_on(place: object, items: Sequence[Any], blocking: bool) -> list[Tensor]:
    """Tied items share one copy."""
    target = Place(place)

    def copied(item: Any) -> Tensor:
        x = to_tensor(item)
        return issue("copy_to", [x], {"place": destination(target, x)[1], "blocking": bool(blocking)})[0]

    copies = ties.map_once(copied, items)
    if blocking and scope.get().region is None:
        for session in {session_of(copy._value) for copy in copies}:
            session.synchronize()
    return copies


def downloaded(items: Sequence[Any]) -> list[Any]:
    """The items, with an array for each tensor. Tied tensors share one array."""
    values = {id(item): item._value for item in items if isinstance(item, Tensor)}
    arrays = dict(zip(values, read(list(values.values())))) if values else {}
    return [arrays[id(item)] if isinstance(item, Tensor) else item for item in items]
