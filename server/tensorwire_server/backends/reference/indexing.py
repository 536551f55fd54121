"""Indexing kernels. Bounds are checked here, since CuPy wraps an index that is out of range."""

import functools
from collections.abc import Sequence
from typing import Any

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.checks import DeferredChecks
from tensorwire_server.backends.reference.table import KERNELS, OLD_MAX_AXES, Context, always, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import ELLIPSIS, OPERAND
from tensorwire_shared.binding import bind
from tensorwire_shared.blocks import Block
from tensorwire_shared.errors import InvalidArgumentError, LimitError
from tensorwire_shared.ops.indexing import Index, out_of_range, with_axes
from tensorwire_shared.ops.shapes import broadcast
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import Shape, from_literal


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


def _write_bytes(k: Context, attrs: dict[str, Any]) -> int:
    x, value = k.inputs[:2]
    return int(_cast_indices(2)(k, attrs) + (0 if value.dtype == x.dtype else value.size * k.dtype.itemsize))


def key_of(k: Context, shape: tuple[int, ...], index: Index, operands: Sequence[Any]) -> tuple[Any, ...]:
    template, slots = _template(index, len(shape))
    key = list(template)
    for (n, axis), operand in zip(slots, operands):
        key[n] = checked(k, operand, axis, shape[axis])
    return tuple(key)


def _has_arrays(operands: Sequence[Any]) -> bool:
    return not all(isinstance(operand, int) for operand in operands)


def _squeezed(k: Context, x: Array, key: tuple[Any, ...]) -> tuple[Array, tuple[Array, ...], Shape]:
    """A view and a key that select what `x[key]` does, with the axes of size 1 left out, and the shape of `x[key]`.

    `key` has an ellipsis and an array. The new key is all arrays, each as large as the selection by broadcasting.
    """
    xp, axes = k.xp, iter(range(x.ndim))
    skipped = x.ndim - sum(entry is not None and entry is not ... for entry in key)
    spans: list[tuple[int | None, range]] = []
    picks: dict[int, Array] = {}
    entries, at = [], 0
    for number, entry in enumerate(key):
        if entry is None:
            spans.append((None, range(1)))
        elif entry is ... or isinstance(entry, slice):
            for part in [slice(None)] * skipped if entry is ... else [entry]:
                axis = next(axes)
                spans.append((axis, range(x.shape[axis])[part]))
        else:
            at = at if picks else len(spans)
            picks[next(axes)] = xp.asarray(entry)
            entries.append(number)
    at = at if entries[-1] - entries[0] == len(entries) - 1 else 0
    picked, sizes = broadcast(*(positions.shape for positions in picks.values())), [len(span) for _, span in spans]
    shape = (*sizes[:at], *picked, *sizes[at:])
    if 0 in shape:
        return xp.empty(0, dtype=x.dtype), (xp.zeros(0, dtype=dtypes.int64),), shape
    if sum(size > 1 for size in shape) > OLD_MAX_AXES:
        raise LimitError(f"a selection may have {OLD_MAX_AXES} axes that are longer than 1, but its shape is {shape}")
    found = {axis: positions.reshape(positions.shape + (1,) * (len(sizes) - at)) for axis, positions in picks.items()}
    for number, (source, span) in enumerate(spans):
        if source is not None:
            later = len(sizes) - number - 1 + (len(picked) if number < at else 0)
            step = span.step if len(span) > 1 else 1  # a step that is never taken may be huge
            found[source] = xp.arange(span[0], span[-1] + step, step).reshape((-1,) + (1,) * later)
    kept = [axis for axis, size in enumerate(x.shape) if size > 1] or [0]
    view = x[tuple(slice(None) if axis in kept else 0 for axis in range(x.ndim))]
    return view, tuple(_spread(k, found[axis], shape) for axis in kept), shape


def _spread(k: Context, x: Array, shape: Shape) -> Array:
    """Broadcast to the shape of a selection, and then as `_squeezed` has it."""
    return k.xp.broadcast_to(x, shape).reshape((0,) if 0 in shape else [size for size in shape if size > 1] or (1,))


def _gathered(k: Context, x: Array, key: tuple[Any, ...]) -> Array:
    x, key, shape = _squeezed(k, x, key)
    return x[key].reshape(shape)


@kernel("getitem", view=always, extra=_cast_indices(1))
def _getitem(k: Context, x: Array, *operands: Any, index: Index) -> Array:
    key = key_of(k, x.shape, index, operands)
    return _gathered(k, x, key) if x.ndim > OLD_MAX_AXES and _has_arrays(operands) else x[key]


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


@kernel("setitem", mutates=True, extra=_write_bytes)
def _setitem(k: Context, x: Array, value: Any, *operands: Any, index: Index, view: Block | None) -> Array:
    target = x if view is None else _view_of(k, x, view)
    key, value = key_of(k, target.shape, index, operands), _value(k, value, target.dtype)
    if target.ndim > OLD_MAX_AXES and _has_arrays(operands):
        target, key, shape = _squeezed(k, target, key)
        value = _spread(k, value, shape)
    if target.size:
        target[key] = value
    return x


def _most_axes(k: Context, index: Index) -> int:
    """No fewer than the target of a write has, or its selection."""
    return k.inputs[0].ndim + index.count(None) + max([spec.ndim for spec in k.inputs[2:]], default=0)


@kernel("scatter_add", mutates=True, extra=_cast_indices(2), on_host=_write_bytes)
def _scatter_add(k: Context, x: Array, value: Any, *operands: Any, index: Index) -> Array:
    if k.inputs[0].dtype not in dtypes.HALVES and k.inputs[1].dtype in dtypes.HALVES:
        x = x.copy()  # a widened kernel is given its operand, not a copy of it
    key, value = key_of(k, x.shape, index, operands), _value(k, value, x.dtype)
    if not _has_arrays(operands):
        x[key] += value
        return x
    target = x
    if _most_axes(k, index) > OLD_MAX_AXES:
        target, key, shape = _squeezed(k, x, key)
        value = _spread(k, value, shape)
    if target.size and value.size:
        k.backend.add_at(target, key, value)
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
    return _gathered(k, x, (*key, ...)) if x.ndim > OLD_MAX_AXES else x[tuple(key)]
