"""Taking, choosing and putting by position or by condition."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensorwire.functions import arithmetic, creation, indexing, logic, manipulation
from tensorwire.numpy.conventions import (
    ArrayLike,
    along,
    as_array,
    as_arrays,
    as_operands,
    into,
    kind,
    lined_up,
    part,
    public,
    unless,
    written,
)
from tensorwire.numpy.data_types import result_type
from tensorwire.numpy.sorting import flatnonzero
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidIndexError, InvalidTypeError, brief


def as_positions(indices: ArrayLike, near: Tensor | None = None) -> Tensor:
    found = as_array(indices, near=near)
    if kind(found) not in "biu" and (found.size or hasattr(indices, "dtype")):
        raise InvalidTypeError(f"indices must be integers, not {found.dtype}")
    return found.astype(dtypes.int64, copy=False)


def confined(positions: Tensor, length: int, mode: str) -> Tensor:
    """With "raise" they are left as they are."""
    if mode not in ("raise", "wrap", "clip"):
        raise InvalidArgumentError(f"mode must be 'raise', 'wrap' or 'clip', not {brief(mode)}")
    return (
        positions
        if mode == "raise"
        else positions % length
        if mode == "wrap"
        else arithmetic.clip(positions, 0, length - 1)
    )


@public
def take(a: ArrayLike, indices: ArrayLike, axis: int | None = None, out: Any = None, mode: str = "raise") -> Tensor:
    """The slices at the positions along an axis, or the elements of the flattened array."""
    x, axis = along(as_array(a), axis)
    if mode == "raise" and type(indices) is int:
        return into(out, part(x, axis, indices).copy())
    return into(out, indexing.take(x, confined(as_positions(indices, x), x.shape[axis], mode), axis))


def _lane_key(arr: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    if kind(indices) not in "iu":
        raise InvalidIndexError("`indices` must be an integer array")
    if indices.ndim != arr.ndim:
        raise InvalidArgumentError(
            "`indices` and `arr` must have the same number of dimensions, or a single one with no axis"
        )
    lines = (lined_up(creation.arange(size, device=arr.place), n, arr.ndim) for n, size in enumerate(arr.shape))
    return tuple(indices if n == axis else line for n, line in enumerate(lines))


@public
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Tensor:
    """For each lane along an axis, the elements at that lane's positions."""
    x, positions = as_arrays(arr, indices)
    return indexing.take_along_axis(x, positions, axis)


def put_along_axis(arr: Tensor, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    """For each lane along an axis, write the values at that lane's positions."""
    x, along_axis = along(written(arr, "put_along_axis"), axis)
    x[_lane_key(x, as_array(indices, near=arr), along_axis)] = values
    if axis is None:
        arr[...] = x.reshape(arr.shape)


def _cycled(values: ArrayLike, positions: Tensor, target: Tensor) -> Tensor | None:
    """The values at these positions, starting over as often as needed. None if there are none."""
    flat = as_array(values, target.dtype, target).reshape(-1)
    return None if not flat.size else flat[0] if flat.size == 1 else flat[positions % flat.size]


def put(a: Tensor, ind: ArrayLike, v: ArrayLike, mode: str = "raise") -> None:
    """Write the values, repeated as needed, at positions in the flattened array."""
    positions = confined(as_positions(ind, written(a, "put")).reshape(-1), a.size, mode)
    if (values := _cycled(v, creation.arange(positions.size, device=a.place), a)) is not None:
        (a if a.ndim else a[None])[_flat_key(positions, a)] = values


def _flat_key(positions: Tensor, a: Tensor) -> Any:
    """A key for positions in the flattened array. One that is out of range stays so."""
    key, rest = [], positions
    for size in a.shape[:0:-1]:
        key.append(rest % size)
        rest = rest // size
    return rest, *key[::-1]


def _mask_for(a: Tensor, mask: ArrayLike, name: str) -> Tensor:
    found = as_array(mask, dtypes.bool_, written(a, name))
    if found.size != a.size:
        raise InvalidArgumentError(f"{name}: the mask and the data must be the same size")
    return found.reshape(a.shape)


def putmask(a: Tensor, /, mask: ArrayLike, values: ArrayLike) -> None:
    """Where the mask is true, write the value at the same flat position, with the values repeated as needed."""
    chosen = _mask_for(a, mask, "putmask")
    if (spread := _cycled(values, creation.arange(a.size, device=a.place).reshape(a.shape), a)) is not None:
        a[...] = logic.where(chosen, spread, a)


def place(arr: Tensor, mask: ArrayLike, vals: ArrayLike) -> None:
    """Where the mask is true, write the values one after another, repeated as needed."""
    chosen = _mask_for(arr, mask, "place")
    spread = _cycled(vals, chosen.cumsum().reshape(arr.shape) - 1, arr)
    if spread is None:
        unless(chosen, chosen, "Cannot insert from an empty array!")
    else:
        arr[...] = logic.where(chosen, spread, arr)


@public
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None, out: Any = None) -> Tensor:
    """The slices where a vector of conditions is true. It waits."""
    chosen, x = as_arrays(condition, a)
    if chosen.ndim != 1:
        raise InvalidArgumentError("the condition must be a 1-d array")
    return take(x, flatnonzero(chosen), axis, out)


def extract(condition: ArrayLike, arr: ArrayLike) -> Tensor:
    """The elements where the condition is true. It waits."""
    chosen, x = as_arrays(condition, arr)
    return take(x, flatnonzero(chosen))


@public
def choose(a: ArrayLike, choices: Any, out: Any = None, mode: str = "raise") -> Tensor:
    """Each element from the choice that `a` names there. With "raise" it waits."""
    options = as_operands(*choices)
    which, dtype = confined(as_positions(a), len(options), mode), result_type(*options)
    if mode == "raise":
        which = unless((which < 0) | (which >= len(options)), which, "invalid entry in choice array")
    which, *spread = manipulation.broadcast_arrays(which, *(as_array(x, dtype, which) for x in options))
    return into(
        out, indexing.take_along_axis(manipulation.stack(spread), which[None], 0).reshape(which.shape, copy=True)
    )


@public
def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Tensor:
    """Each element from the first choice whose condition is true there."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise InvalidArgumentError("select needs as many choices as conditions, and at least one")
    conditions, (*choices, last) = as_arrays(*condlist), as_operands(*choicelist, default)
    if any(kind(condition) != "b" for condition in conditions):
        raise InvalidTypeError("invalid entry in condlist: each should be a boolean array")
    result = as_array(last, result_type(*choices, last), conditions[0])
    for condition, choice in zip(conditions[::-1], choices[::-1]):
        result = logic.where(condition, choice, result)
    return result


class flatiter:
    """What `x.flat` gives: the array as a vector, to read and to write."""

    def __init__(self, base: Tensor) -> None:
        self.base = base

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return self.base.reshape(-1)[key].copy()

    def __setitem__(self, key: Any, values: ArrayLike) -> None:
        put(self.base, creation.arange(len(self), device=self.base.place)[key], values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.base.flatten().__array__(dtype, copy)

    def copy(self) -> Tensor:
        return self.base.flatten()
