"""The ufuncs. Most are an op, and the rest are a few ops that the server fuses."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire.autograd.shaping import widened
from tensorwire.functions import arithmetic
from tensorwire.functions.logic import where
from tensorwire.functions.manipulation import broadcast_arrays
from tensorwire.numpy.conventions import kind
from tensorwire.numpy.ufuncs import ufunc
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tracing.looping import loop_while
from tensorwire_shared import dtypes
from tensorwire_shared.ops.elementwise import UFUNCS


def _of_op(name: str) -> ufunc:
    return ufunc(UFUNCS[name], name)


def _as(host: np.ufunc) -> Callable[[Callable[..., Any]], ufunc]:
    return lambda compose: ufunc(host, compose)


absolute = abs = _of_op("abs")
add = _of_op("add")
arccos = acos = _of_op("acos")
arccosh = acosh = _of_op("acosh")
arcsin = asin = _of_op("asin")
arcsinh = asinh = _of_op("asinh")
arctan = atan = _of_op("atan")
arctan2 = atan2 = _of_op("atan2")
arctanh = atanh = _of_op("atanh")
bitwise_and = _of_op("bitwise_and")
bitwise_or = _of_op("bitwise_or")
bitwise_xor = _of_op("bitwise_xor")
ceil = _of_op("ceil")
conjugate = conj = _of_op("conj")
copysign = _of_op("copysign")
cos = _of_op("cos")
cosh = _of_op("cosh")
divide = true_divide = _of_op("divide")
equal = _of_op("equal")
exp = _of_op("exp")
expm1 = _of_op("expm1")
floor = _of_op("floor")
floor_divide = _of_op("floor_divide")
greater = _of_op("greater")
greater_equal = _of_op("greater_equal")
hypot = _of_op("hypot")
invert = bitwise_invert = bitwise_not = _of_op("bitwise_invert")
isfinite = _of_op("isfinite")
isinf = _of_op("isinf")
isnan = _of_op("isnan")
left_shift = bitwise_left_shift = _of_op("bitwise_left_shift")
less = _of_op("less")
less_equal = _of_op("less_equal")
log = _of_op("log")
log10 = _of_op("log10")
log1p = _of_op("log1p")
log2 = _of_op("log2")
logaddexp = _of_op("logaddexp")
logical_and = _of_op("logical_and")
logical_not = _of_op("logical_not")
logical_or = _of_op("logical_or")
logical_xor = _of_op("logical_xor")
maximum = _of_op("maximum")
minimum = _of_op("minimum")
multiply = _of_op("multiply")
negative = _of_op("negative")
nextafter = _of_op("nextafter")
not_equal = _of_op("not_equal")
positive = _of_op("positive")
power = pow = _of_op("pow")
reciprocal = _of_op("reciprocal")
remainder = mod = _of_op("remainder")
right_shift = bitwise_right_shift = _of_op("bitwise_right_shift")
sign = _of_op("sign")
signbit = _of_op("signbit")
sin = _of_op("sin")
sinh = _of_op("sinh")
sqrt = _of_op("sqrt")
square = _of_op("square")
subtract = _of_op("subtract")
tan = _of_op("tan")
tanh = _of_op("tanh")
trunc = _of_op("trunc")
fabs = ufunc(np.fabs, arithmetic.abs)
rint = ufunc(np.rint, arithmetic.round)
float_power = ufunc(np.float_power, arithmetic.pow)
deg2rad = ufunc(np.deg2rad, lambda x: x * (math.pi / 180))
radians = ufunc(np.radians, lambda x: x * (math.pi / 180))
rad2deg = ufunc(np.rad2deg, lambda x: x * (180 / math.pi))
degrees = ufunc(np.degrees, lambda x: x * (180 / math.pi))
exp2 = ufunc(np.exp2, lambda x: 2**x)
divmod = ufunc(np.divmod, lambda x, y: (x // y, x % y))
fmax = ufunc(np.fmax, lambda x, y: where((x >= y) | isnan(y), x, y))
fmin = ufunc(np.fmin, lambda x, y: where((x <= y) | isnan(y), x, y))
heaviside = ufunc(np.heaviside, lambda x, at_zero: where(x == 0, at_zero, maximum(sign(x), 0)))
spacing = ufunc(np.spacing, lambda x: nextafter(x, where(x < 0, -math.inf, math.inf).astype(x.dtype)) - x)


@_as(np.fmod)
def fmod(x: Tensor, y: Tensor) -> Any:
    if kind(x) == "f":
        return copysign(abs(x) % abs(y), x)
    rest = x % y
    return where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


@_as(np.modf)
def modf(x: Tensor) -> Any:
    return copysign(where(isinf(x), 0, x - trunc(x)), x), trunc(x)


@_as(np.cbrt)
def cbrt(x: Tensor) -> Any:
    """A step of Newton's makes up for 1 / 3 not being exact."""
    is_plain = isfinite(x) & (x != 0)
    cube = where(is_plain, abs(x), 1).astype(dtypes.float64, copy=False)
    root = cube ** (1 / 3)
    return where(is_plain, copysign((root - (root - cube / (root * root)) / 3).astype(x.dtype, copy=False), x), x)


@_as(np.logaddexp2)
def logaddexp2(x: Tensor, y: Tensor) -> Any:
    gap = where(x == y, 0, abs(widened(x) - y))
    return (maximum(x, y) + log1p(2**-gap) / math.log(2)).astype(x.dtype, copy=False)


def _bits_as(x: Tensor, dtype: dtypes.DType) -> Tensor:
    return apply("bitcast", x.detach().reshape(-1), dtype=dtype).reshape(x.shape)


def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """By three exact powers of two, since one may not be a float where the result is."""
    exponent = arithmetic.clip(exponent.astype(dtypes.int64), -2200, 2200)
    third, result = exponent // 3, x.astype(dtypes.float64)
    for step in exponent - 2 * third, third, third:
        result = result * _bits_as((step + 1023) << 52, dtypes.float64)
    return result.astype(x.dtype, copy=False)


ldexp = ufunc(np.ldexp, _scaled)


@_as(np.frexp)
def frexp(x: Tensor) -> Any:
    wide = abs(x).astype(dtypes.float64, copy=False)
    is_tiny = wide < 2.0**-1000
    exponent = (_bits_as(where(is_tiny, wide * 2.0**64, wide), dtypes.int64) >> 52) - where(is_tiny, 1086, 1022)
    exponent = where(isfinite(x) & (x != 0), exponent, 0)
    return _scaled(x, -exponent), exponent.astype(dtypes.int32)


@_as(np.gcd)
def gcd(x: Tensor, y: Tensor) -> Any:
    def step(iteration: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        return [where(b == 0, a, b), a % b]

    return abs(loop_while(lambda iteration, a, b: b.any(), step, [abs(n) for n in broadcast_arrays(x, y)], [])[0])


lcm = ufunc(np.lcm, lambda x, y: abs(x) // gcd(x, y) * abs(y))
