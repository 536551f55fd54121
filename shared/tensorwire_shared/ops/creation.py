"""Ops that make a tensor from attributes alone."""

import math
from typing import Any

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError
from tensorwire_shared.formulas import Formula, larger
from tensorwire_shared.places import Place
from tensorwire_shared.registry import OPTIONAL_DTYPE, PLACE, SHAPE, Param, Result, op
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import Shape, Spec

FLOAT_DTYPE = Param(AttrKind.DTYPE, dtypes.float64)
_NUMBER = Param(AttrKind.SCALAR)


def _sample(value: Any) -> Any:
    """An integer in place of a formula, where only the dtype matters."""
    return Scalar(0) if type(value) is Formula else value


def _count_between(first: Any, last: Any, stride: Any) -> Any:
    """For bounds of which one is a formula."""
    if not all(type(bound) is Formula or float(bound).is_integer() for bound in (first, last, stride)):
        return None
    first, last, stride = (bound if type(bound) is Formula else int(bound) for bound in (first, last, stride))
    return larger(0, -((first - last) // stride))


@op("zeros", "A tensor of zeros.", {"shape": SHAPE, "dtype": FLOAT_DTYPE, "place": PLACE}, moves_data=True)
@op("ones", "A tensor of ones.", {"shape": SHAPE, "dtype": FLOAT_DTYPE, "place": PLACE}, moves_data=True)
def _filled(*, shape: Shape, dtype: DType, place: Place) -> Result:
    return shape, dtype


@op(
    "full",
    "A tensor filled with one value.",
    {"shape": SHAPE, "fill_value": Param(AttrKind.SCALAR, variable=True), "dtype": OPTIONAL_DTYPE, "place": PLACE},
    tensors=0,
    moves_data=True,
)
def _full(*, shape: Shape, fill_value: Scalar | Spec, dtype: DType | None, place: Place) -> Result:
    fill_value = _sample(fill_value)
    dtype = fill_value.dtype if dtype is None else dtype
    if isinstance(fill_value, Scalar):
        Scalar(fill_value, dtype)
    elif fill_value.size != 1:
        raise InvalidArgumentError(f"the fill value must be one number, but its shape is {fill_value.shape}")
    elif not fill_value.weak and fill_value.place != place:
        raise InvalidArgumentError(f"the fill value is on {fill_value.place}, and the result on {place}")
    return shape, dtype


@op(
    "arange",
    "Evenly spaced values from start, up to but without stop.",
    {
        "start": Param(AttrKind.SCALAR, Scalar(0)),
        "stop": _NUMBER,
        "step": Param(AttrKind.SCALAR, Scalar(1)),
        "dtype": OPTIONAL_DTYPE,
        "place": PLACE,
    },
)
def _arange(*, start: Scalar, stop: Scalar, step: Scalar, dtype: DType | None, place: Place) -> Result:
    bounds: list[Any] = [bound.item() if isinstance(bound, Scalar) else bound for bound in (start, stop, step)]
    if any(isinstance(bound, complex) for bound in bounds) or (dtype is not None and dtype == dtypes.bool_):
        raise InvalidTypeError("needs real numbers")
    first, last, stride = bounds
    whole = not any(isinstance(bound, float) for bound in bounds)
    dtype = (dtypes.int64 if whole else dtypes.float64) if dtype is None else dtype
    if Formula in map(type, bounds):
        return (_count_between(first, last, stride),), dtype
    if stride == 0 or not math.isfinite((last - first) / stride):
        raise InvalidArgumentError(f"cannot count from {first} to {last} in steps of {stride}")
    count = max(0, -((first - last) // stride) if whole else math.ceil((last - first) / stride))
    if count == 0 and last != first and (last > first) == (stride > 0):
        count = 1  # the quotient underflowed
    if count:
        Scalar(first, dtype)
    return (count,), dtype


@op(
    "linspace",
    "A given number of evenly spaced values.",
    {
        "start": _NUMBER,
        "stop": _NUMBER,
        "num": Param(AttrKind.INT64),
        "endpoint": Param(AttrKind.BOOL, True),
        "dtype": OPTIONAL_DTYPE,
        "place": PLACE,
    },
)
def _linspace(*, start: Scalar, stop: Scalar, num: int, endpoint: bool, dtype: DType | None, place: Place) -> Result:
    return (num,), dtypes.promote(dtypes.float64, _sample(start).dtype, _sample(stop).dtype) if dtype is None else dtype


@op(
    "eye",
    "Ones on the k-th diagonal, zeros elsewhere.",
    {
        "n_rows": Param(AttrKind.INT64),
        "n_cols": Param(AttrKind.INT64, None),
        "k": Param(AttrKind.INT64, 0),
        "dtype": FLOAT_DTYPE,
        "place": PLACE,
    },
)
def _eye(*, n_rows: int, n_cols: int | None, k: int, dtype: DType, place: Place) -> Result:
    return (n_rows, n_rows if n_cols is None else n_cols), dtype
