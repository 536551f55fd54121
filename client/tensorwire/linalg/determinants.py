"""Determinants."""

from collections.abc import Sequence

from tensorwire.autograd.shaping import conjugate, widened
from tensorwire.functions import statistical
from tensorwire.functions.arguments import Operand
from tensorwire.functions.arithmetic import imag, multiply, subtract
from tensorwire.functions.creation import zeros_like
from tensorwire.functions.linear_algebra import adjoint
from tensorwire.functions.logic import where
from tensorwire.linalg.decompositions import svd
from tensorwire.linalg.degeneracy import Precision, anywhere, largest
from tensorwire.linalg.solvers import SlogdetResult, identity, inv
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.rules import gradient
from tensorwire_shared import dtypes


def det(x: Operand, /) -> Tensor:
    """The determinant. Its first and second gradients are right for singular matrices too."""
    return apply("det", x)


def _cofactor_slope_by_inverse(direction: Tensor, x: Tensor) -> Tensor:
    """Its two terms cancel for a matrix that is nearly singular."""
    cofactors, inverse = apply("cofactor", x), inv(x).mT
    stretch = statistical.sum(direction * cofactors, (-2, -1), keepdims=True)
    return subtract(stretch * inverse, cofactors @ direction.mT @ inverse)


def _cofactor_slope_by_svd(direction: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
    """It divides by nothing, but its own gradient is NaN where singular values repeat."""
    diagonal = identity(s) == 1
    without_both = where(diagonal, 0, statistical.products_of_others(where(diagonal, 1, s[..., None, :]), -1))
    turned = adjoint(u) @ direction @ adjoint(vh)
    stretches = statistical.sum(without_both * apply("diagonal", turned)[..., None, :], -1, keepdims=True)
    inner = where(diagonal, stretches, -without_both * turned.mT)
    return multiply((det(u) * det(vh))[..., None, None], conjugate(u) @ inner @ conjugate(vh))


def _cofactor_gradient(g: Tensor, x: Tensor) -> Tensor:
    direction, x = conjugate(widened(g)), widened(x)
    u, s, vh = svd(x)
    row = s[..., None, :]
    is_singular = anywhere(row <= Precision.of(s.dtype).slack * largest(row))
    regular = _cofactor_slope_by_inverse(direction, where(is_singular, identity(x), x))
    slope: Tensor = conjugate(where(is_singular, _cofactor_slope_by_svd(direction, u, s, vh), regular))
    return slope


gradient("det", lambda g, x: g[..., None, None] * conjugate(apply("cofactor", x)))
gradient("cofactor", _cofactor_gradient)


def slogdet(x: Operand, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude."""
    return SlogdetResult(*dispatch("slogdet", [x], {}))


def _slogdet_gradient(gs: Sequence[Tensor | None], x: Tensor, outs: Sequence[Tensor]) -> Tensor:
    (g_sign, g_log), (sign, log) = gs, outs
    factor = zeros_like(log) if g_log is None else g_log
    if g_sign is not None and dtypes.KIND[x.dtype] == "c":
        factor = factor + 1j * imag(g_sign * conjugate(sign))
    return factor[..., None, None] * adjoint(inv(x))


gradient("slogdet", _slogdet_gradient)
