"""Elementwise functions that are not ufuncs."""

import math
from typing import Any

import numpy as np

from tensorwire.functions import arithmetic, data_types, logic, statistical
from tensorwire.numpy import elementwise
from tensorwire.numpy.conventions import (
    ArrayLike,
    as_array,
    as_operands,
    axis_of,
    inexact,
    into,
    kind,
    or_pandas,
    public,
)
from tensorwire.numpy.data_types import result_type
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError


@or_pandas
@public
def clip(
    a: ArrayLike,
    a_min: ArrayLike = None,
    a_max: ArrayLike = None,
    out: Any = None,
    *,
    min: ArrayLike = None,
    max: ArrayLike = None,
    **options: Any,
) -> Tensor:
    """Limited to a range. A bound of None is no bound. The further options are a ufunc's."""
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise InvalidArgumentError("give the bounds either as a_min and a_max or as min and max")
    x = as_array(a)
    given = (min if a_min is None else a_min), (max if a_max is None else a_max)
    low, high = (None if bound is None else as_operands(x, bound)[1] for bound in given)
    x = x.astype(result_type(x, *(bound for bound in (low, high) if bound is not None)), copy=False)
    if kind(x) in "bc":
        x = elementwise.minimum(elementwise.maximum(x, x if low is None else low), x if high is None else high)
    else:
        x = arithmetic.clip(x, low, high)
    return elementwise.maximum(x, x, out=out, **options) if options else into(out, x)


@or_pandas
@public
def round(a: ArrayLike, decimals: int = 0, out: Any = None) -> Any:
    """To so many decimals. A tie goes to the even neighbour."""
    if isinstance(a, int | float | np.generic) and out is None:
        return np.round(a, decimals)
    return into(out, arithmetic.round(as_array(a), decimals))


around = round


def fix(x: ArrayLike, out: Any = None) -> Any:
    """Rounded towards zero."""
    return elementwise.trunc(x, out=out)


@public
def real(val: ArrayLike) -> Tensor:
    """The real part, as a view."""
    return as_array(val).real


@public
def imag(val: ArrayLike) -> Tensor:
    """The imaginary part, as a view."""
    return as_array(val).imag


@public
def angle(z: ArrayLike, deg: bool = False) -> Any:
    """The argument of a complex number."""
    x = as_array(z)
    radians = elementwise.arctan2(x.imag, x.real)
    return elementwise.degrees(radians) if deg else radians


@public
def real_if_close(a: ArrayLike, tol: float = 100) -> Tensor:
    """The real part, if every imaginary one is within `tol` epsilons of zero. It waits."""
    x = as_array(a)
    return x.real if kind(x) == "c" and (abs(x.imag) < (tol * data_types.finfo(x).eps if tol > 1 else tol)).all() else x


@public
def nan_to_num(
    x: ArrayLike, copy: bool = True, nan: ArrayLike = 0.0, posinf: ArrayLike = None, neginf: ArrayLike = None
) -> Tensor:
    """With numbers in place of NaNs and infinities. With `copy=False` it writes to `x`."""
    array = as_array(x)
    if kind(array) == "c":
        result = array.copy()
        result.real, result.imag = (nan_to_num(each, True, nan, posinf, neginf) for each in (array.real, array.imag))
    elif kind(array) == "f":
        largest = data_types.finfo(array).max
        result = logic.where(logic.isnan(array), nan, array)
        result = logic.where(array == math.inf, largest if posinf is None else posinf, result)
        result = logic.where(array == -math.inf, -largest if neginf is None else neginf, result).astype(
            array.dtype, copy=False
        )
    else:
        result = array.copy()
    return result if copy or not isinstance(x, Tensor | np.ndarray) else into(x, result)


@public
def sinc(x: ArrayLike) -> Tensor:
    """sin(pi x) / (pi x), and 1 at 0."""
    turn = math.pi * inexact(as_array(x))
    safe = logic.where(turn == 0, 1, turn)
    return logic.where(turn == 0, 1, elementwise.sin(safe) / safe)


@public
def i0(x: ArrayLike) -> Tensor:
    """The modified Bessel function of the first kind and order 0."""
    array = inexact(as_array(x))
    if kind(array) == "c":
        raise InvalidTypeError("i0 not supported for complex values")
    return apply("special", array, function="i0")


@public
def unwrap(p: ArrayLike, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi) -> Tensor:
    """With whole periods added, so that no step is larger than `discont`, which is half a period by default."""
    x = as_array(p)
    x, axis = x.astype(result_type(x, period), copy=False), axis_of(x, axis)
    steps, half = statistical.diff(x, axis=axis), period // 2 if kind(x) in "iu" else period / 2
    folded = (steps + half) % period - half
    if 2 * half == period:  # a step of just half a period keeps its sign
        folded = logic.where((folded == -half) & (steps > 0), half, folded)
    jumps = logic.where(abs(steps) < (period / 2 if discont is None else discont), 0, folded - steps)
    return x + statistical.cumulative_sum(jumps, axis=axis, dtype=x.dtype, include_initial=bool(x.shape[axis]))
