"""Elementwise comparisons, tests and bit operations."""

from tensorwire.functions.arguments import Operand
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient, no_gradient

no_gradient("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
no_gradient("isfinite", "isinf", "isnan", "signbit")
no_gradient("logical_and", "logical_or", "logical_xor", "logical_not")
no_gradient("bitwise_and", "bitwise_or", "bitwise_xor")
no_gradient("bitwise_invert", "bitwise_left_shift", "bitwise_right_shift")


def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 == x2."""
    return apply("equal", x1, x2)


def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 != x2."""
    return apply("not_equal", x1, x2)


def less(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 < x2."""
    return apply("less", x1, x2)


def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 <= x2."""
    return apply("less_equal", x1, x2)


def greater(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 > x2."""
    return apply("greater", x1, x2)


def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 >= x2."""
    return apply("greater_equal", x1, x2)


def isfinite(x: Operand, /) -> Tensor:
    """Whether x is neither infinite nor NaN."""
    return apply("isfinite", x)


def isinf(x: Operand, /) -> Tensor:
    """Whether x is infinite."""
    return apply("isinf", x)


def isnan(x: Operand, /) -> Tensor:
    """Whether x is NaN."""
    return apply("isnan", x)


def signbit(x: Operand, /) -> Tensor:
    """Whether the sign bit is set, as it is for -0.0."""
    return apply("signbit", x)


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether both are true."""
    return apply("logical_and", x1, x2)


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether either is true."""
    return apply("logical_or", x1, x2)


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether exactly one is true."""
    return apply("logical_xor", x1, x2)


def logical_not(x: Operand, /) -> Tensor:
    """Whether x is false."""
    return apply("logical_not", x)


def bitwise_and(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 & x2."""
    return apply("bitwise_and", x1, x2)


def bitwise_or(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 | x2."""
    return apply("bitwise_or", x1, x2)


def bitwise_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 ^ x2."""
    return apply("bitwise_xor", x1, x2)


def bitwise_invert(x: Operand, /) -> Tensor:
    """~x."""
    return apply("bitwise_invert", x)


def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 << x2."""
    return apply("bitwise_left_shift", x1, x2)


def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 >> x2."""
    return apply("bitwise_right_shift", x1, x2)


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where the condition is true, and `x2` elsewhere."""
    return apply("where", condition, x1, x2)


gradient("where", None, lambda g, x: where(x, g, 0), lambda g, x: where(x, 0, g))


def refuse_if(x: Tensor, wrong: Tensor, message: str) -> Tensor:
    """`x`, unless an element of `wrong` is true. Then the next wait raises."""
    return apply("refuse_if", x, wrong, message=message)


gradient("refuse_if", lambda g: g)
