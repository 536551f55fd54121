"""The transcendental functions, in nodes that a processor has vector instructions for.

Rare arguments that would need much more code, such as a huge angle, go to the C library one at a time. Which way an
element goes depends on that element alone. docs/kernels.md states each function's error, and a test holds it to that.
"""

import functools
import math
from collections.abc import Callable
from decimal import Decimal, localcontext
from typing import NamedTuple

from tensorwire_server.backends.cpu import coefficients as c
from tensorwire_server.backends.loops.graph import Expr, Graph, Node, Term, where
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType

_HALF_PI = Decimal("1.5707963267948966192313216916397514420985846996875529104874722962")
_LN_2 = Decimal("0.6931471805599453094172321214581765680755001343602552541206800095")
_LN_10 = Decimal("2.3025850929940456840179914546843642076011014886287729760333279010")


class _Format(NamedTuple):
    integer: DType  # of the same width
    fraction: int  # bits
    bias: int


def _format(x: Expr) -> _Format:
    return _Format(dtypes.int32, 23, 127) if x.dtype == dtypes.float32 else _Format(dtypes.int64, 52, 1023)


def _by_width(x: Expr, single: float, double: float) -> float:
    return single if x.dtype == dtypes.float32 else double


def _parts(x: Expr, value: Decimal, count: int = 2) -> list[float]:
    """Numbers of x's dtype that add up to `value`, each as much as it can of what is left."""
    parts = []
    with localcontext(prec=64):
        for _ in range(count):
            parts.append(float(x.dtype.type(float(value))))
            value -= Decimal(parts[-1])
    return parts


def _fma(x: Expr, factor: Term, addend: Term) -> Expr:
    return x.apply("fma", factor, addend)


def _polynomial(x: Expr, table: c.Polynomial) -> Expr:
    """Long ones go as even and odd halves, which do not wait for each other."""

    def horner(at: Expr, terms: tuple[float, ...]) -> Expr:
        return functools.reduce(lambda total, term: _fma(total, at, term), terms[-2::-1], at.like(terms[-1]))

    terms = table[x.dtype]
    if len(terms) < 8:
        return horner(x, terms)
    return _fma(_fma(horner(x * x, terms[2::2]), x, horner(x * x, terms[1::2])), x, terms[0])


def _unless(usual: Expr, value: Expr, name: str, *operands: Expr) -> Expr:
    """`value` where `usual` is true, and elsewhere the C library's function."""
    return value.graph.add("library", value.dtype, [~usual, value, *operands], name)


def _nearest(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """The integer that is nearest to a product, and an integer with it in its low bits."""
    shift = 1.5 * 2.0 ** _format(x).fraction
    shifted = x + shift if factor == 1 else _fma(x, factor, shift)
    return shifted - shift, shifted.bits(_format(x).integer)


def _power_of_two(x: Expr, low_bits: Expr, offset: int = 0) -> Expr:
    return ((low_bits + (_format(x).bias + offset)) << _format(x).fraction).bits(x.dtype)


def _reduced(x: Expr) -> tuple[Expr, Expr, Expr]:
    """n in both forms and expm1(r), where x = n ln(2) + r."""
    n, low_bits = _nearest(x, 1 / math.log(2))
    high, low = _parts(x, _LN_2)
    r = _fma(n, -low, _fma(n, -high, x))
    return n, low_bits, _fma(_polynomial(r, c.EXPM1), r * r, r)


def _at_most(x: Expr, limit: float) -> Expr:
    """A NaN stays."""
    return where(x > limit, limit, x)


def exp(x: Expr) -> Expr:
    # Underflow is slow on some processors, and masked logits are common, so what will be zero is not computed.
    vanishes = x < _by_width(x, -104, -746)
    n, low_bits, q = _reduced(where(vanishes, 0, _at_most(x, _by_width(x, 89, 710))))
    # 2^n may be neither normal nor finite, so it is applied in two halves.
    half = _nearest(n, 0.5)[1]
    first = _power_of_two(x, half)
    return where(vanishes, 0, _fma(q, first, first) * _power_of_two(x, low_bits - half))


def expm1(x: Expr) -> Expr:
    _, low_bits, q = _reduced(where(x < -40, -40, _at_most(x, _by_width(x, 89, 710))))
    half = _power_of_two(x, low_bits, -1)
    return where(abs(x) < 2.0**-60, x, 2 * _fma(half, q, half - 0.5))


def tanh(x: Expr) -> Expr:
    _, low_bits, q = _reduced(_at_most(abs(x), 20) * 2)
    scale = _power_of_two(x, low_bits)
    t = _fma(scale, q, scale - 1)
    return (t / (t + 2)).apply("copysign", x)


def sinh(x: Expr) -> Expr:
    t = expm1(abs(x))
    return _unless(abs(x) < _by_width(x, 88, 709), (0.5 * (t + t / (t + 1))).apply("copysign", x), "sinh", x)


def cosh(x: Expr) -> Expr:
    e = exp(abs(x))
    return _unless(abs(x) < _by_width(x, 88, 709), _fma(e, 0.5, 0.5 / e), "cosh", x)


def _logarithm(x: Expr) -> tuple[Expr, Expr, Expr]:
    """n, f and a small rest, where log(x) = n ln(2) + f + rest. x must be positive and finite."""
    integer, fraction, bias = _format(x)
    tiny = x < 2.0 ** (1 - bias)
    bits = where(tiny, x * 2.0**fraction, x).bits(integer)
    root = x.dtype.type(math.sqrt(0.5)).view(integer).item()
    # With the bias added, the exponent is positive, and as the low bits of 2^fraction it needs no conversion.
    unsigned = dtypes.uint32 if integer == dtypes.int32 else dtypes.uint64
    biased = ((bits + ((bias << fraction) - root)).cast(unsigned) >> fraction).cast(integer)
    f = (bits - ((biased - bias) << fraction)).bits(x.dtype) - 1
    whole = 2.0**fraction + bias
    n = (biased | (bias + fraction) << fraction).bits(x.dtype) - where(tiny, x.like(whole + fraction), whole)
    s, half_square = f / (2 + f), 0.5 * f * f
    return n, f, _fma(s, _fma(_polynomial(s * s, c.LOG), s * s, half_square), -half_square)


def _at_edges(x: Expr, value: Expr) -> Expr:
    return where(x < math.inf, where(x > 0, value, where(x.equals(0), x.like(-math.inf), math.nan)), x)


def _natural(n: Expr, f: Expr, rest: Expr) -> Expr:
    high, low = _parts(n, _LN_2)
    return _fma(n, high, f + _fma(n, low, rest))


def log(x: Expr) -> Expr:
    return _at_edges(x, _natural(*_logarithm(x)))


def log1p(x: Expr) -> Expr:
    u = 1 + x
    n, f, rest = _logarithm(u)
    lost = (x - (u - 1)) / u  # what the rounding of u took from its logarithm
    return where(u.equals(1), x, _at_edges(u, _natural(n, f, rest + lost)))


def _in_base(x: Expr, ln_base: Decimal) -> Expr:
    """Precise enough that a whole power of the base gives a whole number."""
    n, f, rest = _logarithm(x)
    with localcontext(prec=64):
        (two_high, two_low), (high, low) = _parts(x, _LN_2 / ln_base), _parts(x, 1 / ln_base)
    return _at_edges(x, _fma(n, two_high, _fma(f, high, _fma(rest, high, _fma(f, low, n * two_low)))))


def _is_moderate(x: Expr) -> Expr:
    """Its square is finite."""
    return abs(x) < _by_width(x, 1e18, 1e150)


def asinh(x: Expr) -> Expr:
    a = abs(x)
    value = log1p(a + a * a / (1 + _fma(a, a, 1).apply("sqrt")))
    return _unless(_is_moderate(x), value.apply("copysign", x), "asinh", x)


def acosh(x: Expr) -> Expr:
    t = x - 1
    return _unless(_is_moderate(x), where(t < 0, math.nan, log1p(t + _fma(t, t, t + t).apply("sqrt"))), "acosh", x)


def atanh(x: Expr) -> Expr:
    a = abs(x)
    return where(a > 1, math.nan, (0.5 * log1p((a + a) / (1 - a))).apply("copysign", x))


def power(x: Expr, y: Expr) -> Expr:
    if x.dtype == dtypes.float64:  # it would need a logarithm of twice the precision
        return _unless(x.graph.constant(False, dtypes.bool_), x, "pow", x, y)
    a, is_whole = abs(x), y.apply("rint").equals(y)
    value = exp(_natural(*_logarithm(a.cast(dtypes.float64))) * y.cast(dtypes.float64)).cast(x.dtype)
    is_odd = is_whole & (y * 0.5).apply("rint").differs(y * 0.5)
    usual = (a > 0) & (a < math.inf) & (abs(y) < math.inf) & ((x > 0) | is_whole)
    return _unless(usual, where(is_odd, value.apply("copysign", x), value), "pow", x, y)


def hypot(x: Expr, y: Expr) -> Expr:
    square = _fma(x, x, y * y)
    usual = ((square > _by_width(x, 1e-28, 1e-280)) & (square < math.inf)) | (x.equals(0) & y.equals(0))
    return _unless(usual, square.apply("sqrt"), "hypot", x, y)


def _circular(name: str, x: Expr) -> Expr:
    n, quadrant = _nearest(x, 2 / math.pi)
    r = functools.reduce(lambda rest, part: _fma(n, -part, rest), _parts(x, _HALF_PI, 3), x)
    z = r * r
    sine, cosine = _fma(_polynomial(z, c.SIN), z * r, r), _fma(_polynomial(z, c.COS), z, 1)
    quadrant = quadrant + 1 if name == "cos" else quadrant
    is_odd = (quadrant & 1).differs(0)
    value = where(is_odd, cosine, sine)
    is_negated = (quadrant & 2).differs(0)
    value = value / where(is_odd, -sine, cosine) if name == "tan" else where(is_negated, -value, value)
    value = value if name == "cos" else where(x.equals(0), x, value)
    return _unless(abs(x) < _by_width(x, 1e5, 1e8), value, name, x)


def _from_quarter_turns(turns: int, value: Expr) -> Expr:
    high, low = _parts(value, _HALF_PI)
    return turns * high - (value - turns * low)


def _angle(rise: Expr, run: Expr) -> Expr:
    """In the first quadrant."""
    steep = rise > run
    t = where(steep, run, rise) / where(steep, rise, run)
    value = _fma(_polynomial(t * t, c.ATAN), t * t * t, t)
    return where(steep, _from_quarter_turns(1, value), value)


def atan(x: Expr) -> Expr:
    return _angle(abs(x), x.like(1)).apply("copysign", x)


def atan2(y: Expr, x: Expr) -> Expr:
    value = _angle(abs(y), abs(x))
    signed = where(x.bits(_format(x).integer) < 0, _from_quarter_turns(2, value), value).apply("copysign", y)
    return _unless(~value.is_nan(), signed, "atan2", y, x)


def _half_angle(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| is above 1/2, and then acos(|x|) / 2, or else asin(|x|)."""
    large = abs(x) > 0.5
    z = where(large, _fma(abs(x), -0.5, 0.5), x * x)
    t = where(large, z.apply("sqrt"), abs(x))
    return large, _fma(_polynomial(z, c.ASIN), z * t, t)


def asin(x: Expr) -> Expr:
    large, value = _half_angle(x)
    return where(large, _from_quarter_turns(1, value + value), value).apply("copysign", x)


def acos(x: Expr) -> Expr:
    large, value = _half_angle(x)
    outer = where(x < 0, _from_quarter_turns(2, value + value), value + value)
    return where(large, outer, _from_quarter_turns(1, value.apply("copysign", x)))


def erf(x: Expr) -> Expr:
    a = _at_most(abs(x), _by_width(x, 4, 6))
    exponent = _polynomial(a - 1, c.ERFC)
    n, low_bits = _nearest(exponent, 1)
    r = exponent - n
    far = _fma(_fma(_polynomial(r, c.EXP2), r, 1), -_power_of_two(x, low_bits), 1)
    return where(a < 1, _fma(_polynomial(a * a, c.ERF), a, a), far).apply("copysign", x)


_DEFINITIONS: dict[str, Callable[..., Expr]] = {
    **{fn.__name__: fn for fn in (exp, expm1, tanh, sinh, cosh, log, log1p, asinh, acosh, atanh)},
    **{fn.__name__: fn for fn in (hypot, atan, atan2, asin, acos, erf)},
    **{name: functools.partial(_circular, name) for name in ("sin", "cos", "tan")},
    "log2": lambda x: _in_base(x, _LN_2),
    "log10": lambda x: _in_base(x, _LN_10),
    "pow": power,
}


@functools.cache
def expansion(name: str, dtype: DType, count: int) -> tuple[list[Node], int]:
    """A function's nodes, of which the first `count` stand for its operands, and the one that is its result."""
    graph = Graph()
    result = _DEFINITIONS[name](*[graph.add("argument", dtype, data=n) for n in range(count)])
    return graph.nodes, result.id
