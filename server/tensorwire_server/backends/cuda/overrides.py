"""Kernels where CuPy's own function would differ from NumPy's. They are plain array code, so a CPU can test them."""

import dataclasses
from typing import Any

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.cuda import scatter
from tensorwire_server.backends.reference import KERNELS
from tensorwire_server.backends.reference.table import Context, Definition, cast_bytes, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.ops.fft import transform_sizes

GPU_KERNELS: dict[str, Definition] = {
    "scatter_add": dataclasses.replace(KERNELS["scatter_add"], extra=scatter.workspace)
}


@kernel("divide", "atan2", "hypot", "copysign", "logaddexp", table=GPU_KERNELS, kinds="f")
def _to_floats(k: Context, x1: Any, x2: Any) -> Array:
    """CuPy holds a Python int in the other operand's dtype, which 2**63 does not fit, though the result is a float."""
    x1, x2 = (k.dtype.type(x) if type(x) is int else x for x in (x1, x2))
    return getattr(k.xp, k.name)(x1, x2)


@kernel("floor_divide", "remainder", table=GPU_KERNELS, kinds="f", workspace=8, extra=cast_bytes)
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
    return xp.where((x2 == 0) | xp.isinf(x1) | xp.isinf(x2), x1 / x2, floor)


@kernel("logical_not", "logical_and", "logical_or", "logical_xor", table=GPU_KERNELS, workspace=2)
def _logical(k: Context, *operands: Any) -> Array:
    """CuPy has no complex loops for these."""
    return getattr(k.xp, k.name)(*(x != 0 for x in operands))


@kernel("bitwise_left_shift", "bitwise_right_shift", table=GPU_KERNELS, workspace=3, extra=cast_bytes)
def _shift(k: Context, x1: Any, x2: Any) -> Array:
    """C++ leaves a count undefined that is negative or not below the width. NumPy shifts every bit out."""
    xp, x1, x2, last = k.xp, k.cast(x1), k.cast(x2), k.dtype.type(8 * k.dtype.itemsize - 1)
    fits = (x2 >= 0) & (x2 <= last)
    shifted = getattr(xp, k.name)(x1, xp.where(fits, x2, last))
    if k.name == "bitwise_right_shift" and k.out.kind == "i":
        return shifted  # only the sign is left
    return xp.where(fits, shifted, k.dtype.type(0))


@kernel("isin", table=GPU_KERNELS, workspace=4, extra=lambda k, attrs: 16 * sum(spec.size for spec in k.inputs))
def _isin(k: Context, x1: Array, x2: Array, *, invert: bool) -> Array:
    """CuPy compares mixed dtypes by the rules of C++, where -1 equals the largest unsigned number."""
    common = dtypes.promote(x1.dtype, x2.dtype)
    if dtypes.KIND[common] != "f" or "f" in (k.inputs[0].kind, k.inputs[1].kind):
        return k.xp.isin(k.cast(x1, common), k.cast(x2, common), invert=invert)
    # uint64 and a signed integer have no common integer dtype, but only what is not negative can be in both.
    found = k.xp.isin(k.cast(x1, dtypes.int64), k.cast(x2, dtypes.int64)) & (k.cast(x1, dtypes.int64) >= 0)
    return ~found if invert else found


@kernel("cumulative_sum", "cumulative_prod", table=GPU_KERNELS, workspace=1)
def _cumulative(k: Context, x: Array, **attrs: Any) -> Array:
    """CuPy's scan asks for a grid of no blocks when another axis is empty."""
    return KERNELS[k.name].fn(k, x, **attrs) if x.size else k.xp.zeros(k.out.shape, dtype=k.dtype)


@kernel("irfftn", table=GPU_KERNELS, workspace=4, extra=KERNELS["irfftn"].extra)
def _real_from_spectrum(k: Context, x: Array, *, s: Any, axes: Any, norm: str) -> Array:
    """NumPy ignores the imaginary parts of the first bin and of the one at half the rate. cuFFT may not."""
    xp, (sizes, axes) = k.xp, transform_sizes(k.name, x.shape, s, axes)
    if not x.size or not axes:
        return x if not axes else xp.zeros(k.out.shape, dtype=k.dtype)
    x = k.cast(x, dtypes.complex_of(k.dtype))
    for size, axis in zip(sizes[:-1], axes[:-1]):
        x = xp.fft.ifft(x, n=size, axis=axis, norm=norm)
    size, bins = sizes[-1], xp.moveaxis(x, axes[-1], -1)[..., : sizes[-1] // 2 + 1].copy()
    bins.imag[..., 0] = 0
    if size % 2 == 0:
        bins.imag[..., size // 2 :] = 0
    return xp.moveaxis(xp.fft.irfft(bins, n=size, axis=-1, norm=norm), -1, axes[-1])
