"""Polynomials as vectors of coefficients, with the highest power first."""

from typing import Any

import numpy as np

from tensorwire.connection.sites import warn
from tensorwire.functions import creation, data_types, manipulation, searching
from tensorwire.numpy import linalg
from tensorwire.numpy.conventions import ArrayLike, as_array, as_arrays, inexact, is_tracing, kind, public
from tensorwire.numpy.editing import trim_zeros
from tensorwire.numpy.matrices import vander
from tensorwire.numpy.sampled import convolve
from tensorwire.numpy.shapes import atleast_1d
from tensorwire.tensor.base import Tensor
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError


def _coefficients(*given: ArrayLike) -> list[Tensor]:
    return [atleast_1d(x) for x in as_arrays(*given)]


@public
def polyval(p: ArrayLike, x: ArrayLike) -> Tensor:
    """Its values at `x`, by Horner's rule."""
    p, x = as_arrays(p, x)
    total = creation.zeros_like(x)
    for coefficient in p:
        total = total * x + coefficient
    return total


def _of_one_length(a1: ArrayLike, a2: ArrayLike) -> list[Tensor]:
    both = _coefficients(a1, a2)
    return [manipulation.pad(x, (max(map(len, both)) - len(x), 0)) for x in both]


@public
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    """The sum."""
    x, y = _of_one_length(a1, a2)
    return x + y


@public
def polysub(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    """The difference."""
    x, y = _of_one_length(a1, a2)
    return x - y


def _trimmed(p: Tensor, tolerance: float = 0) -> Tensor:
    """Without leading zeros, but for a last one. A program keeps them, since its shapes are fixed."""
    return (
        p
        if is_tracing()
        else p[int(manipulation.pad(~(abs(p[:-1]) <= tolerance), (0, 1), constant_values=True).argmax()) :]
    )


def polymul(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    """The product. It waits, to drop leading zeros."""
    x, y = map(_trimmed, _coefficients(a1, a2))
    return convolve(x, y)


@public
def polydiv(u: ArrayLike, v: ArrayLike) -> tuple[Tensor, Tensor]:
    """The quotient and the remainder. It waits, to drop the remainder's leading zeros."""
    rest, divisor = _coefficients(u, v)
    rest = rest.astype(data_types.result_type(inexact(rest), inexact(divisor)))
    quotient = creation.zeros_like(rest, shape=max(len(rest) - len(divisor) + 1, 1))
    for n in range(len(rest) - len(divisor) + 1):
        quotient[n] = factor = rest[n] / divisor[0]
        rest[n : n + len(divisor)] -= factor * divisor
    return quotient, _trimmed(rest, 1e-8)


@public
def polyder(p: ArrayLike, m: int = 1) -> Tensor:
    """The m-th derivative."""
    if m < 0:
        raise InvalidArgumentError("the order of a derivative cannot be negative")
    x = as_array(p)
    for _ in range(m):
        x = x[:-1] * creation.arange(len(x) - 1, 0, -1, device=x.place)
    return x


@public
def polyint(p: ArrayLike, m: int = 1, k: ArrayLike = None) -> Tensor:
    """The m-th integral, with the constants `k`."""
    if m < 0:
        raise InvalidArgumentError("the order of an integral cannot be negative")
    x, constants = _coefficients(p, 0.0 if k is None else k)
    if 1 < len(constants) < m:
        raise InvalidArgumentError("k must be one constant, or one for each integration")
    for n in range(m):
        x = manipulation.concat(
            [x / creation.arange(len(x), 0, -1, device=x.place), constants[n % len(constants), None]]
        )
    return x


@public
def roots(p: ArrayLike) -> Tensor:
    """The roots, as the eigenvalues of the companion matrix. It waits."""
    (x,) = _coefficients(p)
    if x.ndim != 1:
        raise InvalidArgumentError("the coefficients must be a vector")
    x = trim_zeros(inexact(x), "f")
    core = trim_zeros(x, "b")
    if len(core) < 2:
        return creation.zeros_like(x.real, shape=len(x) - len(core))
    companion = creation.eye(len(core) - 1, k=-1, dtype=core.dtype, device=x.place)
    companion[0] = -core[1:] / core[0]
    return manipulation.pad(linalg.eigvals(companion), (0, len(x) - len(core)))


@public
def poly(seq_of_zeros: ArrayLike) -> Tensor:
    """The polynomial with these roots, or a matrix's characteristic one. Complex roots wait, to see if it is real."""
    (zeros,) = _coefficients(seq_of_zeros)
    zeros = linalg.eigvals(zeros) if zeros.ndim == 2 else inexact(zeros)
    product = creation.ones_like(zeros, shape=1)
    for zero in zeros:
        product = manipulation.pad(product, (0, 1)) - zero * manipulation.pad(product, (1, 0))
    is_real = kind(zeros) == "c" and (searching.sort(zeros) == searching.sort(zeros.conj())).all()
    return product.real.copy() if is_real else product


@public
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike = None,
    cov: Any = False,
) -> Any:
    """The polynomial of least squares through the points."""
    x, y = map(inexact, as_arrays(x, y))
    if deg < 0:
        raise InvalidArgumentError("expected deg >= 0")
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(x) != len(y):
        raise InvalidTypeError(
            f"x must be a vector that is not empty, and y have a row for each: {x.shape} and {y.shape}"
        )
    order, rcond = int(deg) + 1, len(x) * data_types.finfo(x).eps if rcond is None else rcond
    powers, column = vander(x, order), (..., *[None] * (y.ndim - 1))
    if w is not None:
        weights = as_array(w, near=x)
        if weights.shape != x.shape:
            raise InvalidTypeError("w must be a vector as long as x")
        powers, y = powers * weights[:, None], y * weights[column]
    norms = (powers * powers).sum(0) ** 0.5
    fit, residuals, rank, values = linalg.lstsq(powers / norms, y, rcond)
    fit = fit / norms[column]
    if full:
        return fit, residuals, rank, values, rcond
    if not is_tracing() and rank != order:
        warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning)
    if not cov:
        return fit
    if cov != "unscaled" and len(x) <= order:
        raise InvalidArgumentError("the number of data points must exceed the order to scale the covariance matrix")
    spread = linalg.inv((powers / norms).T @ (powers / norms)) / (norms[:, None] * norms)
    return fit, spread[column] * (1 if cov == "unscaled" else residuals / (len(x) - order))
