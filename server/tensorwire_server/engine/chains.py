"""Fusion in an eager batch. Looking ahead shows which results are released before anything else can read them."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from tensorwire_server.backends.base import GroupKind
from tensorwire_server.engine.fusion import Node, fuse
from tensorwire_server.engine.instructions import parse_op
from tensorwire_server.engine.memory import Cell
from tensorwire_shared.specs import Spec

if TYPE_CHECKING:
    from tensorwire_server.engine.interpreter import Interpreter


class Chain:
    """The ops of one kind from `start` on, with the releases among and after them, up to `end`."""

    def __init__(self, interpreter: "Interpreter", instructions: Sequence[Any], start: int, kind: GroupKind) -> None:
        self._interpreter, self._kind = interpreter, kind
        self._members: list[Node] = []
        self._released: set[int] = set()
        self._made: dict[Hashable, Spec] = {}
        self._given: dict[Hashable, Cell] = {}
        self.end = start
        for position in range(start, len(instructions)):
            if type(instructions[position]) is int:
                self._released.add(instructions[position])
            elif len(self._members) == kind.most or not self._take(instructions[position], position):
                break
            self.end = position + 1

    def _take(self, instruction: Any, position: int) -> bool:
        """Whatever is wrong with an op is left for the ordinary path to report."""
        op, interpreter = parse_op(instruction), self._interpreter
        if op is None or any(
            out in interpreter.cells or out in self._made or out in self._released for out in op.outputs
        ):
            return False
        try:
            names = tuple(x if type(x) is int else (position, n) for n, x in enumerate(op.operands))
            given: dict[Hashable, Cell] = {
                name: interpreter.operand(x) for name, x in zip(names, op.operands) if name not in self._made
            }
            plan = interpreter.plan(op.call, tuple([given[n].spec if n in given else self._made[n] for n in names]))
            if len(plan.outputs) != len(op.outputs) or not self._released.isdisjoint(names):
                return False
            if plan.group == self._kind:
                self._members.append(Node(plan, names, op.outputs))
                self._made.update(zip(op.outputs, plan.outputs))
                self._given.update(given)
                return True
            if plan.quick and not op.replaces and self._made.keys().isdisjoint(names):
                # A small op that needs nothing from the chain goes first, rather than cut it in two.
                (interpreter.cells[op.outputs[0]],) = interpreter.executor.execute(plan, [given[n] for n in names])
                return True
        except Exception:
            pass
        return False

    def run(self) -> bool:
        """False if the ops should run one by one instead. They then fail one by one too, each with its own error."""
        if len(self._members) < self._kind.least:
            return False
        interpreter, read = self._interpreter, {name for member in self._members for name in member.inputs}
        wanted = {out for out in self._made if out not in self._released or out not in read}
        try:
            node = fuse(self._members, wanted, interpreter.plans)
            spare = frozenset(n for n, name in enumerate(node.inputs) if name in self._released)
            results = interpreter.executor.execute(node.plan, [self._given[name] for name in node.inputs], spare)
        except Exception:
            return False
        interpreter.cells.update(zip(node.outputs, results))  # type: ignore[arg-type]
        for id in self._released:
            interpreter.cells.pop(id, None)
        return True
