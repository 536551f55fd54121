"""From a bound program, which has no dead code, to the plans that run it: repeats merged, and neighbours fused."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from tensorwire_server.engine.fusion import Node, fuse
from tensorwire_server.engine.memory import Cell, number_cell
from tensorwire_server.engine.plans import Plan, Planner
from tensorwire_shared import wire
from tensorwire_shared.binding import Bound


def schedule(planner: Planner, bound: Bound) -> tuple[list[Node], dict[Hashable, Cell], list[Hashable]]:
    """The nodes in order, the cells of the program's literal numbers, and the results."""
    constants: dict[Hashable, Cell] = {}
    plans: dict[tuple[Any, ...], Plan] = {}
    computed: dict[tuple[Any, ...], tuple[int, ...]] = {}
    same_as: dict[int, int] = {}

    def name(operand: Any) -> Hashable:
        if isinstance(operand, int):
            return same_as.get(operand, operand)
        literal = wire.pack(operand)  # its encoding tells 1 from 1.0, and 0.0 from -0.0
        constants[literal] = number_cell(operand)
        return literal

    nodes = []
    for op in bound.ops:
        inputs, specs = tuple(map(name, op.inputs)), tuple(map(bound.spec, op.inputs))
        if planner.optimise:  # every op is pure, a random one included
            earlier = computed.setdefault((op.call.packed, inputs), op.outputs)
            if earlier is not op.outputs:
                same_as.update(zip(op.outputs, earlier))
                continue
        if (op.call.packed, specs) not in plans:
            plans[op.call.packed, specs] = planner.plan(op.call, specs)
        nodes.append(Node(plans[op.call.packed, specs], inputs, op.outputs))
    results = list(map(name, bound.results))
    return _fused(nodes, results), constants, results


def _fused(nodes: Sequence[Node], results: Sequence[Hashable]) -> list[Node]:
    uses = Counter(itertools.chain(results, *(node.inputs for node in nodes)))
    scheduled: list[Node] = []
    members: list[Node] = []
    made: set[Hashable] = set()
    cache: dict[Any, Plan] = {}

    def close() -> None:
        kind = members[0].plan.group if members else None
        if kind is None or len(members) < kind.least:
            scheduled.extend(members)
        else:
            inside = Counter(name for member in members for name in member.inputs)
            scheduled.append(fuse(members, {name for name in made if uses[name] > inside[name]}, cache))
        members.clear()
        made.clear()

    for node in nodes:
        kind = node.plan.group
        if members and kind != members[0].plan.group:
            if _can_go_first(node, members[0]) and made.isdisjoint(node.inputs):
                scheduled.append(node)
                continue
            close()
        members.append(node)
        made.update(node.outputs)
        if kind is None or len(members) == kind.most:
            close()
    close()
    return scheduled


def _can_go_first(node: Node, member: Node) -> bool:
    """Arithmetic on a learning rate, say, should not cut a chain in two."""
    trifling = node.plan.control is None and all(spec.size <= 1 for spec in node.plan.outputs)
    return node.plan.outputs[0].weak or (not member.plan.brief and (trifling or node.plan.quick))
