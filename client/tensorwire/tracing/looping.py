"""Issuing a block's ops again, and building loops of them. Nothing here goes on the tape."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorwire.static.control_flow import emit_blocks
from tensorwire.static.region import Region, current_region, values_of
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.ops import create, destination, issue
from tensorwire.tensor.scope import entering, no_grad
from tensorwire.tracing.closure import INFERENCES
from tensorwire_shared.attributes import OPERAND
from tensorwire_shared.blocks import Block, Instruction
from tensorwire_shared.formulas import Formula
from tensorwire_shared.ops.elementwise import UFUNCS
from tensorwire_shared.places import Layout
from tensorwire_shared.specs import WEAK, Size, Spec, from_literal

# From a position, the carried values, the rows at that position and the captures, to new carried values and rows.
Step: TypeAlias = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def spec_of_operand(x: Any) -> Spec:
    return x._value.spec if isinstance(x, Tensor) else WEAK[int if type(x) is Formula else type(x)]


def interpret(
    block: Block, operands: Sequence[Any], run: Callable[[Instruction, list[Any]], Sequence[Any]]
) -> list[Any]:
    """Call `run` for each op. A value is dropped after its last use, so that the server can fuse ops and free it."""
    region, values = current_region(), dict(zip(block.params, operands))
    last_use = {var: op for op in block.ops for var in op.uses if var not in block.results}
    with no_grad(), entering(region):
        for op in block.ops:
            inputs = [values[x] if isinstance(x, int) else _number(x) for x in op.inputs]
            for var in op.uses:
                if last_use.get(var) is op:
                    values.pop(var, None)
            if region is not None and region.floating and op.place is not None:
                with entering(region, op.place):
                    values.update(zip(op.outputs, run(op, inputs)))
            else:
                values.update(zip(op.outputs, run(op, inputs)))
    return [values[var] for var in block.results]


def _number(literal: tuple[Any, ...]) -> Any:
    return literal[0] if type(literal[0]) is Formula else from_literal(literal)


def reissue(op: Instruction, inputs: Sequence[Any]) -> Sequence[Any]:
    call = op.call
    if call.op.elementwise and all(spec_of_operand(x).weak for x in inputs):
        if current_region() is None:
            return [UFUNCS[op.name](*inputs).item()]
        return dispatch(op.name, inputs, call.attrs, keep_weak=True)
    if len(op.outputs) == 1:
        return [apply(op.name, *inputs, **call.attrs)]
    return dispatch(op.name, inputs, call.attrs)


def block_of(fn: Callable[..., Sequence[Tensor]], specs: Sequence[Spec], near: Tensor | None) -> Block:
    """Trace a function that uses no tensor but its arguments."""
    region = Region(session=destination(None, near)[0])
    region.inferences = INFERENCES
    params = list(map(region.parameter, specs))
    with entering(region), no_grad():
        return region.block(values_of(params), values_of(list(map(region.local, fn(*params)))))


def loop_while(
    test: Callable[..., Tensor],
    step: Callable[..., Sequence[Tensor]],
    carried: Sequence[Tensor],
    captures: Sequence[Any],
) -> list[Tensor]:
    """One `while_loop` op. Both functions take the iteration, the carried values and the captures."""
    specs = [WEAK[int], *map(spec_of_operand, (*carried, *captures))]
    cond, body = block_of(lambda *params: [test(*params)], specs, carried[0]), block_of(step, specs, carried[0])
    with no_grad():
        return emit_blocks("while_loop", carried, captures, cond=cond, body=body)


def loop_over(
    step: Step,
    length: Size,
    carried: Sequence[Tensor],
    sequences: Sequence[Tensor],
    captures: Sequence[Any],
    rows: Sequence[Spec],
    reverse: bool = False,
) -> list[Tensor]:
    """The last carried values, and then the step's further results, which have the specs `rows`, stacked."""
    near = next((x for x in (*carried, *sequences, *captures) if isinstance(x, Tensor)), None)
    stacks = [create("zeros", spec.place, near=near, shape=(length, *spec.shape), dtype=spec.dtype) for spec in rows]
    count, state = len(carried), len(carried) + len(stacks)

    def body(iteration: Tensor, *params: Tensor) -> list[Tensor]:
        position = dispatch("subtract", [length - 1, iteration], {}, keep_weak=True)[0] if reverse else iteration
        given = [apply("getitem", x, position, index=(OPERAND,)) for x in params[state : state + len(sequences)]]
        results = step(position, params[:count], given, params[state + len(sequences) :])
        filled = zip(params[count:state], results[count:])
        return [*results[:count], *(apply("setitem", stack, row, position, index=(OPERAND,)) for stack, row in filled)]

    def goes_on(iteration: Tensor, *params: Tensor) -> Tensor:
        return dispatch("less", [iteration, length], {}, keep_weak=True)[0]

    return loop_while(goes_on, body, [*carried, *stacks], [*sequences, *captures]) if state else []


def tagged(x: Tensor, layout: Layout) -> Tensor:
    return x if x.layout is layout else issue("set_layout", [x], {"layout": layout.value})[0]
