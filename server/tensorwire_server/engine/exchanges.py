"""Partial writes to a program's inputs, in place and yet undone if the run fails.

Copying the input instead would make a sparse update, or a step of a key-value cache, cost as much as the whole tensor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.lowering import lower
from tensorwire_server.engine.plans import Plan
from tensorwire_shared.binding import bind
from tensorwire_shared.calls import Call
from tensorwire_shared.specs import from_literal


class Exchange(NamedTuple):
    plan: Plan  # writes into its first operand, and gives the elements that were there
    undo: Callable[..., Any]  # takes the same arrays, with those elements for the second


def exchange_for(write: Plan) -> Exchange | None:
    """None unless the plan is a setitem or scatter_add that can write in place."""
    kernel, backend = write.kernel, write.backend
    if kernel is None or kernel.mutate is None or write.into is None:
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

    def exchange(x: Array, value: Any, *operands: Any) -> Array:
        target = x
        for fn, numbers in steps:
            target = fn(target, *numbers)
        old = read(target, *operands)
        old = old.copy() if backend.shares(old, x) else old
        mutate(x, value, *operands)
        return old

    brief = max(spec.nbytes for spec in (*outputs, *kernel.inputs[1:])) <= backend.quick_bytes
    plan = Plan(write.name, outputs, backend, fn=backend.launch(exchange), workspace=write.workspace, brief=brief)
    return Exchange(plan, backend.launch(restore.mutate))
