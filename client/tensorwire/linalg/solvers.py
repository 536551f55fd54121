"""Inverses, systems and determinants. A singular matrix raises LinAlgError at the next wait."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorwire.autograd.shaping import conjugate
from tensorwire.functions import statistical
from tensorwire.functions.arguments import Operand, integer, tensor
from tensorwire.functions.arithmetic import imag
from tensorwire.functions.creation import eye, zeros_like
from tensorwire.functions.data_types import finfo
from tensorwire.functions.linear_algebra import adjoint
from tensorwire.functions.statistical import widened
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.rules import gradient
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.ops.shapes import check_rank, known


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def identity(x: Tensor, axis: int = -1) -> Tensor:
    return eye(x.shape[axis], dtype=x.dtype, device=x.place)


def inv(x: Operand, /) -> Tensor:
    """The inverse."""
    return apply("inv", x)


gradient("inv", lambda g, out: -(adjoint(out) @ g @ adjoint(out)))


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """The x for which x1 @ x is x2. Only a 1-D x2 is a vector."""
    return apply("solve", x1, x2)


def _solved_back(g: Tensor, x: Tensor, is_vector: bool) -> Tensor:
    return solve(adjoint(x), g[..., None] if is_vector else g)


gradient(
    "solve",
    lambda g, x, y_like, out: (
        -(_solved_back(g, x, y_like.ndim == 1) @ adjoint(out[..., None] if y_like.ndim == 1 else out))
    ),
    lambda g, x, y_like: _solved_back(g, x, True)[..., 0] if y_like.ndim == 1 else _solved_back(g, x, False),
)


def det(x: Operand, /) -> Tensor:
    """The determinant. Its first gradient is right for singular matrices too."""
    return apply("det", x)


def _cofactor_gradient(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    g, inverse = conjugate(g), inv(x).mT
    return conjugate(statistical.sum(g * out, (-2, -1), keepdims=True) * inverse - out @ g.mT @ inverse)  # type: ignore[no-any-return]


gradient("det", lambda g, x: g[..., None, None] * conjugate(apply("cofactor", x)))
gradient("cofactor", _cofactor_gradient)


def slogdet(x: Operand, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude."""
    return SlogdetResult(*dispatch("slogdet", [x], {}))


def _slogdet_gradient(gs: Sequence[Tensor | None], x: Tensor, outs: Sequence[Tensor]) -> Tensor:
    factor = zeros_like(outs[1]) if gs[1] is None else gs[1]
    if gs[0] is not None and dtypes.KIND[x.dtype] == "c":
        factor = factor + 1j * imag(gs[0] * conjugate(outs[0]))
    return factor[..., None, None] * adjoint(inv(x))


gradient("slogdet", _slogdet_gradient)


def default_cutoff(x: Tensor) -> float:
    """Size times eps. For a 16-bit float that would soon pass 1, so its size counts only the float32 arithmetic."""
    check_rank(x._value.spec, 2, what="a matrix")
    size, dtype = max(known(x.shape[-2:], "the default rtol")), dtypes.inexact(x.dtype)
    return max(size * finfo(dtypes.working(dtype)).eps, finfo(dtype).eps)


def pinv(x: Operand, /, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero: by default, size times eps."""
    x = tensor(x)
    return apply("pinv", x, default_cutoff(x) if rtol is None else rtol)


def _pinv_gradient(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    back = adjoint(out)
    left, right = adjoint(g) @ (out @ back), (back @ out) @ adjoint(g)
    return left - x @ (out @ left) + right - (right @ out) @ x - back @ g @ back


gradient("pinv", _pinv_gradient)


def matrix_power(x: Operand, n: int, /) -> Tensor:
    """The matrix multiplied by itself `n` times, by squaring. A negative `n` starts from the inverse."""
    x, n = tensor(x), integer(n)
    Call("inv", {}).infer([x._value.spec])  # it must be square
    if n == 0:
        return zeros_like(x) + identity(x)
    base = result = inv(widened(x)) if n < 0 else widened(x)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return x.copy() if n == 1 else result.astype(x.dtype) if x.dtype in dtypes.HALVES else result
