"""From a bound program, which has no dead code, to the plans that run it: repeats merged, and neighbours fused."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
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
    cache: dict[Any, Plan] = {}
    for members in _runs(itertools.chain.from_iterable(_runs(nodes))):  # again, to join those that went first
        kind = members[0].plan.group
        if kind is None or len(members) < kind.least:
            scheduled += members
        else:
            inside = Counter(name for member in members for name in member.inputs)
            wanted = {name for member in members for name in member.outputs if uses[name] > inside[name]}
            scheduled.append(fuse(members, wanted, cache))
    return scheduled


def _runs(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    """Neighbours of one kind."""
    members: list[Node] = []
    made: set[Hashable] = set()
    for node in nodes:
        kind = node.plan.group
        if members and kind != members[0].plan.group:
            if _can_go_first(node.plan, members[0].plan) and made.isdisjoint(node.inputs):
                yield [node]
                continue
            yield members
            members, made = [], set()
        members.append(node)
        made.update(node.outputs)
        if kind is None or len(members) == kind.most:
            yield members
            members, made = [], set()
    if members:
        yield members


def _can_go_first(plan: Plan, member: Plan) -> bool:
    """A view, or arithmetic on a learning rate, should not cut a chain in two."""
    trifling = plan.control is None and all(spec.size <= 1 for spec in plan.outputs)
    is_view = plan.brief and plan.view is not None
    return plan.outputs[0].weak or is_view or (not member.brief and (trifling or plan.quick))
