"""Results that are summed over the examples, as the gradient of a weight that they share is.

Summing inside the last product, or the last scatter, spares a copy of the weight for each example.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.scope import no_grad
from tensorwire.tracing.batching.indexing import permuted, written_value
from tensorwire.tracing.batching.table import Batch, reshaped, run_batched, specs_in, stacked
from tensorwire_shared.blocks import Block, Instruction, prune
from tensorwire_shared.ops.indexing import picked_axes, selected
from tensorwire_shared.specs import Size, Spec

_MAX_STEPS = 200  # followed back from the results
_Later: TypeAlias = Callable[[], Tensor]


def run_with_sums(block: Block, operands: Sequence[Any], size: Size, summed: Sequence[bool]) -> list[Tensor]:
    """Each result stacked or, where `summed` says so, added up."""
    sums = _Sums(block, size)
    results = [sums.total(var) if is_sum else sums.each(var) for var, is_sum in zip(block.results, summed)]
    needed = Block(block.params, prune(block.ops, sums.values)[0], list(sums.values))
    sums.values.update(zip(needed.results, run_batched(needed, operands, size, sums.specs)))
    with no_grad():
        return [result() for result in results]


class _Sums:
    """Its methods note which values they need, and give a function to call once those are there."""

    def __init__(self, block: Block, size: Size) -> None:
        self.specs, self.size, self.steps = specs_in(block), size, 0
        self.makers = {op.outputs[0]: op for op in block.ops if len(op.uses) == len(op.inputs) and not op.outputs[1:]}
        self.values: dict[int, Any] = {}

    def each(self, var: int) -> _Later:
        self.values[var] = None
        return lambda: stacked(self.values[var], self.size)

    def total(self, var: int) -> _Later:
        self.steps += 1
        op = self.makers.get(var) if self.steps <= _MAX_STEPS else None
        ins = [self.specs[x] for x in op.uses] if op else []
        if op is not None and _is_linear(op.name, ins):
            parts = list(map(self.total, op.uses))
            return lambda: apply(op.name, *(part() for part in parts), **op.call.attrs)
        if op is not None and op.name == "matmul" and ins[0].ndim == ins[1].ndim == 2:
            left, right = map(self.each, op.uses)
            (rows, inner), columns = ins[0].shape, ins[1].shape[1]
            wide, tall = (rows, self.size * inner), (self.size * inner, columns)
            return lambda: reshaped(permuted(left(), (1, 0, 2)), wide) @ reshaped(right(), tall)
        if op is not None and op.name == "embedding_backward":
            ids, g = map(self.each, op.uses)
            return lambda: apply(op.name, ids(), g(), **op.call.attrs)
        if op is not None and op.name == "scatter_add" and len(ins) > 2 and not (ins[1].weak or ins[2].weak):
            return self._scattered(op)
        if op is not None and op.name == "zeros":
            return lambda: apply(op.name, **op.call.attrs)
        each = self.each(var)
        return lambda: apply("sum", each(), axis=(0,), dtype=self.specs[var].dtype)

    def _scattered(self, op: Instruction) -> _Later:
        base, ins, index = self.total(op.uses[0]), [self.specs[x] for x in op.uses], op.call.attrs["index"]
        self.values.update(dict.fromkeys(op.uses[1:]))
        rank, picked = len(selected(ins[0].shape, index, ins[2:])), picked_axes(ins[0].shape, index, ins[2:])[0]

        def scatter() -> Tensor:
            b = Batch(op, [None, *(self.values[x] for x in op.uses[1:])], ins, ins[:1], self.size)
            keys = [b.stacked(2, len(picked)), *(b.aligned(n, len(picked)) for n in range(3, len(ins)))]
            order = (*range(1, picked.start + 1), 0, *range(picked.start + 1, rank + 1))
            return b.again(base(), permuted(written_value(b, rank), order), *keys)[0]

        return scatter


def _is_linear(name: str, ins: Sequence[Spec]) -> bool:
    if name == "add":
        return ins[0] is ins[1] and not ins[0].weak
    return name in ("getitem", "reshape", "permute_dims") and len(ins) == 1
