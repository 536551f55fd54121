"""Reductions and running totals."""

import math
from typing import Any

from tensorwire.autograd.shaping import conjugate, expand, filled, restore_axes
from tensorwire.autograd.shaping import widened as widened
from tensorwire.functions.arguments import Integers, Operand, integer, optional_dtype, optional_integers, tensor
from tensorwire.functions.arithmetic import divide, multiply
from tensorwire.functions.logic import isnan, where
from tensorwire.functions.manipulation import broadcast_to, concat, flip, moveaxis, pad, reshape, sliced
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient, no_gradient
from tensorwire.tensor.tape import Like
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.shapes import is_fixed, known, normal_axes, normal_axis, product, resized, stated

Axes = tuple[int, ...] | None


def reduce(name: str, x: Operand, axis: Integers | None, keepdims: bool, **attrs: Any) -> Tensor:
    return apply(name, x, axis=optional_integers(axis), keepdims=bool(keepdims), **attrs)


def sum(x: Operand, /, axis: Integers | None = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum over the axes, by default all. Small integers are widened to 64 bits."""
    return reduce("sum", x, axis, keepdims, dtype=optional_dtype(dtype))


gradient("sum", lambda g, x_like, axis, keepdims: expand(restore_axes(g, x_like, axis, keepdims), x_like))


def count(like: Like, axis: Axes) -> int | Tensor:
    """How many elements each result of a reduction takes in. It is a tensor where a program leaves that open."""
    size = product(like.shape[n] for n in normal_axes(axis, like.ndim))
    return sum(filled("ones", like, dtypes.working(like.dtype)), axis, keepdims=True) if not is_fixed(size) else size


def mean(x: Operand, /, axis: Integers | None = None, *, keepdims: bool = False) -> Tensor:
    """The mean over the axes, by default all."""
    return reduce("mean", x, axis, keepdims)


def _divided(g: Tensor, divisor: float | Tensor) -> Tensor:
    """In float32 for a 16-bit float, since a count of 70,000 is infinite in float16."""
    return divide(widened(g), divisor).astype(g.dtype, copy=False)


def _mean_gradient(g: Tensor, x_like: Like, axis: Axes, keepdims: bool) -> Tensor:
    return expand(_divided(restore_axes(g, x_like, axis, keepdims), count(x_like, axis)), x_like)


gradient("mean", _mean_gradient)


def var(x: Operand, /, axis: Integers | None = None, *, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The variance over the axes. The divisor is the count minus `correction`."""
    return reduce("var", x, axis, keepdims, correction=float(correction))


def _var_gradient(g: Tensor, x: Tensor, axis: Axes, keepdims: bool, correction: float) -> Tensor:
    g, x = widened(restore_axes(g, x, axis, keepdims)), widened(x)
    return _divided(g * 2 * (x - mean(x, axis, keepdims=True)), count(x, axis) - correction)


gradient("var", _var_gradient)


def std(x: Operand, /, axis: Integers | None = None, *, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The standard deviation over the axes. The divisor is the count minus `correction`."""
    return reduce("std", x, axis, keepdims, correction=float(correction))


def _std_gradient(g: Tensor, x: Tensor, out: Tensor, axis: Axes, keepdims: bool, correction: float) -> Tensor:
    """It centres twice. For equal elements the rounding of one mean would be all that is left to divide by `out`."""
    x = widened(x)
    centred = x - mean(x, axis, keepdims=True)
    return _var_gradient(widened(g) / where(out == 0, 1, out) / 2, centred, axis, keepdims, correction)


gradient("std", _std_gradient)


def max(x: Operand, /, axis: Integers | None = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over the axes. Ties share the gradient evenly."""
    return reduce("max", x, axis, keepdims)


def min(x: Operand, /, axis: Integers | None = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element over the axes. Ties share the gradient evenly."""
    return reduce("min", x, axis, keepdims)


def extreme_gradient(g: Tensor, x: Tensor, out: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    winners = (x == restore_axes(out, x, axis, keepdims)) | isnan(x)
    ties = sum(winners, axis, dtype=dtypes.working(g.dtype), keepdims=True)
    return where(winners, restore_axes(g, x, axis, keepdims) / ties, 0)


gradient("max", extreme_gradient)
gradient("min", extreme_gradient)


def prod(x: Operand, /, axis: Integers | None = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product over the axes, by default all. Small integers are widened to 64 bits."""
    return reduce("prod", x, axis, keepdims, dtype=optional_dtype(dtype))


def products_of_others(x: Tensor, axis: int) -> Tensor:
    """For each element, the product of the rest of its lane. It divides by nothing, so zeros are no trouble."""

    def before(lane: Tensor) -> Tensor:
        return sliced(cumulative_prod(lane, axis=axis, include_initial=True), axis, None, -1)

    return before(x) * flip(before(flip(x, axis)), axis)


def _prod_gradient(g: Tensor, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = normal_axes(axis, x.ndim)
    last = range(x.ndim - len(axes), x.ndim)
    lanes = moveaxis(x.astype(g.dtype, copy=False), axes, last)
    shape = stated(lanes.shape, "the gradient of prod")
    others = products_of_others(reshape(lanes, (*shape[: last.start], math.prod(shape[last.start :]))), -1)
    others = conjugate(moveaxis(reshape(others, shape), last, axes))
    return multiply(restore_axes(g, x, axis, keepdims), others)


gradient("prod", _prod_gradient)


def _cumulative(name: str, x: Operand, axis: int | None, dtype: Any, initial: int | None) -> Tensor:
    x = tensor(x)
    if axis is None and x.ndim > 1:
        raise InvalidArgumentError(f"{name}: a tensor of shape {x.shape} needs an axis")
    x = x if x.ndim else reshape(x, 1)
    axis = normal_axis(integer(axis or 0), x.ndim)
    out = apply(name, x, axis=axis, dtype=optional_dtype(dtype))
    widths = [(int(n == axis), 0) for n in range(x.ndim)]
    return out if initial is None else pad(out, widths, constant_values=initial)


def cumulative_sum(
    x: Operand, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Running sums along an axis, starting with 0 if `include_initial`."""
    return _cumulative("cumulative_sum", x, axis, dtype, 0 if include_initial else None)


gradient("cumulative_sum", lambda g, axis: flip(cumulative_sum(flip(g, axis), axis=axis), axis))


def cumulative_prod(
    x: Operand, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Running products along an axis, starting with 1 if `include_initial`."""
    return _cumulative("cumulative_prod", x, axis, dtype, 1 if include_initial else None)


def _cumulative_prod_gradient(g: Tensor, x: Tensor, out: Tensor, axis: int) -> Tensor:
    """The product before each element, times s[i] = g[i] + x[i + 1] * s[i + 1], found by doubling, not division."""

    def shifted(t: Tensor, by: int, fill: int = 0) -> Tensor:
        """Element i is t[i + by]."""
        widths = [(0, 0)] * t.ndim
        if by < 0:
            widths[axis] = -by, 0
            return sliced(pad(t, widths, constant_values=fill), axis, None, by)
        widths[axis] = 0, by
        return sliced(pad(t, widths, constant_values=fill), axis, by)

    factors, span = shifted(conjugate(x.astype(g.dtype, copy=False)), 1), 1
    while span < known((x.shape[axis],), "the gradient of cumulative_prod")[0]:
        g = g + factors * shifted(g, span)
        factors = factors * shifted(factors, span)
        span *= 2
    return multiply(g, conjugate(shifted(out, -1, 1)))


gradient("cumulative_prod", _cumulative_prod_gradient)


def all(x: Operand, /, axis: Integers | None = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element over the axes is true."""
    return reduce("all", x, axis, keepdims)


def any(x: Operand, /, axis: Integers | None = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element over the axes is true."""
    return reduce("any", x, axis, keepdims)


no_gradient("all", "any")


def diff(x: Operand, /, n: int = 1, axis: int = -1, *, prepend: Operand = None, append: Operand = None) -> Tensor:
    """Differences between neighbours along an axis, taken `n` times, after joining `prepend` and `append` on."""
    x, axis = tensor(x), integer(axis)
    if integer(n) < 0:
        raise InvalidArgumentError(f"diff: n cannot be negative: {n}")
    parts = [to_tensor(part, near=x) for part in (prepend, x, append) if part is not None]
    edge = resized(x.shape, axis, 1)
    parts = [part if part.ndim else broadcast_to(part, edge) for part in parts]
    out = concat(parts, axis) if len(parts) > 1 or not n else parts[0]
    name = "not_equal" if out.dtype == dtypes.bool_ else "subtract"
    for _ in range(n):
        out = apply(name, sliced(out, axis, 1), sliced(out, axis, None, -1))
    return out
