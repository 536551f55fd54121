"""Ops on each element. Every operand is brought to PyTorch's dtype first, so NumPy's promotion has no say."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Operand, Value
from tensorwire.torch.emitting import emit
from tensorwire.torch.promotion import (
    as_value,
    check_fits,
    inexact,
    is_number,
    operand,
    pair,
    result_type,
    working,
)
from tensorwire.torch.storage import THEIRS, cast, ours, read
from tensorwire.torch.table import Last, ends_in, translates

_INEXACT = """
    acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log10 log1p log2 reciprocal sigmoid silu sin sinh sqrt
    tan tanh
"""
_SAME = {"abs": "abs", "neg": "negative", "bitwise_not": "bitwise_invert", "relu": "relu", "_conj_physical": "conj"}
_TESTS = {"isnan": "isnan", "isinf": "isinf", "signbit": "signbit", "logical_not": "logical_not"}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_BINARY = {
    "mul.Tensor mul.Scalar": "multiply",
    "maximum": "maximum",
    "minimum": "minimum",
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": "remainder",
    **{name: name for name in ("logical_and", "logical_or", "logical_xor")},
    **{f"bitwise_{n}.Tensor": f"bitwise_{n}" for n in ("and", "or", "xor", "left_shift", "right_shift")},
    "__lshift__.Tensor __lshift__.Scalar": "bitwise_left_shift",
    "__rshift__.Tensor __rshift__.Scalar": "bitwise_right_shift",
}
_INEXACT_BINARY = {
    "div.Tensor div.Scalar": "divide",
    "copysign.Tensor": "copysign",
    **{name: name for name in ("atan2", "hypot", "nextafter", "logaddexp")},
}
_SPECIAL = {
    **{name: name for name in ("erfc", "erfinv", "digamma", "i0")},
    **{f"special_{name}": name for name in ("erfcx", "i0e", "i1", "i1e", "ndtri", "log_ndtr", "zeta")},
    **{f"special_bessel_{name}": name for name in ("j0", "j1", "y0", "y1")},
    **{f"special_modified_bessel_{name}": name for name in ("i0", "i1", "k0", "k1")},
    **{f"special_scaled_modified_bessel_{name}": f"{name}e" for name in ("k0", "k1")},
    "igamma": "gammainc",
    "igammac": "gammaincc",
}


def _same(name: str, x: Tensor) -> Last:
    return name, [read(x)], {}


def _inexact(name: str, x: Tensor) -> Last:
    return name, [cast(read(x), inexact(x.dtype))], {}


def _rounded(name: str, x: Tensor) -> Last:
    return name if x.is_floating_point() else "assign", [read(x)], {}


def _binary(name: str, to_inexact: bool, x: Any, y: Any) -> Last:
    return name, pair(x, y, to_inexact), {}


def _compared(name: str, x: Tensor, y: Any) -> Last:
    """With a fast path for an integer that every dtype can hold."""
    if type(y) is int and 0 <= y < 128 and not x.is_floating_point() and not x.is_complex():
        return name, [read(x), y], {}
    return name, pair(x, y), {}


def _special(function: str, *args: Any) -> Last:
    dtype, near = inexact(result_type(*args)), next(x for x in args if not is_number(x))
    return "special", [as_value(x, dtype, near) for x in args], {"function": function}


for _name in _INEXACT.split():
    ends_in(_name)(functools.partial(_inexact, _name))
for _name in "ceil", "floor", "trunc", "round":
    ends_in(_name)(functools.partial(_rounded, _name))
for _name, _ours in (_SAME | _TESTS).items():
    ends_in(_name)(functools.partial(_same, _ours))
for _name, _ours in _COMPARISONS.items():
    ends_in(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_compared, _ours))
for _name, _ours in (_BINARY | _INEXACT_BINARY).items():
    ends_in(_name, _ours if _ours in ("multiply", "divide") else None)(
        functools.partial(_binary, _ours, _name in _INEXACT_BINARY)
    )
for _name, _ours in _SPECIAL.items():
    ends_in(_name)(functools.partial(_special, _ours))


def _times(x: Operand, factor: Any, dtype: torch.dtype) -> Operand:
    if factor == 1:
        return x
    factor = operand(factor, dtype)
    return emit("multiply", x, factor) if isinstance(x, Value) else operand(x * factor, dtype)


def _sum(name: str, x: Any, y: Any, alpha: Any = 1) -> Last:
    if alpha == 1:
        return name, pair(x, y), {}
    dtype = result_type(x, y)
    if isinstance(alpha, float) and inexact(dtype) is not dtype:
        raise RuntimeError("For integral input tensors, argument alpha must not be a floating point number.")
    return _rounded_once(name, x, _times(operand(y, working(dtype)), alpha, dtype), dtype)


def _rounded_once(name: str, x: Any, y: Operand, dtype: torch.dtype) -> Last:
    """`y` is in the working dtype."""
    if working(dtype) is dtype:
        return name, [operand(x, dtype), y], {}
    return "astype", [emit(name, operand(x, torch.float32), y)], {"dtype": ours(dtype)}


ends_in("add.Tensor add.Scalar", "add")(functools.partial(_sum, "add"))
ends_in("sub.Tensor sub.Scalar", "subtract")(functools.partial(_sum, "subtract"))
ends_in("rsub.Tensor rsub.Scalar")(lambda x, y, alpha=1: _sum("subtract", y, x, alpha))


@ends_in("addcmul")
def _addcmul(x: Tensor, y: Tensor, z: Tensor, *, value: Any = 1) -> Last:
    dtype = result_type(x, y, z)
    first, second = operand(y, working(dtype)), operand(z, working(dtype))
    return _rounded_once("add", x, emit("multiply", _times(first, value, dtype), second), dtype)


@ends_in("addcdiv")
def _addcdiv(x: Tensor, y: Tensor, z: Tensor, *, value: Any = 1) -> Last:
    dtype = inexact(result_type(x, y, z))
    first, second = operand(y, working(dtype)), operand(z, working(dtype))
    return _rounded_once("add", x, emit("divide", _times(first, value, dtype), second), dtype)


@ends_in("lerp.Scalar lerp.Tensor")
def _lerp(x: Tensor, end: Tensor, weight: Any) -> Last:
    """From the nearer end, so that a weight of 1 gives it exactly."""
    dtype = result_type(x, end)
    first, last, share = (operand(each, working(dtype)) for each in (x, end, weight))
    span = emit("subtract", last, first)
    if not isinstance(share, Value):
        start, share = (x, share) if abs(share) < 0.5 else (end, share - 1)
        return _rounded_once("add", start, emit("multiply", span, share), dtype)
    is_near = emit("less", emit("abs", share), 0.5)
    step = emit("multiply", span, emit("where", is_near, share, emit("subtract", share, 1)))
    return "astype", [emit("add", emit("where", is_near, first, last), step)], {"dtype": ours(dtype)}


@ends_in("rsqrt")
def _rsqrt(x: Tensor) -> Last:
    return _rounded_once("divide", 1, emit("sqrt", operand(x, working(inexact(x.dtype)))), inexact(x.dtype))


@ends_in("lgamma")
def _lgamma(x: Tensor) -> Last:
    value = cast(read(x), inexact(x.dtype))
    return "where", [emit("isinf", value), math.inf, emit("special", value, function="gammaln")], {}


@ends_in("exp2")
def _exp2(x: Tensor) -> Last:
    return "pow", pair(2, x, to_inexact=True), {}


@ends_in("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar pow.Tensor")  # the last names only its in-place form
def _pow(x: Any, y: Any) -> Last:
    if type(y) is float and abs(y) == 0.5:  # PyTorch takes the root, which is NaN for -inf
        return _inexact("sqrt", x) if y > 0 else _rsqrt(x)
    base, exponent = pair(x, y)
    if not isinstance(exponent, Value) or exponent.spec.kind != "i":
        return "pow", [base, exponent], {}
    # A negative power of an integer is 0, but for 1 and -1.
    is_negative, base = emit("less", exponent, 0), as_value(x, THEIRS[exponent.spec.dtype], y)
    vanishes = emit("logical_and", is_negative, emit("not_equal", emit("abs", base), 1))
    return "where", [vanishes, 0, emit("pow", base, emit("abs", exponent))], {}


@ends_in("sign sgn")
def _sign(x: Tensor) -> Last:
    value = read(x)
    if x.is_floating_point():
        return "where", [emit("isnan", value), 0.0, emit("sign", value)], {}
    return "assign" if x.dtype is torch.bool else "sign", [value], {}


@ends_in("fmod.Tensor fmod.Scalar")
def _fmod(x: Tensor, y: Any) -> Last:
    first, second = (as_value(each, result_type(x, y), y if is_number(x) else x) for each in (x, y))
    size = emit("remainder", emit("abs", first), emit("abs", second))
    return "where", [emit("signbit", first), emit("negative", size), size], {}


@ends_in("floor_divide")
def _floor_divide(x: Any, y: Any) -> Last:
    """Infinities go as in Python, and not as in the array API."""
    dtype, near = result_type(x, y), y if is_number(x) else x
    if not dtype.is_floating_point:
        return "floor_divide", pair(x, y), {}
    first, second = (as_value(each, working(dtype), near) for each in (x, y))
    is_under = emit("logical_and", emit("isinf", second), emit("less", emit("multiply", first, second), 0))
    is_undefined = emit("logical_and", emit("isinf", first), emit("not_equal", second, 0))
    quotient = cast(emit("where", is_under, -1.0, emit("floor_divide", first, second)), dtype)
    return "where", [is_undefined, math.nan, quotient], {}


@ends_in("div.Tensor_mode div.Scalar_mode")
def _divide(x: Any, y: Any, *, rounding_mode: str | None) -> Last:
    if rounding_mode not in (None, "floor", "trunc"):
        raise RuntimeError(
            f"div expected rounding_mode to be one of None, 'trunc', or 'floor' but found {rounding_mode!r}"
        )
    if rounding_mode != "trunc":
        return _floor_divide(x, y) if rounding_mode else ("divide", pair(x, y, to_inexact=True), {})
    first, second = pair(x, y)
    if result_type(x, y).is_floating_point:
        return "trunc", [emit("divide", first, second)], {}
    name, operands, _ = _fmod(x, y)
    return "floor_divide", [emit("subtract", first, emit(name, *operands)), second], {}


@ends_in("round.decimals")
def _round(x: Tensor, *, decimals: int) -> Last:
    forth, back = ("multiply", "divide") if decimals >= 0 else ("divide", "multiply")
    power = 10.0 ** abs(decimals)
    return (
        "astype",
        [emit(back, emit("round", emit(forth, operand(x, working(x.dtype)), power)), power)],
        {"dtype": ours(x.dtype)},
    )


@ends_in("gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Last:
    if approximate not in ("none", "tanh"):
        raise RuntimeError("approximate argument must be either none or tanh.")
    return "gelu", [read(x)], {"approximate": approximate == "tanh"}


@ends_in("threshold_backward")
def _threshold_backward(g: Tensor, x: Tensor, threshold: Any) -> Last:
    return "where", [emit("less_equal", *pair(x, threshold)), 0, read(g)], {}


@ends_in("where.self")
def _where(condition: Tensor, x: Tensor, y: Tensor) -> Last:
    dtype, near = result_type(x, y), next(each for each in (condition, x, y) if not is_number(each))
    first = as_value(x, dtype, near) if is_number(y) else operand(x, dtype)
    return "where", [as_value(condition, torch.bool, near), first, operand(y, dtype)], {}


@ends_in("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Last:
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_fill only supports boolean masks, but got dtype {mask.dtype}")
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"masked_fill only supports a 0-dimensional value tensor, but got {value.ndim} dimensions")
    check_fits(value, x.dtype)
    return "where", [as_value(mask, torch.bool, x), operand(value, x.dtype), read(x)], {}


@ends_in("clamp clamp.Tensor")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Last:
    if min is None or max is None:
        return _bounded("minimum", x, max) if min is None else _bounded("maximum", x, min)
    dtype = result_type(x, min, max)
    if not dtype.is_floating_point:
        check_fits(min, dtype)
        check_fits(max, dtype)
    value, low, high = (operand(each, dtype) for each in (x, min, max))
    return "minimum", [emit("maximum", value, low), high], {}


def _bounded(name: str, x: Tensor, bound: Any) -> Last:
    if bound is None:
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    if type(bound) is int and not x.is_floating_point() and x.dtype is not torch.bool:
        bound = max(torch.iinfo(x.dtype).min, min(torch.iinfo(x.dtype).max, bound))
    return name, pair(x, bound), {}


ends_in("clamp_min clamp_min.Tensor")(functools.partial(_bounded, "maximum"))
ends_in("clamp_max clamp_max.Tensor")(functools.partial(_bounded, "minimum"))


translates("conj_physical_")(lambda x: x.copy_(x.conj()))


@translates("hardshrink_backward softshrink_backward")
def _shrink_backward(g: Tensor, x: Tensor, width: Any) -> Tensor:
    return g.masked_fill(x.abs() <= width, 0)


@translates("fmax")
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x > y) | (y != y), x, y)


@translates("fmin")
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x < y) | (y != y), x, y)


@translates("angle")
def _angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    return torch.where(x != x, x, (x < 0).to(inexact(x.dtype)) * math.pi)


@translates("complex")
def _complex(real: Tensor, imag: Tensor) -> Tensor:
    if real.dtype is not imag.dtype:
        raise RuntimeError(f"expected both parts to have the same dtype, but got {real.dtype} and {imag.dtype}")
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imag), -1))


@translates("polygamma")
def _polygamma(n: int, x: Tensor) -> Tensor:
    return x.digamma() if n == 0 else (-1.0) ** (n + 1) * math.factorial(n) * torch.special.zeta(n + 1, x)


@translates("gcd")
def _gcd(x: Tensor, y: Tensor) -> Tensor:
    """Euclid's algorithm, for as many steps as any two numbers of the dtype take."""
    x, y = torch.broadcast_tensors(x.abs().to(result_type(x, y)), y.abs().to(result_type(x, y)))
    for _ in range(12 * x.itemsize):
        x, y = torch.where(y == 0, x, y), torch.where(y == 0, 0, x % y.clamp(min=1))
    return x


@translates("frexp.Tensor")
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.double()
    guess = torch.where(wide.isfinite() & (wide != 0), wide.abs().log2().floor(), -1)
    half = (guess / 2).floor()  # so that no power overflows
    mantissa = wide / half.exp2() / (guess - half).exp2()
    is_over = mantissa.abs() >= 1  # the logarithm may have been rounded up
    is_plain = ~wide.isfinite() | (wide == 0)
    mantissa = torch.where(is_plain, wide, torch.where(is_over, mantissa / 2, mantissa))
    return mantissa.to(x.dtype), torch.where(is_plain, 0, guess + is_over).int()
