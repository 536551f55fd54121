"""Changing shapes and the order of axes and elements. What is a view in NumPy is a view here."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorwire.functions import logic, manipulation
from tensorwire.functions.arguments import integer, integers, sizes
from tensorwire.numpy.conventions import (
    ArrayLike,
    Axes,
    along,
    as_array,
    as_arrays,
    as_operands,
    axis_of,
    check_cast,
    is_fortran,
    on_host,
    public,
    written,
)
from tensorwire.numpy.data_types import result_type
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import is_weak
from tensorwire_shared.errors import AxisError, InvalidArgumentError
from tensorwire_shared.ops.shapes import normal_axes


@public
def reshape(a: ArrayLike, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape."""
    x = as_array(a)
    return x.reshape(sizes(shape), order="F" if is_fortran(order, x) else "C", copy=copy)


@public
def ravel(a: ArrayLike, order: Any = "C") -> Tensor:
    """The elements as a vector."""
    x = as_array(a)
    return x.ravel("F" if is_fortran(order, x) else "C")


@public
def transpose(a: ArrayLike, axes: Any = None) -> Tensor:
    """The axes in another order, by default reversed."""
    return as_array(a).transpose(axes)


permute_dims = transpose


@public
def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """Each matrix transposed."""
    return as_array(x).mT


@public
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Tensor:
    """With two axes exchanged."""
    return manipulation.swapaxes(as_array(a), axis1, axis2)


@public
def moveaxis(a: ArrayLike, source: Axes, destination: Axes) -> Tensor:
    """With some axes at new positions, and the others in their order."""
    return manipulation.moveaxis(as_array(a), source, destination)


def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Tensor:
    """With an axis moved to before the one at `start`."""
    x = as_array(a)
    axis, before = axis_of(x, axis), start + x.ndim if start < 0 else start
    if not 0 <= before <= x.ndim:
        raise AxisError(f"start {start} is out of range for {x.ndim} axes")
    return moveaxis(x, axis, before - (axis < before))


@public
def expand_dims(a: ArrayLike, axis: Axes) -> Tensor:
    """With new axes of size 1."""
    return manipulation.expand_dims(as_array(a), axis)


@public
def squeeze(a: ArrayLike, axis: Axes = None) -> Tensor:
    """Without axes of size 1."""
    return manipulation.squeeze(as_array(a), axis)


def _one_or_all(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


@public
def atleast_1d(*arys: ArrayLike) -> Any:
    """Each with at least one axis."""
    return _one_or_all([x if x.ndim else x[None] for x in as_arrays(*arys)])


@public
def atleast_2d(*arys: ArrayLike) -> Any:
    """Each with at least two axes. A vector becomes a row."""
    return _one_or_all([x if x.ndim > 1 else x[(None,) * (2 - x.ndim)] for x in as_arrays(*arys)])


@public
def atleast_3d(*arys: ArrayLike) -> Any:
    """Each with at least three axes. A matrix gets a last one."""
    return _one_or_all([x if x.ndim > 2 else atleast_2d(x)[..., None] for x in as_arrays(*arys)])


@public
def broadcast_to(array: ArrayLike, shape: Any, subok: bool = False) -> Tensor:
    """A read-only view, repeated along new axes and those of size 1."""
    return manipulation.broadcast_to(as_array(array), shape)


@public
def broadcast_arrays(*args: ArrayLike, subok: bool = False) -> tuple[Tensor, ...]:
    """Views of the arrays in their common shape."""
    return manipulation.broadcast_arrays(*as_arrays(*args))


class broadcast:
    """The shape that arrays broadcast to. Iterating gives their elements side by side."""

    def __init__(self, *args: ArrayLike) -> None:
        self._arrays, self.numiter = broadcast_arrays(*args), len(args)
        self.shape = self._arrays[0].shape if args else ()
        self.size, self.ndim, self.nd = math.prod(self.shape), len(self.shape), len(self.shape)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(x.flat for x in self._arrays))


def copyto(dst: Tensor, src: ArrayLike, casting: str = "same_kind", where: ArrayLike = True) -> None:
    """Write `src`, broadcast, to `dst`."""
    dst, src = as_operands(written(dst, "copyto"), src)
    check_cast(result_type(dst, src) if is_weak(src) else src.dtype, dst.dtype, casting)
    dst[...] = src if where is True else logic.where(as_array(where, near=dst), as_array(src, dst.dtype, dst), dst)


@public
def flip(m: ArrayLike, axis: Axes = None) -> Tensor:
    """With the elements reversed along the axes, by default all."""
    return manipulation.flip(as_array(m), axis)


def fliplr(m: ArrayLike) -> Tensor:
    """With the columns reversed."""
    return flip(m, 1)


def flipud(m: ArrayLike) -> Tensor:
    """With the rows reversed."""
    return flip(m, 0)


@public
def rot90(m: ArrayLike, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    """Turned by quarters, from the first axis towards the second."""
    x = as_array(m)
    if len(axes) != 2:
        raise InvalidArgumentError("rot90 needs two axes")
    first, second = normal_axes(integers(axes), x.ndim)
    x = flip(x, [(), second, (first, second), first][integer(k) % 4])
    return x.swapaxes(first, second) if k % 2 else x


@public
def roll(a: ArrayLike, shift: Any, axis: Axes = None) -> Tensor:
    """With the elements shifted along axes, wrapping around."""
    return manipulation.roll(as_array(a), shift, axis)


@public
def tile(A: ArrayLike, reps: Any) -> Tensor:
    """The whole array, repeated along each axis."""
    return manipulation.tile(as_array(A), reps)


@public
def repeat(a: ArrayLike, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element, repeated. Counts on the server wait."""
    if not isinstance(repeats, int):
        counts = repeats if isinstance(repeats, Tensor) else np.asarray(on_host(repeats))
        is_cast = counts.dtype.kind == "b" or not counts.size
        repeats = counts.astype(np.int64) if is_cast else counts
    x, axis = along(as_array(a), axis)
    return manipulation.repeat(x, repeats, axis)
