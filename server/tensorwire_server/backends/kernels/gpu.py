"""Kernels where CuPy's own function would differ from NumPy's. They are plain array code, so a CPU can test them."""

from typing import Any

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.kernels.table import Context, Definition, kernel
from tensorwire_shared import dtypes

GPU_KERNELS: dict[str, Definition] = {}


@kernel("floor_divide", "remainder", table=GPU_KERNELS, kinds="f", workspace=4)
def _divmod(k: Context, x1: Any, x2: Any) -> Array:
    """CuPy floors the rounded quotient, so 1.0 // 0.1 is 10. This derives both from the exact fmod, as NumPy does."""
    xp, wide = k.xp, dtypes.working(k.dtype)
    x1, x2 = k.cast(k.cast(x1), wide), k.cast(k.cast(x2), wide)
    rest, zero = xp.fmod(x1, x2), wide.type(0)
    crossed = (rest != 0) & ((x2 < 0) != (rest < 0))
    if k.name == "remainder":
        return xp.where(rest == 0, xp.copysign(zero, x2), xp.where(crossed, rest + x2, rest))
    quotient = (x1 - rest) / x2 - crossed.astype(wide)
    floor = xp.floor(quotient)
    floor = xp.where(quotient == 0, xp.copysign(zero, x1 / x2), floor + (quotient - floor > 0.5).astype(wide))
    return xp.where(x2 == 0, x1 / x2, floor)


@kernel("logical_not", "logical_and", "logical_or", "logical_xor", table=GPU_KERNELS)
def _logical(k: Context, *operands: Any) -> Array:
    """CuPy has no complex loops for these."""
    return getattr(k.xp, k.name)(*(x != 0 for x in operands))
