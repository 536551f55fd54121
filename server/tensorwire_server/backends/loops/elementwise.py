"""Recipes of elementwise ops. Special values are the array API standard's, and otherwise NumPy's."""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

from tensorwire_server.backends.base import Space
from tensorwire_server.backends.loops.graph import FUNCTIONS, Expr, Term, where
from tensorwire_server.backends.loops.recipes import Case, Context, Number, Recipe, elementwise_space, recipe, space_of
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import ELLIPSIS
from tensorwire_shared.dtypes import DType
from tensorwire_shared.ops.elementwise import COMPARISONS, UFUNCS, loop_dtypes, whole_step
from tensorwire_shared.scalar import Scalar

Operand = Expr | Number
VIEWS: dict[str, Recipe] = {}  # alone, these stay views
_SIGNED = {dtypes.float32: dtypes.int32, dtypes.float64: dtypes.int64}


def maximum(x: Expr, y: Term) -> Expr:
    if x.kind == "b":
        return x | y
    return where((x > y) | x.is_nan() if x.kind == "f" else x > y, x, y)


def minimum(x: Expr, y: Term) -> Expr:
    if x.kind == "b":
        return x & y
    return where((x < y) | x.is_nan() if x.kind == "f" else x < y, x, y)


def sigmoid(x: Expr) -> Expr:
    small = (-abs(x)).apply("exp")  # it cannot overflow, so the far left tail keeps its digits
    return where(x < 0, small, 1) / (1 + small)


def _is_infinite(x: Expr) -> Expr:
    return abs(x).equals(math.inf)


def _absolute(x: Expr) -> Expr:
    return abs(x) if x.kind == "f" else where(x < 0, -x, x) if x.kind == "i" else x


def _sign(x: Expr) -> Expr:
    return (x > 0).cast(x.dtype) if x.kind == "u" else where(x > 0, 1, where(x < 0, -1, x - x))


def _integer_divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Both are 0 for a divisor of 0, and the lowest value over -1 wraps. A processor would trap on either."""
    by_zero = y.equals(0)
    if x.kind == "u":
        safe = where(by_zero, 1, y)
        return where(by_zero, 0, x / safe), x.apply("rem", safe)
    safe = where(by_zero | y.equals(-1), 1, y)
    quotient = x / safe
    rest = x - quotient * safe
    crossed = rest.differs(0) & ((rest ^ y) < 0)
    quotient = where(by_zero, 0, where(y.equals(-1), -x, quotient - crossed.cast(x.dtype)))
    return quotient, where(crossed, rest + y, rest)


def _divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """For floats, both follow from the exact remainder: 1.0 // 0.1 is 9."""
    if x.kind != "f":
        return _integer_divmod(x, y)
    rest, zero = x.apply("rem", y), x.like(0)
    crossed = rest.differs(0) & ((y < 0) ^ (rest < 0))
    near = (x - rest) / y - crossed.cast(x.dtype)
    floor = near.apply("floor")
    floor = where(near.equals(0), zero.apply("copysign", x / y), floor + (near - floor > 0.5).cast(x.dtype))
    quotient = where(y.equals(0) | _is_infinite(x) | _is_infinite(y), x / y, floor)
    return quotient, where(rest.equals(0), zero.apply("copysign", y), where(crossed, rest + y, rest))


def _shift(x: Expr, count: Expr, left: bool) -> Expr:
    """A count that is negative, or not below the width, shifts every bit out."""
    last = 8 * x.dtype.itemsize - 1
    fits = (count >= 0) & (count <= last)
    safe = where(fits, count, last)
    return x >> safe if x.kind == "i" and not left else where(fits, x << safe if left else x >> safe, 0)


def _logaddexp(x: Expr, y: Expr) -> Expr:
    return where(x.equals(y), x + math.log(2), maximum(x, y) + (-abs(x - y)).apply("exp").apply("log1p"))


def _whole(name: str) -> Callable[[Expr], Expr]:
    return lambda x: x.apply(name) if x.kind == "f" else x


def _called(name: str) -> Callable[..., Expr]:
    return lambda x, *others: x.apply(name, *others)


def _logical(fn: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: fn(*[x.cast(dtypes.bool_) for x in operands])


# IEEE 754, or integer arithmetic, leaves these only one result.
_EXACT: dict[str, Callable[..., Expr]] = {
    "add": lambda x, y: x | y if x.kind == "b" else x + y,
    "multiply": lambda x, y: x & y if x.kind == "b" else x * y,
    "subtract": operator.sub,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": lambda x: x,
    "conj": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "abs": _absolute,
    "sqrt": _called("sqrt"),
    "copysign": _called("copysign"),
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    "equal": Expr.equals,
    "not_equal": Expr.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": lambda x, y: _shift(x, y, True),
    "bitwise_right_shift": lambda x, y: _shift(x, y, False),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
    "isnan": Expr.is_nan,
    "isinf": lambda x: _is_infinite(x) if x.kind == "f" else x.is_nan(),
    "isfinite": lambda x: abs(x) < math.inf if x.kind == "f" else x.equals(x),
    "signbit": lambda x: x.bits(_SIGNED[x.dtype]) < 0,
}
_UFUNCS: dict[str, Callable[..., Expr]] = {
    **_EXACT,
    **{name: _called(name) for name in FUNCTIONS if name in UFUNCS},
    "maximum": maximum,  # of two zeros, NumPy may give either
    "minimum": minimum,
    "sign": _sign,
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "remainder": lambda x, y: _divmod(x, y)[1],
    "logaddexp": _logaddexp,
}


def _square_root(x: Expr) -> Expr:
    """As a power, which is positive at -0 and at -inf."""
    return where(x.equals(-math.inf), math.inf, x.apply("sqrt") + 0)


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / _square_root(x),
    0.5: _square_root,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def _ufunc_space(case: Case) -> Space | None:
    loop = loop_dtypes(case.name, case.inputs)
    if case.name in ("pow", "reciprocal") and case.out.kind != "f":  # such a power can fail
        return None
    is_mixed = len(set(loop[:-1])) > 1  # as int64 beside uint64 is
    return None if is_mixed or not set(loop) <= dtypes.KIND.keys() else elementwise_space(case)


def _ufunc_special(case: Case, position: int) -> Callable[[Any], Hashable] | None:
    if case.name == "pow" and position == 1:
        return lambda exponent: float(exponent) if exponent in _POWERS else None
    values = dtypes.INTEGER_RANGE.get(loop_dtypes(case.name, case.inputs)[position])
    if case.name in COMPARISONS and values:  # any integer can be compared with one of a narrow dtype
        return lambda number: (number >= values.stop) - (number < values.start)
    return None


@recipe(*_UFUNCS, space=_ufunc_space, special=_ufunc_special, exact=lambda case: case.name in _EXACT)
def _ufunc(k: Context, *operands: Operand) -> Expr:
    dtype, specials = loop_dtypes(k.name, k.inputs)[0], [x.special if isinstance(x, Number) else None for x in operands]
    if k.name == "pow" and isinstance(specials[1], float):
        return _POWERS[specials[1]](k.cast(operands[0]))
    if k.name not in COMPARISONS:
        return _UFUNCS[k.name](*[k.cast(x, dtypes.working(dtype)) for x in operands])
    if any(specials):  # the number lies beyond every element, on the side that its sign gives
        return _UFUNCS[k.name](*[k.graph.constant(side or 0, dtypes.int32) for side in specials])
    return _UFUNCS[k.name](*[k.cast(x, dtype) for x in operands])


@recipe("round", exact=lambda case: True)
def _round(k: Context, x: Operand) -> Expr:
    return _whole("rint")(k.cast(x))


def _choice_space(case: Case) -> Space | None:
    """A float64 that became a 16-bit float by way of float32 would be rounded twice."""
    has_double = any(spec.dtype == dtypes.float64 and not spec.weak for spec in case.inputs)
    return None if has_double and case.out.dtype in dtypes.HALVES else elementwise_space(case)


@recipe("where", space=_choice_space, exact=lambda case: True)
def _where(k: Context, condition: Operand, x1: Operand, x2: Operand) -> Expr:
    """It chooses between the stored bits, since a conversion would change those of a signalling NaN."""
    chosen, other = (k.cast(x, k.out.dtype).stored(k.out.dtype) for x in (x1, x2))
    return where(k.cast(condition, dtypes.bool_), chosen, other).widened(k.out.dtype)


def _clip_space(case: Case) -> Space | None:
    """Integer bounds of another dtype may lie outside the result's range, and would wrap."""
    fits = case.out.kind == "f" or all(spec.weak or spec.dtype == case.out.dtype for spec in case.inputs)
    return _choice_space(case) if fits else None


@recipe("clip", space=_clip_space)
def _clip(k: Context, x: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(k.cast(x), k.cast(low)), k.cast(high))


def _cast_space(case: Case) -> Space | None:
    source, target = case.inputs[0], case.out
    rounds_twice = target.dtype in dtypes.HALVES and source.dtype.itemsize == 8
    return None if rounds_twice or (source.kind == "f" and target.dtype == dtypes.uint64) else elementwise_space(case)


@recipe("astype", space=_cast_space, exact=lambda case: case.inputs[0].kind != "f" or case.out.kind in "bf")
def _astype(k: Context, x: Expr, *, dtype: DType) -> Expr:
    if x.kind != "f" or k.out.kind in "bf":
        return x
    # No standard says what a NaN, or a value out of range, becomes. This is what NumPy gives on x86.
    wide = dtypes.int64 if dtype in (dtypes.int64, dtypes.uint32) else dtypes.int32
    lowest = dtypes.INTEGER_RANGE[wide].start
    return where(abs(x) < -lowest, x, lowest).cast(wide)


@recipe("assign", exact=lambda case: True)
def _assign(k: Context, x: Expr) -> Expr:
    return x


def _same_elements(case: Case) -> Space | None:
    """A view that only adds or drops axes of size 1, which a loop does not have."""
    x, out = case.inputs[0], case.out
    keeps_order = all(entry in (None, ELLIPSIS, (None, None, None)) for entry in case.attrs.get("index", ()))
    is_same = keeps_order and [n for n in x.shape if n != 1] == [n for n in out.shape if n != 1]
    return space_of(out.shape, (), [out.shape], [out.shape]) if is_same else None


@recipe("reshape", "getitem", space=_same_elements, exact=lambda case: True, table=VIEWS)
def _view(k: Context, x: Expr, **attrs: Any) -> Expr:
    return x


@recipe("increment")
def _increment(k: Context, x: Expr, *, value: Scalar) -> Expr:
    return x + k.given(value.item() if x.kind == "f" else whole_step(value.item(), k.dtype))


@recipe("relu")
def _relu(k: Context, x: Operand) -> Expr:
    x = k.cast(x)
    return x if x.kind in "bu" else where(x <= 0, 0, x)


@recipe("erf")
def _erf(k: Context, x: Operand) -> Expr:
    return k.cast(x).apply("erf")


@recipe("sigmoid")
def _sigmoid(k: Context, x: Operand) -> Expr:
    return sigmoid(k.cast(x))


@recipe("silu")
def _silu(k: Context, x: Operand) -> Expr:
    return k.cast(x) * sigmoid(k.cast(x))


@recipe("gelu")
def _gelu(k: Context, x: Operand, *, approximate: bool) -> Expr:
    x = k.cast(x)
    if approximate:  # (1 + tanh(t)) / 2 is sigmoid(2 t), which does not cancel on the left
        return x / (1 + (x * (x * x * 0.044715 + 1) * -math.sqrt(8 / math.pi)).apply("exp"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf"))
