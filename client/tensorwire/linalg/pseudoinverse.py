"""The pseudo-inverse, least squares, and the cut-off under which a singular value counts as zero."""

from tensorwire.autograd.shaping import conjugate, widened
from tensorwire.functions.arguments import Operand, tensor
from tensorwire.functions.data_types import finfo
from tensorwire.functions.linear_algebra import adjoint
from tensorwire.functions.logic import greater, where
from tensorwire.linalg.decompositions import svd, svdvals
from tensorwire.linalg.degeneracy import Precision, anywhere
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.rules import gradient, refuse_gradient
from tensorwire.tensor.tape import is_recorded
from tensorwire_shared import dtypes
from tensorwire_shared.ops.shapes import check_rank, known


def default_cutoff(x: Tensor) -> float:
    """Size times eps. For a 16-bit float that would soon pass 1, so its size counts only the float32 arithmetic."""
    check_rank(x._value.spec, 2, what="a matrix")
    size, dtype = max(known(x.shape[-2:], "the default rtol")), dtypes.inexact(x.dtype)
    return max(size * finfo(dtypes.working(dtype)).eps, finfo(dtype).eps)


def above_cutoff(values: Tensor, rtol: Operand) -> Tensor:
    """Which of the descending singular values count. `rtol` may have a number for each matrix."""
    if getattr(rtol, "ndim", 0):
        rtol = rtol[..., None]
    return greater(values, values[..., :1] * rtol)


def pinv(x: Operand, /, *, rtol: Operand = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero: by default, size times eps."""
    x = tensor(x)
    return apply("pinv", x, default_cutoff(x) if rtol is None else rtol)


def _cut_off_terms(g: Tensor, x: Tensor, rtol: Operand, out: Tensor) -> Tensor:
    """What the values that were cut off add to the gradient, since they need not be zero.

    The part that is linear in them is written without their vectors, so it has a derivative where several are zero.
    """
    u, s, vh = svd(x, full_matrices=False)
    is_kept = above_cutoff(s, rtol)
    is_large = s[..., None, :] > Precision.of(s.dtype).slack * s[..., :, None]  # or its square is lost in rounding
    crossing = is_kept[..., :, None] & ~is_kept[..., None, :] & is_large
    kept = where(crossing, s[..., :, None], 1)
    ratio = where(crossing, s[..., None, :], 0) / kept
    even = (ratio / kept) ** 2 / (1 - ratio * ratio)
    odd, turned = even * ratio, vh @ g @ u
    higher = u @ (adjoint(turned) * (even + even.mT) + turned * (odd + odd.mT)) @ vh

    rest, back = ((u * where(is_kept, 0, s)[..., None, :]) @ vh).detach(), adjoint(out)
    if is_recorded(x):
        residual = x - x @ out @ x  # `rest` again, with more rounding, but with a derivative
        rest = rest + where(anywhere(~is_kept[..., None]), residual - residual.detach(), 0)
    return higher + back @ (out @ (back @ g @ rest)) + rest @ g @ back @ out @ back


def _pinv_gradient(g: Tensor, x: Tensor, y: Operand, out: Tensor) -> Tensor:
    g, x, out = widened(g), widened(x), widened(out)
    back = adjoint(out)
    left, right = adjoint(g) @ (out @ back), (back @ out) @ adjoint(g)
    at_constant_rank = left - x @ (out @ left) + right - (right @ out) @ x - back @ g @ back
    return at_constant_rank + _cut_off_terms(g, x, y, out)


gradient("pinv", _pinv_gradient)


def least_squares(x1: Tensor, x2: Tensor, rtol: float) -> list[Tensor]:
    """For two matrices: the solution, each column's squared distance, the rank and the singular values."""
    if not is_recorded(x1, x2):
        return dispatch("lstsq", [x1, x2], {"rtol": rtol})
    dtype = dtypes.promote(dtypes.inexact(x1.dtype), dtypes.inexact(x2.dtype))
    x1 = x1.astype(dtypes.promote(dtype, dtypes.float64), copy=False)  # as the kernel does
    solution, values = pinv(x1, rtol=rtol) @ x2, svdvals(x1)
    misses = x1 @ solution - x2
    distances = (misses * conjugate(misses)).real.sum(0)
    rank, real = above_cutoff(values, rtol).sum(dtype=dtypes.int32), dtypes.real_of(dtype)
    return [
        solution.astype(dtype, copy=False),
        distances.astype(real, copy=False),
        rank,
        values.astype(real, copy=False),
    ]


refuse_gradient("lstsq", "where one is wanted, the solution comes from pinv")
