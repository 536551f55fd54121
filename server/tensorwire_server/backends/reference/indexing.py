"""Indexing kernels. Bounds are checked here, since CuPy wraps an index that is out of range."""

import functools
from collections.abc import Sequence
from typing import Any

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.checks import DeferredChecks
from tensorwire_server.backends.reference.table import KERNELS, Context, always, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import ELLIPSIS, OPERAND
from tensorwire_shared.binding import bind
from tensorwire_shared.blocks import Block
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.indexing import Index, out_of_range, with_axes
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import from_literal


def checked(k: Context, positions: Any, axis: int, size: int, lowest: int | None = None) -> Any:
    """`positions` as int64, each between `lowest` (by default -size) and `size`, or else the op fails.

    On a GPU it fails later. Meanwhile a position that is out of range is 0, so use the result and not the operand.
    """
    lowest = -size if lowest is None else lowest
    if not isinstance(positions, int):
        return k.backend.checks.confine(k.name, positions, lowest, size, lambda bad: out_of_range(bad, axis, size))
    if not lowest <= positions < size:
        raise out_of_range(positions, axis, size)
    return positions


@functools.lru_cache(maxsize=1024)
def _template(index: Index, ndim: int) -> tuple[tuple[Any, ...], tuple[tuple[int, int], ...]]:
    """An index as a Python key, and for each operand where in the key it goes and the axis that it applies to."""
    pairs = with_axes(index, ndim)
    key = tuple(
        ... if entry == ELLIPSIS else slice(*entry) if isinstance(entry, tuple) else entry for entry, _ in pairs
    )
    return key, tuple((n, axis) for n, (entry, axis) in enumerate(pairs) if entry == OPERAND)


def _cast_indices(first: int) -> Any:
    """Workspace for the index operands, from the `first` on, as int64. A deferred check copies even those."""

    def workspace(k: Context, attrs: dict[str, Any]) -> int:
        copies = isinstance(k.backend.checks, DeferredChecks)
        return sum(8 * s.size for s in k.inputs[first:] if s.dtype != dtypes.int64 or (copies and not s.weak))

    return workspace


def key_of(k: Context, shape: tuple[int, ...], index: Index, operands: Sequence[Any]) -> tuple[Any, ...]:
    template, slots = _template(index, len(shape))
    key = list(template)
    for (n, axis), operand in zip(slots, operands):
        key[n] = checked(k, operand, axis, shape[axis])
    return tuple(key)


@kernel("getitem", view=always, extra=_cast_indices(1))
def _getitem(k: Context, x: Array, *operands: Any, index: Index) -> Array:
    return x[key_of(k, x.shape, index, operands)]


def _view_of(k: Context, x: Array, view: Block) -> Array:
    bound, target = bind(view, k.inputs[:1], k.out.place), x
    for step in bound.ops:
        inputs, out = tuple(map(bound.spec, step.inputs)), bound.specs[step.outputs[0]]
        context = Context(k.backend, step.name, inputs, out, out.dtype)
        target = KERNELS[step.name].fn(context, target, *map(from_literal, step.inputs[1:]), **step.call.attrs)
    if target.size and not k.backend.shares(target, x):
        raise InvalidArgumentError("the view is a copy, so a write to it would be lost")
    return target


def _value(k: Context, value: Any, dtype: dtypes.DType) -> Array:
    if not hasattr(value, "shape"):
        return k.xp.asarray(Scalar(value, dtype).numpy())
    while value.ndim and value.shape[0] == 1:
        value = value[0, ...]
    return k.cast(value.real if k.inputs[1].kind == "c" and dtypes.KIND[dtype] not in "bc" else value, dtype)


@kernel("setitem", mutates=True, extra=_cast_indices(2))
def _setitem(k: Context, x: Array, value: Any, *operands: Any, index: Index, view: Block | None) -> Array:
    target = x if view is None else _view_of(k, x, view)
    key, value = key_of(k, target.shape, index, operands), _value(k, value, target.dtype)
    if target.size:
        target[key] = value
    return x


@kernel("scatter_add", mutates=True, extra=_cast_indices(2))
def _scatter_add(k: Context, x: Array, value: Any, *operands: Any, index: Index) -> Array:
    if k.inputs[0].dtype not in dtypes.HALVES and k.inputs[1].dtype in dtypes.HALVES:
        x = x.copy()  # a widened kernel is given its operand, not a copy of it
    key, value = key_of(k, x.shape, index, operands), _value(k, value, x.dtype)
    if all(isinstance(operand, int) for operand in operands):
        x[key] += value
    elif x.size and value.size:
        k.backend.add_at(x, key, value)
    return x


@kernel("take", extra=_cast_indices(1))
def _take(k: Context, x: Array, indices: Array, *, axis: int) -> Array:
    indices = checked(k, indices, axis, x.shape[axis])
    if k.out.size and k.backend.has_views and not x.flags.c_contiguous:  # take would copy all of it first
        return x[(slice(None),) * (axis % x.ndim) + (indices,)]
    return x.take(indices, axis=axis) if k.out.size else k.xp.zeros(k.out.shape, dtype=k.dtype)


@kernel("take_along_axis", extra=lambda k, attrs: _cast_indices(1)(k, attrs) + 8 * sum(k.out.shape))
def _take_along_axis(k: Context, x: Array, indices: Array, *, axis: int) -> Array:
    key = [k.xp.arange(size).reshape((size,) + (1,) * (x.ndim - n - 1)) for n, size in enumerate(x.shape)]
    key[axis] = checked(k, indices, axis, x.shape[axis])
    return x[tuple(key)]
