"""Diagonals, norms and small products."""

import math
from typing import Any

from tensorwire.autograd.shaping import filled, restore_axes
from tensorwire.functions import statistical
from tensorwire.functions.arguments import Integers, Operand, integer, integers, tensor
from tensorwire.functions.arithmetic import sign
from tensorwire.functions.creation import arange
from tensorwire.functions.data_types import result_type
from tensorwire.functions.linear_algebra import pair
from tensorwire.functions.logic import where
from tensorwire.functions.manipulation import moveaxis, roll
from tensorwire.functions.statistical import Axes, extreme_gradient, reduce, widened
from tensorwire.linalg.decompositions import svdvals
from tensorwire.linalg.pseudoinverse import above_cutoff, default_cutoff
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient
from tensorwire.tensor.tape import Like
from tensorwire.tensor.views import take_view
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, brief
from tensorwire_shared.ops.shapes import check_rank


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """A diagonal of each matrix, as a read-only view. A positive offset is above the main one."""
    return take_view("diagonal", x, offset=integer(offset))


def _diagonal_gradient(g: Tensor, x_like: Like, offset: int) -> Tensor:
    along = arange(g.shape[-1], device=g.place)
    rows, columns = along + max(-offset, 0), along + max(offset, 0)
    return apply("scatter_add", filled("zeros", x_like), g, rows, columns, index=("...", "operand", "operand"))


gradient("diagonal", _diagonal_gradient)


def trace(x: Operand, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of a diagonal of each matrix."""
    return statistical.sum(diagonal(x, offset=offset), -1, dtype=dtype)


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """The outer product of two vectors."""
    x1, x2 = pair(x1, x2)
    for x in x1, x2:
        check_rank(x._value.spec, 1, 1, "each input of outer")
    return x1[:, None] * x2  # type: ignore[no-any-return]


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The cross product of 3-element vectors along an axis."""
    x1, x2 = (moveaxis(x, axis, -1) for x in pair(x1, x2))
    if not x1.shape[-1] == x2.shape[-1] == 3:
        raise InvalidArgumentError(f"cross: the vectors must have 3 elements, not {x1.shape[-1]} and {x2.shape[-1]}")
    final, x1, x2 = result_type(x1, x2), widened(x1), widened(x2)
    product = roll(x1, -1, -1) * roll(x2, 1, -1) - roll(x1, 1, -1) * roll(x2, -1, -1)
    return moveaxis(product.astype(final, copy=False), -1, axis)


def vector_norm(x: Operand, /, *, axis: Integers | None = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The `ord`-norm over the axes, by default all. Its gradient at zero is zero."""
    return reduce("vector_norm", x, axis, keepdims, ord=float(ord))


def _vector_norm_gradient(g: Tensor, x: Tensor, out: Tensor, axis: Axes, keepdims: bool, ord: float) -> Tensor:
    if math.isinf(ord):
        magnitudes = abs(x)
        if dtypes.KIND[x.dtype] == "c":  # two kernels may round a magnitude differently, and then none would match
            out = vector_norm(magnitudes.detach(), axis=axis, keepdims=keepdims, ord=ord)
        return extreme_gradient(g, magnitudes, out, axis, keepdims) * sign(x)
    if ord < 0:  # one zero makes this norm zero, whatever the other elements are
        g = where(out == 0, 0, g)
    g, norm = restore_axes(g, x, axis, keepdims), restore_axes(where(out == 0, 1, out), x, axis, keepdims)
    if ord == 2:
        return g * (x / norm)
    if ord in (0, 1):
        return g * (sign(x) * ord)
    return g * sign(x) * (where(x == 0, norm, abs(widened(x))) / norm) ** (ord - 1)


gradient("vector_norm", _vector_norm_gradient)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """A norm of each matrix. `ord` is "fro", "nuc", or 1, 2 or inf with either sign."""
    x = tensor(x)
    check_rank(x._value.spec, 2, what="a matrix")
    if ord == "fro":
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = statistical.sum(svdvals(widened(x)), -1).astype(dtypes.real_of(dtypes.inexact(x.dtype)), copy=False)
    elif ord in (2, -2):
        result = vector_norm(svdvals(x), axis=-1, ord=math.copysign(math.inf, float(ord)))
    elif ord in (1, -1, math.inf, -math.inf):
        lengths = vector_norm(x, axis=-2 if ord in (1, -1) else -1, ord=1)
        result = vector_norm(lengths, axis=-1, ord=math.copysign(math.inf, float(ord)))
    else:
        raise InvalidArgumentError(f"matrix_norm: {brief(ord)} is not a matrix norm")
    return result[..., None, None] if keepdims else result


def norm(x: Operand, ord: float | str | None = None, axis: Integers | None = None, keepdims: bool = False) -> Tensor:
    """As numpy.linalg.norm: a matrix norm if `ord` is given for two axes, and otherwise a vector norm."""
    x = tensor(x)
    axes = tuple(range(x.ndim)) if axis is None else integers(axis)
    if ord is not None and len(axes) != 2 and (len(axes) != 1 or isinstance(ord, str)):
        raise InvalidArgumentError(f"norm: there is no norm of order {brief(ord)} over {len(axes)} axes")
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else float(ord))
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    if not keepdims:
        return result
    return restore_axes(result, x, axes, False) if result.ndim else result[None, None]


def matrix_rank(x: Operand, /, *, rtol: Operand = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest: by default, size times eps."""
    x = tensor(x)
    counted = above_cutoff(svdvals(widened(x)), default_cutoff(x) if rtol is None else rtol)
    return statistical.sum(counted, -1, dtype=dtypes.int64)
