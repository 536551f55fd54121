"""Elementwise arithmetic, rounding and complex parts."""

import builtins
import math
from collections.abc import Sequence

from tensorwire.autograd.shaping import beside_numbers, conjugate, widened
from tensorwire.functions.arguments import Operand, integer, tensor
from tensorwire.functions.creation import full_like, zeros_like
from tensorwire.functions.data_types import result_type
from tensorwire.functions.logic import equal, greater, where
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient, joint_gradient
from tensorwire.tensor.tape import Like
from tensorwire.tensor.views import take_view
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError


def add(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 + x2."""
    return apply("add", x1, x2)


gradient("add", lambda g: g, lambda g: g)


def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 - x2."""
    return apply("subtract", x1, x2)


gradient("subtract", lambda g: g, lambda g: -g)


def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 * x2."""
    return apply("multiply", x1, x2)


gradient("multiply", lambda g, y: g * conjugate(y), lambda g, x: g * conjugate(x))


def divide(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 / x2."""
    return apply("divide", x1, x2)


gradient("divide", lambda g, y: g / conjugate(y), lambda g, y, out: -g * conjugate(out / y))


def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 // x2."""
    return apply("floor_divide", x1, x2)


gradient("floor_divide", lambda g: zeros_like(g), lambda g: zeros_like(g))


def remainder(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 % x2, which has the sign of x2."""
    return apply("remainder", x1, x2)


gradient("remainder", lambda g: g, lambda g, x, y: -g * floor_divide(*beside_numbers(x, y)))


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 ** x2."""
    return apply("pow", x1, x2)


gradient(
    "pow",
    lambda g, x, y: g * conjugate(_power_slope(x, y)),
    lambda g, x, out: g * conjugate(out * _log_of_base(x, out)),
)


def negative(x: Operand, /) -> Tensor:
    """-x."""
    return apply("negative", x)


gradient("negative", lambda g: -g)


def positive(x: Operand, /) -> Tensor:
    """+x, which is a copy."""
    return apply("positive", x)


gradient("positive", lambda g: g)


def reciprocal(x: Operand, /) -> Tensor:
    """1 / x."""
    return apply("reciprocal", x)


gradient("reciprocal", lambda g, out: -g * conjugate(square(widened(out))))


def square(x: Operand, /) -> Tensor:
    """x * x."""
    return apply("square", x)


gradient("square", lambda g, x: g * conjugate(2 * x))


def abs(x: Operand, /) -> Tensor:
    """The absolute value. Its gradient at 0 is 0."""
    return apply("abs", x)


gradient("abs", lambda g, x: g * sign(x))


def sign(x: Operand, /) -> Tensor:
    """x / abs(x), and 0 at 0."""
    return apply("sign", x)


gradient("sign", lambda g, x, out: _sign_gradient(g, x, out))


def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    """The magnitude of x1 with the sign of x2."""
    return apply("copysign", x1, x2)


gradient("copysign", lambda g, x, out: g * sign(x) * sign(out), lambda g: zeros_like(g))


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The next value of the dtype after x1, towards x2."""
    return apply("nextafter", x1, x2)


gradient("nextafter", lambda g: g, lambda g: zeros_like(g))


def maximum(x1: Operand, x2: Operand, /) -> Tensor:
    """The larger of the two, or NaN if either is. A tie splits the gradient evenly."""
    return apply("maximum", x1, x2)


gradient("maximum", lambda g, x, y: _share(g, x, y), lambda g, x, y: _share(g, y, x))


def minimum(x1: Operand, x2: Operand, /) -> Tensor:
    """The smaller of the two, or NaN if either is. A tie splits the gradient evenly."""
    return apply("minimum", x1, x2)


gradient("minimum", lambda g, x, y: _share(g, y, x), lambda g, x, y: _share(g, x, y))


def ceil(x: Operand, /) -> Tensor:
    """The smallest integer that is not below x."""
    return apply("ceil", x)


gradient("ceil", lambda g, x_like: _step_gradient(g, x_like))


def floor(x: Operand, /) -> Tensor:
    """The largest integer that is not above x."""
    return apply("floor", x)


gradient("floor", lambda g, x_like: _step_gradient(g, x_like))


def trunc(x: Operand, /) -> Tensor:
    """The nearest integer towards zero."""
    return apply("trunc", x)


gradient("trunc", lambda g, x_like: _step_gradient(g, x_like))


def conj(x: Operand, /) -> Tensor:
    """The complex conjugate."""
    return apply("conj", x)


gradient("conj", lambda g: conjugate(g))


def round(x: Operand, /, decimals: int = 0) -> Tensor:
    """The nearest integer, or the nearest number with that many decimals. A tie goes to the even one."""
    x = tensor(x)
    if integer(decimals) == 0 or (decimals > 0 and dtypes.KIND[x.dtype] in "biu"):
        return apply("round", x)
    scale = 10.0 ** builtins.min(builtins.abs(decimals), 308)
    wide = x.astype(dtypes.working(x.dtype), copy=False)  # 1000 * 100 is infinite in float16
    rounded = apply("round", wide * scale) / scale if decimals > 0 else apply("round", wide / scale) * scale
    return rounded.astype(x.dtype, copy=False)


gradient("round", lambda g, x_like: _step_gradient(g, x_like))


def real(x: Operand, /) -> Tensor:
    """The real part, as a view."""
    return take_view("real", x)


def imag(x: Operand, /) -> Tensor:
    """The imaginary part, as a view. That of a real tensor is zeros."""
    x = tensor(x)
    return take_view("imag", x) if dtypes.KIND[x.dtype] == "c" else zeros_like(x)


gradient("real", lambda g: g)
gradient("imag", lambda g: g * 1j)


def clip(x: Operand, /, min: Operand = None, max: Operand = None) -> Tensor:
    """`x` limited to the range from `min` to `max`. At a bound, the gradient goes to `x`."""
    x = tensor(x)
    if min is None and max is None:
        return tensor(x).copy()
    if x.dtype == dtypes.bool_:
        raise InvalidArgumentError("clip: a bool tensor cannot be clipped")
    values = dtypes.INTEGER_RANGE.get(x.dtype)
    lowest, highest = (values.start, values.stop - 1) if values else (-math.inf, math.inf)
    bounds = []
    for bound in (lowest if min is None else min), (highest if max is None else max):
        if type(bound) is int:
            bound = builtins.min(builtins.max(bound, lowest), highest)
        bounds.append(bound)
    return apply("clip", x, *bounds)


def _clip_gradients(g: Tensor, xs: Sequence[Operand], wanted: Sequence[bool]) -> list[Tensor | None]:
    x, low, high = beside_numbers(*xs)
    for_x, for_low, for_high = wanted
    return [
        where((x >= low) & (x <= high), g, 0) if for_x else None,
        where((x < low) & (low <= high), g, 0) if for_low else None,
        where((x > high) | (low > high), g, 0) if for_high else None,
    ]


joint_gradient("clip", _clip_gradients)


def _power_slope(x: Tensor, y: Operand) -> Tensor | int:
    """y * x ** (y - 1), without making NaN of 0 * 0 ** -1."""
    if isinstance(y, Tensor):
        x, y = widened(x), y if y._value.spec.weak else widened(y)
        is_flat = y == 0
        if dtypes.KIND[result_type(x, y)] not in "biu":  # an integer has no negative powers at all
            is_flat = is_flat & (1 / abs(x) == math.inf)
        return multiply(y, x ** (y - 1 + is_flat))
    if y == 0:
        return 0
    if y == 2:
        return 2 * x
    return multiply(y, widened(x) ** (y - 1))


def _log_of_base(x: Operand, out: Tensor) -> Tensor:
    dtype = dtypes.working(out.dtype)
    base = x.astype(dtype, copy=False) if isinstance(x, Tensor) else full_like(out, x, dtype=dtype, shape=())
    return apply("log", where(base == 0, 1, base))


def _sign_gradient(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    if dtypes.KIND[x.dtype] != "c":
        return zeros_like(g)
    return 1j * out * imag(g * conj(out)) / where(x == 0, 1, abs(x))


def _step_gradient(g: Tensor, like: Like) -> Tensor:
    """Rounding is flat between the steps, and does nothing to an integer."""
    return g if dtypes.KIND[like.dtype] in "iu" else zeros_like(g)


def _share(g: Tensor, larger: Operand, smaller: Operand) -> Tensor:
    larger, smaller = beside_numbers(larger, smaller)
    return where(greater(larger, smaller), g, where(equal(larger, smaller), g / 2, 0))
