"""`pad`. The common modes are one op, and the others go an axis at a time."""

from typing import Any

import numpy as np

from tensorwire.functions import manipulation
from tensorwire.numpy.conventions import ArrayLike, as_array, axis_of, kind, on_host, part, public
from tensorwire.numpy.creation import linspace
from tensorwire.numpy.quantiles import median
from tensorwire.tensor.base import Tensor
from tensorwire_shared.errors import InvalidArgumentError, UnsupportedError, brief
from tensorwire_shared.ops.shapes import resized

_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(("maximum", "minimum", "mean", "median"), "stat_length"),
    **dict.fromkeys(("edge", "wrap", "empty")),
}


@public
def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Tensor:
    """With elements added around it. `mode` is any of NumPy's but a function."""
    x = as_array(array)
    if callable(mode):
        raise UnsupportedError("pad: a function as the mode is not supported; pad with zeros, and write to the edges")
    if mode not in _OPTIONS:
        raise InvalidArgumentError(f"pad: the mode {brief(mode)} is not supported")
    if unknown := kwargs.keys() - {_OPTIONS[mode]}:
        raise InvalidArgumentError(f"pad: unsupported keyword arguments for the mode {mode!r}: {unknown}")
    if isinstance(pad_width, dict):
        by_axis = {axis_of(x, axis): np.broadcast_to(width, 2) for axis, width in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    option = next(iter(kwargs.values()), None)
    if mode in ("constant", "empty"):
        return manipulation.pad(x, pad_width, constant_values=0 if option is None else on_host(option))
    if mode in ("edge", "wrap", "reflect", "symmetric") and option in (None, "even"):
        return manipulation.pad(x, pad_width, mode)
    if _OPTIONS[mode] == "reflect_type" and option != "odd":
        raise InvalidArgumentError(f"pad: reflect_type is 'even' or 'odd', not {brief(option)}")
    widths, options = (np.broadcast_to(on_host(given), (x.ndim, 2)).tolist() for given in (pad_width, option))
    if min(map(min, widths), default=0) < 0:
        raise InvalidArgumentError("pad: the widths cannot be negative")
    for axis in range(x.ndim):
        sides = zip((manipulation.flip(x, axis), x), widths[axis], options[axis])
        before, after = (_continued(side, axis, width, mode, setting) for side, width, setting in sides)
        x = manipulation.concat([manipulation.flip(before, axis), x, after], axis)
    return x


def _continued(x: Tensor, axis: int, width: int, mode: str, option: Any) -> Tensor:
    """What follows the end of an axis."""
    length, edge = x.shape[axis], part(x, axis, slice(-1, None))
    if mode == "linear_ramp":
        ramp = linspace(option or 0, edge.squeeze(axis), width, endpoint=False, dtype=x.dtype, axis=axis)
        return manipulation.flip(ramp, axis)
    if mode in ("reflect", "symmetric"):
        skip = int(mode == "reflect" and length > 1)
        while x.shape[axis] < length + width:
            mirrored = part(manipulation.flip(x, axis), axis, slice(skip, None))
            x = manipulation.concat([x, 2 * part(x, axis, slice(-1, None)) - mirrored], axis)
        return part(x, axis, slice(length, length + width))
    sample = x if option is None else part(x, axis, slice(max(length - option, 0), None))
    value = (
        median(sample, axis, keepdims=True)
        if mode == "median"
        else getattr(sample, mode.removesuffix("imum"))(axis, keepdims=True)
    )
    value = value.round() if kind(x) in "iu" else value
    return manipulation.broadcast_to(value.astype(x.dtype), resized(x.shape, axis, width))
