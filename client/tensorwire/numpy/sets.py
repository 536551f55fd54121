"""Arrays as sets. The size of a result depends on the data, so all but `isin` wait."""

import math
from typing import Any

from tensorwire.functions import creation, logic, manipulation, searching, statistical
from tensorwire.functions.searching import UniqueAll, UniqueCounts, UniqueInverse
from tensorwire.numpy.conventions import ArrayLike, as_array, as_arrays, axis_of, check_cast, kind, or_text, public
from tensorwire.numpy.sorting import lexsort
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, brief


@or_text(1)
@public
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or slices along an axis, in order.

    On request it also gives where each first occurs, every element's rank among them, and their counts.
    """
    x = as_array(ar)
    by_slice = axis is not None and (axis_of(x, axis), x.ndim) != (0, 1)
    items = manipulation.moveaxis(x, axis or 0, 0) if by_slice else x.reshape(-1)
    if by_slice:
        rows = items.reshape(len(items), math.prod(items.shape[1:]))
        order = lexsort(rows.T[::-1]) if rows.size else creation.arange(len(rows), device=x.place)
        ordered = items[order]
    elif return_index or return_inverse:
        ordered = items[order := searching.argsort(items)]
    else:
        ordered = searching.sort(items)
    differs = (ordered[1:] != ordered[:-1]).any(tuple(range(1, ordered.ndim)))
    if equal_nan and kind(x) in "fc" and not by_slice:
        differs = differs & ~logic.isnan(ordered[:-1])
    is_first = manipulation.pad(differs, (min(len(items), 1), 0), constant_values=True)
    (starts,) = is_first.nonzero()
    results = [manipulation.moveaxis(ordered[starts], 0, axis or 0) if by_slice else ordered[starts]]
    if return_index:
        results.append(order[starts])
    if return_inverse:
        ranks = creation.zeros_like(order)
        ranks[order] = is_first.cumsum() - 1
        results.append(ranks.reshape(x.shape) if axis is None else ranks)
    if return_counts:
        results.append(statistical.diff(starts, append=len(items)))
    return results[0] if len(results) == 1 else tuple(results)


def unique_values(x: ArrayLike, /) -> Any:
    """The distinct elements. Every NaN is distinct."""
    return unique(x, equal_nan=False)


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """The distinct elements and their counts."""
    return UniqueCounts(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """The distinct elements, and each element's rank among them."""
    return UniqueInverse(*unique(x, return_inverse=True, equal_nan=False))


def unique_all(x: ArrayLike, /) -> UniqueAll:
    """The distinct elements, where each first occurs, every element's rank, and their counts."""
    return UniqueAll(*unique(x, True, True, True, equal_nan=False))


@or_text(2)
@public
def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Tensor:
    """Whether each element is among the others. `kind` and `assume_unique` are hints, which change no result."""
    x, among = as_arrays(element, test_elements)
    if kind not in (None, "sort", "table") or (kind == "table" and not {x.dtype.kind, among.dtype.kind} <= set("biu")):
        raise InvalidArgumentError(f"kind is None, 'sort' or, for integers, 'table'; not {brief(kind)}")
    return searching.isin(x, among, invert=invert)


def in1d(
    ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, invert: bool = False, *, kind: str | None = None
) -> Tensor:
    """`isin` of the flattened array."""
    return isin(as_array(ar1).reshape(-1), ar2, assume_unique, invert, kind=kind)


def union1d(ar1: ArrayLike, ar2: ArrayLike) -> Any:
    """The elements of either, in order."""
    return unique(manipulation.concat(as_arrays(ar1, ar2), None))


@public
def intersect1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False) -> Any:
    """The elements of both, in order, and on request where each first occurs in each."""
    (first, in_first), (second, in_second) = (unique(x, return_index=True) for x in as_arrays(ar1, ar2))
    (common,) = isin(first, second).nonzero()
    values = first[common].astype(dtypes.promote(first.dtype, second.dtype), copy=False)
    return (values, in_first[common], in_second[searching.searchsorted(second, values)]) if return_indices else values


@public
def setdiff1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Tensor:
    """The elements of the first that the second lacks."""
    x, others = as_arrays(ar1, ar2)
    x = x.reshape(-1) if assume_unique else unique(x)
    return x[isin(x, others, invert=True)]


@public
def setxor1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Tensor:
    """The elements of just one of them, in order."""
    x, y = as_arrays(ar1, ar2)
    return searching.sort(manipulation.concat([setdiff1d(x, y, assume_unique), setdiff1d(y, x, assume_unique)]))


@public
def ediff1d(ary: ArrayLike, to_end: ArrayLike = None, to_begin: ArrayLike = None) -> Tensor:
    """The differences between neighbours in the flattened array, with values put before and after."""
    x = as_array(ary).reshape(-1)
    parts = [as_array(each, near=x).reshape(-1) for each in (to_begin, x[1:] - x[:-1], to_end) if each is not None]
    for each in parts:
        check_cast(each.dtype, x.dtype, "same_kind")
    return manipulation.concat([each.astype(x.dtype, copy=False) for each in parts])
