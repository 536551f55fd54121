"""Runs one plan on cells. Eager instructions, programs and REST requests all come through here."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Backend, check_cancelled
from tensorwire_server.backends.ceiling import CEILING
from tensorwire_server.compile.plans import LABEL_BYTES, Plan
from tensorwire_server.runtime.accounts import Account, Tab
from tensorwire_server.runtime.memory import Arriving, Cell, Shared, Stored
from tensorwire_server.runtime.process import Process
from tensorwire_server.runtime.turns import OPS_PER_TURN
from tensorwire_server.runtime.users import User
from tensorwire_shared import errors, wire
from tensorwire_shared.instructions import Failure
from tensorwire_shared.limits import MAX_PROFILE_EVENTS, format_size
from tensorwire_shared.specs import Spec

_TRANSLATIONS: tuple[tuple[type[Exception], type[errors.TensorwireError]], ...] = (
    (np.linalg.LinAlgError, errors.LinAlgError),
    (OverflowError, errors.OutOfRangeError),
    (IndexError, errors.InvalidIndexError),
    (TypeError, errors.InvalidTypeError),
    (ValueError, errors.InvalidArgumentError),
    (Exception, errors.KernelError),
)

_NO_ROOM = "it needs more than your limit leaves"


class Inherited(Exception):
    """An operand had failed."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Executor:
    def __init__(self, process: Process, user: User, label: memoryview | None = None) -> None:
        """The name of the running op is kept in `label`."""
        self.process, self.planner, self.user = process, process.planner, user
        self.tabs = {place: Tab(account) for place, account in user.accounts.items()}
        self._label = memoryview(bytearray(LABEL_BYTES)) if label is None else label
        self.cancelled = -1  # every op whose result's id is at most this
        self.running = 0  # the id of the current op's result
        self.ops = 0
        self.events: list[tuple[str, Backend, float, Any, Any]] | None = None  # while profiling
        self.profile_start = 0.0
        self._copies: list[Future[Any]] = []
        self._has_turn = False
        self._budget = OPS_PER_TURN

    def execute(self, plan: Plan, cells: list[Cell], spare: frozenset[int] = frozenset()) -> list[Cell]:
        """`spare` holds the positions of the operands that nobody will read again."""
        if plan.control is not None:
            return plan.control(self, cells)  # type: ignore[no-any-return]
        watching = None
        if not plan.brief:
            self.give_up_turn()
            CEILING.follow()
            watching = check_cancelled.set(self.check_cancelled)
        self.ops += plan.ops
        self._label[:] = plan.label
        try:
            if self.events is None or len(self.events) >= MAX_PROFILE_EVENTS:
                return self._execute(plan, cells, spare)
            clock, start = time.perf_counter() - self.profile_start, plan.backend.mark()
            results = self._execute(plan, cells, spare)
            self.events.append((plan.name[:100], plan.backend, clock, start, plan.backend.mark()))
            return results
        except Exception as error:
            raise self.translate(error, getattr(error, "op_name", plan.name)) from None
        finally:
            self._label[0] = 0
            if watching is not None:
                check_cancelled.reset(watching)

    def _execute(self, plan: Plan, cells: list[Cell], spare: frozenset[int]) -> list[Cell]:
        arrays, outputs = [cell.data for cell in cells], plan.outputs
        if outputs[0].weak:
            return [Cell(plan.fn(*arrays), outputs[0])]
        tab = self.tabs[plan.backend.place]
        if plan.view is not None and plan.view(arrays[0]):
            data = plan.fn(*arrays)
            if plan.backend.shares(data, arrays[0]):
                return [Shared(data, outputs[0], cells[0])]
            del data
        elif plan.plain and not plan.donors:
            spec = outputs[0]
            self.reserve(tab, plan.workspace + spec.nbytes, spec)
            try:
                data = plan.fn(*arrays)
            except BaseException:
                tab.charge(-spec.nbytes)
                raise
            finally:
                tab.charge(-plan.workspace)
            return [Stored(data, spec, tab, spec.nbytes)]
        donors = _donors(plan, cells, spare) if plan.donors else [None] * len(outputs)
        needed = plan.workspace + sum([spec.nbytes for spec, donor in zip(outputs, donors) if donor is None])
        self.reserve(tab, needed, outputs[0])
        try:
            if plan.into is not None:
                results = plan.into(arrays, [donor and donor.data for donor in donors])
            else:
                results = plan.fn(*arrays) if len(outputs) > 1 else (plan.fn(*arrays),)
            if plan.view is not None and plan.backend.shares(results[0], arrays[0]):
                return [Shared(results[0], outputs[0], cells[0])]
            stored: list[Cell] = []
            for data, spec, donor in zip(results, outputs, donors):
                spec = spec if spec.known else spec.shaped(data.shape)
                needed -= spec.nbytes
                if donor is not None:
                    needed, donor.nbytes = needed + donor.nbytes, 0
                if isinstance(data, Future):
                    self._copies = [*(copy for copy in self._copies if not copy.done()), data]
                    stored.append(Arriving(data, spec, tab, cells[0].share()))
                else:
                    stored.append(Stored(data, spec, tab, spec.nbytes))
            return stored
        finally:
            tab.charge(-needed)

    def store(self, spec: Spec, source: bytes | wire.Fill) -> Cell:
        """A cell for data from the host."""
        backend = self.planner.backend(spec.place)
        tab = self.tabs[backend.place]
        self.reserve(tab, spec.nbytes, spec)
        cell = Stored(None, spec, tab, spec.nbytes)
        cell.data = backend.from_bytes(spec, source) if isinstance(source, bytes) else backend.receive(spec, source)
        return cell

    def pieces(self, cell: Cell) -> Iterator[memoryview]:
        """A tensor's bytes. The iterator keeps it charged."""
        yield from self.planner.backend(cell.spec.place).pieces(cell.data, cell.spec)

    def reserve(self, tab: Tab, nbytes: int, purpose: object) -> None:
        account, pool = tab.account, tab.pool
        if tab.reserve(nbytes):
            tab.peak = max(tab.peak, tab.held)
            self.clear_way(account, nbytes)
            return
        if account.is_quota and nbytes > account.free:
            whose, free, limit = "your", account.free, account.limit
        else:
            whose, free, limit = "the place's", account.room, pool.last_loan.limit or account.limit
        raise errors.OutOfMemoryError(
            f"out of memory on {tab.place}: {format_size(nbytes)} asked for {purpose}, and "
            f"{format_size(max(0, free))} of {whose} {format_size(limit)} is free"
            + self.process.advice(self.user, tab.place)
        )

    def clear_way(self, account: Account, nbytes: int) -> None:
        """Let go of freed storage, if keeping it would leave no room to allocate what has been charged."""
        self.process.fit_idle(account)
        if account.pool.place.kind == "cpu":
            CEILING.expect(nbytes)

    def translate(self, error: Exception, name: str) -> errors.TensorwireError:
        """The error to report for whatever a back end raised."""
        self.process.check_fatal(error)
        if isinstance(error, errors.TensorwireError):
            return error if str(error).startswith(name) else type(error)(f"{name}: {error}")
        if isinstance(error, MemoryError):
            return errors.OutOfMemoryError(f"{name}: out of memory: {str(error) or _NO_ROOM}")
        kind = next(ours for theirs, ours in _TRANSLATIONS if isinstance(error, theirs))
        return kind(f"{name}: {str(error) or type(error).__name__}")

    def synchronize(self) -> None:
        self.give_up_turn()
        while self._copies:
            self._copies.pop().result()
        for backend in self.planner.backends.values():
            backend.synchronize()

    def check_cancelled(self) -> None:
        if self.running <= self.cancelled:
            raise errors.CancelledError("cancelled")

    def pace(self, ops: int = 1) -> None:
        """Call between the ops of a long run: stops if it was cancelled, and lets others have their turn."""
        self.check_cancelled()
        self._budget -= ops
        if self._budget <= 0:
            self.next_turn()

    def next_turn(self) -> None:
        self.give_up_turn()
        self.process.turns.take()
        self._has_turn, self._budget = True, OPS_PER_TURN

    def give_up_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self.process.turns.give_up()


def can_overwrite(cell: Cell, operands: list[Cell]) -> bool:
    """Whether an op may take the storage of an operand that nobody will read again."""
    return isinstance(cell, Stored) and not cell.shares and cell.data.flags.c_contiguous and operands.count(cell) == 1


def _donors(plan: Plan, cells: list[Cell], spare: frozenset[int]) -> list[Any]:
    """For each output, the operand whose storage it takes, or None."""
    chosen: list[Cell | None] = []
    for candidates in plan.donors:
        for position in candidates:
            cell = cells[position]
            if position in spare and cell not in chosen and can_overwrite(cell, cells):
                chosen.append(cell)
                break
        else:
            chosen.append(None)
    return chosen
