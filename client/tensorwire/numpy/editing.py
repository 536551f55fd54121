"""Adding and removing elements. Positions that are on the server wait, since they decide the result's shape."""

import math
from typing import Any

import numpy as np

from tensorwire.functions import creation, manipulation, searching
from tensorwire.functions.arguments import sizes
from tensorwire.numpy.conventions import ArrayLike, Axes, as_array, as_arrays, axes_of, axis_of, on_host, part, public
from tensorwire.tensor.base import Tensor
from tensorwire_shared.errors import InvalidArgumentError, InvalidIndexError, brief
from tensorwire_shared.ops.shapes import resized


@public
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Tensor:
    """With values at the end. With no axis, both are flattened."""
    return manipulation.concat(as_arrays(arr, values), axis)


def _positions(obj: Any, length: int, stop: int) -> Any:
    """From 0 to below `stop`, on the client."""
    if isinstance(obj, slice):
        return np.arange(*obj.indices(length))
    found = np.asarray(on_host(obj))
    if not found.size and not hasattr(obj, "dtype"):
        found = found.astype(np.int64)
    if found.dtype.kind == "b":
        if found.ndim != 1 or (stop == length and len(found) != length):
            raise InvalidArgumentError(
                f"a boolean array of positions must be one dimensional and match the axis length of {length}"
            )
        return np.flatnonzero(found)
    if found.dtype.kind not in "iu":
        raise InvalidIndexError(f"positions must be integers, not {brief(obj)}")
    found = found.astype(np.int64)
    if (wrong := found[(found < -length) | (found >= stop)]).size:
        raise InvalidIndexError(f"index {wrong[0]} is out of bounds for an axis of size {length}")
    return np.where(found < 0, found + length, found)


def _flat_or(arr: ArrayLike, axis: int | None) -> tuple[Tensor, int]:
    x = as_array(arr)
    return (x.reshape(-1), 0) if axis is None else (x, axis_of(x, axis))


def _stepped(count: int, steps: Any, near: Tensor) -> Tensor:
    """The integers below `count`, each raised by how many of the sorted steps it has reached."""
    numbers = creation.arange(count, device=near.place)
    return numbers + searching.searchsorted(as_array(steps, near=near), numbers, "right")


@public
def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Tensor:
    """Without the slices at these positions."""
    x, axis = _flat_or(arr, axis)
    gone = np.unique(_positions(obj, x.shape[axis], x.shape[axis]))
    if len(gone) == 1:
        return manipulation.concat([part(x, axis, slice(gone[0])), part(x, axis, slice(gone[0] + 1, None))], axis)
    return x.take(_stepped(x.shape[axis] - len(gone), gone - np.arange(len(gone)), x), axis)


@public
def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Tensor:
    """With values before the slices at these positions."""
    x, axis = _flat_or(arr, axis)
    length, values = x.shape[axis], as_array(values, x.dtype, x)
    before = _positions(obj, length, length + 1)
    if before.ndim > 1:
        raise InvalidArgumentError("the positions to insert at must be one-dimensional or a scalar")
    if before.size == 1:
        values = values[(*[None] * (x.ndim - values.ndim), ...)]
        values = values if before.ndim else manipulation.moveaxis(values, 0, axis)
        before = np.repeat(before, values.shape[axis])
    order, places = before.argsort(stable=True), before.copy()
    places[order] += np.arange(len(before))
    result = creation.zeros_like(x, shape=resized(x.shape, axis, length + len(before)))
    result[(*[slice(None)] * axis, places)] = values
    result[(*[slice(None)] * axis, _stepped(length, before[order], x))] = x
    return result


@public
def resize(a: ArrayLike, new_shape: Any) -> Tensor:
    """The elements in a new shape, repeated or cut short to fill it."""
    x, shape = as_array(a).reshape(-1), sizes(new_shape)
    if any(size < 0 for size in shape):
        raise InvalidArgumentError(f"the sizes must be non-negative: {shape}")
    if not x.size:
        return creation.zeros_like(x, shape=shape)
    return manipulation.tile(x, -(-math.prod(shape) // x.size))[: math.prod(shape)].reshape(shape)


@public
def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Axes = None) -> Any:
    """Without the slices of zeros at the front and the back. It waits."""
    x, trim = as_array(filt), trim.lower()
    if trim not in ("fb", "bf", "f", "b"):
        raise InvalidArgumentError(f"unexpected character(s) in `trim`: {brief(trim)}")
    key = [slice(None)] * x.ndim
    for n in axes_of(x, axis):
        (used,) = x.any(tuple(other for other in range(x.ndim) if other != n)).nonzero()
        first, last = used[[0, -1]].tolist() if used.size else (0, -1)
        key[n] = slice(first if "f" in trim else 0, last + 1 if "b" in trim or not used.size else None)
    return filt[key[0]] if isinstance(filt, list | tuple) and x.ndim == 1 else x[(*key, ...)]
