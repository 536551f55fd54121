"""Calling a Python function on parts of an array. It runs once for each part; `tw.vmap` would trace it just once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire import tree
from tensorwire.functions import creation, manipulation
from tensorwire.functions.arguments import integers
from tensorwire.numpy.conventions import ArrayLike, Axes, as_array, axis_of, downloaded, public, uploaded
from tensorwire.tensor.base import NUMPY, Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError


@public
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any) -> Tensor:
    """The function of each lane along an axis. The lanes stay on the server."""
    x = as_array(arr)
    axis = axis_of(x, axis)
    rows = manipulation.moveaxis(x, axis, -1)
    rows._manner = NUMPY
    results = [as_array(func1d(rows[(*at, ...)], *args, **kwargs), near=x).copy() for at in np.ndindex(rows.shape[:-1])]
    if not results:
        raise InvalidArgumentError("cannot apply_along_axis when any iteration dimensions are 0")
    first = results[0]
    stacked = manipulation.stack([each.astype(first.dtype, copy=False) for each in results])
    stacked = stacked.reshape((*rows.shape[:-1], *first.shape))
    return manipulation.moveaxis(stacked, range(x.ndim - 1, stacked.ndim), range(axis, axis + first.ndim))


@public
def apply_over_axes(func: Callable[[Tensor, int], Tensor], a: ArrayLike, axes: Axes) -> Tensor:
    """Reduce by `func(a, axis)` along each axis in turn, and keep the axes."""
    x = as_array(a)
    for axis in integers(axes):
        result = func(x, axis_of(x, axis))
        if x.ndim - result.ndim not in (0, 1):
            raise InvalidArgumentError("the function is not returning an array of the correct shape")
        x = result if result.ndim == x.ndim else manipulation.expand_dims(result, axis_of(x, axis))
    return x


@public
def piecewise(x: ArrayLike, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Tensor:
    """Where each condition is true, a number or a function of those elements. One more is for the rest."""
    array = as_array(x)
    conditions = as_array(condlist, dtypes.bool_, array)
    pieces = list(conditions if conditions.ndim > array.ndim else conditions[None])
    if len(funclist) == len(pieces) + 1:
        pieces.append(~manipulation.stack(pieces).any(0))
    if len(funclist) != len(pieces):
        raise InvalidArgumentError(
            f"with {len(pieces)} condition(s), either {len(pieces)} or {len(pieces) + 1} functions are expected"
        )
    result = creation.zeros_like(array)
    for piece, function in zip(pieces, funclist):
        if not callable(function):
            result[piece] = function
        elif (chosen := array[piece]).size:
            result[piece] = function(chosen, *args, **kw)
    return result


class vectorize(np.vectorize):
    """Python can run the function only on the client, so this downloads the arrays and uploads the results."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*map(downloaded, args), **{key: downloaded(value) for key, value in kwargs.items()})
        return tree.map_leaves(uploaded, result)
