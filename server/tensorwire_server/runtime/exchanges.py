"""Partial writes, in place and yet undone if a program's run fails, or a check that a device makes later.

Copying the input instead would make a sparse update, or a step of a key-value cache, cost as much as the whole tensor.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.checks import DeferredChecks, Flag, unheeded
from tensorwire_server.backends.reference.lowering import lower
from tensorwire_server.compile.plans import Plan
from tensorwire_server.runtime.executor import Executor
from tensorwire_server.runtime.memory import Cell
from tensorwire_shared.binding import bind
from tensorwire_shared.calls import Call
from tensorwire_shared.specs import from_literal


class Exchange(NamedTuple):
    plan: Plan  # writes into its first operand, and gives the elements that were there
    undo: Callable[..., Any]  # takes the same arrays, with those elements for the second
    read: Callable[..., Any]  # takes the array and the positions, and gives a copy of those elements


Journal = list[tuple[Exchange, list[Cell]]]  # with the cells that `undo` takes


def write(executor: Executor, exchange: Exchange, cells: list[Cell], journal: Journal) -> None:
    """The positions are shared, so that no later op overwrites them."""
    old = executor.execute(exchange.plan, cells)
    journal.append((exchange, [cells[0], *old, *[cell.share() for cell in cells[2:]]]))


def undo(journal: Journal) -> None:
    with unheeded():
        while journal:
            exchange, cells = journal.pop()
            exchange.undo(*[cell.data for cell in cells])


def undo_if(flags: Sequence[Flag], journal: Journal) -> None:
    """Write each part again: as it was if one of the checks fails, and as it is if none does."""
    with unheeded():
        for exchange, cells in reversed(journal):
            x, old, *positions = (cell.data for cell in cells)
            elements = exchange.read(x, *positions)
            flags[0].checks.restore(flags, [(elements, old)])
            exchange.undo(x, elements, *positions)


def exchange_for(plan: Plan) -> Exchange | None:
    """None unless the plan is a setitem or scatter_add that can write in place."""
    kernel, backend = plan.kernel, plan.backend
    if kernel is None or kernel.mutate is None or plan.into is None:
        return None
    (whole, _, *positions), index, view = kernel.inputs, kernel.call.attrs["index"], kernel.call.attrs.get("view")
    steps, viewed, mutate = [], whole, kernel.mutate
    if view is not None:
        bound = bind(view, [whole], whole.place)
        for op in bound.ops:
            viewed = bound.specs[op.outputs[0]]
            step = lower(backend, op.call, tuple(map(bound.spec, op.inputs)), (viewed,))
            steps.append((step.fn, [from_literal(literal) for literal in op.inputs[1:]]))
    getitem = Call("getitem", {"index": index})
    outputs = getitem.infer([viewed, *positions])
    read = lower(backend, getitem, (viewed, *positions), outputs).fn
    restore = lower(backend, Call("setitem", {"index": index, "view": view}), (whole, *outputs, *positions), (whole,))
    if 2 * outputs[0].nbytes > whole.nbytes or restore.mutate is None:
        return None

    def part(x: Array, *operands: Any) -> Array:
        target = x
        for fn, numbers in steps:
            target = fn(target, *numbers)
        elements = read(target, *operands)
        return elements.copy() if backend.shares(elements, x) else elements

    # The write checks the same positions again, under its own name.
    reading = unheeded if isinstance(backend.checks, DeferredChecks) else contextlib.nullcontext

    def exchange(x: Array, value: Any, *operands: Any) -> Array:
        with reading():
            old = part(x, *operands)
        mutate(x, value, *operands)
        return old

    brief = max(spec.nbytes for spec in (*outputs, *kernel.inputs[1:])) <= backend.quick_bytes
    in_place = Plan(plan.name, outputs, backend, fn=backend.launch(exchange), workspace=plan.workspace, brief=brief)
    return Exchange(in_place, backend.launch(restore.mutate), backend.launch(part))
