"""numpy.linalg. A function that a bad matrix makes raise LinAlgError waits, so that `try` around it works."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.linalg import LinAlgError

from tensorwire import linalg
from tensorwire.core.session import session_of
from tensorwire.functions import creation, data_types, logic, manipulation
from tensorwire.linalg.decompositions import EigResult
from tensorwire.linalg.pseudoinverse import least_squares
from tensorwire.linalg.solvers import SlogdetResult
from tensorwire.missing import missing_from
from tensorwire.numpy.conventions import ArrayLike, Axes, as_array, as_arrays, inexact, into, is_tracing, kind, public
from tensorwire.numpy.products import matmul, tensordot, vecdot
from tensorwire.numpy.shapes import matrix_transpose
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes, errors
from tensorwire_shared.errors import InvalidArgumentError, brief

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm", "outer", "pinv",
    "qr", "slogdet", "solve", "svd", "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace", "vecdot",
    "vector_norm",
]  # fmt: skip
__getattr__ = missing_from(__name__)


def _matrices(a: ArrayLike) -> Tensor:
    x = as_array(a)
    if x.ndim < 2:
        raise errors.LinAlgError(f"a {x.ndim}-dimensional array was given, and it must be at least two-dimensional")
    return x


def _checked(x: Tensor) -> Tensor:
    if not is_tracing():
        session_of(x._value).synchronize()
    return x


@public
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Tensor:
    """The triangular factor of a positive definite matrix."""
    return _checked(linalg.cholesky(_matrices(a), upper=upper))


@public
def inv(a: ArrayLike) -> Tensor:
    """The inverse."""
    return _checked(linalg.inv(_matrices(a)))


@public
def solve(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The x for which `a @ x` is `b`."""
    x, y = as_arrays(a, b)
    return _checked(linalg.solve(_matrices(x), y))


@public
def det(a: ArrayLike) -> Tensor:
    """The determinant."""
    return linalg.det(_matrices(a))


@public
def slogdet(a: ArrayLike) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude."""
    return linalg.slogdet(_matrices(a))


@public
def matrix_power(a: ArrayLike, n: int) -> Tensor:
    """The matrix multiplied by itself `n` times."""
    return linalg.matrix_power(inv(a) if n < 0 else _matrices(a), abs(n))


@public
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """Q and R, or with the mode "r" only R."""
    return linalg.qr(_matrices(a)).R if mode == "r" else linalg.qr(_matrices(a), mode)


@public
def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """U, the singular values and Vh, or only the values."""
    x = _hermitian(a, "L", whole=True) if hermitian else _matrices(a)
    found = linalg.svd(x, full_matrices) if compute_uv else linalg.svdvals(x)
    _checked(x)
    return found


def svdvals(x: ArrayLike, /) -> Any:
    """The singular values, descending."""
    return svd(x, compute_uv=False)


def _hermitian(a: ArrayLike, triangle: str, whole: bool = False) -> Tensor:
    """With the triangle that counts as the lower one and, if `whole`, mirrored into the other."""
    if triangle.upper() not in ("L", "U"):
        raise InvalidArgumentError(f"UPLO must be 'L' or 'U', not {brief(triangle)}")
    x = _matrices(a) if triangle.upper() == "L" else _matrices(a).mT.conj()
    return creation.tril(x) + creation.tril(x, -1).mT.conj() if whole else x


@public
def eigh(a: ArrayLike, UPLO: str = "L") -> EigResult:
    """The ascending eigenvalues and the eigenvectors of a Hermitian matrix."""
    return linalg.eigh(_hermitian(a, UPLO))


@public
def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Tensor:
    """The ascending eigenvalues of a Hermitian matrix."""
    return linalg.eigvalsh(_hermitian(a, UPLO))


def _are_real(x: Tensor, values: Tensor) -> bool:
    return not is_tracing() and not _checked(values).imag.any() and kind(x) != "c"


@public
def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues and the eigenvectors. They are real if they all can be, except in a program."""
    found = linalg.eig(x := _matrices(a))
    return EigResult(*(each.real.copy() for each in found)) if _are_real(x, found.eigenvalues) else found


@public
def eigvals(a: ArrayLike) -> Tensor:
    """The eigenvalues. They are real if they all can be, except in a program."""
    values = linalg.eigvals(x := _matrices(a))
    return values.real.copy() if _are_real(x, values) else values


@public
def pinv(a: ArrayLike, rcond: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = ...) -> Tensor:
    """The pseudo-inverse. Singular values up to `rcond` times the largest count as zero."""
    if rcond is not None and rtol is not ...:
        raise InvalidArgumentError("`rtol` and `rcond` can't be both set.")
    x = _hermitian(a, "L", whole=True) if hermitian else _matrices(a)
    return _checked(linalg.pinv(x, rtol=rtol if rtol is not ... else 1e-15 if rcond is None else rcond))


@public
def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The solution of least squares, the squared residuals, the rank and the singular values.

    There are no residuals unless `a` is tall and has full rank. A program gives them for every tall matrix.
    """
    x, y = as_arrays(a, b)
    if x.ndim != 2 or y.ndim not in (1, 2):
        raise errors.LinAlgError(f"lstsq takes a matrix, and a vector or a matrix, not {x.shape} and {y.shape}")
    eps = data_types.finfo(float).eps  # whatever the dtype, since LAPACK is given 64 bits
    rtol = eps * max(x.shape) if rcond is None else float(rcond) if 0 < rcond < 1 else eps
    solution, residuals, rank, values = least_squares(x, y[:, None] if y.ndim == 1 else y, rtol)
    has_residuals = (is_tracing() or int(rank) == x.shape[1]) and x.shape[0] > x.shape[1]
    return solution[:, 0] if y.ndim == 1 else solution, residuals if has_residuals else residuals[:0], rank, values


@public
def matrix_rank(A: ArrayLike, tol: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = None) -> Tensor:
    """How many singular values exceed `tol`, or `rtol` times the largest."""
    if tol is not None and rtol is not None:
        raise InvalidArgumentError("`tol` and `rtol` can't be both set.")
    x = as_array(A)
    if x.ndim < 2:
        return x.any().astype(dtypes.int64)
    x = _hermitian(x, "L", whole=True) if hermitian else x
    if tol is None:
        return linalg.matrix_rank(x, rtol=None if rtol is None else as_array(rtol, near=x))
    return (linalg.svdvals(x) > as_array(tol, near=x)[..., None]).sum(-1)


@public
def norm(x: ArrayLike, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """A norm of a vector or a matrix."""
    return linalg.norm(as_array(x), ord, axis, keepdims)


@public
def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The norm over the axes, by default all."""
    return linalg.vector_norm(as_array(x), axis=axis, keepdims=keepdims, ord=ord)


@public
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """A norm of each matrix."""
    return linalg.matrix_norm(as_array(x), keepdims=keepdims, ord=ord)


@public
def cond(x: ArrayLike, p: Any = None) -> Tensor:
    """The condition number. That of a singular matrix is infinite."""
    a = inexact(_matrices(x))
    if p in (None, 2, -2):
        values = svdvals(a)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
        return logic.where(logic.isnan(ratio), math.inf, ratio)
    is_singular = linalg.slogdet(a).sign == 0
    regular = logic.where(is_singular[..., None, None], creation.eye(a.shape[-1], dtype=a.dtype, device=a.place), a)
    return logic.where(is_singular, math.inf, matrix_norm(a, ord=p) * matrix_norm(linalg.inv(regular), ord=p))


@public
def multi_dot(arrays: Sequence[ArrayLike], *, out: Any = None) -> Tensor:
    """The product of matrices, in the order that costs least. The first and the last may be vectors."""
    given = as_arrays(*arrays)
    if len(given) < 2:
        raise InvalidArgumentError("multi_dot needs at least two arrays")
    first, last = given[0], given[-1]
    chain = [first[None] if first.ndim == 1 else first, *given[1:-1], last[:, None] if last.ndim == 1 else last]
    if any(x.ndim != 2 for x in chain):
        raise errors.LinAlgError("multi_dot takes matrices, with perhaps a vector at either end")
    sizes = [chain[0].shape[0], *(x.shape[1] for x in chain)]
    best = {(n, n + 1): (0, n) for n in range(len(chain))}  # for each run of them, the cost and where to cut it
    for length in range(2, len(chain) + 1):
        for i, k in zip(range(len(chain)), range(length, len(chain) + 1)):
            best[i, k] = min(
                (best[i, j][0] + best[j, k][0] + sizes[i] * sizes[j] * sizes[k], j) for j in range(i + 1, k)
            )
    return into(out, _chained(chain, best, 0, len(chain)).reshape((*first.shape[:-1], *last.shape[1:]), copy=True))


def _chained(chain: Sequence[Tensor], best: dict[tuple[int, int], tuple[int, int]], start: int, stop: int) -> Tensor:
    cut = best[start, stop][1]
    return chain[start] if stop == start + 1 else _chained(chain, best, start, cut) @ _chained(chain, best, cut, stop)


def tensorinv(a: ArrayLike, ind: int = 2) -> Tensor:
    """The inverse under `tensordot` over the first `ind` axes."""
    x = as_array(a)
    if ind <= 0:
        raise InvalidArgumentError(f"ind must be positive, not {ind}")
    return inv(x.reshape(math.prod(x.shape[:ind]), -1)).reshape(x.shape[ind:] + x.shape[:ind])


def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Axes = None) -> Tensor:
    """The x for which `tensordot(a, x, x.ndim)` is `b`. The `axes` of `a` are moved to its end first."""
    x, y = as_arrays(a, b)
    x = x if axes is None else manipulation.moveaxis(x, axes, range(-len(axes), 0))
    return solve(x.reshape(y.size, -1), y.reshape(-1)).reshape(x.shape[y.ndim :])


@public
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of 3 elements."""
    return linalg.cross(*as_arrays(x1, x2), axis=axis)


@public
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The outer product of two vectors."""
    return linalg.outer(*as_arrays(x1, x2))


@public
def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Tensor:
    """A diagonal of each matrix."""
    return linalg.diagonal(as_array(x), offset=offset)


@public
def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of a diagonal of each matrix."""
    return linalg.trace(as_array(x), offset=offset, dtype=dtype)
