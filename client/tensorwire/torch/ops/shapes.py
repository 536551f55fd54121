"""Joining, repeating, padding and rearranging."""

import functools
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch.emitting import emit, reshape
from tensorwire.torch.promotion import number
from tensorwire.torch.storage import cast, ours, read, wrap
from tensorwire.torch.strides import WHOLE
from tensorwire.torch.table import Last, ends_in, translates
from tensorwire_shared.scalar import Scalar


@translates("cat", hot=True)
def _cat(tensors: list[Tensor], dim: int = 0) -> Value:
    """A vector without elements may stand beside tensors of any shape."""
    dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors})
    joined = [x for x in tensors if x.shape != (0,)]
    return emit("concat", *[cast(read(x), dtype) for x in joined or tensors], axis=dim if joined else 0)


@translates("stack", hot=True)
def _stack(tensors: list[Tensor], dim: int = 0) -> Value:
    dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors})
    return emit("stack", *[cast(read(x), dtype) for x in tensors], axis=dim)


@translates("flip")
def _flip(x: Tensor, dims: list[int]) -> Value:
    flipped = {range(max(x.ndim, 1))[n] for n in dims}
    index = tuple((None, None, -1) if n in flipped else WHOLE for n in range(x.ndim))
    return emit("assign", emit("getitem", read(x), index=index))


@translates("roll")
def _roll(x: Tensor, shifts: list[int], dims: Any = ()) -> Value:
    if len(shifts) != max(len(dims), 1):
        raise RuntimeError(f"shifts and dimensions must align. shifts: {len(shifts)}, dims: {len(dims)}")
    return emit("roll", read(x), shift=tuple(shifts), axis=tuple(dims) or None) if x.ndim else read(x)


@translates("repeat")
def _repeat(x: Tensor, repeats: list[int]) -> Value:
    if len(repeats) < x.ndim:
        raise RuntimeError("Number of dimensions of repeat dims can not be smaller than number of dimensions of tensor")
    return emit("tile", read(x), repetitions=tuple(repeats))


def _triangle(name: str, x: Tensor, diagonal: int = 0) -> Last:
    return name, [read(x)], {"k": diagonal}


ends_in("tril")(functools.partial(_triangle, "tril"))
ends_in("triu")(functools.partial(_triangle, "triu"))


def _padded(x: Tensor, widths: list[int], **attrs: Any) -> Value:
    """The widths start at the last axis. A negative one cuts."""
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise RuntimeError(f"the padding {widths} does not fit a tensor of {x.ndim} dimensions")
    after, before = (tuple([0] * (2 * x.ndim - len(widths)) + widths[::-1])[n::2] for n in (0, 1))
    value = emit(
        "pad", read(x), before=tuple(max(n, 0) for n in before), after=tuple(max(n, 0) for n in after), **attrs
    )
    if min(widths, default=0) >= 0:
        return value
    index = tuple(
        (max(-first, 0), size + min(last, 0), None) for first, last, size in zip(before, after, value.spec.shape)
    )
    return emit("assign", emit("getitem", value, index=index))


@translates("constant_pad_nd")
def _constant_pad(x: Tensor, widths: list[int], value: Any = 0) -> Value:
    return _padded(x, widths, value=Scalar(number(value, x.dtype), ours(x.dtype)))


def _pad_backward(mode: str, g: Tensor, x: Tensor, widths: list[int]) -> Tensor:
    """Each element of the result is one of the input's, whose position the same padding tells."""
    plane = x.shape[-len(widths) // 2 :]
    positions = torch.arange(plane.numel(), device=x.device).reshape(plane)
    flat = reshape(_padded(positions, widths, mode=mode), [g.shape[-len(plane) :].numel()])
    return g.new_zeros(x.shape).flatten(-len(plane)).index_add(-1, wrap(flat), g.flatten(-len(plane))).reshape(x.shape)


for _name, _mode in ("reflection", "reflect"), ("replication", "edge"):
    for _rank in 1, 2, 3:
        translates(f"{_name}_pad{_rank}d")(functools.partial(_padded, mode=_mode))
        translates(f"{_name}_pad{_rank}d_backward")(functools.partial(_pad_backward, _mode))


@translates("unfold_backward")
def _unfold_backward(g: Tensor, shape: list[int], dim: int, size: int, step: int) -> Tensor:
    if not shape:
        return g.sum()
    dim %= len(shape)
    positions = torch.arange(shape[dim], device=g.device).unfold(0, size, step).flatten()
    return g.new_zeros(shape).index_add(dim, positions, g.movedim(-1, dim + 1).flatten(dim, dim + 1))
