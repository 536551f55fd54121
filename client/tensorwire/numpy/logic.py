"""Tests of values and of whole arrays. A test of a whole array waits, and gives a bool, except in a program."""

import math
from typing import Any

from tensorwire.functions import logic
from tensorwire.numpy import elementwise
from tensorwire.numpy.conventions import ArrayLike, as_array, as_arrays, as_operands, inexact, is_tracing, kind, public
from tensorwire.tensor.base import Tensor
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError
from tensorwire_shared.ops.shapes import broadcast


def _verdict(truths: Tensor) -> Any:
    return truths.all() if is_tracing() else bool(truths.all())


@public
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-05, atol: ArrayLike = 1e-08, equal_nan: bool = False
) -> Tensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`."""
    x, y, rtol, atol = as_operands(a, b, rtol, atol)
    y = inexact(y) if isinstance(y, Tensor) else y * 1.0
    x = x if isinstance(x, Tensor) or isinstance(y, Tensor) else as_array(x)
    close = (abs(x - y) <= atol + rtol * abs(y)) & elementwise.isfinite(y) | (x == y)
    return close | (elementwise.isnan(x) & elementwise.isnan(y)) if equal_nan else close  # type: ignore[no-any-return]


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-05, atol: ArrayLike = 1e-08, equal_nan: bool = False
) -> Any:
    """Whether every element is close."""
    return _verdict(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Any:
    """Whether the shapes and the elements are equal."""
    if a1 is None or a2 is None:
        return a1 is a2
    x, y = as_arrays(a1, a2)
    return x.shape == y.shape and _verdict((x == y) | (logic.isnan(x) & logic.isnan(y)) if equal_nan else x == y)


def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Any:
    """Whether the shapes broadcast, and the elements are equal."""
    x, y = as_arrays(a1, a2)
    try:
        broadcast(x.shape, y.shape)
    except InvalidArgumentError:
        return False
    return _verdict(x == y)


def _real(x: ArrayLike) -> Tensor:
    array = as_array(x)
    if kind(array) == "c":
        raise InvalidTypeError("a complex infinity has no sign")
    return array


def isposinf(x: ArrayLike, out: Any = None) -> Any:
    """Whether it is positive infinity."""
    return elementwise.equal(_real(x), math.inf, out=out)


def isneginf(x: ArrayLike, out: Any = None) -> Any:
    """Whether it is negative infinity."""
    return elementwise.equal(_real(x), -math.inf, out=out)


@public
def isreal(x: ArrayLike) -> Tensor:
    """Whether the imaginary part is zero."""
    return as_array(x).imag == 0


@public
def iscomplex(x: ArrayLike) -> Tensor:
    """Whether the imaginary part is not zero."""
    return as_array(x).imag != 0
