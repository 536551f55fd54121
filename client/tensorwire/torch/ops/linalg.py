"""Products and decompositions. A solver that fails raises at the next wait, so each `info` is 0."""

import functools
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch.emitting import emit, emit_all, emit_large
from tensorwire.torch.storage import read, wrap
from tensorwire.torch.table import gradients_through, translates


def check_dtypes(*tensors: Tensor | None) -> None:
    found = {x.dtype for x in tensors if x is not None}
    if len(found) > 1:
        raise RuntimeError(
            f"expected the operands to have the same dtype, but got {' and '.join(sorted(map(str, found)))}"
        )


def _product(ranks: tuple[int, int], x: Tensor, y: Tensor) -> Value:
    if x.dtype is not y.dtype:
        check_dtypes(x, y)
    if (x.ndim, y.ndim) != ranks or x.shape[:-2] != y.shape[:-2]:
        raise RuntimeError(f"shapes cannot be multiplied ({list(x.shape)} and {list(y.shape)})")
    return emit_large("matmul", read(x), read(y))


def _added(ranks: tuple[int, int], base: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """With a `beta` of 0, even a NaN in `base` is left out."""
    check_dtypes(base, x)
    product = wrap(_product(ranks, x, y))
    base.expand_as(product)  # for its error
    product = product if alpha == 1 else (product * alpha).to(x.dtype)
    return product if beta == 0 else torch.add(product, base, alpha=beta)


for _name, _ranks in {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}.items():
    translates(_name, hot=True)(functools.partial(_product, _ranks))
for _name, _ranks in {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}.items():
    translates(_name, hot=True)(functools.partial(_added, _ranks))
translates("vdot")(lambda x, y: _product((1, 1), x.conj(), y))


@translates("addbmm")
def _addbmm(base: Tensor, x: Tensor, y: Tensor, **factors: Any) -> Tensor:
    return _added((2, 2), base, x.transpose(0, 1).flatten(1), y.flatten(0, 1), **factors)


def _info(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape[:-2], dtype=torch.int32)


def _identity(x: Tensor, rows: int, columns: int | None = None) -> Tensor:
    return torch.eye(rows, rows if columns is None else columns, dtype=x.dtype, device=x.device)


def _solved(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    check_dtypes(a, b)
    return wrap(emit("solve", read(a), read(b))) if left else _solved(a.mT, b.mT).mT


@translates("_linalg_check_errors")
def _check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    """Reading it would be a wait."""


@translates("linalg_inv_ex")
def _inv(x: Tensor, *, check_errors: bool = False) -> Any:
    return emit("inv", read(x)), _info(x)


@translates("linalg_cholesky_ex")
def _cholesky(x: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    return emit("cholesky", read(x), upper=upper), _info(x)


translates("cholesky")(lambda x, upper=False: _cholesky(x, upper=upper)[0])


@translates("_cholesky_solve_helper")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.triu().mH if upper else factor.tril()
    return _solved(lower.mH, _solved(lower, b))


translates("cholesky_inverse")(lambda x, upper=False: _cholesky_solve(_identity(x, x.shape[-1]), x, upper))


@translates("linalg_solve_triangular")
def _triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    a = a.triu(int(unitriangular)) if upper else a.tril(-unitriangular)
    return _solved(a + _identity(a, a.shape[-1]) if unitriangular else a, b, left)


@translates("triangular_solve")
def _old_triangular(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    found = _triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return found, a.expand(*found.shape[:-2], -1, -1).clone()


@translates("linalg_lu_factor_ex")
def _lu_factor(x: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    if not pivot:
        raise NotImplementedError("linalg.lu_factor without pivoting does not run on the tensorwire device")
    factors, pivots = map(wrap, emit_all("lu_factor", read(x)))
    is_zero = torch.cat([factors.diagonal(0, -2, -1) == 0, x.new_zeros(*x.shape[:-2], 1, dtype=torch.bool)], -1)
    return factors, pivots + 1, torch.where(is_zero.any(-1), is_zero.int().argmax(-1) + 1, 0).int()


def _for_gradients(x: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    """The factors that a backward pass would use."""
    if not any(each.requires_grad for each in (x, *others)):
        return x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.int32)
    return _lu_factor(x)[:2]


def _real_transpose(x: Tensor) -> Tensor:
    """The gradients of a determinant expect the factors of this."""
    return x.mT if x.is_contiguous() and not x.is_complex() else x


translates("_linalg_det")(lambda x: (emit("det", read(x)), *_for_gradients(_real_transpose(x), x)))
translates("_linalg_slogdet")(lambda x: (*emit_all("slogdet", read(x)), *_for_gradients(_real_transpose(x), x)))


@translates("_linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    found = _solved(a, b.unsqueeze(-1), left).squeeze(-1) if is_vector else _solved(a, b, left)
    return found, *_for_gradients(a, b), _info(a)


def _row_order(pivots: Tensor, rows: int) -> Tensor:
    order = torch.arange(rows, device=pivots.device).repeat(*pivots.shape[:-1], 1)
    for n in range(pivots.shape[-1]):
        other, own = pivots[..., n : n + 1].long() - 1, order[..., n : n + 1].clone()
        order[..., n : n + 1] = order.gather(-1, other)
        order.scatter_(-1, other, own)
    return order


@translates("lu_unpack")
def _lu_unpack(factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    rows, rank = factors.shape[-2], min(factors.shape[-2:])
    permutation = lower = upper = factors.new_empty(0)
    if unpack_pivots:
        permutation = _identity(factors, rows)[_row_order(pivots, rows)].mT
    if unpack_data:
        lower, upper = factors[..., :rank].tril(-1) + _identity(factors, rows, rank), factors[..., :rank, :].triu()
    return permutation, lower, upper


translates("linalg_lu")(lambda x, *, pivot=True: _lu_unpack(*_lu_factor(x, pivot=pivot)[:2]))


@translates("linalg_lu_solve")
def _lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    permutation, lower, upper = _lu_unpack(factors, pivots)
    a = permutation @ lower @ upper
    return _solved(a.mH if adjoint else a, b, left)


@translates("_linalg_eigh")
def _eigh(x: Tensor, UPLO: str = "L", compute_v: bool = True) -> Any:
    value = read(x if UPLO.upper() == "L" else x.mH)
    return emit_all("eigh", value) if compute_v else (emit("eigvalsh", value), x.new_empty(0))


translates("linalg_eig")(lambda x: emit_all("eig", read(x)))
translates("_linalg_eigvals")(lambda x: emit("eigvals", read(x)))


@translates("_linalg_svd")
def _svd(x: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: Any = None) -> Any:
    if compute_uv:
        return emit_all("svd", read(x), full_matrices=full_matrices)
    return x.new_empty(0), emit("svdvals", read(x)), x.new_empty(0)


@translates("linalg_qr")
def _qr(x: Tensor, mode: str = "reduced") -> Any:
    q, r = emit_all("qr", read(x), mode="reduced" if mode == "r" else mode)
    return x.new_empty(0) if mode == "r" else q, r


@translates("linalg_lstsq")
def _lstsq(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> tuple[Tensor, ...]:
    """By the pseudo-inverse, whichever driver is named. That decides only which of the further results are empty."""
    is_vector, driver = b.ndim == 1 or b.shape == a.shape[:-1], driver or "gelsy"
    sides = b.unsqueeze(-1) if is_vector else b
    found = torch.linalg.pinv(a, rtol=rcond) @ sides
    a = a.expand(*found.shape[:-2], -1, -1)
    rank, residuals = torch.linalg.matrix_rank(a, rtol=rcond), a.real.new_empty(0)
    if driver != "gelsy" and a.shape[-2] > a.shape[-1] and (driver == "gels" or (rank == a.shape[-1]).all()):
        residuals = (a @ found - sides).abs().square().sum(-2)
    values = torch.linalg.svdvals(a) if driver in ("gelsd", "gelss") else a.real.new_empty(0)
    return found.squeeze(-1) if is_vector else found, residuals, rank.new_empty(0) if driver == "gels" else rank, values


@translates("linalg_householder_product")
def _householder_product(x: Tensor, tau: Tensor) -> Tensor:
    reflectors, result = x.tril(-1) + _identity(x, *x.shape[-2:]), _identity(x, *x.shape[-2:]).expand_as(x).clone()
    for n in reversed(range(tau.shape[-1])):
        column = reflectors[..., n : n + 1]
        result = result - tau[..., n, None, None] * column @ (column.mH @ result)
    return result


@translates("linalg_matrix_exp")
def _matrix_exp(x: Tensor) -> Tensor:
    """A Taylor series of the matrix halved until its norm is below 1, then squared as often. It waits for the norm."""
    if not x.numel():
        return x.clone()
    wide = x.to(torch.promote_types(x.dtype, torch.float64))
    halvings = wide.abs().sum(-2).amax(-1).nan_to_num(0, 0).log2().ceil().clamp(min=0)[..., None, None]
    wide, result = wide / halvings.exp2(), _identity(wide, x.shape[-1])
    for n in range(18, 0, -1):
        result = _identity(wide, x.shape[-1]) + wide @ result / n
    for n in range(int(halvings.max())):
        result = torch.where(halvings > n, result @ result, result)
    return result.to(x.dtype)


def _distances(x: Tensor, y: Tensor, p: float, mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)  # type: ignore[no-any-return]


def _pair_distances(x: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device="cpu")
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)  # type: ignore[no-any-return]


translates("_cdist_forward")(_distances)
translates("_pdist_forward")(_pair_distances)


@translates("_cdist_backward")
def _cdist_backward(g: Tensor, x: Tensor, y: Tensor, p: float, result: Tensor) -> Tensor:
    return gradients_through(lambda x: _distances(x, y.detach(), p), g, x.expand(*g.shape[:-2], -1, -1))[0]


@translates("_pdist_backward")
def _pdist_backward(g: Tensor, x: Tensor, p: float, result: Tensor) -> Tensor:
    return gradients_through(lambda x: _pair_distances(x, p), g, x)[0]
