"""Reading and writing at positions that tensors hold."""

from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Operand, Value
from tensorwire.torch.emitting import emit, emit_all, make, reshape
from tensorwire.torch.ops.copies import upload
from tensorwire.torch.ops.reductions import lifted
from tensorwire.torch.ops.scans import combined_at
from tensorwire.torch.promotion import as_value, is_number, number, operand
from tensorwire.torch.storage import held, read, wrap
from tensorwire.torch.strides import WHOLE
from tensorwire.torch.table import Last, ends_in, translates
from tensorwire_shared.attributes import OPERAND
from tensorwire_shared.scalar import Scalar

_MASKS = torch.bool, torch.uint8
_COMBINE = {"amax": torch.maximum, "amin": torch.minimum, "prod": torch.mul, "multiply": torch.mul}


def from_the_start(index: Tensor, x: Tensor, dim: int) -> Value:
    """For an op that takes no negative position. Ours would count from the end, so those are moved out of range."""
    if index.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"Expected dtype int32 or int64 for index, not {index.dtype}")
    value = upload(index, held(x)) if index.is_cpu else read(index)
    return emit("where", emit("less", value, 0), emit("subtract", value, x.size(dim) if x.ndim else 1), value)


def _key(x: Tensor, indices: list[Tensor | None]) -> tuple[tuple[Any, ...], list[Value]]:
    """A mask on the client is turned into positions there, which needs no wait."""
    index: list[Any] = []
    operands: list[Value] = []
    for entry in indices:
        if entry is None:
            index.append(WHOLE)
            continue
        if entry.dtype not in _MASKS:
            parts = [upload(entry, held(x)) if entry.is_cpu else read(entry)]
        elif entry.shape != x.shape[len(index) : len(index) + entry.ndim]:
            raise IndexError(f"The shape of the mask {list(entry.shape)} does not match the tensor {list(x.shape)}")
        elif entry.is_cpu:
            parts = [upload(part, held(x)) for part in entry.nonzero(as_tuple=True)]
        else:
            parts = emit_all("nonzero", read(entry))
        index += [OPERAND] * len(parts)
        operands += parts
    return tuple(index), operands


@translates("index.Tensor", hot=True)
def _index(x: Tensor, indices: list[Tensor | None]) -> Value:
    index, operands = _key(x, indices)
    return emit("getitem", read(x), *operands, index=index)


def _stored(x: Tensor, values: Any) -> Operand:
    if not is_number(values) and values.dtype is not x.dtype:
        raise RuntimeError(f"the source and destination dtypes must match, but they are {values.dtype} and {x.dtype}")
    return operand(values, x.dtype)


@ends_in("index_put _index_put_impl")
def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Last:
    *before, mask = indices
    is_one_mask = mask is not None and mask.dtype is torch.bool and not mask.is_cpu and before == [None] * len(before)
    if is_one_mask and values.numel() == 1 and not accumulate and mask.shape == x.shape[len(before) :][: mask.ndim]:
        spread = reshape(read(mask), [*mask.shape, *[1] * (x.ndim - len(before) - mask.ndim)])
        return "where", [spread, _stored(x, values.reshape(())), read(x)], {}
    index, operands = _key(x, indices)
    return "scatter_add" if accumulate else "setitem", [read(x), _stored(x, values), *operands], {"index": index}


@translates("index_select", hot=True)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Value:
    if index.ndim > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    taken = emit("take", lifted(x), reshape(from_the_start(index, x, dim), [index.numel()]), axis=dim)
    return taken if x.ndim else reshape(taken, ())


def _cropped(x: Tensor, index: Tensor, keep: int | None) -> Tensor:
    """To the index's size on each axis but one."""
    x, shape = torch.atleast_1d(x), index.shape or (1,)
    wanted = [size if keep is None or n != keep % x.ndim else x.shape[n] for n, size in enumerate(shape)]
    if len(shape) != x.ndim or any(size > own for size, own in zip(wanted, x.shape)):
        raise RuntimeError(f"an index of shape {list(index.shape)} does not fit a tensor of shape {list(x.shape)}")
    return x if list(x.shape) == wanted else x[tuple(map(slice, wanted))]


@translates("gather", hot=True)
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Value | Tensor:
    if not index.numel():
        return x.new_empty(index.shape)
    positions = reshape(from_the_start(index, x, dim), index.shape or (1,))
    return reshape(emit("take_along_axis", read(_cropped(x, index, dim)), positions, axis=dim), index.shape)


def _lanes(x: Tensor, dim: int, index: Tensor) -> list[Value]:
    """For each axis, where the index's elements go."""
    _cropped(x, index, dim)
    shape = index.shape or (1,)
    return [
        reshape(from_the_start(index, x, dim), shape)
        if n == dim % len(shape)
        else reshape(make("arange", held(x), stop=Scalar(size)), [size] + [1] * (len(shape) - n - 1))
        for n, size in enumerate(shape)
    ]


def _unlifted(x: Tensor, name: str, operands: list[Operand], index: tuple[Any, ...]) -> Last:
    """A write into `lifted(x)`, with the shape of `x`."""
    if x.ndim:
        return name, operands, {"index": index}
    return "reshape", [emit(name, *operands, index=index)], {"shape": ()}


def _scattered(name: str, x: Tensor, dim: int, index: Tensor, source: Any) -> Last:
    if not index.numel():
        return "assign", [read(x)], {}
    values = _stored(x, source if is_number(source) else _cropped(source, index, None))
    lanes = _lanes(x, dim, index)
    return _unlifted(x, name, [lifted(x), values, *lanes], (OPERAND,) * len(lanes))


ends_in("scatter.src scatter.value")(lambda *args: _scattered("setitem", *args))
ends_in("scatter_add")(lambda *args: _scattered("scatter_add", *args))


@translates("scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if not index.numel():
        return x.clone()
    if not include_self:
        x = x.scatter(dim, index, source if reduce in ("amax", "amin") else int(reduce == "prod"))
    if reduce in _COMBINE:
        places = torch.arange(x.numel(), device=x.device).reshape(x.shape).gather(dim, index)
        values = _cropped(source, index, None).flatten()
        return combined_at(_COMBINE[reduce], x.flatten(), places.flatten(), values).reshape(x.shape)
    total = x.scatter_add(dim, index, source)
    if reduce != "mean":
        return total
    counts = torch.full_like(x, include_self, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index).long())
    return total.div(counts.clamp(min=1), rounding_mode=None if x.is_floating_point() or x.is_complex() else "floor")


@translates("scatter.reduce scatter.value_reduce")
def _old_scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    source = wrap(as_value(source, x.dtype, x)).expand_as(index) if is_number(source) else source
    return _scatter_reduce(x, dim, index, source, reduce)


@translates("index_reduce")
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any) -> Tensor:
    shape = [-1 if n == dim % x.ndim else 1 for n in range(source.ndim)]
    return _scatter_reduce(x, dim, index.reshape(shape).expand_as(source), source, reduce, **options)


def _slice_shape(x: Tensor, dim: int) -> list[int]:
    shape = list(x.shape)
    del shape[dim]
    return shape


def _at_slices(name: str, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Last:
    key = (*[WHOLE] * (dim % max(x.ndim, 1)), OPERAND)
    if source.ndim and source.size(dim) != index.numel():
        raise IndexError(f"there are {index.numel()} indices for {source.size(dim)} slices")
    if x.ndim and source.ndim and _slice_shape(source, dim) != _slice_shape(x, dim):
        raise RuntimeError(f"the slices of {list(source.shape)} and {list(x.shape)} along {dim} must have one shape")
    positions = reshape(from_the_start(index, x, dim), [index.numel()])
    return _unlifted(x, name, [lifted(x), _stored(x, source), positions], key)


ends_in("index_copy")(lambda *args: _at_slices("setitem", *args))


@ends_in("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Last:
    return _at_slices("scatter_add", x, dim, index, source if alpha == 1 else source * number(alpha, x.dtype))


@translates("index_fill_.int_Scalar index_fill_.int_Tensor")
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    torch.atleast_1d(x).movedim(dim, 0).index_put_((index,), wrap(as_value(value, x.dtype, x)))
    return x


@translates("take")
def _take(x: Tensor, index: Tensor) -> Value:
    return emit("take", reshape(read(x), [x.numel()]), read(index))


@translates("put_")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.copy_(x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape))


@translates("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@translates("masked_scatter_")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_scatter_ only supports boolean masks, but got dtype {mask.dtype}")
    mask = mask.expand_as(x)
    positions = torch.where(mask, mask.flatten().cumsum(0).reshape(x.shape) - 1, 0)
    return x.copy_(torch.where(mask, source.take(positions), x)) if source.numel() or mask.any() else x


@translates("repeat_interleave.Tensor")
def _repeat_positions(counts: Tensor, *, output_size: int | None = None) -> Value:
    return emit("repeat_positions", read(counts), total=int(counts.sum()) if output_size is None else output_size)
