"""Runs a session's instructions in order, on its table of cells. docs/protocol.md lists them.

An op that fails leaves a `Failure` under each of its results' ids, and so does every op that reads one. An op
that replaces a value leaves the old value instead. doubts.py does the same for an op that a device finds
to have failed only later.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorwire_server.backends.checks import DeferredChecks
from tensorwire_server.compile.plans import Plan
from tensorwire_server.runtime import controls, exchanges
from tensorwire_server.runtime.doubts import Doubts
from tensorwire_server.runtime.executor import Executor, Inherited, can_overwrite
from tensorwire_server.runtime.lookahead import is_last_op, releases_after
from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell, Stored, number_cell
from tensorwire_server.runtime.pending import Pending, Promised, spec_in
from tensorwire_server.runtime.programs import run_program
from tensorwire_server.runtime.turns import OPS_PER_TURN
from tensorwire_shared import wire
from tensorwire_shared.caches import Cache
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import CancelledError, LimitError, NotFoundError, ProtocolError, brief
from tensorwire_shared.instructions import Failure, Op, decode_op
from tensorwire_shared.limits import KIB, MAX_TENSORS
from tensorwire_shared.specs import Spec

_MAX_PLANS = 4096
_LONG_BATCH = 64
_exchange_for = functools.lru_cache(1024)(exchanges.exchange_for)


@dataclass(slots=True)
class Outcome:
    """What a batch has to tell the client."""

    failures: list[Failure] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # (Failure, None) or (None, value), one for each query
    downloads: list[Cell] = field(default_factory=list)  # their data follows the header
    inline_bytes: int = 0
    last_ticket: int = -1


class Interpreter:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.cells: dict[int, Cell] = {}
        self.outcome = Outcome()
        self.plans: Cache[Any, Plan] = Cache(_MAX_PLANS)
        self._quick: Cache[tuple[Any, ...], tuple[Any, ...]] = Cache(_MAX_PLANS)
        self.pending = Pending(executor, self.cells, self.plans, self._failed)
        self.doubts = Doubts(executor, self.cells, self.pending.finish, self._failed)
        backends = executor.engine.planner.backends.values()
        self._defers = any(isinstance(backend.checks, DeferredChecks) for backend in backends)

    def run(self, instructions: Sequence[Any], settles: bool = False) -> Outcome:
        """With `settles`, the outcome has every failure, even if that means waiting for a device."""
        executor, cells = self.executor, self.cells
        quick: dict[Any, tuple[Any, ...]] = self._quick if executor.events is None and len(cells) < MAX_TENSORS else {}
        done, next_turn = 0, 0 if len(instructions) > _LONG_BATCH else OPS_PER_TURN
        try:
            for position, instruction in enumerate(instructions):
                if type(instruction) is int:
                    cells.pop(instruction, None)
                    continue
                # The hot path: a small op of one or two operands that has been seen before. Anything unusual,
                # errors included, falls through and is done again the careful way.
                try:
                    if len(instruction) == 4:
                        call, out, first, second = instruction
                        a = cells[first] if type(first) is int else number_cell(first)
                        b = cells[second] if type(second) is int else number_cell(second)
                        found = quick.get((call, a.spec, b.spec))
                    elif len(instruction) == 3 and type(instruction[0]) is bytes:
                        call, out, first = instruction
                        a, b = cells[first], None
                        found = quick.get((call, a.spec))
                    else:
                        found = None
                    if found is not None and type(out) is int and out > executor.cancelled:
                        fn, spec, nbytes, account, pool = found
                        if nbytes <= account.free and nbytes <= pool.free:
                            if done == next_turn:
                                next_turn += OPS_PER_TURN
                                executor.next_turn()
                            data = fn(a.data) if b is None else fn(a.data, b.data)
                            account.free -= nbytes
                            pool.free -= nbytes
                            cells[out] = Stored(data, spec, account, nbytes)
                            done += 1
                            continue
                except Exception:
                    pass
                a = b = data = None  # type: ignore[assignment]  # or they would keep released storage alive
                self._step(instructions, position)
        finally:
            self.pending.finish()
            executor.ops += done
            executor.give_up_turn()
        if self.doubts.open:
            (self.doubts.settle if settles else self.doubts.poll)()
        outcome, self.outcome = self.outcome, Outcome()
        return outcome

    def _step(self, instructions: Sequence[Any], position: int) -> None:
        op = decode_op(instructions[position])
        if op is None:
            controls.run(self, instructions[position])
            return
        executor = self.executor
        executor.running = op.outputs[0]
        try:
            executor.pace()
            self.check_room()
            if self.doubts.open:
                self.doubts.poll()
            if self.pending.guarded and any(type(id) is int and id in self.pending.guarded for id in op.operands):
                self.pending.finish()
            operands = [self.operand(operand) for operand in op.operands]
            specs = tuple([spec_in(cell) for cell in operands])
            if specs and specs[0] is NOT_A_TENSOR:
                self.pending.finish()
                operands = [self.operand(operand) for operand in op.operands]
                gone = releases_after(instructions, position).intersection(op.replaces) if op.replaces else ()
                replaced = [n for n, operand in enumerate(op.operands[1:]) if type(operand) is int and operand in gone]
                work = functools.partial(run_program, executor, op.call, operands, replaced)
                results = self.doubts.run(op, operands, work) if self._defers else work()
            else:
                plan = self.plan(op.call, specs)
                if len(plan.outputs) != len(op.outputs):
                    raise ProtocolError(f"{plan.name} has {len(plan.outputs)} results, not {len(op.outputs)}")
                defers = self._defers
                if defers and op.replaces and self._is_tight(plan):
                    self.doubts.settle()
                    operands, defers = [self.operand(operand) for operand in op.operands], False
                is_alone = self.pending.is_empty and is_last_op(instructions, position)
                if not is_alone and self.pending.take(op, plan, operands, self.doubts.among(operands)):
                    return
                if Promised in map(type, operands):
                    operands = [self.operand(operand) for operand in op.operands]
                released = releases_after(instructions, position) if plan.donors else ()
                spare = frozenset(n for n, operand in enumerate(op.operands) if operand in released)
                if defers:
                    results = self.doubts.run(
                        op, operands, functools.partial(self._undoably, op, plan, operands, spare)
                    )
                else:
                    results = executor.execute(plan, operands, spare)
            if len(results) != len(op.outputs):
                raise ProtocolError(f"the program has {len(results)} results, not {len(op.outputs)}")
            self.cells.update(zip(op.outputs, results))
        except Exception as error:
            self.fail(error, op.outputs)
            released = releases_after(instructions, position)
            for out, old in zip(op.outputs[::-1], op.replaces[::-1]):
                if old in self.cells:
                    self.cells[out] = self.cells.pop(old) if old in released else self.cells[old].share()

    def _is_tight(self, plan: Plan) -> bool:
        """Whether it is better to wait for a device than to hold both the old and the new value of a write."""
        account = self.executor.accounts[plan.backend.place]
        if 2 * sum(spec.nbytes for spec in plan.outputs) <= min(account.free, account.pool.free):
            return False
        return plan.fusable or (bool(plan.donors) and _exchange_for(plan) is None)

    def _undoably(
        self, op: Op, plan: Plan, operands: list[Cell], spare: frozenset[int], journal: exchanges.Journal
    ) -> list[Cell]:
        """Run an op in such a way that, if it is a write, the old value outlasts a check that is still to be made."""
        executor = self.executor
        positions = operands[2:]  # of an indexed write, which is the only op that overwrites an operand here
        may_check = isinstance(plan.backend.checks, DeferredChecks) and not all(cell.spec.weak for cell in positions)
        if not (op.replaces and spare and (may_check or self.doubts.among(operands))):
            return executor.execute(plan, operands, spare)
        if 0 in spare and can_overwrite(operands[0], operands) and (exchange := _exchange_for(plan)):
            exchanges.write(executor, exchange, operands, journal)
            return operands[:1]
        return executor.execute(plan, operands)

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

    def check_room(self, count: int = 1) -> None:
        if len(self.cells) + count > MAX_TENSORS:
            raise LimitError(f"a session may hold {MAX_TENSORS:,} tensors")

    def plan(self, packed: bytes, specs: tuple[Spec, ...]) -> Plan:
        key = (packed, *specs)
        plan = self.plans.get(key)
        if plan is None:
            if NOT_A_TENSOR in specs:
                raise NotFoundError("an operand's id is not a tensor's")
            plan = self.executor.engine.planner.plan(Call.from_wire(wire.unpack(packed)), specs)
            if plan.outputs[0].weak:
                raise ProtocolError(f"{plan.name}: at least one operand must be a tensor")
            if len(packed) + 8 * len(specs) <= 4 * KIB:
                self.plans.put(key, plan)
                if plan.quick:
                    spec, account = plan.outputs[0], self.executor.accounts[plan.backend.place]
                    self._quick.put(key, (plan.fn, spec, spec.nbytes, account, account.pool))
        return plan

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

    def _failed(self, error: Exception, origin: int | None) -> Cell:
        failure = self.failure(error, origin)
        if not isinstance(error, Inherited | CancelledError):
            self.outcome.failures.append(failure)
        return Cell(failure, NOT_A_TENSOR)
