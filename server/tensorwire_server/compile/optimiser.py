"""From a bound program, which has no dead code, to the plans that run it: repeats merged, and groups fused."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from tensorwire_server.compile.fusion import fuse
from tensorwire_server.compile.partition import Node, Partition
from tensorwire_server.compile.plans import MAX_QUICK_RUN, Plan, Planner
from tensorwire_shared import wire
from tensorwire_shared.binding import Bound
from tensorwire_shared.caches import Cache


def schedule(planner: Planner, bound: Bound) -> tuple[list[Node[Hashable]], dict[Hashable, Any], list[Hashable]]:
    """The nodes in order, the program's literal numbers, and the results."""
    constants: dict[Hashable, Any] = {}
    plans: dict[tuple[Any, ...], Plan] = {}
    computed: dict[tuple[Any, ...], tuple[int, ...]] = {}
    same_as: dict[int, int] = {}

    def name(operand: Any) -> Hashable:
        if isinstance(operand, int):
            return same_as.get(operand, operand)
        literal = wire.pack(operand)  # its encoding tells 1 from 1.0, and 0.0 from -0.0
        constants[literal] = operand
        return literal

    nodes: list[Node[Hashable]] = []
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
    return _fused(nodes, results) if planner.optimise else nodes, constants, results


def _fused(nodes: Sequence[Node[Hashable]], results: Sequence[Hashable]) -> list[Node[Hashable]]:
    uses = Counter(itertools.chain(results, *(node.inputs for node in nodes)))
    cache: Cache[Any, Plan] = Cache(len(nodes))

    def as_one(members: Sequence[Node[Hashable]]) -> Node[Hashable]:
        inside = Counter(name for member in members for name in member.inputs)
        return fuse(
            members, {name for member in members for name in member.outputs if uses[name] > inside[name]}, cache
        )

    ordered, to_come = list[Node[Hashable]](), uses.copy()
    partition = Partition[Hashable](lambda members: ordered.append(as_one(members)), lambda name: not to_come[name])
    for node in nodes:
        if not partition.add(node):
            ordered.append(node)
        to_come.subtract(node.inputs)
    partition.finish()
    runs = _quick_runs(itertools.chain.from_iterable(_quick_runs(ordered)))  # again, to join those that went first
    return [as_one(run) if len(run) > 1 else run[0] for run in runs]


def _quick_runs(nodes: Iterable[Node[Hashable]]) -> Iterator[list[Node[Hashable]]]:
    """Neighbouring small ops, which can run with no bookkeeping between them, and every other op by itself."""
    run: list[Node[Hashable]] = []
    made: set[Hashable] = set()
    for node in nodes:
        plan = node.plan
        joins = plan.quick and not plan.donors
        # A view, or arithmetic on bare numbers, should not cut a run in two.
        goes_first = (plan.outputs[0].weak or (plan.brief and plan.view is not None)) and made.isdisjoint(node.inputs)
        if run and not goes_first and not (joins and plan.backend is run[0].plan.backend and len(run) < MAX_QUICK_RUN):
            yield run
            run, made = [], set()
        if joins:
            run.append(node)
            made.update(node.outputs)
        else:
            yield [node]
    if run:
        yield run
