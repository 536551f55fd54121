"""Matrix decompositions.

Eigenvectors and singular vectors are fixed only up to a sign or phase, and only where their values are distinct.
The extra vectors of a full `svd` or a complete `qr` are any basis of the space that is left. The gradient of a loss
that depends on a phase or on such a basis is NaN. `degeneracy` says what happens where values repeat.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tensorwire.autograd.shaping import conjugate, widened
from tensorwire.functions.arguments import Operand
from tensorwire.functions.arithmetic import imag, real
from tensorwire.functions.creation import tril, triu, zeros_like
from tensorwire.functions.linear_algebra import adjoint
from tensorwire.functions.logic import where
from tensorwire.functions.manipulation import pad
from tensorwire.linalg.degeneracy import Precision, Spectrum, anywhere, largest, nan_where, zeros_with_nan_slope
from tensorwire.linalg.solvers import identity, inv, solve
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.rules import SPECTRA, gradient
from tensorwire.tensor.tape import Like, is_recorded
from tensorwire_shared import dtypes
from tensorwire_shared.ops.shapes import known

Grads = Sequence[Tensor | None]
SPECTRA.update(eigh=0, eigvalsh=0, eig=0, eigvals=0, svd=1, svdvals=0)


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


def _diagonal_row(x: Tensor) -> Tensor:
    return apply("diagonal", x)[..., None, :]


def _is_complex(x: Like) -> bool:
    return dtypes.KIND[x.dtype] == "c"


def _all_widened(tensors: Grads) -> list[Tensor | None]:
    return [None if x is None else widened(x) for x in tensors]


def _skew(x: Tensor) -> Tensor:
    return x - adjoint(x)


def _right_divide(x: Tensor, divisor: Tensor) -> Tensor:
    """x @ inv(divisor)."""
    return solve(divisor.mT, x.mT).mT


def _with_complement(g: Tensor, basis: Tensor, rank: int, precision: Precision) -> Tensor:
    """The gradient of the first `rank` columns. The others turn only as far as they must to stay orthogonal."""
    if basis.shape[-1] == rank:
        return g
    extra, g_extra = basis[..., rank:], g[..., rank:]
    spin = largest(_skew(adjoint(extra) @ g_extra))
    needs_basis = spin > precision.slack * largest(g_extra) + precision.rounding * largest(g)
    return nan_where(needs_basis, g[..., :rank] - extra @ (adjoint(g_extra) @ basis[..., :rank]))


def _of_values_alone(g: Tensor, values: Tensor, precision: Precision, *, zero_is_tie: bool = False) -> Tensor:
    """The values' gradient as a diagonal matrix.

    Where all of it is zero, the next derivative reaches no vector, and could not tell that a tie matters.
    """
    inner = _diagonal_matrix(g)
    if not is_recorded(g):
        return inner
    row = values[..., None, :]
    least = precision.rounding * largest(row)
    tied = (abs(row - row.mT) <= least) & (identity(values) == 0)
    if zero_is_tie:
        tied = tied | (row <= least)
    return inner + zeros_with_nan_slope(tied & (largest(g[..., None, :]) == 0), row)


def _halved_diagonal(x: Tensor) -> Tensor:
    return x * (1 - identity(x) / 2)


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The lower triangular L for which L @ L^H is `x`, or with `upper` that L^H. Its gradient is Hermitian."""
    return apply("cholesky", x, upper=bool(upper))


def _cholesky_gradient(g: Tensor, out: Tensor, upper: bool) -> Tensor:
    g, lower = widened(g), widened(out)
    if upper:
        g, lower = adjoint(g), adjoint(lower)
    half = _right_divide(solve(adjoint(lower), _halved_diagonal(tril(adjoint(lower) @ g))), lower)
    return (half + adjoint(half)) / 2


gradient("cholesky", _cholesky_gradient)


def eigh(x: Operand, /) -> EigResult:
    """The ascending eigenvalues and the eigenvectors, as columns, of a Hermitian matrix. Its gradient is Hermitian."""
    return EigResult(*dispatch("eigh", [x], {}))


def _eigh_gradient(gs: Grads, outs: Sequence[Tensor]) -> Tensor:
    (g_values, g_vectors), (values, vectors) = _all_widened(gs), map(widened, outs)
    precision = Precision.of(outs[0].dtype)
    if g_vectors is None:
        assert g_values is not None
        return vectors @ _of_values_alone(g_values, values, precision) @ adjoint(vectors)
    turned, sizes = adjoint(vectors) @ g_vectors, largest(g_vectors, -2)
    spectrum = Spectrum(values, g_values, sizes, precision)
    inner = spectrum.over_gaps(_skew(turned) / 2, turned, identity(values) == 0)
    if _is_complex(vectors):
        inner = nan_where(spectrum.is_significant(imag(_diagonal_row(turned)), sizes), inner)
    if g_values is not None:
        inner = inner + _diagonal_matrix(g_values)
    return vectors @ inner @ adjoint(vectors)


def eigvalsh(x: Operand, /) -> Tensor:
    """The eigenvalues of a Hermitian matrix, ascending."""
    return apply("eigvalsh", x)


gradient("eigh", _eigh_gradient)
gradient("eigvalsh", lambda g, x: _eigh_gradient([g, None], eigh(x)))


def eig(x: Operand, /) -> EigResult:
    """The eigenvalues and the eigenvectors, as columns. Both are always complex."""
    return EigResult(*dispatch("eig", [x], {}))


def _eig_gradient(gs: Grads, x_like: Like, outs: Sequence[Tensor]) -> Tensor:
    (g_values, g_vectors), (values, vectors) = gs, outs
    back, precision = adjoint(vectors), Precision.of(values.dtype)
    if g_vectors is None:
        assert g_values is not None
        inner, is_used = _of_values_alone(g_values, values, precision), g_values[..., None, :] != 0
    else:
        turned, sizes = back @ g_vectors, largest(g_vectors, -2)
        spectrum, along = Spectrum(conjugate(values), g_values, sizes, precision), _diagonal_row(turned)
        # The part along each vector is lost, since it keeps length 1. What is left cancels at a tie even where the loss
        # joins the two vectors, so any gradient at all, or none for any vector, counts as joining them.
        coupling = sizes + sizes.mT + (largest(sizes) == 0)
        inner = spectrum.over_gaps(turned - (back @ vectors) * real(along), coupling, identity(values) == 0)
        needs_phase = spectrum.is_significant(imag(along), sizes)
        if not _is_complex(x_like):  # the vector of a real value stays real
            needs_phase = needs_phase & (imag(values)[..., None, :] != 0)
        inner, is_used = nan_where(needs_phase, inner), sizes != 0
        if g_values is not None:
            inner, is_used = inner + _diagonal_matrix(g_values), is_used | (g_values[..., None, :] != 0)
    # The vectors of a defective matrix are parallel within rounding, and the solution has no digits left.
    is_singular = dispatch("slogdet", [back.detach()], {})[0][..., None, None] == 0
    back = where(is_singular, identity(back), back)
    is_accurate = (largest(inv(back.detach()), -2) * precision.rounding < 1) & ~is_singular
    return nan_where(anywhere(~is_accurate & (is_used | ~anywhere(is_used))), solve(back, inner @ back))


def eigvals(x: Operand, /) -> Tensor:
    """The eigenvalues, always complex."""
    return apply("eigvals", x)


gradient("eig", _eig_gradient)
gradient("eigvals", lambda g, x: _eig_gradient([g, None], x, eig(x)))


def qr(x: Operand, /, mode: str = "reduced") -> QRResult:
    """Q with orthonormal columns and upper triangular R. With mode "complete", Q is square."""
    return QRResult(*dispatch("qr", [x], {"mode": mode}))


def _is_lost_to_rank(gq: Tensor, gr: Tensor, q: Tensor, r: Tensor, precision: Precision) -> Tensor:
    """Whether a column that depends on earlier ones makes the gradient divide rounding errors by rounding errors."""
    rank, r = q.shape[-1], r.detach()
    pivots = abs(_diagonal_row(r))
    is_dependent = pivots <= precision.rounding * largest(r[..., :rank], -2)
    terms = abs(gr.detach()) @ abs(r).mT + largest(gq, -2)
    terms = tril(terms + terms.mT, k=-1 if q.shape[-2] == rank and not _is_complex(q) else 0)
    return anywhere(is_dependent & (precision.rounding * largest(terms, -2) > pivots * largest(gr)))


def _qr_gradient(gs: Grads, outs: Sequence[Tensor]) -> Tensor:
    (q, r), precision = map(widened, outs), Precision.of(outs[0].dtype)
    inner, columns = known(r.shape[-2:], "the gradient of qr")
    gq, gr = (zeros_like(out) if g is None else widened(g) for g, out in zip(gs, (q, r)))
    if inner > columns:
        gq, q = _with_complement(gq, q, columns, precision), q[..., :columns]
        gr, r, inner = gr[..., :columns, :], r[..., :columns, :], columns
    gr = triu(gr)
    turned = adjoint(q) @ gq
    numerator = q @ _halved_diagonal(tril(_skew(turned - gr @ adjoint(r))))
    if q.shape[-2] != inner:  # for a square Q this term is only rounding, which a small pivot would magnify
        numerator = numerator + (gq - q @ turned)
    result = _right_divide(numerator, adjoint(r[..., :inner]))
    if inner != columns:
        result = pad(result, [(0, 0)] * (r.ndim - 1) + [(0, columns - inner)])
    return nan_where(_is_lost_to_rank(gq, gr, q, r, precision), result + q @ gr)


gradient("qr", _qr_gradient)


def svd(x: Operand, /, full_matrices: bool = True) -> SVDResult:
    """U, the singular values S, descending, and Vh. With `full_matrices`, U and Vh are square."""
    return SVDResult(*dispatch("svd", [x], {"full_matrices": bool(full_matrices)}))


class _Side:
    """The left or the right singular vectors, as columns, and their gradient."""

    def __init__(self, basis: Tensor, g: Tensor | None, s: Tensor, rank: int, precision: Precision) -> None:
        self.vectors = basis[..., :rank]
        self.outside: Tensor | None = None  # the part of the gradient that the vectors do not span
        if g is None:
            self.sizes = zeros_like(s[..., None, :])
            self.turned = _diagonal_matrix(zeros_like(s))
            return
        self.sizes = largest(g[..., :rank], -2)
        g = _with_complement(g, basis, rank, precision)
        self.turned = adjoint(self.vectors) @ g
        if basis.shape[-2] != rank:
            self.outside = g - self.vectors @ self.turned


def _svd_gradient(gs: Grads, outs: Sequence[Tensor]) -> Tensor:
    (gu, g_values, gvh), (u, s, vh) = _all_widened(gs), map(widened, outs)
    (rank,), precision = known(s.shape[-1:], "the gradient of svd"), Precision.of(outs[1].dtype)
    if gu is None and gvh is None:
        assert g_values is not None
        has_null_vectors = _is_complex(u) or u.shape[-2] != vh.shape[-1]
        inner = _of_values_alone(g_values, s, precision, zero_is_tie=has_null_vectors)
        return u[..., :rank] @ inner @ vh[..., :rank, :]
    left = _Side(u, gu, s, rank, precision)
    right = _Side(adjoint(vh), None if gvh is None else adjoint(gvh), s, rank, precision)
    sizes, distinct = left.sizes + right.sizes, identity(s) == 0
    spectrum = Spectrum(s, g_values, sizes, precision)
    # Only turning both sides together divides by a gap. Turning them against each other is well defined at a tie.
    together, against = left.turned + right.turned, left.turned - right.turned
    inner = spectrum.over_gaps(_skew(together) / 2, together, distinct)
    inner = inner + spectrum.over_sums(_skew(against) / 2, against, True if _is_complex(u) else distinct)
    if _is_complex(u):
        inner = nan_where(spectrum.is_significant(imag(_diagonal_row(together)), sizes), inner)
    if g_values is not None:
        inner = inner + _diagonal_matrix(g_values)
    result = left.vectors @ inner @ adjoint(right.vectors)
    if left.outside is not None:
        result = result + spectrum.over_values(left.outside) @ adjoint(right.vectors)
    if right.outside is not None:
        result = result + left.vectors @ adjoint(spectrum.over_values(right.outside))
    return result


def svdvals(x: Operand, /) -> Tensor:
    """The singular values, descending."""
    return apply("svdvals", x)


gradient("svd", _svd_gradient)
gradient("svdvals", lambda g, x: _svd_gradient([None, g, None], svd(x, full_matrices=False)))
