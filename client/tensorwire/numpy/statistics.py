"""Weighted means, covariance and correlation."""

from typing import Any

from tensorwire.connection.sites import warn
from tensorwire.functions import arithmetic, creation, manipulation
from tensorwire.numpy import reductions
from tensorwire.numpy.conventions import ArrayLike, Axes, as_array, as_arrays, kind, public, unless
from tensorwire.numpy.quantiles import weights_for
from tensorwire.numpy.shapes import atleast_2d
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError


@public
def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The mean, weighted or not, and with `returned` the sum of the weights. It waits, to refuse a sum of zero."""
    x = as_array(a)
    if weights is None:
        result = reductions.mean(x, axis, keepdims=keepdims)
        return (result, creation.full_like(result, x.size / max(result.size, 1))) if returned else result
    w = weights_for(x, weights, axis)
    dtype = dtypes.promote(dtypes.inexact(x.dtype), w.dtype)
    total = reductions.sum(w, axis, dtype, keepdims=keepdims)
    total = unless(total == 0, total, "Weights sum to zero, can't be normalized", ZeroDivisionError)
    result = reductions.sum(x.astype(dtype, copy=False) * w, axis, keepdims=keepdims) / total
    return (result, total) if returned else result


def _variables(m: Tensor, rowvar: bool) -> Tensor:
    if m.ndim > 2:
        raise InvalidArgumentError(f"the data has more than 2 dimensions: {m.shape}")
    return m.T if m.ndim == 2 and not rowvar else atleast_2d(m)


def _weights(given: ArrayLike, name: str, data: Tensor) -> Tensor:
    w = as_array(given, dtypes.float64, data)
    if w.shape != data.shape[1:]:
        raise RuntimeError(
            f"{name} must have one weight for each of the {data.shape[1]} samples, not the shape {w.shape}"
        )
    return unless(w < 0, w, f"{name} cannot be negative")


@public
def cov(
    m: ArrayLike,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike = None,
    aweights: ArrayLike = None,
    *,
    dtype: Any = None,
) -> Tensor:
    """The covariance of variables, which are rows unless `rowvar` is false."""
    if ddof is not None and ddof != int(ddof):
        raise InvalidArgumentError("ddof must be an integer")
    parts = [_variables(x, rowvar) for x in as_arrays(m, *([] if y is None else [y]))]
    data = parts[0] if y is None else manipulation.concat(parts)
    data = data.astype(dtypes.promote(data.dtype, dtypes.float64) if dtype is None else dtype, copy=False)
    if not len(data):
        return data.reshape(0, 0)
    ddof, w, reliable = int(not bias) if ddof is None else ddof, None, None
    if fweights is not None:
        w = _weights(fweights, "fweights", data)
        w = unless(w != w.round(), w, "fweights must be integers", InvalidTypeError)
    if aweights is not None:
        reliable = _weights(aweights, "aweights", data)
        w = reliable if w is None else w * reliable
    centred = data - average(data, 1, w, keepdims=True).astype(data.dtype, copy=False)
    if w is None:
        freedom: Any = max(data.shape[1] - ddof, 0)
        if not freedom:
            warn("Degrees of freedom <= 0 for slice")
    else:
        freedom = arithmetic.maximum(w.sum() - ddof * (1 if reliable is None else (w * reliable).sum() / w.sum()), 0)
    found: Tensor = centred @ (centred if w is None else centred * w).T.conj() / freedom
    return found.squeeze().copy()


@public
def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    """Pearson's correlation of variables, which are rows unless `rowvar` is false."""
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    spread = c.diagonal().real ** 0.5
    c = c / spread[:, None] / spread
    return c.real.clip(-1, 1) + 1j * c.imag.clip(-1, 1) if kind(c) == "c" else c.clip(-1, 1)
