"""The ops of an eager batch that wait in open groups. By the time a group runs, the releases that followed its ops
have been seen, so it is known which results to store, and which operands' storage they may take.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorwire_server.compile.fusion import fuse
from tensorwire_server.compile.partition import SLACK_BYTES, Node, Partition
from tensorwire_server.compile.plans import Plan
from tensorwire_server.runtime.doubts import CERTAIN, Doubt, doubt_in, restore
from tensorwire_server.runtime.executor import Executor, Inherited
from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell
from tensorwire_shared.caches import Cache
from tensorwire_shared.instructions import Op
from tensorwire_shared.specs import Spec


class Promised(Cell):
    """Stands under the id of a waiting op's result. Its spec is one that no fast path has a plan for."""

    __slots__ = ("promised",)

    def __init__(self, spec: Spec) -> None:
        self.data, self.spec, self.promised = None, NOT_A_TENSOR, spec


_GONE = Cell(None, NOT_A_TENSOR)


def spec_in(cell: Cell) -> Spec:
    return cell.promised if type(cell) is Promised else cell.spec


@dataclass(eq=False, slots=True)
class _Value:
    """A name for the partition. An id will not do, since a client may use one again."""

    id: int | None  # None for a number
    cell: Cell
    readers: int = 0  # uses by ops that have not run
    replaces: "_Value | None" = None  # what it is if its op fails
    guard: Doubt = CERTAIN  # the checks whose failure would make it that


def _stand_in(cell: Cell) -> Cell:
    """A cell of its own for the same value, or the same failure."""
    return Cell(cell.data, cell.spec) if type(cell) is Cell else cell.share()


class Pending:
    def __init__(
        self,
        executor: Executor,
        cells: dict[int, Cell],
        plans: Cache[Any, Plan],
        fail: Callable[[Exception, int], Cell],
    ) -> None:
        """`fail` reports an op's error, and gives the cell that stands for its results."""
        self._executor, self._cells, self._plans, self._fail = executor, cells, plans, fail
        self._values: dict[Cell, _Value] = {}
        self._partition: Partition[_Value] | None = None  # None while no op waits
        self.guarded: set[int] = set()  # ids that are right only once their group has run, so no op may join it

    @property
    def is_empty(self) -> bool:
        return self._partition is None

    def take(self, op: Op, plan: Plan, operands: Sequence[Cell], doubt: Doubt) -> bool:
        """True if the op will run later. If not, every result that it needs is under its id by now."""
        if self._partition is None:
            if not plan.fusable or plan.only_follows:
                return False
            self._partition = Partition(self._run, self._is_dead)
        if not all(id in op.operands for id in op.replaces):
            self.finish()
            return False
        self._partition.slack = min(SLACK_BYTES, self._free(plan) // 16)
        inputs = tuple([self._read(operand, cell) for operand, cell in zip(op.operands, operands)])
        outputs = tuple([_Value(id, Promised(spec)) for id, spec in zip(op.outputs, plan.outputs)])
        if not self._partition.add(Node(plan, inputs, outputs)):
            self._done_reading(inputs)
            return False
        for value, old in zip(outputs[::-1], op.replaces[::-1]):
            value.replaces = inputs[op.operands.index(old)]
        if doubt:
            self._doubt(outputs, doubt)
        for id, value in zip(op.outputs, outputs):
            self._cells[id] = value.cell
            self._values[value.cell] = value
        return True

    def _doubt(self, results: Sequence[_Value], doubt: Doubt) -> None:
        for value in results:
            value.cell.doubt = doubt if value.replaces is None else doubt_in(value.replaces.cell)
            if value.replaces is not None and value.id is not None:
                value.guard = doubt
                self.guarded.add(value.id)

    def make_room(self, nbytes: int) -> None:
        if self._partition is not None:
            self._partition.make_room(nbytes)

    def finish(self) -> None:
        partition, self._partition = self._partition, None
        if partition is not None:
            partition.finish()
            self.guarded.clear()

    def _free(self, plan: Plan) -> int:
        return max(0, self._executor.tabs[plan.backend.place].account.room)

    def _for_now(self, plan: Plan) -> Plan:
        interim = plan.interim
        if interim is None or not plan.interim_runs:
            return plan
        plan.interim_runs -= 1
        return interim if interim.workspace + sum(spec.nbytes for spec in plan.outputs) <= self._free(plan) else plan

    def _read(self, operand: Any, cell: Cell) -> _Value:
        value = self._values.get(cell)
        if value is None:
            value = self._values[cell] = _Value(operand if type(operand) is int else None, cell)
        value.readers += 1
        return value

    def _done_reading(self, values: Sequence[_Value]) -> None:
        for value in values:
            value.readers -= 1
            if not value.readers:
                del self._values[value.cell]
                value.cell = _GONE  # the group's nodes outlive this moment, and must not keep the storage

    def _is_dead(self, value: _Value) -> bool:
        return value.id is None or self._cells.get(value.id) is not value.cell

    def _run(self, members: Sequence[Node[_Value]]) -> None:
        """If a group fails, its ops run one by one, so that each has its own error."""
        executor, outer = self._executor, self._executor.running
        reads: dict[_Value, int] = {}
        for member in members:
            for value in member.inputs:
                reads[value] = reads.get(value, 0) + 1
        made = [value for member in members for value in member.outputs]
        # A result that nobody has read is computed all the same, as it would be if the batch had ended sooner.
        wanted = {x for x in made if x not in reads or x.readers > reads[x] or not self._is_dead(x)}
        kept = {x: x.replaces for x in made if x.guard and x.replaces is not None}
        wanted.update(kept.values())
        executor.running = first = min(value.id for value in made if value.id is not None)
        results: dict[_Value, Cell] | None = None
        try:
            executor.check_cancelled()
            node = fuse(members, wanted, self._plans)
            for value in node.inputs:
                if type(value.cell) is Cell and value.id is not None:
                    raise Inherited(value.cell.data)
            spare = frozenset(n for n, x in enumerate(node.inputs) if x.readers == reads[x] and self._is_dead(x))
            if kept:
                spare = frozenset(n for n in spare if node.inputs[n] not in wanted)
            computed = dict(
                zip(node.outputs, executor.execute(self._for_now(node.plan), [x.cell for x in node.inputs], spare))
            )
            for value, old in kept.items():
                restore(value.guard, [(computed[value].data, computed.get(old, old.cell).data)])
            results, computed = computed, {}
        except Exception as error:
            if len(members) == 1:
                failed = self._fail(error, first)
                results = {x: _stand_in(failed if x.replaces is None else x.replaces.cell) for x in made}
        executor.running = outer
        if results is None:
            for member in members:
                self._run([member])
            return
        for value in made:
            self._settle(value, results.get(value))
        del results
        for member in members:
            self._done_reading(member.inputs)

    def _settle(self, value: _Value, cell: Cell | None) -> None:
        if cell is not None and (doubt := doubt_in(value.cell)):
            cell.doubt = doubt
        if cell is not None and value.id is not None and not self._is_dead(value):
            self._cells[value.id] = cell
        if cell is not None and value.readers:
            self._values[cell] = self._values.pop(value.cell)
            value.cell = cell
        elif not value.readers:
            del self._values[value.cell]
        value.replaces = None
