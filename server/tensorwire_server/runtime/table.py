"""A session's cells by id, with the work that is still to fill them and the failures that took their place."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorwire_server.backends.ceiling import CEILING
from tensorwire_server.compile.plans import Plan
from tensorwire_server.runtime.doubts import Doubts
from tensorwire_server.runtime.executor import Executor, Inherited
from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell, number_cell
from tensorwire_server.runtime.pending import Pending
from tensorwire_server.runtime.shelves import Shelf
from tensorwire_shared.caches import Cache
from tensorwire_shared.errors import CancelledError, LimitError, NotFoundError, OutOfMemoryError, brief
from tensorwire_shared.instructions import SKIPPED, Failure, Op
from tensorwire_shared.limits import MAX_TENSORS
from tensorwire_shared.places import CPU

MAX_PLANS = 4096
_BYTES_PER_TENSOR = 400  # of Python's own objects, which are charged to nobody


@dataclass(slots=True)
class Outcome:
    """What a batch has to tell the client."""

    failures: list[Failure] = field(default_factory=list)
    skipped: Failure | None = None  # the first such write
    results: list[Any] = field(default_factory=list)  # (Failure, None) or (None, value), one for each query
    downloads: list[Cell] = field(default_factory=list)  # their data follows the header
    inline_bytes: int = 0
    last_ticket: int = -1


class Table:
    def __init__(self, executor: Executor, shelf: Shelf) -> None:
        self.executor, self.shelf = executor, shelf
        self.cells: dict[int, Cell] = {}
        self.outcome = Outcome()
        self.told = -1  # the user knows of the failures that began before this id
        self.plans: Cache[Any, Plan] = Cache(MAX_PLANS)
        self.pending = Pending(executor, self.cells, self.plans, self._failed)
        self.doubts = Doubts(executor, self.cells, self.pending.finish, self._failed)
        self._host = executor.tabs[CPU].account
        self.always_fit = min(MAX_TENSORS, CEILING.allowance // 2 // _BYTES_PER_TENSOR)

    def operand(self, operand: Any) -> Cell:
        return self.cell(operand) if type(operand) is int else number_cell(operand)

    def cell(self, id: Any) -> Cell:
        cell = self.cells.get(id) if type(id) is int else None
        if cell is None:
            raise NotFoundError(f"there is no tensor with the id {brief(id)}")
        if type(cell) is Cell:
            raise Inherited(cell.data)
        return cell

    def tensor(self, id: Any) -> Cell:
        cell = self.cell(id)
        if cell.spec is NOT_A_TENSOR:
            raise NotFoundError(f"the id {id} is not a tensor's")
        return cell

    def has_room(self, count: int = 1) -> bool:
        count += len(self.cells)
        return count <= min(MAX_TENSORS, self.always_fit + max(0, self._host.free) // _BYTES_PER_TENSOR)

    def check_room(self, count: int = 1) -> None:
        if len(self.cells) + count <= self.always_fit or self.has_room(count):
            return
        if len(self.cells) + count > MAX_TENSORS:
            raise LimitError(f"a session may hold {MAX_TENSORS:,} tensors")
        raise OutOfMemoryError(f"out of memory on cpu: your limit leaves no room for over {len(self.cells):,} tensors")

    def failure(self, error: Exception, origin: int | None) -> Failure:
        if isinstance(error, Inherited):
            return error.failure
        translated = self.executor.translate(error, "")
        return Failure(origin, translated.code, str(translated).removeprefix(": ")[:500])

    def fail(self, error: Exception, outputs: Sequence[int]) -> None:
        self.pending.finish()  # earlier ops fail first
        self.doubts.settle()
        failed = self._failed(error, outputs[0] if outputs else None)
        if len(self.cells) < 2 * MAX_TENSORS:  # past that, the ids are left unknown
            self.cells.update(zip(outputs, itertools.repeat(failed)))

    def note_skipped(self, write: Op, failure: Failure) -> None:
        """No later read shows that a write left a good value as it was, and its operand's failure is old news."""
        is_known = failure.origin is not None and failure.origin < self.told
        if is_known and any(type(self.cells.get(old)) is not Cell for old in write.replaces):
            self.outcome.skipped = self.outcome.skipped or Failure(write.outputs[0], SKIPPED, failure.message)

    def _failed(self, error: Exception, origin: int | None) -> Cell:
        failure = self.failure(error, origin)
        if not isinstance(error, Inherited | CancelledError):
            self.outcome.failures.append(failure)
        return Cell(failure, NOT_A_TENSOR)
