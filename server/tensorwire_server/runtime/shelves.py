"""Named values that outlive the sessions that made them: a user's published tensors, or their stored programs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorwire_server.runtime.memory import Cell
from tensorwire_shared.errors import NotFoundError, brief
from tensorwire_shared.limits import check_name


class Bundle(NamedTuple):
    """It never changes, so replacing one is atomic for whoever looks it up."""

    tree: bytes  # how its maker nests the cells; the runtime does not read it
    cells: list[Cell]
    time: float


class Shelf:
    def __init__(self, on_change: Callable[[], None], for_programs: bool = False) -> None:
        self.holders: dict[str, Cell] = {}  # the data of each is a bundle
        self.for_programs = for_programs
        self.loss: str | None = None  # why an earlier shelf of the same user's is gone
        self._on_change = on_change

    def find(self, name: Any) -> Cell:
        holder = self.holders.get(check_name(name, "a published name"))
        if holder is None:
            raise missing_name(name, self.loss)
        return holder

    def put(self, name: str, holder: Cell) -> None:
        self.holders[name] = holder
        self._on_change()

    def remove(self, name: Any) -> None:
        self.find(name)
        self.holders.pop(name, None)
        self._on_change()


def missing_name(name: str, loss: str | None) -> NotFoundError:
    return NotFoundError(
        f"nothing is published as {brief(name)}" + (f"; earlier names were lost when {loss}" if loss else "")
    )
