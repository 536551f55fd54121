"""Elementwise roots, exponentials, logarithms and trigonometry. Integers are promoted as in NumPy."""

import math

from tensorwire.autograd.shaping import beside_numbers, conjugate, widened
from tensorwire.functions.arguments import Operand
from tensorwire.functions.arithmetic import divide, square
from tensorwire.functions.logic import isnan, where
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient, refuse_gradient


def sqrt(x: Operand, /) -> Tensor:
    """The square root."""
    return apply("sqrt", x)


gradient("sqrt", lambda g, out: g / conjugate(2 * out))


def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """sqrt(x1 ** 2 + x2 ** 2), without overflow."""
    return apply("hypot", x1, x2)


def _over_length(side: Operand, length: Tensor) -> Tensor:
    return divide(side, where(length == 0, 1, length))


gradient("hypot", lambda g, x, out: g * _over_length(x, out), lambda g, y, out: g * _over_length(y, out))


def exp(x: Operand, /) -> Tensor:
    """e ** x."""
    return apply("exp", x)


gradient("exp", lambda g, out: g * conjugate(out))


def expm1(x: Operand, /) -> Tensor:
    """exp(x) - 1, accurate near 0."""
    return apply("expm1", x)


gradient("expm1", lambda g, x: g * conjugate(exp(x)))


def log(x: Operand, /) -> Tensor:
    """The natural logarithm."""
    return apply("log", x)


gradient("log", lambda g, x: g / conjugate(x))


def log1p(x: Operand, /) -> Tensor:
    """log(1 + x), accurate near 0."""
    return apply("log1p", x)


gradient("log1p", lambda g, x: g / conjugate(1 + x))


def log2(x: Operand, /) -> Tensor:
    """The logarithm to base 2."""
    return apply("log2", x)


gradient("log2", lambda g, x: g / conjugate(widened(x) * math.log(2)))


def log10(x: Operand, /) -> Tensor:
    """The logarithm to base 10."""
    return apply("log10", x)


gradient("log10", lambda g, x: g / conjugate(widened(x) * math.log(10)))


def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """log(exp(x1) + exp(x2)), without overflow."""
    return apply("logaddexp", x1, x2)


def _share_of_sum(x: Operand, y: Operand) -> Tensor:
    """exp(x) / (exp(x) + exp(y)), from the difference, which the rounded result has lost. Equal infinities tie."""
    x, y = beside_numbers(x, y)
    gap = x - y
    return apply("sigmoid", where(isnan(gap) & (x == y), 0, gap))


gradient("logaddexp", lambda g, x, y: g * _share_of_sum(x, y), lambda g, x, y: g * _share_of_sum(y, x))


def sin(x: Operand, /) -> Tensor:
    """The sine."""
    return apply("sin", x)


gradient("sin", lambda g, x: g * conjugate(cos(x)))


def cos(x: Operand, /) -> Tensor:
    """The cosine."""
    return apply("cos", x)


gradient("cos", lambda g, x: -g * conjugate(sin(x)))


def tan(x: Operand, /) -> Tensor:
    """The tangent."""
    return apply("tan", x)


gradient("tan", lambda g, out: g * conjugate(1 + out * out))


def asin(x: Operand, /) -> Tensor:
    """The inverse sine."""
    return apply("asin", x)


gradient("asin", lambda g, x: g / conjugate(sqrt(1 - x * x)))


def acos(x: Operand, /) -> Tensor:
    """The inverse cosine."""
    return apply("acos", x)


gradient("acos", lambda g, x: -g / conjugate(sqrt(1 - x * x)))


def atan(x: Operand, /) -> Tensor:
    """The inverse tangent."""
    return apply("atan", x)


gradient("atan", lambda g, x: g / conjugate(1 + square(widened(x))))


def atan2(x1: Operand, x2: Operand, /) -> Tensor:
    """The angle of the point (x2, x1), between -pi and pi."""
    return apply("atan2", x1, x2)


def _angle_slope(side: Operand, other: Operand) -> Tensor:
    """side / (side ** 2 + other ** 2), without forming the squares, and 0 at the origin."""
    side, other = beside_numbers(side, other)
    length = hypot(side, other)
    return _over_length(_over_length(side, length), length)


gradient("atan2", lambda g, x, y: g * _angle_slope(y, x), lambda g, x, y: -g * _angle_slope(x, y))


def sinh(x: Operand, /) -> Tensor:
    """The hyperbolic sine."""
    return apply("sinh", x)


gradient("sinh", lambda g, x: g * conjugate(cosh(x)))


def cosh(x: Operand, /) -> Tensor:
    """The hyperbolic cosine."""
    return apply("cosh", x)


gradient("cosh", lambda g, x: g * conjugate(sinh(x)))


def tanh(x: Operand, /) -> Tensor:
    """The hyperbolic tangent."""
    return apply("tanh", x)


gradient("tanh", lambda g, out: g * conjugate(1 - out * out))


def asinh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic sine."""
    return apply("asinh", x)


gradient("asinh", lambda g, out: g / conjugate(cosh(out)))


def acosh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic cosine."""
    return apply("acosh", x)


gradient("acosh", lambda g, out: g / conjugate(sinh(out)))


def atanh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic tangent."""
    return apply("atanh", x)


gradient("atanh", lambda g, x: g / conjugate(1 - x * x))


def erf(x: Operand, /) -> Tensor:
    """The error function."""
    return apply("erf", x)


gradient("erf", lambda g, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)))


refuse_gradient("special", "it serves the PyTorch device, whose gradients are PyTorch's own")
