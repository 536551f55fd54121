"""The tensor store's cells.

Storage is charged while its `Stored` cell lives. Every other holder (a view, a reply, a published name, a copy in
flight) has a `Shared` cell that keeps the `Stored` one alive, so Python's reference counts do the accounting, and
storage may be overwritten exactly when `shares` is zero.
"""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from tensorwire_server.runtime.accounts import Tab
from tensorwire_shared import dtypes
from tensorwire_shared.places import Layout, Place
from tensorwire_shared.specs import WEAK, Spec, from_literal

# Stands in the spec of a cell that holds no tensor. It is not interned, so no plan is ever found for it.
NOT_A_TENSOR = Spec((), dtypes.bool_, None, Layout.NCHW, False)


class Cell:
    """A value that holds no storage of its own: a Python number, or the `Failure` of an op."""

    __slots__ = ("data", "spec", "doubt")
    doubt: frozenset[Any]  # see doubts.py; it is set only where there is one, and a share does not take it over

    def __init__(self, data: Any, spec: Spec) -> None:
        self.data, self.spec = data, spec

    def share(self) -> "Cell":
        return self


def number_cell(literal: Any) -> Cell:
    number = from_literal(literal)
    return Cell(number, WEAK[type(number)])


class Stored(Cell):
    """Takes over `nbytes` that are already charged to `tab`."""

    __slots__ = ("tab", "nbytes", "shares")

    def __init__(self, data: Any, spec: Spec, tab: Tab, nbytes: int) -> None:
        self.data, self.spec, self.tab, self.nbytes, self.shares = data, spec, tab, nbytes, 0

    def share(self) -> "Shared":
        return Shared(self.data, self.spec, self)

    def __del__(self) -> None:
        tab, nbytes = self.tab, self.nbytes
        tab.held -= nbytes
        tab.account.free += nbytes
        tab.pool.free += nbytes


class Arriving(Stored):
    """The target of a copy that is still under way. Whoever uses its data waits, which keeps ops in order."""

    __slots__ = ("future",)

    def __init__(self, future: Future[Any], spec: Spec, tab: Tab, source: Cell) -> None:
        self.future, self.spec, self.tab, self.nbytes, self.shares = future, spec, tab, spec.nbytes, 0
        held = [source]
        future.add_done_callback(lambda _: held.clear())

    @property
    def data(self) -> Any:
        return self.future.result()


class Shared(Cell):
    __slots__ = ("base",)

    def __init__(self, data: Any, spec: Spec, holder: Cell) -> None:
        self.data, self.spec = data, spec
        self.base: Stored = holder.base if isinstance(holder, Shared) else holder  # type: ignore[assignment]
        self.base.shares += 1

    def share(self) -> "Shared":
        return Shared(self.data, self.spec, self)

    def __del__(self) -> None:
        self.base.shares -= 1


def storages(cells: Iterable[Cell]) -> set[Stored]:
    """What the cells keep allocated."""
    bases = (cell.base if isinstance(cell, Shared) else cell for cell in cells)
    return {base for base in bases if isinstance(base, Stored)}


def bytes_by_place(cells: Iterable[Cell]) -> dict[Place, int]:
    """Each storage counts once."""
    totals: dict[Place, int] = {}
    for storage in storages(cells):
        totals[storage.tab.place] = totals.get(storage.tab.place, 0) + storage.nbytes
    return totals
