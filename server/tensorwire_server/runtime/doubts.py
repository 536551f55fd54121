"""Values that rest on checks which a device has yet to make. A session ends up as if each had been made at once.

A cell's doubt is the set of such checks. A result has the doubts of its operands, and its own op's check. When a check
is read and has failed, it is reported, and every cell that has it becomes that failure. Each query that could show a
value reads the checks first, so nothing made up ever leaves the server.

A write must leave the old value if it fails, and later ops may use its result before that is known. So it keeps the old
elements, and a kernel that follows it puts them back if a flag is set. Its result is then right either way, and has
only the old value's doubt.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.checks import Flag, collected
from tensorwire_server.runtime.exchanges import Journal, undo, undo_if
from tensorwire_server.runtime.executor import Executor, Inherited
from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell, Stored
from tensorwire_shared.calls import Call
from tensorwire_shared.instructions import Failure, Op


class Check:
    """The flags that one instruction raised."""

    __slots__ = ("origin", "flags", "after", "is_open", "failure")

    def __init__(self, origin: int, flags: Sequence[Flag], after: "Doubt") -> None:
        self.origin, self.flags = origin, flags
        self.after = after  # its operands' doubt. If one of those fails, what this op found means nothing.
        self.is_open = True
        self.failure: Failure | None = None


Doubt = frozenset[Check]
CERTAIN: Doubt = frozenset()


def doubt_in(cell: Cell) -> Doubt:
    """It may hold checks that have passed since."""
    return getattr(cell, "doubt", CERTAIN)


def _flags(doubt: Doubt) -> list[Flag]:
    return [flag for check in doubt for flag in check.flags]


def _first_failure(doubt: Doubt) -> Failure | None:
    failed = [check for check in doubt if check.failure is not None]
    return min(failed, key=lambda check: check.origin).failure if failed else None


def restore(doubt: Doubt, pairs: Sequence[tuple[Array, Array]]) -> None:
    """Have the device copy the second array of each pair over the first if one of the checks fails."""
    if flags := _flags(doubt):
        flags[0].checks.restore(flags, pairs)


def verify(executor: Executor) -> None:
    """Call before the running instruction acts on a value that it has read. Raises if a check so far has failed."""
    flags = collected.get()
    if flags:
        _raise_first(executor, flags)
        flags.clear()


def _raise_first(executor: Executor, flags: Iterable[Flag]) -> None:
    for flag in flags:
        if error := flag.error():
            raise executor.translate(error, flag.name)


class Doubts:
    """One session's open checks. The doubt of one cell is always about one device."""

    def __init__(
        self,
        executor: Executor,
        cells: dict[int, Cell],
        finish: Callable[[], None],
        fail: Callable[[Exception, int], Cell],
    ) -> None:
        """`finish` runs the ops that wait. `fail` reports an op's error, and gives the cell for its results."""
        self._executor, self._cells, self._finish, self._fail = executor, cells, finish, fail
        self.open: deque[Check] = deque()

    def among(self, cells: Iterable[Cell]) -> Doubt:
        if not self.open:
            return CERTAIN
        doubts = {doubt for cell in cells if (doubt := doubt_in(cell))}
        if len(doubts) == 1 and all(check.is_open for doubt in doubts for check in doubt):
            return doubts.pop()
        return frozenset(check for doubt in doubts for check in doubt if check.is_open)

    def poll(self) -> None:
        """Read the checks that the device has made."""
        while self.open and self.open[0].flags[-1].is_ready:
            self._read_oldest()

    def settle(self) -> None:
        """Wait for every check, and read it."""
        if self.open:
            self._executor.give_up_turn()
            with contextlib.suppress(Exception):  # it is raised again for the check that it belongs to
                self.open[-1].flags[-1].error()  # one wait, after which the others on its device are ready
        while self.open:
            self._read_oldest()

    def _read_oldest(self) -> None:
        check = self.open.popleft()
        check.failure = _first_failure(check.after)
        check.is_open, check.after = False, CERTAIN
        try:
            _raise_first(self._executor, check.flags)
        except Exception as error:
            if check.failure is None:
                check.failure = self._fail(error, check.origin).data
        if check.failure is not None:
            self._finish()
            failed = Cell(check.failure, NOT_A_TENSOR)
            self._cells.update({id: failed for id, cell in self._cells.items() if check in doubt_in(cell)})

    def run(self, op: Op, operands: Sequence[Cell], work: Callable[[Journal], list[Cell]]) -> list[Cell]:
        """An instruction's results, with their doubts. If it is a write, `work` may overwrite only what it journals."""
        doubt, journal = self.among(operands), Journal()
        try:
            with self._collecting(doubt) as raised:
                results = work(journal)
            if not doubt and not raised:
                return results
            return self._conclude(op, operands, results, doubt, raised, journal)
        except BaseException:
            undo(journal)
            self._raise_if_failed(doubt, raised)  # it would have failed with that first
            raise

    @contextlib.contextmanager
    def _collecting(self, doubt: Doubt) -> Iterator[list[Flag]]:
        """Gives a list that afterwards holds the flags raised meanwhile, but for those that `verify` found clear."""
        inherited = _flags(doubt)
        flags = inherited.copy()
        token = collected.set(flags)
        try:
            yield flags
        finally:
            collected.reset(token)
            if inherited and flags and flags[0] is inherited[0]:
                del flags[: len(inherited)]

    def _raise_if_failed(self, doubt: Doubt, raised: Sequence[Flag]) -> None:
        self.settle()
        if failure := _first_failure(doubt):
            raise Inherited(failure)
        _raise_first(self._executor, raised)

    def _conclude(
        self, op: Op, operands: Sequence[Cell], results: list[Cell], doubt: Doubt, raised: list[Flag], journal: Journal
    ) -> list[Cell]:
        flags, backends = [*_flags(doubt), *raised], self._executor.planner.backends
        checks = flags[0].checks
        written = {
            len(results) - n: old
            for n, id in enumerate(reversed(op.replaces), 1)
            if n <= len(results) and (old := self._cells.get(id)) is not None and type(old) is not Cell
        }
        places = {cell.spec.place for cell in (*results, *(cells[0] for _, cells in journal))}
        if (
            any(flag.checks is not checks for flag in flags)
            or any(place is None or backends[place].checks is not checks for place in places)
            or any(old.spec is not results[n].spec or not self.among([old]) <= doubt for n, old in written.items())
        ):  # no kernel can act on the flags
            self._raise_if_failed(doubt, raised)
            return results
        if written and all(flag.is_ready and flag.error() is None for flag in reversed(flags)):
            return results
        pairs = []
        for n, old in written.items():
            if results[n].data is not old.data:
                results[n] = self._own(results[n], operands)
                pairs.append((results[n].data, old.data))
        undo_if(flags, journal)  # first, since an old value may have been written to on the way
        checks.restore(flags, pairs)
        kept = {n: self.among([old]) for n, old in written.items()}
        if raised:
            self.open.append(check := Check(op.outputs[0], raised, doubt))
            doubt |= {check}
        for n, cell in enumerate(results):
            cell.doubt = kept.get(n, doubt)
        return results

    def _own(self, cell: Cell, operands: Sequence[Cell]) -> Cell:
        """The value in storage that nothing else can see."""
        if type(cell) is Stored and not cell.shares and cell not in operands:
            return cell
        copy = self._executor.planner.plan(Call("assign", {}), (cell.spec,))
        return self._executor.execute(copy, [cell])[0]
