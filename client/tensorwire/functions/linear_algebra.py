"""Products of vectors, matrices and tensors."""

import math
from collections.abc import Sequence
from typing import Any

from tensorwire.autograd.shaping import conjugate
from tensorwire.functions.arguments import Operand, integer, integers, tensor
from tensorwire.functions.arithmetic import multiply
from tensorwire.functions.manipulation import moveaxis, permute_dims, reshape
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient
from tensorwire.tensor.tape import Like
from tensorwire.tensor.views import take_view
from tensorwire_shared.errors import InvalidArgumentError, brief
from tensorwire_shared.ops.shapes import (
    agree,
    check_rank,
    is_fixed,
    known,
    normal_axes,
    normal_axis,
    shapes_agree,
    stated,
)


def pair(x1: Operand, x2: Operand) -> tuple[Tensor, Tensor]:
    """Both as tensors, with host data going where the other one is."""
    first = to_tensor(x1, near=x2 if isinstance(x2, Tensor) else None)
    return first, to_tensor(x2, near=first)


def matrix_transpose(x: Operand, /) -> Tensor:
    """A view with the last two axes exchanged."""
    x = tensor(x)
    check_rank(x._value.spec, 2, what="a matrix")
    return take_view("permute_dims", x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def adjoint(x: Tensor) -> Tensor:
    return matrix_transpose(conjugate(x))


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """The matrix product, x1 @ x2. Leading axes broadcast, and a 1-D tensor is a vector."""
    return apply("matmul", x1, x2)


def _as_matrices(g: Tensor, x_like: Like, y_like: Like) -> Tensor:
    g = g[..., None] if y_like.ndim == 1 else g
    return g[..., None, :] if x_like.ndim == 1 else g


def left_gradient(g: Tensor, y: Tensor, x_like: Like) -> Tensor:
    product = _as_matrices(g, x_like, y) @ adjoint(y[:, None] if y.ndim == 1 else y)
    return product[..., 0, :] if x_like.ndim == 1 else product


def right_gradient(g: Tensor, x: Tensor, y_like: Like) -> Tensor:
    g, x = _as_matrices(g, x, y_like), x[None] if x.ndim == 1 else x
    widths = x.shape[-1], g.shape[-1]
    if y_like.ndim <= 2 < x.ndim and all(is_fixed(n) and n for n in widths):  # one product, rather than a stack to sum
        x, g = reshape(x, (-1, x.shape[-1])), reshape(g, (-1, g.shape[-1]))
    product = adjoint(x) @ g
    return product[..., 0] if y_like.ndim == 1 else product


gradient("matmul", left_gradient, right_gradient)


def tensordot(x1: Operand, x2: Operand, /, axes: Any = 2) -> Tensor:
    """Sum products over the last `axes` axes of x1 and the first of x2, or over two lists of axes."""
    x1, x2 = pair(x1, x2)
    listed = isinstance(axes, Sequence) or getattr(axes, "ndim", 0) > 0
    if listed and len(axes) == 2:
        first, second = map(integers, axes)
    elif not listed and integer(axes) >= 0:
        first, second = tuple(range(-integer(axes), 0)), tuple(range(axes))
    else:
        raise InvalidArgumentError(f"tensordot: axes is a count, or two lists of axes, not {brief(axes)}")
    summed1, summed2 = normal_axes(first, x1.ndim), normal_axes(second, x2.ndim)
    sizes = tuple(x1.shape[n] for n in summed1)
    if not shapes_agree(sizes, tuple(x2.shape[n] for n in summed2)):
        raise InvalidArgumentError(f"tensordot: the axes {summed1} of {x1.shape} do not match {summed2} of {x2.shape}")
    kept1 = [n for n in range(x1.ndim) if n not in summed1]
    kept2 = [n for n in range(x2.ndim) if n not in summed2]
    outer1 = stated(tuple(x1.shape[n] for n in kept1), "tensordot")
    outer2 = stated(tuple(x2.shape[n] for n in kept2), "tensordot")
    inner = math.prod(stated(sizes, "tensordot"))
    left = reshape(permute_dims(x1, [*kept1, *summed1]), (math.prod(outer1), inner))
    right = reshape(permute_dims(x2, [*summed2, *kept2]), (inner, math.prod(outer2)))
    return apply("reshape", left @ right, shape=outer1 + outer2)


def dot(x1: Operand, x2: Operand, /) -> Tensor:
    """As numpy.dot: the sum of products over the last axis of x1 and the second to last of x2."""
    x1, x2 = pair(x1, x2)
    if not x1.ndim or not x2.ndim:
        return multiply(x1, x2)
    return x1 @ x2 if x2.ndim <= 2 else tensordot(x1, x2, axes=(-1, -2))


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The dot product of vectors along an axis, with x1 conjugated. The other axes broadcast."""
    x1, x2 = (x if normal_axis(integer(axis), x.ndim) == x.ndim - 1 else moveaxis(x, axis, -1) for x in pair(x1, x2))
    if not agree(x1.shape[-1], x2.shape[-1]):
        raise InvalidArgumentError(f"vecdot: the vectors' sizes differ, {x1.shape[-1]} and {x2.shape[-1]}")
    if x2.ndim == 1:
        return matmul(conjugate(x1), x2)
    return apply("getitem", conjugate(x1)[..., None, :] @ x2[..., None], index=("...", 0, 0))


def convolve(x1: Tensor, x2: Tensor, mode: str) -> Tensor:
    """`mode` is "full" or "valid"."""
    return apply("convolve", x1, x2, mode=mode)


def _convolve_gradient(g: Tensor, other: Tensor, like: Like, mode: str) -> Tensor:
    length, others = known(like.shape + other.shape, "the gradient of convolve")
    return convolve(g, conjugate(other[::-1]), "full" if mode == "valid" and length >= others else "valid")


gradient(
    "convolve",
    lambda g, y, x_like, mode: _convolve_gradient(g, y, x_like, mode),
    lambda g, x, y_like, mode: _convolve_gradient(g, x, y_like, mode),
)
