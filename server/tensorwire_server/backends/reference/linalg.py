"""Matrix kernels."""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.ceiling import CEILING
from tensorwire_server.backends.reference import footprints
from tensorwire_server.backends.reference.extremes import finite_only, is_ordinary, nan_where, scaled, scales
from tensorwire_server.backends.reference.footprints import FEW
from tensorwire_server.backends.reference.table import OLD_MAX_AXES, Context, cast_bytes, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.ops.fft import transform_sizes
from tensorwire_shared.ops.linalg import parse_einsum
from tensorwire_shared.ops.shapes import broadcast

_FAILURES = {  # in NumPy's words
    "inv": "Singular matrix",
    "solve": "Singular matrix",
    "cholesky": "Matrix is not positive definite",
    "svd": "SVD did not converge",
    "qr": "Incorrect argument found while performing QR factorization",
}
_NOT_FINITE = {
    "svd": "SVD did not converge: the matrix has an infinity or a NaN",
    "eig": "Array must not contain infs or NaNs",
    "eigvals": "Array must not contain infs or NaNs",
}


@kernel("matmul", extra=cast_bytes)
def matmul(k: Context, x1: Array, x2: Array) -> Array:
    x1, x2 = k.cast(x1), k.cast(x2)
    if x1.ndim > 2 and x2.ndim == 2 and x1.size and k.backend.has_views and x1.flags.c_contiguous:
        # One large product is much faster than a stack of small ones.
        return (x1.reshape(-1, x1.shape[-1]) @ x2).reshape(*x1.shape[:-1], x2.shape[1])
    if k.xp is np and k.out.size <= FEW and max(x1.ndim, x2.ndim) <= 2 and x1.size > 1 << 20:
        return np.dot(x1, x2)
    return x1 @ x2


def _solver(k: Context, name: str, *matrices: Array, **options: Any) -> Any:
    """Call a function of `linalg`, so that a failure raises and an empty input is no trouble on any back end."""
    if matrices[0].ndim > OLD_MAX_AXES:
        batch = matrices[0].shape[:-2]
        found = _solver(k, name, *(x.reshape(math.prod(batch), *x.shape[-2:]) for x in matrices), **options)
        if isinstance(found, tuple):
            return tuple(x.reshape(batch + x.shape[1:]) for x in found)
        return found.reshape(batch + found.shape[1:])
    dtype = dtypes.promote(*(dtypes.inexact(x.dtype) for x in matrices))
    if not all(x.size for x in matrices):
        found = getattr(np.linalg, name)(*(np.zeros(x.shape, dtype) for x in matrices), **options)
        return tuple(map(k.xp.asarray, found)) if isinstance(found, tuple) else k.xp.asarray(found)
    solve, matrices = getattr(k.xp.linalg, name), tuple(k.cast(x, dtype) for x in matrices)
    if "det" in name:  # a determinant may be zero
        return solve(*matrices, **options)
    if name in _NOT_FINITE and not is_ordinary(k, matrices[0]):
        x, is_bad = finite_only(k, matrices[0])
        k.backend.checks.refuse(k.name, is_bad, lambda: np.linalg.LinAlgError(_NOT_FINITE[name]))
        matrices = (x,)
    with k.backend.solver_statuses() as statuses:
        found = solve(*matrices, **options)
    if statuses:
        message = _FAILURES.get(name, "Eigenvalues did not converge")
        k.backend.checks.refuse(k.name, k.xp.concatenate(statuses), lambda: np.linalg.LinAlgError(message))
    return found


def _needs_care(k: Context, x: Array) -> bool:
    return bool(x.size) and k.inputs[0].kind in "fc" and not is_ordinary(k, x)


@kernel("inv", workspace=4, extra=cast_bytes, on_host=footprints.decomposition)
def _inv(k: Context, x: Array) -> Array:
    """An elimination that overflows divides by infinity, which gives zeros. So huge rows are scaled down first."""
    if not _needs_care(k, x):
        return _solver(k, "inv", x)
    factor = scales(k, x, -1)
    inverse = _solver(k, "inv", scaled(k, x, factor))
    inverse *= factor.swapaxes(-1, -2)
    return inverse


@kernel("det", "slogdet", workspace=4, extra=cast_bytes, on_host=footprints.decomposition)
def _determinant(k: Context, x: Array) -> Any:
    is_large = k.xp is np and x.shape[-1] > 256 and 0 < k.out.size <= FEW
    if _needs_care(k, x):
        factor = scales(k, x, -1)
        x = scaled(k, x, factor)
        sign, log = _slogdet_by_lu(x) if is_large else _solver(k, "slogdet", x)
        log = log - k.xp.log(factor.astype(log.dtype)).sum(axis=(-2, -1))
        sign = nan_where(k, k.xp.isnan(log), sign)
    elif is_large:
        sign, log = _slogdet_by_lu(x)
    else:
        return _solver(k, k.name, x)
    return sign * k.xp.exp(log) if k.name == "det" else (sign, log)


@kernel("eigvalsh", "eigh", workspace=4, extra=cast_bytes, on_host=footprints.decomposition)
def _hermitian(k: Context, x: Array) -> Any:
    """Only the lower triangle is read."""
    if not _needs_care(k, x):
        return _solver(k, k.name, x)
    x, is_bad = finite_only(k, k.xp.tril(x))
    found = _solver(k, k.name, x)
    return tuple(nan_where(k, is_bad, part) for part in found) if k.name == "eigh" else nan_where(k, is_bad, found)


@kernel("eigvals", "eig", "qr", "svd", workspace=4, extra=cast_bytes, on_host=footprints.decomposition)
def _decompose(k: Context, x: Array, **options: Any) -> Any:
    if k.name == "qr" and _is_long_and_thin(k, x):
        return _qr_by_scipy(k, x, "full" if options["mode"] == "complete" else "economic")
    return _solver(k, k.name, x, **options)


def _is_long_and_thin(k: Context, x: Array) -> bool:
    return k.xp is np and footprints.is_long_and_thin(x.shape)


def _qr_by_scipy(k: Context, x: Array, mode: str) -> Any:
    return CEILING.load("scipy.linalg").qr(k.cast(x, dtypes.inexact(x.dtype)), mode=mode, check_finite=False)


def _slogdet_by_lu(x: Array) -> tuple[Array, Array]:
    lapack = CEILING.load("scipy.linalg").lapack
    getrf, dtype = (lapack.zgetrf, np.complex128) if x.dtype.kind == "c" else (lapack.dgetrf, np.float64)
    sign, log = np.empty(x.shape[:-2], dtype), np.empty(x.shape[:-2])
    for index in np.ndindex(x.shape[:-2]):
        lu, pivots, _ = getrf(x[index])
        swaps = np.count_nonzero(pivots != np.arange(len(pivots)))
        sign[index], log[index] = (-1) ** swaps * np.sign(lu.diagonal()).prod(), np.log(abs(lu.diagonal())).sum()
    return sign, log


@kernel("lu_factor", workspace=3, extra=cast_bytes)
def _lu_factor(k: Context, x: Array) -> tuple[Array, Array]:
    """All the matrices at once, a column at a time. A zero pivot leaves its column as it is, as in LAPACK."""
    xp, (*batch, rows, columns), rank = k.xp, x.shape, min(x.shape[-2:])
    factors = k.cast(x).reshape(math.prod(batch), rows, columns).copy()
    pivots, each = xp.empty((len(factors), rank), dtype=dtypes.int32), xp.arange(len(factors))
    if xp is np and rank > 32:
        (getrf,) = CEILING.load("scipy.linalg").get_lapack_funcs(["getrf"], [factors])
        for n, matrix in enumerate(factors):
            factors[n], pivots[n], _ = getrf(matrix)
        rank = 0
    for n in range(rank if len(factors) else 0):
        below = factors[:, n:, n]
        pivots[:, n] = chosen = n + (xp.abs(xp.real(below)) + xp.abs(xp.imag(below))).argmax(axis=1)
        factors[each, chosen], factors[:, n] = factors[:, n].copy(), factors[each, chosen]
        pivot = factors[:, n, n, None]
        factors[:, n + 1 :, n] /= xp.where(pivot == 0, k.dtype.type(1), pivot)
        factors[:, n + 1 :, n + 1 :] -= factors[:, n + 1 :, n, None] * factors[:, n, None, n + 1 :]
    return factors.reshape(x.shape), pivots.reshape(*batch, pivots.shape[1])


@kernel("svdvals", workspace=3, extra=cast_bytes, on_host=footprints.decomposition)
def _svdvals(k: Context, x: Array) -> Array:
    if _is_long_and_thin(k, x):  # R has the same singular values, and is small
        x = _qr_by_scipy(k, x if x.shape[0] > x.shape[1] else x.T, "raw")[1]
    return _solver(k, "svd", x, compute_uv=False)


def _adjoint(k: Context, x: Array) -> Array:
    return k.xp.conj(x).swapaxes(-1, -2)


@kernel("cholesky", workspace=3, on_host=footprints.decomposition)
def _cholesky(k: Context, x: Array, *, upper: bool) -> Array:
    return _adjoint(k, _solver(k, "cholesky", _adjoint(k, x))) if upper else _solver(k, "cholesky", x)


@kernel(
    "solve",
    workspace=3,
    extra=lambda k, attrs: k.out.nbytes * k.inputs[0].shape[-1] * (k.out.ndim > 2),
    on_host=footprints.system,
)
def _solve(k: Context, x1: Array, x2: Array) -> Array:
    if not k.out.size:
        return k.xp.zeros(k.out.shape, dtype=k.dtype)
    right = x2[:, None] if x2.ndim == 1 else x2
    batch = broadcast(x1.shape[:-2], right.shape[:-2])
    right = k.xp.broadcast_to(right, batch + right.shape[-2:])
    if _needs_care(k, x1):
        factor = scales(k, x1, -1)
        x1, right = scaled(k, x1, factor), scaled(k, k.cast(right), factor)
    solution = _solver(k, "solve", k.xp.broadcast_to(x1, batch + x1.shape[-2:]), right)
    return solution[..., 0] if x2.ndim == 1 else solution


@kernel("pinv", workspace=6, on_host=footprints.decomposition)
def _pinv(k: Context, x: Array, rtol: Any) -> Array:
    """Beside a singular value that overflows, all would count as zero."""
    if not _needs_care(k, x):
        return _pseudo_inverse(k, x, rtol)
    factor = scales(k, x, (-2, -1))
    return _pseudo_inverse(k, x * factor, rtol) * factor


def _pseudo_inverse(k: Context, x: Array, rtol: Any) -> Array:
    u, s, vh = _solver(k, "svd", x, full_matrices=False)
    kept = s > k.cast(rtol, s.dtype)[..., None] * s[..., :1]
    return _adjoint(k, (u * k.xp.where(kept, 1 / s, s.dtype.type(0))[..., None, :]) @ vh)


def _least_squares_bytes(k: Context, attrs: dict[str, Any]) -> int:
    """Both inputs converted to 64 bits, and LAPACK's copies, which pad the second to the longer side.

    Where it goes by the singular vectors, those and their workspace grow with the square of the shorter one.
    """
    x1, x2 = k.inputs
    elements = 3 * (x1.size + max(x1.shape) * x2.shape[1]) + 7 * min(x1.shape) ** 2
    return int(np.promote_types(k.dtype, np.float64).itemsize * elements)


@kernel("lstsq", workspace=12, on_host=_least_squares_bytes)
def _lstsq(k: Context, x1: Array, x2: Array, *, rtol: float) -> tuple[Array, ...]:
    xp, x1, x2 = k.xp, k.cast(x1), k.cast(x2)
    if xp is np and x1.size and x2.size and 0 < rtol < 1 and is_ordinary(k, x1):  # LAPACK takes another rtol for eps
        solution, distances, rank, s = np.linalg.lstsq(x1, x2, rtol)
        if distances.size:
            return solution, distances, rank, s
    else:
        x1 = k.cast(x1, np.promote_types(k.dtype, np.float64))  # or rounding errors would pass NumPy's default cut-off
        u, s, vh = _solver(k, "svd", x1, full_matrices=False)
        kept = s > rtol * s[:1]
        solution = _adjoint(k, vh) @ (xp.where(kept, 1 / s, s.dtype.type(0))[:, None] * (_adjoint(k, u) @ x2))
        rank = kept.sum()
    return solution, xp.square(xp.abs(x1 @ solution - x2)).sum(axis=0), rank, s


@kernel("convolve", workspace=2, extra=lambda k, attrs: 2 * k.dtype.itemsize * sum(spec.size for spec in k.inputs))
def _convolve(k: Context, x1: Array, x2: Array, *, mode: str) -> Array:
    return k.xp.convolve(k.cast(x1), k.cast(x2), mode)


@kernel("cofactor", workspace=6, on_host=footprints.decomposition)
def _cofactor(k: Context, x: Array) -> Array:
    """Through the singular values, since det(x) * inv(x).T fails for a singular matrix."""
    xp = k.xp
    u, s, vh = _solver(k, "svd", x, full_matrices=False)
    others = xp.where(xp.eye(s.shape[-1], dtype=bool), s.dtype.type(1), s[..., None, :]).prod(axis=-1)
    phase = k.cast(_solver(k, "det", u) * _solver(k, "det", vh))
    return phase[..., None, None] * xp.conj((u * others[..., None, :]) @ vh)


@kernel("einsum", workspace=2, extra=cast_bytes, on_host=footprints.contraction)
def _einsum(k: Context, *operands: Array, equation: str) -> Array:
    terms, result = parse_einsum(equation, [x.ndim for x in operands])
    if not all(x.size for x in operands):
        return k.xp.zeros(k.out.shape, dtype=k.dtype)
    return k.xp.einsum(f"{','.join(terms)}->{result}", *map(k.cast, operands), optimize=len(operands) > 1)


def _between_axes(k: Context, attrs: dict[str, Any]) -> int:
    """One axis may be padded before another is cropped, which makes more than either the input or the result."""
    (x,), out = k.inputs, k.out
    largest = math.prod(map(max, x.shape, out.shape))
    return 3 * dtypes.complex_of(k.dtype).itemsize * largest if largest > max(x.size, out.size) else 0


@kernel("fftn", "ifftn", "rfftn", "irfftn", workspace=3, extra=_between_axes, on_host=footprints.transform)
def _transform(k: Context, x: Array, *, s: Any, axes: Any, norm: str) -> Array:
    s, axes = transform_sizes(k.name, x.shape, s, axes)
    if not x.size or not axes:
        return x if not axes else k.xp.zeros(k.out.shape, dtype=k.dtype)
    x = k.cast(x, dtypes.real_of(k.dtype) if k.name == "rfftn" else dtypes.complex_of(k.dtype))
    return getattr(k.xp.fft, k.name)(x, s=s, axes=axes, norm=norm)
