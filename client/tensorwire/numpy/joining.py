"""Joining and splitting."""

from typing import Any

import numpy as np

from tensorwire.functions import manipulation
from tensorwire.numpy.conventions import ArrayLike, as_array, axis_of, check_cast, into, listed, on_host, part, public
from tensorwire.numpy.shapes import atleast_1d, atleast_2d, atleast_3d
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError


def _parts(arrays: Any, out: Any, dtype: Any, casting: str) -> list[Tensor]:
    parts = listed(arrays)
    if not parts:
        raise InvalidArgumentError("there must be at least one array to join")
    if out is not None and dtype is not None:
        raise InvalidTypeError("give either out or dtype")
    if out is None and dtype is None and casting == "same_kind":
        return parts
    dtype = out.dtype if out is not None else dtypes.promote(*(x.dtype for x in parts)) if dtype is None else dtype
    for x in parts:
        check_cast(x.dtype, dtypes.as_dtype(dtype), casting)
    return [x.astype(dtype, copy=False) for x in parts]


@public
def concatenate(
    arrays: Any, /, axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Tensor:
    """Join along an existing axis. With None, the arrays are flattened."""
    return into(out, manipulation.concat(_parts(arrays, out, dtype, casting), axis))


concat = concatenate


@public
def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    """Join along a new axis."""
    return into(out, manipulation.stack(_parts(arrays, out, dtype, casting), axis))


def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    """Join as rows."""
    return concatenate([atleast_2d(x) for x in listed(tup)], dtype=dtype, casting=casting)


row_stack = vstack


def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    """Join along the second axis, or vectors end to end."""
    parts = [atleast_1d(x) for x in listed(tup)]
    return concatenate(parts, 0 if parts and parts[0].ndim == 1 else 1, dtype=dtype, casting=casting)


def dstack(tup: Any) -> Tensor:
    """Join along the third axis."""
    return concatenate([atleast_3d(x) for x in listed(tup)], 2)


def column_stack(tup: Any) -> Tensor:
    """Join as columns."""
    return concatenate([x if x.ndim > 1 else atleast_2d(x).T for x in listed(tup)], 1)


def _nested(arrays: Any) -> tuple[Any, int, int]:
    """With arrays for leaves, how deep the lists are, and the most axes of a leaf."""
    if isinstance(arrays, tuple):
        raise InvalidTypeError("block: only lists arrange blocks, and a tuple is not taken for an array")
    if not isinstance(arrays, list):
        x = as_array(arrays)
        return x, 0, x.ndim
    if not arrays:
        raise InvalidArgumentError("block: a list cannot be empty")
    items, depths, ranks = zip(*map(_nested, arrays))
    if len(set(depths)) > 1:
        raise InvalidArgumentError("block: the lists' depths are mismatched")
    return items, depths[0] + 1, max(ranks)


def _assembled(items: Any, depth: int, rank: int) -> Tensor:
    if not depth:
        return items[(*[None] * (rank - items.ndim), ...)]  # type: ignore[no-any-return]
    return manipulation.concat([_assembled(item, depth - 1, rank) for item in items], -depth)


@public
def block(arrays: Any) -> Tensor:
    """Join nested lists of blocks. The innermost go along the last axis."""
    items, depth, rank = _nested(arrays)
    return _assembled(items, depth, max(rank, depth)) if depth else items.copy()


@public
def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along an axis, as views."""
    return manipulation.unstack(as_array(x), axis=axis)


@public
def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Views between the positions, or so many of nearly one length."""
    x, cuts = as_array(ary), on_host(indices_or_sections)
    length = x.shape[axis_of(x, axis)]
    if not np.ndim(cuts):
        if (count := int(cuts)) <= 0:
            raise InvalidArgumentError("the number of sections must be larger than 0")
        cuts = [n * (length // count) + min(n, length % count) for n in range(1, count)]
    return [part(x, axis, slice(start, stop)) for start, stop in zip([0, *cuts], [*cuts, length])]


def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Views between the positions, or so many of one length."""
    x, cuts = as_array(ary), on_host(indices_or_sections)
    if not np.ndim(cuts) and x.shape[axis_of(x, axis)] % cuts:
        raise InvalidArgumentError("array split does not result in an equal division")
    return array_split(x, cuts, axis)


def _at_least(ary: ArrayLike, rank: int) -> Tensor:
    x = as_array(ary)
    if x.ndim < rank:
        raise InvalidArgumentError(f"this split needs {rank} or more axes, and the shape is {x.shape}")
    return x


def vsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Tensor]:
    """Split the rows."""
    return split(_at_least(ary, 2), indices_or_sections)


def hsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Tensor]:
    """Split the columns, or a vector."""
    x = _at_least(ary, 1)
    return split(x, indices_or_sections, min(x.ndim - 1, 1))


def dsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Tensor]:
    """Split along the third axis."""
    return split(_at_least(ary, 3), indices_or_sections, 2)
