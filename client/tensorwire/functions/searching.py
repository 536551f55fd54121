"""Searching, sorting and sets. A function whose result's size depends on the data waits for the server."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorwire.functions.arguments import Integers, Operand, along, integer, optional_integer, size, tensor
from tensorwire.functions.indexing import put_along_axis, take, take_along_axis
from tensorwire.functions.statistical import reduce
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.rules import gradient, no_gradient

no_gradient("argmax", "argmin", "argsort", "count_nonzero", "nonzero", "searchsorted", "isin")


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def argmax(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element along an axis, or in the flattened tensor."""
    return apply("argmax", x, axis=optional_integer(axis), keepdims=bool(keepdims))


def argmin(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element along an axis, or in the flattened tensor."""
    return apply("argmin", x, axis=optional_integer(axis), keepdims=bool(keepdims))


def count_nonzero(x: Operand, /, axis: Integers | None = None, *, keepdims: bool = False) -> Tensor:
    """How many elements over the axes are not zero."""
    return reduce("count_nonzero", x, axis, keepdims)


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not zero. It waits."""
    return tuple(dispatch("nonzero", [x], {}))


def searchsorted(x1: Operand, x2: Operand, /, side: str = "left", sorter: Operand = None) -> Tensor:
    """Where each element of `x2` would go in `x1`, which is sorted, or which `sorter` sorts."""
    return apply("searchsorted", x1 if sorter is None else take(x1, sorter), x2, side=side)


def sort(x: Operand, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """Sort along an axis, or with None the flattened tensor, always stably. NaN counts as the largest value."""
    x, axis = along(x, axis)
    return apply("sort", x, axis=axis, descending=bool(descending))


def argsort(x: Operand, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort along an axis, or with None the flattened tensor, always stably."""
    x, axis = along(x, axis)
    return apply("argsort", x, axis=axis, descending=bool(descending))


gradient(
    "sort",
    lambda g, x, axis, descending: take_along_axis(g, argsort(argsort(x, axis, descending=descending), axis), axis),
)


def top_k(x: Operand, k: int, /, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `k` largest (or smallest) elements along an axis, in order, and their positions. Ties go to the first."""
    return TopK(*dispatch("top_k", [x], {"k": size(k), "axis": integer(axis), "largest": bool(largest)}))


gradient("top_k", lambda g, x_like, outs, axis: None if g is None else put_along_axis(g, x_like, outs[1], axis))


def select_ranks(x: Tensor, ranks: Sequence[int], axis: int) -> Tensor:
    """What `sort` would put at these positions, found without sorting."""
    return apply("select_ranks", x, ranks=tuple(ranks), axis=axis)


gradient(
    "select_ranks", lambda g, x, ranks, axis: put_along_axis(g, x, take(argsort(x, axis), list(ranks), axis), axis)
)


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is among those of `x2`."""
    return apply("isin", x1, x2, invert=bool(invert))


def unique_all(x: Operand, /) -> UniqueAll:
    """The distinct elements, sorted; where each first occurs; every element's rank; their counts. It waits."""
    return UniqueAll(*dispatch("unique_all", [x], {}))


def _unique_gradient(g: Tensor | None, rank: Tensor, counts: Tensor) -> Tensor | None:
    """Equal elements share the gradient evenly."""
    return None if g is None else take(g / counts, rank)


gradient("unique_all", lambda g, outs: _unique_gradient(g, *outs[2:]))


def unique_counts(x: Operand, /) -> UniqueCounts:
    """The distinct elements, sorted, and their counts. It waits."""
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """The distinct elements, sorted, and each element's rank among them. It waits."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Operand, /) -> Tensor:
    """The distinct elements, sorted. Every NaN is distinct. It waits."""
    x = tensor(x)
    return apply("unique_values", x) if x.stop_gradient else unique_all(x).values


no_gradient("unique_values")  # a tensor that needs one takes the path through unique_all
