"""Random ops. Each is a pure function of its key: the integer inputs (seed, counter, then any loop iterations)."""

from typing import Any

import ml_dtypes

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from tensorwire_shared.ops.creation import FLOAT_DTYPE
from tensorwire_shared.ops.shapes import check_kind, is_fixed
from tensorwire_shared.registry import PLACE, SHAPE, Param, Result, op
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import WEAK, Shape, Spec

_INT_DTYPE = Param(AttrKind.DTYPE, dtypes.int64)
_ZERO, _ONE = Param(AttrKind.FLOAT64, 0.0), Param(AttrKind.FLOAT64, 1.0)
_KEYED: dict[str, Any] = {"tensors": 0, "min_inputs": 1, "keyed": True}


def _check(key: tuple[Spec, ...], dtype: DType, kinds: str) -> None:
    if any(part is not WEAK[int] for part in key):
        raise InvalidTypeError("the key must be plain integers, such as a seed and a counter")
    if dtypes.KIND[dtype] not in kinds:
        raise InvalidTypeError(f"cannot draw values of dtype {dtype}")


@op(
    "random_normal",
    "Normally distributed values. The inputs are integers: a seed and a counter.",
    {"shape": SHAPE, "mean": _ZERO, "std": _ONE, "dtype": FLOAT_DTYPE, "place": PLACE},
    **_KEYED,
)
def _normal(*key: Spec, shape: Shape, std: float, dtype: DType, **attrs: Any) -> Result:
    _check(key, dtype, "f")
    if not std >= 0:
        raise InvalidArgumentError(f"std cannot be negative or NaN: {std}")
    return shape, dtype


@op(
    "random_uniform",
    "Values spread evenly over [low, high). The inputs are integers: a seed and a counter.",
    {"shape": SHAPE, "low": _ZERO, "high": _ONE, "dtype": FLOAT_DTYPE, "place": PLACE},
    **_KEYED,
)
def _uniform(*key: Spec, shape: Shape, low: float, high: float, dtype: DType, **attrs: Any) -> Result:
    _check(key, dtype, "f")
    largest, widest = (float(ml_dtypes.finfo(each).max) for each in (dtype, dtypes.working(dtype)))
    if not (-largest <= low <= high <= largest and high - low <= widest):
        raise InvalidArgumentError(f"[{low}, {high}) is not a finite range of {dtype}")
    return shape, dtype


@op(
    "random_integers",
    "Integers spread evenly over [low, high). The inputs are integers: a seed and a counter.",
    {
        "shape": SHAPE,
        "low": Param(AttrKind.SCALAR),
        "high": Param(AttrKind.SCALAR),
        "dtype": _INT_DTYPE,
        "place": PLACE,
    },
    **_KEYED,
)
def _integers(*key: Spec, shape: Shape, low: Scalar, high: Scalar, dtype: DType, **attrs: Any) -> Result:
    _check(key, dtype, "iu")
    if not (is_fixed(low) and is_fixed(high)):
        return shape, dtype
    first, stop = low.item(), high.item()
    if not isinstance(first, int) or not isinstance(stop, int):
        raise InvalidTypeError(f"low and high must be integers, not {first} and {stop}")
    if first >= stop:
        raise InvalidArgumentError(f"low must be below high, but they are {first} and {stop}")
    if int(first) not in dtypes.INTEGER_RANGE[dtype] or stop - 1 not in dtypes.INTEGER_RANGE[dtype]:
        raise OutOfRangeError(f"[{first}, {stop}) does not fit {dtype}")
    return shape, dtype


@op(
    "random_permutation",
    "The integers below n in random order. The inputs are integers: a seed and a counter.",
    {"n": Param(AttrKind.INT64), "dtype": _INT_DTYPE, "place": PLACE},
    **_KEYED,
)
def _permutation(*key: Spec, n: int, dtype: DType, **attrs: Any) -> Result:
    _check(key, dtype, "iu")
    if is_fixed(n):
        Scalar(max(n - 1, 0), dtype)
    return (n,), dtype


@op(
    "dropout",
    "Zero each element with probability p and scale the rest. The further inputs are a seed and a counter.",
    {"p": Param(AttrKind.FLOAT64, 0.5)},
    tensors=1,
    min_inputs=2,
    keyed=True,
    keeps_layout=True,
)
def _dropout(x: Spec, *key: Spec, p: float) -> Result:
    check_kind(x, "f")
    _check(key, x.dtype, "f")
    if not 0 <= p <= 1:
        raise InvalidArgumentError(f"p must be between 0 and 1, not {p}")
    return x.shape, x.dtype
