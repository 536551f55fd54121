"""Linear algebra and Fourier transforms."""

import numpy as np
import scipy.linalg

from ops.cases.table import among, case, flag, inexact, one


def adjoint(x):
    return np.conj(x).mT


def dominant(x):
    """Invertible, with distinct eigenvalues, in every dtype. As bools it is triangular."""
    steps = np.diag(np.arange(1, x.shape[-1] + 1))
    return np.triu(x) + 28 * steps if x.dtype.kind == "i" else x + 9 * steps


def definite(x):
    """Positive definite in every dtype."""
    off = np.tril(x, -1) * (x.dtype.kind != "i")
    return off + adjoint(off) + np.diag(20 * np.arange(1, x.shape[-1] + 1))


def square(prepare=dominant, **attrs):
    def draw(d):
        size = d.size()
        return [d.array((*d.shape(0, 2), size, size), prepare=prepare)], {k: f(d, ()) for k, f in attrs.items()}

    return draw


def matmul_call(d):
    batch, inner = d.shape(0, 2), d.size()
    left, right = (*batch, d.size(), inner), (*d.broadcastable(batch), inner, d.size())
    return [d.array(d.pick(left, left, (inner,))), d.array(d.pick(right, right, (inner,)), mixed=True)], {}


def solve_call(d):
    (x,), _ = square()(d)
    return [x, d.array(d.pick(x.shape[-1:], (*d.broadcastable(x.shape[:-2]), x.shape[-1], d.size())))], {}


def einsum_call(d):
    equation = d.pick("ij,jk->ik", "ii", "ij,kj", "...i,...i->...", "iij->j", "i,ij,j", ",i->i", "ijk->kji", "ij->")
    sizes = {label: d.size() for label in "ijk."}
    terms = equation.replace("...", ".").partition("->")[0].split(",")
    return [d.array(tuple(sizes[label] for label in term)) for term in terms], {"equation": equation}


def cofactor(x):
    return np.linalg.det(x)[..., None, None] * np.linalg.inv(x).mT


def as_complex(*results):
    return tuple(x.astype(np.result_type(x, np.complex64)) for x in results)


def rebuilt_eigen(values, vectors):
    matrix = vectors * values[..., None, :] @ np.linalg.inv(vectors)
    return np.sort(abs(values)), matrix, np.linalg.norm(vectors, axis=-2)


def rebuilt_svd(u, s, vh):
    return s, u[..., : s.shape[-1]] * s[..., None, :] @ vh[..., : s.shape[-1], :], adjoint(u) @ u, vh @ adjoint(vh)


case("matmul", matmul_call)
case("einsum", einsum_call, lambda *xs, equation: np.einsum(equation, *xs))
case("inv det slogdet", square(), module=np.linalg)
case("cofactor", square(), cofactor, scale=1e6)
case("solve", solve_call, module=np.linalg)
case("cholesky", square(definite, upper=flag), module=np.linalg)
case("eigvalsh", square(definite), module=np.linalg)
case("eigh", square(definite), module=np.linalg, canonical=rebuilt_eigen, scale=100)
case("eig", square(definite), lambda x: as_complex(*np.linalg.eig(x)), canonical=rebuilt_eigen, scale=100)
case("eigvals", square(), lambda x: as_complex(np.linalg.eigvals(x)), canonical=lambda values: [np.sort(abs(values))])
case("qr", one(2, False, mode=among("reduced", "complete")), module=np.linalg,
     canonical=lambda q, r: (q @ r, adjoint(q) @ q, np.tril(r, -1)), scale=10)  # fmt: skip
case("svd", one(2, False, full_matrices=flag), module=np.linalg, canonical=rebuilt_svd, scale=10)
case("svdvals", one(2, False), module=np.linalg)
case("pinv", lambda d: ([d.array(d.shape(2)), 0.01], {}), lambda x, rtol: np.linalg.pinv(inexact(x), rtol=rtol))


# Fourier transforms
def transform_call(d):
    x = d.array((d.size(), *d.integers(d.integer(1, 2), 2, 5)))
    over = tuple(n + (n >= 0) for n in d.axes(len(x.shape) - 1, 1))
    s = d.pick(None, d.integers(len(over), 1, 6))
    return [x], {"s": s, "axes": over, "norm": d.pick("backward", "ortho", "forward")}


case("fftn ifftn irfftn", transform_call, module=np.fft)
case("rfftn", transform_call, module=np.fft, kinds="biuf")


def lu_factor(x):
    x = inexact(x)
    factors, pivots = x.copy(), np.zeros((*x.shape[:-2], min(x.shape[-2:])), "int32")
    for index in np.ndindex(x.shape[:-2]) if x.size else ():
        factors[index], pivots[index] = scipy.linalg.lu_factor(x[index])
    return factors, pivots


def rebuilt_lu(factors, pivots):
    """Equal candidates for a pivot may be told apart by rounding."""
    rank = pivots.shape[-1]
    x = (np.tril(factors[..., :rank], -1) + np.eye(factors.shape[-2], rank)) @ np.triu(factors[..., :rank, :])
    for *index, row in reversed(list(np.ndindex(pivots.shape))):
        rows = [row, pivots[*index, row]]
        x[*index][rows] = x[*index][rows[::-1]]
    return (x,)


case("lu_factor", one(2, False), lu_factor, canonical=rebuilt_lu, scale=10)


def lstsq_call(d):
    rows = d.size()
    return [d.array((rows, d.size())), d.array((rows, d.size()))], {"rtol": 1e-4}


def lstsq(x1, x2, rtol):
    x1, x2 = inexact(x1), inexact(x2)
    values = np.linalg.svdvals(x1)
    solution = np.linalg.pinv(x1, rtol) @ x2
    return solution, (abs(x1 @ solution - x2) ** 2).sum(0), np.int32((values > rtol * values[:1]).sum()), values


def convolve_call(d):
    return [d.array((d.size(),)), d.array((d.size(),))], {"mode": d.pick("full", "valid")}


case("lstsq", lstsq_call, lstsq, scale=100)
case("convolve", convolve_call)
