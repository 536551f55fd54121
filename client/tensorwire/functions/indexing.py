"""Indexing, item assignment, and functions that take and scatter by position."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwire.autograd.shaping import filled
from tensorwire.functions.arguments import Operand, along, formula, integer, offset, tensor
from tensorwire.functions.creation import arange, asarray, zeros_like
from tensorwire.functions.logic import where
from tensorwire.structured import SelectedRows
from tensorwire.tensor import writes
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import host_array, to_tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.ops import local
from tensorwire.tensor.rules import gradient
from tensorwire.tensor.views import root_of, step_of, take_view, view_of
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import ELLIPSIS, OPERAND
from tensorwire_shared.blocks import Block
from tensorwire_shared.errors import InvalidArgumentError, InvalidIndexError, InvalidTypeError, brief
from tensorwire_shared.ops.indexing import Index, out_of_range
from tensorwire_shared.ops.shapes import agree, check_broadcasts_to, is_fixed, normal_axis, stated
from tensorwire_shared.specs import WEAK

WHOLE = (None, None, None)


def _entry(key: Any) -> Any:
    """One part of a key as None, `...`, a slice, an int, a tensor or a host array."""
    if type(key) in (int, slice) or key is None or key is ... or isinstance(key, Tensor):
        return key
    if not isinstance(key, bool | np.ndarray) and hasattr(key, "__index__"):
        return operator.index(key)
    if isinstance(key, list | tuple) and any(isinstance(item, Tensor) for item in key):
        return to_tensor(key)
    if isinstance(key, list | tuple | range | bool | np.bool_) or hasattr(key, "__array__"):
        array = host_array(key)
        if array.dtype.kind in "biu" or (not array.size and not isinstance(key, np.ndarray)):
            return array if array.dtype.kind in "biu" else array.astype(np.int64)
    raise InvalidIndexError(
        f"an index is integers, slices, ..., None, or arrays of integers or bools, not {brief(key)}"
    )


def _is_mask(entry: Any) -> bool:
    return hasattr(entry, "dtype") and entry.dtype == dtypes.bool_


def _bound(part: Any) -> Any:
    if type(part) is not int and part is not None and (found := formula(part)) is not None:
        return found
    try:
        return None if part is None else offset(operator.index(part))
    except TypeError:
        raise InvalidTypeError(f"a slice's bounds must be integers, not {brief(part)}") from None


def _check_mask(mask: Any, shape: tuple[int, ...], axis: int) -> None:
    """Along each axis a mask has the size of what it covers, or is empty."""
    covered = shape[axis : axis + mask.ndim]
    if len(covered) != mask.ndim or not all(size == 0 or agree(size, n) for size, n in zip(mask.shape, covered)):
        raise InvalidIndexError(f"a mask of shape {mask.shape} does not match the axes {covered}")


def _check_positions(entry: Any, axis: int, size: int) -> None:
    if type(entry) is int:
        if not -size <= entry < size:
            raise out_of_range(entry, axis, size)
    elif entry.size:
        _check_positions(int(entry.min()), axis, size)
        _check_positions(int(entry.max()), axis, size)


def parse_key(x: Tensor, key: Any) -> tuple[Tensor, Index, list[Any]]:
    """The tensor to index, the index attribute and its operands. A mask on the server waits for its positions."""
    entries = list(map(_entry, key)) if type(key) is tuple else [_entry(key)]
    widths = [
        0 if e is None or e is ... else e.ndim if type(e) not in (int, slice) and _is_mask(e) else 1 for e in entries
    ]
    skipped = x.ndim - sum(widths)
    if skipped < 0:
        raise InvalidIndexError(f"too many indices: {sum(widths)} for {x.ndim} axes")
    if sum(entry is ... for entry in entries) > 1:
        raise InvalidIndexError("an index can have only one ellipsis")
    index: list[Any] = []
    operands: list[Any] = []
    axis = 0
    for entry, width in zip(entries, widths):
        if entry is None or entry is ...:
            index.append(None if entry is None else ELLIPSIS)
            width = 0 if entry is None else skipped
        elif type(entry) is slice:
            index.append((_bound(entry.start), _bound(entry.stop), _bound(entry.step)))
        elif _is_mask(entry):
            if not width:  # a lone truth value selects from a new axis of size 1
                x, entry, width = take_view("getitem", x, index=(WHOLE,) * axis + (None,)), entry.reshape(1), 1
            _check_mask(entry, x.shape, axis)
            index += [OPERAND] * width
            operands += entry.nonzero()
        else:
            size = x.shape[axis]
            if is_fixed(size) and not isinstance(entry, Tensor):
                _check_positions(entry, axis, size)
            index.append(OPERAND)
            operands.append(entry)
        axis += width
    return x, tuple(index), operands


def _is_view(x: Tensor, index: Index, operands: Sequence[Any]) -> bool:
    """Basic indexing gives a view, unless it picks one element: NumPy gives a scalar then, which is a copy.

    A 0-d tensor counts as an integer, since it stands for the scalar that NumPy's `argmax` or `order[0]` would give.
    """
    basic = all(type(operand) is int or (isinstance(operand, Tensor) and not operand.ndim) for operand in operands)
    return basic and not len(operands) == len(index) == x.ndim


def getitem(x: Tensor, key: Any) -> Tensor:
    x, index, operands = parse_key(x, key)
    return (take_view if _is_view(x, index, operands) else apply)("getitem", x, *operands, index=index)


gradient("getitem", lambda g, x_like, keys, index: apply("scatter_add", filled("zeros", x_like), g, *keys, index=index))


def setitem(x: Tensor, key: Any, value: Any) -> None:
    if isinstance(value, np.number) and x.dtype.kind in "iu":
        value = host_array([value], x.dtype)[0]  # storing a scalar checks its range, where a cast would wrap
    if not isinstance(value, Tensor) and type(value) not in WEAK:
        value = value.to_dense() if isinstance(value, SelectedRows) else to_tensor(value, dtype=x.dtype, near=x)
    if isinstance(key, Tensor) and _is_mask(key) and getattr(value, "ndim", 0) <= x.ndim - key.ndim:
        # Every selected slice gets the same value, so there is no need to wait for the positions.
        _check_mask(key, x.shape, 0)
        check_broadcasts_to(getattr(value, "shape", ()), x.shape[key.ndim :])
        if key.size == 0:
            key = zeros_like(key, shape=())
        value = asarray(value, x.dtype) if isinstance(value, Tensor) else to_tensor(value, dtype=x.dtype, near=x)
        key, value = ..., where(key[(...,) + (None,) * (x.ndim - key.ndim)], value, x)
    x, index, operands = parse_key(x, key)
    if isinstance(value, Tensor) and view_of(value) is not None and _is_view(x, index, operands):
        # `x[i] += 1` ends by assigning a view to itself.
        outer = view_of(local(x))
        steps = (*(outer.steps if outer else ()), step_of("getitem", operands, {"index": index}))
        if (inner := view_of(local(value))) and inner.root is root_of(local(x)) and inner.steps == steps:
            return
    writes.scatter(x, index, operands, value)


def _through(x: Tensor, view: Block | None) -> Tensor:
    for op in view.ops if view else ():
        x = apply(op.name, x, *(literal[0] for literal in op.inputs[1:]), **op.call.attrs)  # type: ignore[index]
    return x


def _value_gradient(g: Tensor, keys: Sequence[Any], index: Index, view: Block | None) -> Tensor:
    target = _through(g, view)
    picked = apply("getitem", target, *keys, index=index)
    if not any(isinstance(key, Tensor) and key.ndim for key in keys):
        return picked
    # Of the values written to one position only one stays, so number them and see which.
    shape = stated(picked.shape, "the gradient of an assignment by index")
    numbers = apply("reshape", arange(math.prod(shape), device=g.place), shape=shape)
    stayed = apply("setitem", zeros_like(target, dtypes.int64), numbers, *keys, index=index)
    return where(apply("getitem", stayed, *keys, index=index) == numbers, picked, 0)


gradient("setitem", lambda g, keys, index, view: apply("setitem", g, 0, *keys, index=index, view=view), _value_gradient)


def _positions(indices: Operand, near: Tensor) -> Tensor:
    empty = isinstance(indices, list | tuple) and not indices
    return to_tensor(indices, dtype=dtypes.int64 if empty else None, near=near)


def take(x: Operand, indices: Operand, /, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, which only a 1-D tensor may leave out."""
    x = tensor(x)
    if axis is None and x.ndim != 1:
        raise InvalidArgumentError(f"take: a tensor of shape {x.shape} needs an axis")
    return apply("take", x, _positions(indices, x), axis=integer(axis or 0))


gradient("take", lambda g, x_like, y, axis: scatter_add(filled("zeros", x_like), y, g, axis=axis))


def take_along_axis(x: Operand, indices: Operand, /, axis: int | None = -1) -> Tensor:
    """For each lane of `x` along `axis`, the elements at the same lane of `indices`. With None, `x` is flattened."""
    x, axis = along(x, axis)
    return apply("take_along_axis", x, indices, axis=axis)


def put_along_axis(g: Tensor, like: Any, indices: Tensor, axis: int) -> Tensor:
    """The reverse of `take_along_axis`: zeros in the shape of `like`, with `g` added at the positions."""
    zeros, keys = filled("zeros", like, g.dtype), []
    for n in range(like.ndim):
        if n == axis % like.ndim:
            keys.append(indices)
        else:
            lane = apply("getitem", zeros, index=tuple(WHOLE if m == n else (0, 1, None) for m in range(like.ndim)))
            keys.append(apply("cumulative_sum", filled("ones", lane, dtypes.int64), axis=n) - 1)
    return apply("scatter_add", zeros, g, *keys, index=(OPERAND,) * like.ndim)


gradient("take_along_axis", lambda g, x_like, y, axis: put_along_axis(g, x_like, y, axis))


def scatter_add(x: Operand, indices: Operand, updates: Operand, /, axis: int = 0) -> Tensor:
    """A copy of `x` with `updates` added to the slices at `indices` along `axis`. Repeated indices add up."""
    x = tensor(x)
    index = (WHOLE,) * normal_axis(integer(axis), x.ndim) + (OPERAND,)
    return apply("scatter_add", x, updates, _positions(indices, x), index=index)


gradient("scatter_add", lambda g: g, lambda g, keys, index: apply("getitem", g, *keys, index=index))
