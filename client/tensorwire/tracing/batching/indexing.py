"""Batching rules for reading and writing by index."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorwire.functions.indexing import WHOLE
from tensorwire.functions.logic import refuse_if
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.ops import create
from tensorwire.tensor.steps import Step, block_of
from tensorwire.tracing.batching.table import Batch, reshaped, rule, specs_in
from tensorwire_shared.attributes import OPERAND
from tensorwire_shared.blocks import Block
from tensorwire_shared.ops.indexing import Index, picked_axes, selected
from tensorwire_shared.ops.shapes import normal_axes
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import Shape, Spec


class Selection(NamedTuple):
    """An index into a stacked tensor."""

    entries: Index
    operands: list[Any]
    order: tuple[int, ...]  # the axes of what it selects, as they would be if the examples' selections were stacked


def _examples(b: Batch, rank: int, step: int = 1) -> Tensor:
    stop = b.size * step
    numbers = create("arange", b.outs[0].place, stop=Scalar(stop) if type(stop) is int else stop, step=step)
    return reshaped(numbers, (b.size, *(1,) * rank))


def _selection(b: Batch, shape: Shape, index: Index, first: int) -> Selection:
    """The index's operands start at `first`."""
    positions, specs = range(first, len(b.ins)), b.ins[first:]
    picked, are_together = picked_axes(shape, index, specs)
    rest = list(range(len(picked) + 1, len(selected(shape, index, specs)) + 1))
    if b.varies(*positions):
        operands = [_examples(b, len(picked)), *(b.aligned(n, len(picked)) for n in positions)]
        order = (0, *rest[: picked.start], *range(1, len(picked) + 1), *rest[picked.start :])
        return Selection((OPERAND, *index), operands, order)
    lead = range(len(picked) + 1) if are_together else (len(picked), *range(len(picked)))
    return Selection((WHOLE, *index), b.operands[first:], (*lead, *rest))


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else apply("permute_dims", x, axes=tuple(order))


@rule("getitem take")
def _getitem(b: Batch) -> list[Tensor]:
    if b.name == "take" and not b.varies(1):
        return b.again(*b.all_given(), axis=b.axis())
    own = b.attrs["index"] if b.name == "getitem" else (*(WHOLE,) * (b.axis() - 1), OPERAND)
    index, operands, order = _selection(b, b.ins[0].shape, own, 1)
    return [permuted(apply("getitem", b.stacked(), *operands, index=index), order)]


@rule("take_along_axis")
def _take_along_axis(b: Batch) -> list[Tensor]:
    return b.again(b.stacked(0), b.stacked(1), axis=b.axis())


def _stacked_view(b: Batch, x: Tensor, view: Block) -> tuple[Block | None, Spec]:
    """The view of all examples, and the spec of one's."""
    specs, steps = specs_in(view), []
    for op in view.ops:
        attrs, out = op.call.attrs, specs[op.outputs[0]]
        if op.name == "getitem":
            attrs = {"index": (WHOLE, *attrs["index"])}
        elif op.name == "reshape":
            attrs = {"shape": (b.size, *out.shape)}
        elif op.name == "permute_dims":
            attrs = {"axes": (0, *(n + 1 for n in normal_axes(attrs["axes"], out.ndim)))}
        steps.append(Step(op.name, tuple(literal[0] for literal in op.inputs[1:]), attrs))  # type: ignore[index]
    return block_of(x._value.spec, tuple(steps)), specs[view.results[0]]


def written_value(b: Batch, rank: int) -> Tensor:
    """The second operand, with the examples first and `rank` axes after them."""
    shape = (*(1,) * rank, *b.ins[1].shape)
    return reshaped(b.given(1), (b.size if b.varies(1) else 1, *shape[len(shape) - rank :]))


@rule("setitem scatter_add")
def _write(b: Batch) -> list[Tensor]:
    x, target, changes = b.stacked(), b.ins[0], {}
    if b.attrs.get("view") is not None:
        changes["view"], target = _stacked_view(b, x, b.attrs["view"])
    index, operands, order = _selection(b, target.shape, b.attrs["index"], 2)
    value = b.operands[1]
    if not b.ins[1].weak:
        value = permuted(written_value(b, len(order) - 1), sorted(range(len(order)), key=order.__getitem__))
    return b.again(x, value, *operands, index=index, **changes)


@rule("embedding")
def _embedding(b: Batch) -> list[Tensor] | None:
    return None if b.varies(1) else b.again(*b.all_given())


@rule("embedding_backward")
def _embedding_backward(b: Batch) -> list[Tensor] | None:
    """The examples' tables, one below the other."""
    rows = b.attrs["rows"]
    if type(rows) is not int or not rows:
        return None
    ids = b.stacked().astype("int64", copy=False)
    wrong, offsets = (ids < 0) | (ids >= rows), _examples(b, b.ins[0].ndim, rows)
    ids = refuse_if(ids + offsets, wrong, f"an id is out of range for an embedding of {rows} rows")
    return b.again(ids, b.stacked(1), rows=b.size * rows)
