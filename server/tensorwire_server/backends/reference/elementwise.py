"""Elementwise kernels that are not a plain ufunc."""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, always, cast_bytes, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.elementwise import whole_step
from tensorwire_shared.scalar import Scalar

_MANY = 4096
_UNSIGNED = {dtype.itemsize: dtype for dtype in (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64)}


@kernel("pow", kinds="if", extra=lambda k, attrs: 3 * k.out.size if k.out.kind == "f" else 0)
def _pow(k: Context, x1: Any, x2: Any) -> Array:
    """NumPy takes a square root where one exponent of 0.5 serves many elements, which differs at -0 and -inf."""
    if k.out.kind == "i":
        return _integer_pow(k, x1, x2)
    result = k.xp.pow(x1, x2)
    if (k.inputs[0].weak and x1 > 0) or (k.inputs[1].weak and x2 != 0.5):
        return result
    result, is_root = k.xp.asarray(result), x2 == 0.5
    k.xp.copyto(result, 0, where=is_root & (x1 == 0))
    k.xp.copyto(result, math.inf, where=is_root & (x1 == -math.inf))
    return result


def _integer_pow(k: Context, x1: Any, x2: Any) -> Array:
    def error() -> Exception:
        return InvalidArgumentError("integers cannot be raised to negative integer powers")

    if k.out.size and not k.inputs[1].weak:
        k.backend.checks.refuse(k.name, x2 < 0, error)
    elif k.out.size and x2 < 0:
        raise error()
    return k.xp.pow(x1, x2)


@kernel("floor_divide", kinds="f", workspace=3, extra=cast_bytes)
def _floor_divide(k: Context, x1: Any, x2: Any) -> Array:
    """With an infinite operand the standard asks for the plain quotient, where NumPy gives NaN or -1."""
    xp, x1, x2 = k.xp, k.cast(x1), k.cast(x2)
    return xp.where(xp.isinf(x1) | xp.isinf(x2), x1 / x2, xp.floor_divide(x1, x2))


@kernel("expm1", kinds="c", workspace=4)
def _complex_expm1(k: Context, x: Any) -> Array:
    """The standard's values at zeros, infinities and NaNs are those of exp(x) - 1. NumPy's formula loses some."""
    xp, x = k.xp, k.cast(x)
    return xp.where(xp.isfinite(x) & (x != 0), xp.expm1(x), xp.exp(x) - 1)


@kernel("tanh", kinds="c", workspace=3)
def _complex_tanh(k: Context, x: Any) -> Array:
    """At an infinite real part the standard's zero has the sign of the imaginary part b, and C's that of sin(2b)."""
    xp, x = k.xp, k.cast(x)
    y = xp.tanh(x)
    return xp.where(xp.isinf(x.real) & (xp.signbit(y.imag) != xp.signbit(x.imag)), xp.conj(y), y)


@kernel("round")
def _round(k: Context, x: Any) -> Array:
    return k.xp.rint(x) if k.out.kind in "fc" else k.cast(x)


@kernel("real", "imag", view=always)
def _part(k: Context, x: Array) -> Array:
    return k.xp.real(x) if k.name == "real" else k.xp.imag(x) if k.inputs[0].kind == "c" else k.xp.zeros_like(x)


def _where_bytes(k: Context, attrs: dict[str, Any]) -> int:
    condition, *choices = k.inputs
    casts = sum(spec.size * k.dtype.itemsize for spec in choices if spec.dtype != k.dtype)
    return casts + (0 if condition.kind == "b" else condition.size)


@kernel("where", extra=_where_bytes)
def _where(k: Context, condition: Any, x1: Any, x2: Any) -> Array:
    condition, x1, x2 = k.cast(condition, dtypes.bool_), k.cast(x1), k.cast(x2)
    if k.xp is not np or condition.size < _MANY or k.dtype.itemsize > 8:
        return k.xp.where(condition, x1, x2)
    # NumPy branches on each element, which is ten times as slow on a mask without a pattern. This selects the bits.
    bits = _UNSIGNED[k.dtype.itemsize]
    x1, x2, out = x1.view(bits), x2.view(bits), np.empty(k.out.shape, bits)
    if not x2.ndim and not x2:
        return np.multiply(x1, condition, out=out).view(k.dtype)
    np.multiply(np.bitwise_xor(x1, x2, out=out), condition, out=out)
    return np.bitwise_xor(out, x2, out=out).view(k.dtype)


@kernel("clip", workspace=1)
def _clip(k: Context, x: Any, low: Any, high: Any) -> Array:
    low, high = (bound if hasattr(bound, "shape") else k.cast(bound) for bound in (low, high))
    return k.xp.minimum(k.xp.maximum(x, low), high)


def _astype_bytes(k: Context, attrs: dict[str, Any]) -> int:
    source = k.inputs[0]
    if dtypes.bfloat16 in (source.dtype, k.out.dtype) and {source.kind, k.out.kind} != {"f"}:
        return source.size * (4 if source.kind == "f" else 8)
    return 4 * source.size if {source.dtype, k.out.dtype} == dtypes.HALVES else 0


@kernel("astype", extra=_astype_bytes)
def _astype(k: Context, x: Array, *, dtype: dtypes.DType) -> Array:
    source = k.inputs[0]
    if source.kind == "c" and k.out.kind not in "bc":
        x = k.xp.real(x)
    if dtypes.bfloat16 in (source.dtype, dtype) and {source.kind, k.out.kind} != {"f"}:
        x = x.astype(dtypes.float32 if source.kind == "f" else dtypes.float64)
    elif {source.dtype, dtype} == dtypes.HALVES:
        x = x.astype(dtypes.float32)
    return x.astype(dtype)


@kernel("increment")
def _increment(k: Context, x: Array, *, value: Any) -> Array:
    step: Any = value.item() if isinstance(value, Scalar) else value
    if hasattr(step, "shape"):
        step = step.reshape(())
        if k.out.kind in "iu" and k.inputs[1].kind == "f":
            step = float(step)
    if k.out.kind in "iu" and not hasattr(step, "shape"):
        return x + whole_step(step, k.dtype)
    return x + (k.cast(step) if hasattr(step, "shape") else step)


@kernel("erf")
def _erf(k: Context, x: Any) -> Array:
    return k.backend.special.erf(k.cast(x))


@kernel("special", extra=cast_bytes)
def _special(k: Context, *operands: Array, function: str) -> Array:
    return k.cast(getattr(k.backend.special, function)(*map(k.cast, operands)))


@kernel("relu")
def _relu(k: Context, x: Any) -> Array:
    return k.xp.maximum(x, k.dtype.type(0))


@kernel("sigmoid", workspace=1)
def _sigmoid(k: Context, x: Any) -> Array:
    return 1 / (1 + k.xp.exp(-k.cast(x)))


@kernel("silu", workspace=1)
def _silu(k: Context, x: Any) -> Array:
    x = k.cast(x)
    return x / (1 + k.xp.exp(-x))


@kernel("gelu", workspace=2)
def _gelu(k: Context, x: Any, *, approximate: bool) -> Array:
    x = k.cast(x)
    if approximate:
        return 0.5 * x * (1 + k.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + k.backend.special.erf(x * math.sqrt(0.5)))
