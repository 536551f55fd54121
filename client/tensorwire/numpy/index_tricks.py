"""Building arrays and keys from slices, and converting between flat positions and coordinates."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorwire.functions import manipulation
from tensorwire.functions.arguments import sizes
from tensorwire.numpy import creation
from tensorwire.numpy.conventions import ArrayLike, as_array, as_operands, is_fortran, kind, lined_up, public, unless
from tensorwire.numpy.data_types import result_type
from tensorwire.numpy.indexing import as_positions, confined
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, UnsupportedError, brief


def _range(key: slice) -> Any:
    """An imaginary step is the number of values, of which the last is the stop."""
    start = 0 if key.start is None else key.start
    if isinstance(key.step, complex | np.complexfloating):
        return creation.linspace(start, key.stop, int(abs(complex(key.step))))
    return creation.arange(start, key.stop, key.step)


class _Joiner:
    """`r_[0, 1:4, x]` joins along the first axis, and `c_[x, y]` as columns."""

    def __init__(self, axis: int, rank: int, first: int) -> None:
        self._settings = axis, rank, first

    @public
    def __getitem__(self, key: Any) -> Tensor:
        items, settings = list(key) if isinstance(key, tuple) else [key], self._settings
        if items and isinstance(items[0], str):
            if items[0] in ("r", "c"):
                raise UnsupportedError("there is no matrix type; use c_, or index the result with None")
            given = tuple(map(int, items.pop(0).split(",")))
            settings = (*given, *settings[len(given) :])[:3]  # type: ignore[assignment]
        axis, rank, first = settings
        operands = as_operands(*(_range(item) if isinstance(item, slice) else item for item in items))
        parts = []
        for x in operands:
            x = as_array(x, result_type(*operands))
            missing = max(rank - x.ndim, 0)
            before = first if first >= 0 else missing + first + 1
            parts.append(x[(*[None] * before, ..., *[None] * (missing - before))] if missing else x)
        return manipulation.concat(parts, axis)


r_, c_ = _Joiner(0, 1, -1), _Joiner(-1, 2, 0)


class _Grid:
    """`mgrid[0:3, 0:1:5j]` gives the coordinates of a grid, and `ogrid` lines of them that broadcast."""

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    @public
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return _range(key)
        ends = [abs(end) for each in key for end in (each.start, each.stop, each.step) if end is not None]
        lines = [_range(each).astype(result_type(*ends), copy=False) for each in key]
        grids = creation.meshgrid(*lines, copy=False, sparse=self._sparse, indexing="ij")
        return grids if self._sparse else manipulation.stack(grids)


mgrid, ogrid = _Grid(False), _Grid(True)


@public
def ix_(*args: ArrayLike) -> tuple[Tensor, ...]:
    """A key that picks every combination of the positions. Bools wait."""
    lines = []
    for axis, given in enumerate(args):
        x = as_array(given)
        if x.ndim != 1:
            raise InvalidArgumentError("each cross index must be 1 dimensional")
        x = x.nonzero()[0] if kind(x) == "b" else x if x.size or hasattr(given, "dtype") else x.astype(dtypes.int64)
        lines.append(lined_up(x, axis, len(args)))
    return tuple(lines)


@public
def unravel_index(indices: ArrayLike, shape: Any, order: str = "C") -> tuple[Any, ...]:
    """The coordinates of flat positions. It waits, to refuse one that is out of range."""
    lengths = sizes(shape)
    if isinstance(indices, int | np.integer):
        return np.unravel_index(indices, lengths, "F" if is_fortran(order) else "C")
    rest, total, found = as_positions(indices), math.prod(lengths), []
    rest = unless((rest < 0) | (rest >= total), rest, f"an index is out of bounds for an array with size {total}")
    for size in lengths if is_fortran(order) else lengths[::-1]:
        found.append(rest % size)
        rest = rest // size
    return tuple(found if is_fortran(order) else found[::-1])


@public
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Tensor:
    """The flat positions of coordinates. With "raise" it waits."""
    lengths = sizes(dims)
    modes = [mode] * len(lengths) if isinstance(mode, str) else mode
    if not len(multi_index) == len(modes) == len(lengths) or math.prod(lengths) >= 1 << 63:
        raise InvalidArgumentError(f"cannot ravel {len(multi_index)} coordinates in an array of shape {brief(dims)}")
    axes = list(zip(map(as_positions, multi_index), lengths, modes))
    total, is_wrong = as_array(0), as_array(False)
    for x, size, how in axes[::-1] if is_fortran(order) else axes:
        x = confined(x, size, how)
        total, is_wrong = total * size + x, is_wrong | (x < 0) | (x >= size)
    return unless(is_wrong, total, "invalid entry in coordinates array") if "raise" in modes or 0 in lengths else total


def ndenumerate(arr: ArrayLike) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Each position, and the element there."""
    x = as_array(arr)
    return ((position, x[position]) for position in np.ndindex(x.shape))
