"""Matrix decompositions.

Eigenvectors and singular vectors are fixed only up to a sign or phase, and only where their values are distinct.
The extra vectors of a full `svd` or a complete `qr` are any basis of the space that is left. The gradients are right
for a loss that does not depend on those choices.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tensorwire.autograd.shaping import conjugate
from tensorwire.functions.arguments import Operand
from tensorwire.functions.arithmetic import real
from tensorwire.functions.creation import tril, triu, zeros_like
from tensorwire.functions.linear_algebra import adjoint
from tensorwire.functions.logic import where
from tensorwire.functions.manipulation import pad
from tensorwire.linalg.solvers import identity, solve
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.rules import gradient
from tensorwire_shared import dtypes
from tensorwire_shared.ops.shapes import known

Grads = Sequence[Tensor | None]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _diagonal_matrix(values: Tensor) -> Tensor:
    return values[..., None, :] * identity(values)


def _over_gaps(numerator: Tensor, values: Tensor) -> Tensor:
    """Element (i, j) divided by values[j] - values[i], and 0 where those are equal."""
    gaps = values[..., None, :] - values[..., :, None]
    return where(gaps == 0, 0, numerator / where(gaps == 0, 1, gaps))


def _skew(x: Tensor) -> Tensor:
    return x - adjoint(x)


def _right_divide(x: Tensor, divisor: Tensor) -> Tensor:
    """x @ inv(divisor)."""
    return solve(divisor.mT, x.mT).mT


def _with_complement(g: Tensor, basis: Tensor, rank: int) -> Tensor:
    """The gradient of the first `rank` columns. The others turn only as far as they must to stay orthogonal."""
    if basis.shape[-1] == rank:
        return g
    return g[..., :rank] - basis[..., rank:] @ (adjoint(g[..., rank:]) @ basis[..., :rank])


def _halved_diagonal(x: Tensor) -> Tensor:
    return x * (1 - identity(x) / 2)


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The lower triangular L for which L @ L^H is `x`, or with `upper` that L^H. Its gradient is Hermitian."""
    return apply("cholesky", x, upper=bool(upper))


def _cholesky_gradient(g: Tensor, out: Tensor, upper: bool) -> Tensor:
    g, lower = (adjoint(g), adjoint(out)) if upper else (g, out)
    half = _right_divide(solve(adjoint(lower), _halved_diagonal(tril(adjoint(lower) @ g))), lower)
    return (half + adjoint(half)) / 2


gradient("cholesky", _cholesky_gradient)


def eigh(x: Operand, /) -> EigResult:
    """The ascending eigenvalues and the eigenvectors, as columns, of a Hermitian matrix. Its gradient is Hermitian."""
    return EigResult(*dispatch("eigh", [x], {}))


def _eigh_gradient(gs: Grads, outs: Sequence[Tensor]) -> Tensor:
    values, vectors = outs
    inner = zeros_like(vectors) if gs[0] is None else _diagonal_matrix(gs[0])
    if gs[1] is not None:
        inner = inner + _over_gaps(_skew(adjoint(vectors) @ gs[1]) / 2, values)
    return vectors @ inner @ adjoint(vectors)


def eigvalsh(x: Operand, /) -> Tensor:
    """The eigenvalues of a Hermitian matrix, ascending."""
    return apply("eigvalsh", x)


gradient("eigh", _eigh_gradient)
gradient("eigvalsh", lambda g, x: _eigh_gradient([g, None], eigh(x)))


def eig(x: Operand, /) -> EigResult:
    """The eigenvalues and the eigenvectors, as columns. Both are always complex."""
    return EigResult(*dispatch("eig", [x], {}))


def _eig_gradient(gs: Grads, outs: Sequence[Tensor]) -> Tensor:
    values, vectors = outs
    back = adjoint(vectors)
    inner = zeros_like(vectors) if gs[0] is None else _diagonal_matrix(gs[0])
    if gs[1] is not None:
        turned = back @ gs[1]
        stretch = real(apply("diagonal", turned))[..., None, :]  # lost, since the vectors keep length 1
        inner = inner + _over_gaps(turned - (back @ vectors) * stretch, conjugate(values))
    return solve(back, inner @ back)


def eigvals(x: Operand, /) -> Tensor:
    """The eigenvalues, always complex."""
    return apply("eigvals", x)


gradient("eig", _eig_gradient)
gradient("eigvals", lambda g, x: _eig_gradient([g, None], eig(x)))


def qr(x: Operand, /, mode: str = "reduced") -> QRResult:
    """Q with orthonormal columns and upper triangular R. With mode "complete", Q is square."""
    return QRResult(*dispatch("qr", [x], {"mode": mode}))


def _qr_gradient(gs: Grads, outs: Sequence[Tensor]) -> Tensor:
    q, r = outs
    inner, columns = known(r.shape[-2:], "the gradient of qr")
    gq, gr = (zeros_like(out) if g is None else g for g, out in zip(gs, outs))
    if inner > columns:
        gq, q = _with_complement(gq, q, columns), q[..., :columns]
        return _qr_gradient([gq, gr[..., :columns, :]], [q, r[..., :columns, :]])
    mixed = gr @ adjoint(r) - adjoint(q) @ gq
    if inner == columns:
        upper = _halved_diagonal(triu(mixed))
        return _right_divide(q @ (upper + adjoint(upper)) + gq, adjoint(r))
    square = _right_divide(q @ _halved_diagonal(tril(_skew(-mixed))), adjoint(r[..., :inner]))
    return pad(square, [(0, 0)] * (r.ndim - 1) + [(0, columns - inner)]) + q @ gr


gradient("qr", _qr_gradient)


def svd(x: Operand, /, full_matrices: bool = True) -> SVDResult:
    """U, the singular values S, descending, and Vh. With `full_matrices`, U and Vh are square."""
    return SVDResult(*dispatch("svd", [x], {"full_matrices": bool(full_matrices)}))


def _svd_gradient(gs: Grads, outs: Sequence[Tensor]) -> Tensor:
    rank = known(outs[1].shape[-1:], "the gradient of svd")[0]
    u, s, vh = outs[0][..., :rank], outs[1], outs[2][..., :rank, :]
    inner = _diagonal_matrix(zeros_like(s) if gs[1] is None else gs[1])
    by_column, by_row, safe = s[..., None, :], s[..., :, None], where(s == 0, 1, s)
    outside = []
    if gs[0] is not None:
        gu = _with_complement(gs[0], outs[0], rank)
        turned = adjoint(u) @ gu
        inner = inner + _over_gaps(_skew(turned) * by_column, s * s)
        if dtypes.KIND[u.dtype] == "c":
            inner = inner + _diagonal_matrix(apply("diagonal", _skew(turned)) / (2 * safe))
        if u.shape[-2] != rank:
            outside.append(((gu - u @ turned) / safe[..., None, :]) @ vh)
    if gs[2] is not None:
        gvh = _with_complement(gs[2].mT, outs[2].mT, rank).mT
        turned = vh @ adjoint(gvh)
        inner = inner + _over_gaps(by_row * _skew(turned), s * s)
        if vh.shape[-1] != rank:
            outside.append(u @ ((gvh - adjoint(turned) @ vh) / safe[..., :, None]))
    return sum(outside, u @ inner @ vh)


def svdvals(x: Operand, /) -> Tensor:
    """The singular values, descending."""
    return apply("svdvals", x)


gradient("svd", _svd_gradient)
gradient("svdvals", lambda g, x: _svd_gradient([None, g, None], svd(x, full_matrices=False)))
