"""Copies of several tensors for one wait."""

from collections.abc import Sequence
from typing import Any

from tensorwire.core.session import session_of
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.ops import destination, issue, read
from tensorwire.tensor.scope import scope
from tensorwire_shared.places import Place


def copies_on(place: object, items: Sequence[Any], blocking: bool) -> list[Tensor]:
    place, copies = Place(place), []
    for x in map(to_tensor, items):
        copies += issue("copy_to", [x], {"place": destination(place, x)[1], "blocking": bool(blocking)})
    if blocking and scope.get().region is None:
        for session in {session_of(copy._value) for copy in copies}:
            session.synchronize()
    return copies


def downloaded(items: Sequence[Any]) -> list[Any]:
    """The items, with an array for each tensor."""
    values = [item._value for item in items if isinstance(item, Tensor)]
    arrays = iter(read(values) if values else ())
    return [next(arrays) if isinstance(item, Tensor) else item for item in items]
