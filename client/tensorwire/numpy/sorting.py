"""Sorting, searching and counting. Every kind of sort is the stable one, which is a right answer for each."""

from typing import Any

import numpy as np

from tensorwire.functions import creation, indexing, logic, manipulation, searching
from tensorwire.numpy.conventions import (
    ArrayLike,
    Axes,
    along,
    as_array,
    as_arrays,
    as_operands,
    axes_of,
    into,
    on_host,
    or_pandas,
    or_text,
    public,
    refuse,
)
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief


def check_kind(kind: Any, order: Any) -> None:
    refuse("sort", order=order is not None)
    if kind is not None and not (isinstance(kind, str) and kind.lower().startswith(tuple("qmhsi"))):
        raise InvalidArgumentError(f"{brief(kind)} is not a kind of sort")


@or_text(1)
@public
def sort(
    a: ArrayLike, axis: int | None = -1, kind: str | None = None, order: Any = None, *, stable: bool | None = None
) -> Tensor:
    """A sorted copy."""
    check_kind(kind, order)
    return searching.sort(as_array(a), axis)


@or_text(1)
@public
def argsort(
    a: ArrayLike, axis: int | None = -1, kind: str | None = None, order: Any = None, *, stable: bool | None = None
) -> Tensor:
    """The positions that sort."""
    check_kind(kind, order)
    return searching.argsort(*along(as_array(a), axis))


def sort_complex(a: ArrayLike) -> Tensor:
    """Sorted by real and then imaginary part, as complex numbers."""
    x = sort(a)
    is_narrow = x.dtype == dtypes.complex64 or (x.dtype.kind in "iu" and x.itemsize <= 2)
    return x.astype(dtypes.complex64 if is_narrow else dtypes.complex128, copy=False)


@public
def lexsort(keys: Any, axis: int = -1) -> Tensor:
    """The positions that sort by the last key, and in a tie by the one before."""
    columns = as_arrays(*keys)
    if not columns:
        raise InvalidTypeError("lexsort needs at least one key")
    if len({x.shape for x in columns}) > 1:
        raise InvalidArgumentError("all keys need to be the same shape")
    if not columns[0].ndim:
        return creation.zeros_like(columns[0], dtypes.int64)
    order = searching.argsort(columns[0], axis)
    for key in columns[1:]:
        order = indexing.take_along_axis(
            order, searching.argsort(indexing.take_along_axis(key, order, axis), axis), axis
        )
    return order


def _to_partition(a: ArrayLike, kth: Any, axis: int | None) -> tuple[Tensor, int]:
    (x, axis), ranks = along(as_array(a), axis), np.asarray(on_host(kth))
    if ranks.dtype.kind not in "iu":
        raise InvalidTypeError(f"kth must be integers, not {brief(kth)}")
    if x.size and ((ranks < -x.shape[axis]) | (ranks >= x.shape[axis])).any():
        raise InvalidArgumentError(f"kth({kth}) is out of bounds for an axis of size {x.shape[axis]}")
    return x, axis


def partition(a: ArrayLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None) -> Tensor:
    """With the k-th element where sorting puts it, and none larger before it. Here it is sorted."""
    return sort(*_to_partition(a, kth, axis), kind, order)


def argpartition(a: ArrayLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None) -> Tensor:
    """The positions that partition. Here they sort."""
    return argsort(*_to_partition(a, kth, axis), kind, order)


@or_pandas
@public
def argmax(a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element."""
    x = as_array(a)
    return into(out, searching.argmax(x, axis if axes_of(x, axis) else None, keepdims=keepdims))


@or_pandas
@public
def argmin(a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element."""
    x = as_array(a)
    return into(out, searching.argmin(x, axis if axes_of(x, axis) else None, keepdims=keepdims))


@public
def nonzero(a: ArrayLike) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not zero. It waits."""
    return searching.nonzero(as_array(a))


def flatnonzero(a: ArrayLike) -> Tensor:
    """The positions in the flattened array of the elements that are not zero. It waits."""
    return nonzero(as_array(a).reshape(-1))[0]


@public
def argwhere(a: ArrayLike) -> Tensor:
    """The positions of the elements that are not zero, as rows. It waits."""
    x = as_array(a)
    return manipulation.stack(nonzero(x), 1) if x.ndim else argwhere(x[None])[:, :0]


@public
def count_nonzero(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return searching.count_nonzero(as_array(a), axis, keepdims=keepdims)


@or_text(3)
@public
def where(condition: ArrayLike, x: ArrayLike = None, y: ArrayLike = None, /) -> Any:
    """`x` where the condition is true, and `y` elsewhere. With only a condition it is `nonzero`."""
    if (x is None) != (y is None):
        raise InvalidArgumentError("either both or neither of x and y should be given")
    return nonzero(condition) if x is None else logic.where(*as_operands(condition, x, y))


@public
def searchsorted(a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike = None) -> Tensor:
    """Where each element of `v` would go in `a`, which is sorted, or which `sorter` sorts."""
    x, sought = as_arrays(a, v)
    return searching.searchsorted(x, sought, side, sorter)
