"""The tensor store's cells, and the accounts that they are charged to.

Storage is charged while its `Stored` cell lives. Every other holder (a view, a reply, a published name, a copy in
flight) has a `Shared` cell that keeps the `Stored` one alive, so Python's reference counts do the accounting, and
storage may be overwritten exactly when `shares` is zero. Counters are changed only by `+=` on an attribute, which
the interpreter lock makes atomic; that is what lets a finalizer run on any thread without a lock.
"""

from concurrent.futures import Future
from typing import Any

from tensorwire_shared import dtypes
from tensorwire_shared.places import Layout, Place
from tensorwire_shared.specs import WEAK, Spec, from_literal

# Stands in the spec of a cell that holds no tensor. It is not interned, so no plan is ever found for it.
NOT_A_TENSOR = Spec((), dtypes.bool_, None, Layout.NCHW, False)


class Pool:
    """A place's memory."""

    __slots__ = ("place", "limit", "free")

    def __init__(self, place: Place, limit: int) -> None:
        self.place, self.limit, self.free = place, limit, limit

    @property
    def used(self) -> int:
        return self.limit - self.free

    def resize(self, limit: int) -> None:
        change = limit - self.limit
        self.limit += change
        self.free += change


class Account(Pool):
    """One user's share of a pool."""

    __slots__ = ("pool", "quota")

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.place, pool.limit)
        self.pool = pool
        self.quota: int | None = None

    def set_limit(self, limit: int | None) -> None:
        self.quota = limit
        self.resize(min(self.pool.limit, self.pool.limit if limit is None else limit))

    def charge(self, nbytes: int) -> None:
        self.free -= nbytes
        self.pool.free -= nbytes

    def reserve(self, nbytes: int) -> bool:
        """Charge if there is room. Charging first and looking after leaves no gap for another thread."""
        if nbytes > self.free or nbytes > self.pool.free:
            return not nbytes
        self.charge(nbytes)
        if self.free < 0 or self.pool.free < 0:
            self.charge(-nbytes)
            return False
        return True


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
    """Takes over `nbytes` that are already charged to `account`."""

    __slots__ = ("account", "nbytes", "shares")

    def __init__(self, data: Any, spec: Spec, account: Account, nbytes: int) -> None:
        self.data, self.spec, self.account, self.nbytes, self.shares = data, spec, account, nbytes, 0

    def share(self) -> "Shared":
        return Shared(self.data, self.spec, self)

    def __del__(self) -> None:
        account = self.account
        account.free += self.nbytes
        account.pool.free += self.nbytes


class Arriving(Stored):
    """The target of a copy that is still under way. Whoever uses its data waits, which keeps ops in order."""

    __slots__ = ("future",)

    def __init__(self, future: Future[Any], spec: Spec, account: Account, source: Cell) -> None:
        self.future, self.spec, self.account, self.nbytes, self.shares = future, spec, account, spec.nbytes, 0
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


def bytes_by_place(cells: list[Cell]) -> dict[Place, int]:
    """What the cells keep allocated, counting each storage once."""
    totals: dict[Place, int] = {}
    for cell in {cell.base if isinstance(cell, Shared) else cell for cell in cells}:
        if isinstance(cell, Stored):
            totals[cell.account.place] = totals.get(cell.account.place, 0) + cell.nbytes
    return totals
