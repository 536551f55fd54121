"""Runs a session's instructions in order, on its table of cells. docs/protocol.md lists them.

An op that fails leaves a `Failure` under each of its results' ids, and so does every op that reads one. An op
that replaces a value leaves the old value instead. doubts.py does the same for an op that a device finds
to have failed only later.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorwire_server.backends.checks import DeferredChecks
from tensorwire_server.compile.plans import Plan
from tensorwire_server.runtime import controls, exchanges
from tensorwire_server.runtime.accounts import Account, Pool, Tab
from tensorwire_server.runtime.executor import Executor, Inherited, can_overwrite
from tensorwire_server.runtime.lookahead import is_last_op, releases_after
from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell, Shared, Stored, number_cell
from tensorwire_server.runtime.pending import Promised, spec_in
from tensorwire_server.runtime.programs import run_program
from tensorwire_server.runtime.shelves import Shelf
from tensorwire_server.runtime.table import MAX_PLANS, Outcome, Table
from tensorwire_server.runtime.turns import OPS_PER_TURN
from tensorwire_shared import wire
from tensorwire_shared.caches import Cache
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import NotFoundError, ProtocolError, TensorwireError
from tensorwire_shared.instructions import Op, decode_op
from tensorwire_shared.limits import KIB, MIB
from tensorwire_shared.specs import Spec

_LONG_BATCH = 64
_UNCHECKED_BYTES = 4 * MIB  # of small results, between two looks at what freed storage is in their way
_exchange_for = functools.lru_cache(1024)(exchanges.exchange_for)
_Quick = tuple[Callable[..., Any], Spec, int, Tab, Account, Pool]


class Interpreter(Table):
    def __init__(self, executor: Executor, shelf: Shelf) -> None:
        super().__init__(executor, shelf)
        self._quick: Cache[tuple[Any, ...], _Quick] = Cache(MAX_PLANS)
        self._views: Cache[tuple[Any, ...], Plan] = Cache(MAX_PLANS)
        self._until_turn = OPS_PER_TURN
        self._unchecked = _UNCHECKED_BYTES
        backends = executor.planner.backends.values()
        self._defers = any(isinstance(backend.checks, DeferredChecks) for backend in backends)

    def run(self, instructions: Sequence[Any], settles: bool = False) -> Outcome:
        """With `settles`, the outcome has every failure, even if that means waiting for a device."""
        position = 0
        self._until_turn = 0 if len(instructions) > _LONG_BATCH else OPS_PER_TURN
        try:
            while (position := self._run_quick(instructions, position)) < len(instructions):
                if not self._run_alone(instructions[position]):
                    self._step(instructions, position)
                position += 1
        finally:
            self.pending.finish()
            self.executor.give_up_turn()
        if self.doubts.open:
            (self.doubts.settle if settles else self.doubts.poll)()
        outcome, self.outcome = self.outcome, Outcome()
        return outcome

    def _run_quick(self, instructions: Sequence[Any], start: int) -> int:
        """Run releases, and the views and small ops of one or two operands that have been seen before.

        Gives the position of the first other kind.
        """
        executor, cells, done, unchecked = self.executor, self.cells, 0, self._unchecked
        is_open = executor.events is None and (len(cells) < self.always_fit or self.has_room())
        quick: dict[Any, _Quick] = self._quick if is_open else {}
        views: dict[Any, Plan] = self._views if is_open else {}
        for position in range(start, len(instructions)):
            instruction = instructions[position]
            if type(instruction) is int:
                cells.pop(instruction, None)
                continue
            try:
                if len(instruction) == 4:
                    call, out, first, second = instruction
                    a = cells[first] if type(first) is int else number_cell(first)
                    b = cells[second] if type(second) is int else number_cell(second)
                    fn, spec, nbytes, tab, account, pool = quick[call, a.spec, b.spec]
                elif len(instruction) == 3 and type(instruction[0]) is bytes:
                    call, out, first = instruction
                    a, b = cells[first], None
                    if (found := quick.get((call, a.spec))) is None:
                        plan = views[call, a.spec]
                        if done == self._until_turn or not self._view(plan, a, out):
                            break
                        done += 1
                        continue
                    fn, spec, nbytes, tab, account, pool = found
                else:
                    break
            except (KeyError, TypeError, TensorwireError):  # it is new or malformed, and `_step` tells which
                break
            if type(out) is not int or out <= executor.cancelled or nbytes > account.free or nbytes > pool.free:
                break
            if done == self._until_turn:
                self._until_turn += OPS_PER_TURN
                executor.next_turn()
            if (unchecked := unchecked - nbytes) < 0:
                unchecked = _UNCHECKED_BYTES
                executor.clear_way(account, unchecked)
            try:
                data = fn(a.data) if b is None else fn(a.data, b.data)
            except Exception as error:
                self.fail(executor.translate(error, Call.from_wire(wire.unpack(call)).name), (out,))
            else:
                tab.held += nbytes
                account.free -= nbytes
                pool.free -= nbytes
                cells[out] = Stored(data, spec, tab, nbytes)
            done += 1
        else:
            position = len(instructions)
        executor.ops += done
        self._unchecked = unchecked
        self._until_turn -= done
        return position

    def _view(self, plan: Plan, cell: Cell, out: Any) -> bool:
        """Whether it could be taken with no copy."""
        data = cell.data
        if type(out) is not int or out <= self.executor.cancelled or not plan.view(data):  # type: ignore[misc]
            return False
        if not plan.backend.shares(view := plan.fn(data), data):
            return False
        self.cells[out] = Shared(view, plan.outputs[0], cell)
        return True

    def _run_alone(self, instruction: Any) -> bool:
        """Whether it was a known op of any size that joins no group and overwrites nothing, such as a product."""
        cells, executor = self.cells, self.executor
        if self._defers or not self.pending.is_empty or len(cells) >= self.always_fit:
            return False
        try:
            if type(instruction[0]) is not bytes:
                return False
            call, out, *ids = instruction
            operands = [cells[id] for id in ids if type(id) is int]
            plan = self.plans[(call, *[cell.spec for cell in operands])]
        except (LookupError, TypeError, ValueError):  # it is new or malformed, and `_step` tells which
            return False
        if type(out) is not int or len(operands) != len(ids) or plan.fusable or plan.donors or not plan.plain:
            return False
        executor.running = out
        try:
            executor.pace()
            (cells[out],) = executor.execute(plan, operands)
        except Exception as error:
            self.fail(error, (out,))
        return True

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
                released = releases_after(instructions, position)
                last_reads = {
                    n: operand in op.replaces
                    for n, operand in enumerate(op.operands[1:])
                    if type(operand) is int and operand in released
                }
                work = functools.partial(run_program, executor, op.call, operands, last_reads)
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
                released = releases_after(instructions, position) if plan.donors else set()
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
            if isinstance(error, Inherited):
                self.note_skipped(op, error.failure)
            released = releases_after(instructions, position)
            for out, old in zip(op.outputs[::-1], op.replaces[::-1]):
                if old in self.cells:
                    self.cells[out] = self.cells.pop(old) if old in released else self.cells[old].share()

    def _is_tight(self, plan: Plan) -> bool:
        """Whether it is better to wait for a device than to hold both the old and the new value of a write."""
        if 2 * sum(spec.nbytes for spec in plan.outputs) <= self.executor.tabs[plan.backend.place].account.room:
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

    def plan(self, packed: bytes, specs: tuple[Spec, ...]) -> Plan:
        key = (packed, *specs)
        plan = self.plans.get(key)
        if plan is None:
            if NOT_A_TENSOR in specs:
                raise NotFoundError("an operand's id is not a tensor's")
            plan = self.executor.planner.plan(Call.from_wire(wire.unpack(packed)), specs)
            if plan.outputs[0].weak:
                raise ProtocolError(f"{plan.name}: at least one operand must be a tensor")
            if len(packed) + 8 * len(specs) <= 4 * KIB:
                self.plans.put(key, plan)
                if plan.quick:
                    spec, tab = plan.outputs[0], self.executor.tabs[plan.backend.place]
                    self._quick.put(key, (plan.fn, spec, spec.nbytes, tab, tab.account, tab.pool))
                elif plan.view is not None and plan.backend.quick_bytes > 0 and not self._defers:
                    self._views.put(key, plan)
        return plan
