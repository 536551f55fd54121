"""Batching rules for branches and loops.

Where the examples disagree, all take every step and each keeps its own results. That is only for blocks in which a
step that should not have been taken can do no harm.
"""

from collections.abc import Sequence
from typing import Any

from tensorwire.static.control_flow import emit_blocks
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.ops import moved
from tensorwire.tracing.batching.arrays import draws_apart
from tensorwire.tracing.batching.table import (
    EXAMPLE,
    Batch,
    Stacked,
    reshaped,
    rule,
    run_batched,
    specs_in,
    stacked,
    varies,
)
from tensorwire.tracing.looping import block_of, loop_while, spec_of_operand
from tensorwire_shared.blocks import Block, Instruction
from tensorwire_shared.specs import Spec

_NEVER_FAILING = frozenset(
    """
    zeros ones full arange linspace eye assign reshape reshape_like permute_dims broadcast_to broadcast_like sum_like
    concat stack roll tile repeat pad tril triu diagonal real imag sum prod max min mean var std vector_norm all any
    count_nonzero argmax argmin cumulative_sum cumulative_prod sort argsort searchsorted matmul einsum linear softmax
    log_softmax layer_norm special
    """.split()  # noqa: SIM905
)


def _may_fail(op: Instruction, specs: dict[int, Spec]) -> bool:
    if op.name in ("getitem", "setitem", "scatter_add"):
        return any(isinstance(x, int) for x in op.inputs[1 if op.name == "getitem" else 2 :])
    if op.name in ("pow", "increment"):
        return specs[op.outputs[0]].kind in "iu"
    return not op.call.op.elementwise and op.name not in _NEVER_FAILING


def _is_harmless(b: Batch, blocks: Sequence[Block]) -> bool:
    """A draw counts as harm: a backward pass that loops must see the same numbers as the forward one."""
    specs = list(map(specs_in, blocks))
    return not draws_apart(b) and not any(_may_fail(op, s) for block, s in zip(blocks, specs) for op in block.ops)


def _passed(operands: Sequence[Any]) -> list[Any]:
    return [x.value if type(x) is Stacked else x for x in operands if x is not EXAMPLE]


def _received(operands: Sequence[Any], params: Sequence[Tensor]) -> list[Any]:
    """Undo `_passed`, inside a block."""
    remaining = iter(params)
    return [x if x is EXAMPLE else Stacked(next(remaining)) if varies(x) else next(remaining) for x in operands]


def _chosen(b: Batch, flags: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return apply("where", reshaped(moved(flags, first.place), (b.size, *(1,) * (first.ndim - 1))), first, second)


@rule("cond")
def _cond(b: Batch) -> list[Tensor] | None:
    captures, branches = b.operands[1:], b.attrs["branches"]

    def results(block: Block, operands: Sequence[Any]) -> list[Tensor]:
        return [stacked(x, b.size) for x in run_batched(block, operands, b.size)]

    def traced(block: Block) -> Block:
        specs = list(map(spec_of_operand, _passed(captures)))
        near = next((x for x in b.all_given() if isinstance(x, Tensor)), None)
        return block_of(lambda *params: results(block, _received(captures, params)), specs, near)

    if not b.varies(0):
        return emit_blocks("cond", b.operands[:1], _passed(captures), branches=tuple(map(traced, branches)))
    if not _is_harmless(b, branches):
        return None
    return [_chosen(b, b.given(0), *pair) for pair in zip(*(results(block, captures) for block in branches))]


def _varying_results(block: Block, flags: Sequence[bool]) -> list[bool]:
    found = {var for var, flag in zip(block.params, flags) if flag}
    for op in block.ops:
        if not found.isdisjoint(op.uses):
            found.update(op.outputs)
    return [var in found for var in block.results]


@rule("while_loop")
def _while_loop(b: Batch) -> list[Tensor] | None:
    cond, body, count = b.attrs["cond"], b.attrs["body"], len(b.outs)
    flags = [False, *map(varies, b.operands)]
    while (wider := [any(pair) for pair in zip(flags[1:], _varying_results(body, flags))]) != flags[1 : count + 1]:
        flags[1 : count + 1] = wider
    (disagree,) = _varying_results(cond, flags)
    if disagree and not _is_harmless(b, [cond, body]):
        return None
    operands = [
        Stacked(b.stacked(n)) if n < count and (disagree or flags[n + 1]) else x for n, x in enumerate(b.operands)
    ]

    def run(block: Block, iteration: Tensor, params: Sequence[Tensor]) -> list[Any]:
        return run_batched(block, [iteration, *_received(operands, params)], b.size)

    def goes_on(iteration: Tensor, *params: Tensor) -> Tensor:
        (truth,) = run(cond, iteration, params)
        return apply("any", truth.value) if disagree else truth

    def step(iteration: Tensor, *params: Tensor) -> list[Tensor]:
        new = [stacked(x, b.size) if varies(old) else x for x, old in zip(run(body, iteration, params), operands)]
        if not disagree:
            return new
        (active,) = run(cond, iteration, params)  # for ever false once it is, since it cannot read the iteration
        return [_chosen(b, active.value, x, old) for x, old in zip(new, params)]

    results = loop_while(goes_on, step, _passed(operands[:count]), _passed(operands[count:]))
    return [stacked(x, b.size) for x in _received(operands[:count], results)]
