"""What keeps infinities, NaNs and numbers near overflow from LAPACK, which may loop for ever or answer wrongly.

On a CPU one quick pass shows that a matrix needs none of this. On a GPU that would be a wait, so it always runs.
"""

import cmath
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context
from tensorwire_shared import dtypes

_HEADROOM = 2.0**-32  # a power of two, so that scaling by it is exact


def is_ordinary(k: Context, x: Array) -> bool:
    """Whether every element is known to be finite, and far from overflow."""
    return k.xp is np and (x.dtype.kind in "biu" or cmath.isfinite(np.vdot(x, x)))


def finite_only(k: Context, x: Array) -> tuple[Array, Array]:
    """`x` with zeros for each matrix in which a magnitude is not finite, and which matrices those are."""
    is_bad = ~k.xp.isfinite(abs(x)).all(axis=(-2, -1))
    return k.xp.where(is_bad[..., None, None], x.dtype.type(0), x), is_bad


def nan_where(k: Context, is_bad: Array, result: Array) -> Array:
    """`is_bad` has a flag for each matrix."""
    is_bad = is_bad.reshape(is_bad.shape + (1,) * (result.ndim - is_bad.ndim))
    return k.xp.where(is_bad, result.dtype.type(np.nan), result)


def _parts(x: Array) -> tuple[Array, ...]:
    return (x.real, x.imag) if x.dtype.kind == "c" else (x,)


def scales(k: Context, x: Array, axis: Any) -> Array:
    """Along the axes, a factor that takes huge numbers away from overflow: 1 for others, and NaN beside a NaN."""
    xp, number = k.xp, dtypes.real_of(x.dtype).type
    largest = number(0)
    for part in _parts(x):
        largest = xp.maximum(largest, part.max(axis=axis, keepdims=True))
        largest = xp.maximum(largest, -part.min(axis=axis, keepdims=True))
    factor = xp.where(largest > np.finfo(x.dtype).max * _HEADROOM, number(_HEADROOM), number(1))
    return xp.where(xp.isnan(largest), largest, factor)


def scaled(k: Context, x: Array, factor: Array) -> Array:
    """A copy, in the dtype that the solvers compute in. A complex product would turn an infinity into a NaN."""
    x = x.astype(np.promote_types(x.dtype, np.float64) if k.xp is np else x.dtype)
    for part in _parts(x):
        part *= factor
    return x
