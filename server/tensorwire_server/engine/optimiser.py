"""From a bound program, which has no dead code, to the plans that run it."""

import itertools
from dataclasses import dataclass
from typing import Any

from tensorwire_server.engine.memory import Cell, number_cell
from tensorwire_server.engine.plans import Plan, Planner
from tensorwire_shared import wire
from tensorwire_shared.binding import Bound


@dataclass(frozen=True, slots=True)
class Node:
    plan: Plan
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    weight: int = 1  # how many ops it stands for


def schedule(planner: Planner, bound: Bound) -> tuple[list[Node], dict[int, Cell], list[int]]:
    """The nodes in order, the variables that hold the program's literal numbers, and the results."""
    fresh = itertools.count(min([0, *bound.specs]) - 1, -1)
    constants: dict[int, Cell] = {}
    literals: dict[bytes, int] = {}  # by their encoding, which tells 1 from 1.0 and 0.0 from -0.0
    plans: dict[tuple[Any, ...], Plan] = {}

    def variable(operand: Any) -> int:
        if isinstance(operand, int):
            return operand
        key = wire.pack(operand)
        if key not in literals:
            literals[key] = next(fresh)
            constants[literals[key]] = number_cell(operand)
        return literals[key]

    nodes = []
    for op in bound.ops:
        inputs, specs = tuple(map(variable, op.inputs)), tuple(map(bound.spec, op.inputs))
        if (op.call.packed, specs) not in plans:
            plans[op.call.packed, specs] = planner.plan(op.call, specs)
        nodes.append(Node(plans[op.call.packed, specs], inputs, op.outputs))
    return nodes, constants, list(map(variable, bound.results))
