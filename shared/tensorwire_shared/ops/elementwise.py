"""Ops that map each element on its own. NumPy's ufuncs decide the dtypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from tensorwire_shared.ops.shapes import broadcast, check_kind, is_fixed, promoted
from tensorwire_shared.registry import FLAG, Param, Result, op
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import Spec

UFUNCS: dict[str, np.ufunc] = {
    name: getattr(np, name)
    for name in """
        abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or
        bitwise_right_shift bitwise_xor ceil conj copysign cos cosh divide equal exp expm1 floor floor_divide greater
        greater_equal hypot isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and logical_not
        logical_or logical_xor maximum minimum multiply negative nextafter not_equal positive pow reciprocal remainder
        sign signbit sin sinh sqrt square subtract tan tanh trunc
    """.split()  # noqa: SIM905
}
COMPARISONS = frozenset(("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"))
_FLAGS: dict[str, Any] = {"elementwise": True, "keeps_layout": True, "tensors": 0}


def loop_dtypes(name: str, specs: Sequence[Spec]) -> tuple[DType, ...]:
    """The dtypes that a ufunc computes in: one for each input, then the result's."""
    present = {spec.dtype for spec in specs}
    stand_in = dtypes.float32 if dtypes.float16 in present else dtypes.float16
    some_strong = not all(spec.weak for spec in specs)

    def given(spec: Spec) -> Any:
        if spec.weak and spec.kind != "b" and some_strong:
            return type(spec.promotes_as)
        return stand_in if spec.dtype == dtypes.bfloat16 else spec.dtype

    try:
        loop = UFUNCS[name].resolve_dtypes((*map(given, specs), None))
    except TypeError:
        raise InvalidTypeError(f"not defined for {' and '.join(str(spec.dtype) for spec in specs)}") from None
    return tuple(dtypes.bfloat16 if dtypes.bfloat16 in present and dtype == dtypes.float16 else dtype for dtype in loop)


def _register_ufunc(name: str, count: int) -> None:
    @op(name, f"Elementwise {name}, as numpy.{name}.", min_inputs=count, max_inputs=count, **_FLAGS)
    def infer(*specs: Spec) -> Result:
        return broadcast(*(spec.shape for spec in specs)), loop_dtypes(name, specs)[-1]


for _name, _ufunc in UFUNCS.items():
    _register_ufunc(_name, _ufunc.nin)


@op("round", "Round to the nearest integer, ties to even.", **_FLAGS)
def _same(x: Spec) -> Result:
    return x.shape, x.dtype


@op("real", "The real part.", keeps_layout=True, moves_data=True)
@op("imag", "The imaginary part.", keeps_layout=True, moves_data=True)
def _part(x: Spec) -> Result:
    return x.shape, dtypes.real_of(x.dtype)


@op("erf", "The error function.", **_FLAGS)
@op("sigmoid", "1 / (1 + exp(-x)).", **_FLAGS)
@op("silu", "x * sigmoid(x).", **_FLAGS)
@op("gelu", "x times the normal distribution function of x.", {"approximate": FLAG}, **_FLAGS)
def _real_function(x: Spec, **attrs: Any) -> Result:
    check_kind(x, "biuf")
    return x.shape, dtypes.inexact(x.dtype)


SPECIAL_FUNCTIONS = {  # with the number of their arguments
    **dict.fromkeys(("erfc", "erfcx", "erfinv", "gammaln", "digamma", "ndtri", "log_ndtr"), 1),
    **dict.fromkeys(("i0", "i0e", "i1", "i1e", "j0", "j1", "k0", "k0e", "k1", "k1e", "y0", "y1"), 1),
    **dict.fromkeys(("gammainc", "gammaincc", "zeta"), 2),
}


@op(
    "special",
    "The function of that name in scipy.special.",
    {"function": Param(AttrKind.STRING, choices=tuple(SPECIAL_FUNCTIONS))},
    keeps_layout=True,
)
def _special(x: Spec, y: Spec | None = None, *, function: str) -> Result:
    operands = [x] if y is None else [x, y]
    if len(operands) != SPECIAL_FUNCTIONS[function]:
        raise InvalidArgumentError(f"{function} takes {SPECIAL_FUNCTIONS[function]} inputs, not {len(operands)}")
    for spec in operands:
        check_kind(spec, "f")
    return broadcast(*(spec.shape for spec in operands)), promoted(*operands)


@op("relu", "max(x, 0).", **_FLAGS)
def _relu(x: Spec) -> Result:
    check_kind(x, "biuf")
    return x.shape, x.dtype


@op("where", "The second input where the first is true, else the third.", moves_data=True, **_FLAGS)
def _where(condition: Spec, x1: Spec, x2: Spec) -> Result:
    return broadcast(condition.shape, x1.shape, x2.shape), promoted(x1, x2)


@op("clip", "The first input, limited to the range from the second to the third.", **_FLAGS)
def _clip(x: Spec, low: Spec, high: Spec) -> Result:
    for spec in x, low, high:
        check_kind(spec, "biuf")
    keeps_dtype = not x.weak and (x.kind == "f" or (x.kind != "b" and "f" not in (low.kind, high.kind)))
    return broadcast(x.shape, low.shape, high.shape), x.dtype if keeps_dtype else promoted(x, low, high)


@op("astype", "Cast to another dtype.", {"dtype": Param(AttrKind.DTYPE)}, **{**_FLAGS, "tensors": 1}, moves_data=True)
def _astype(x: Spec, *, dtype: DType) -> Result:
    return x.shape, dtype


@op(
    "increment",
    "Add one number to every element, keeping the dtype.",
    {"value": Param(AttrKind.SCALAR, Scalar(1), variable=True)},
    **{**_FLAGS, "tensors": 1},
)
def _increment(x: Spec, *, value: Scalar | Spec) -> Result:
    if x.kind == "b":
        raise InvalidTypeError("a bool tensor cannot be incremented")
    if not is_fixed(value):
        return x.shape, x.dtype
    if dtypes.KIND[value.dtype] == "c" and x.kind != "c":
        raise InvalidTypeError(f"a complex step cannot be added to {x.dtype}")
    if isinstance(value, Spec):
        if value.size != 1:
            raise InvalidArgumentError(f"the step must be one number, but its shape is {value.shape}")
    elif x.kind in "iu":
        whole_step(value.item(), x.dtype)
    return x.shape, x.dtype


def whole_step(step: Any, dtype: DType) -> Any:
    """An integer tensor's step in its own dtype. A negative one wraps, so that unsigned tensors can count down."""
    if not float(step).is_integer():
        raise InvalidArgumentError(f"the step {step} is fractional, and the tensor is {dtype}")
    values = dtypes.INTEGER_RANGE[dtype]
    span = values.stop - values.start
    if not (int(step) in values or -int(step) in values):
        raise OutOfRangeError(f"the step {step} does not fit {dtype}")
    return dtype.type((int(step) - values.start) % span + values.start)
