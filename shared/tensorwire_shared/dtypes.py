"""The 15 dtypes. They are NumPy dtype objects, and travel by name."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tensorwire_shared.errors import InvalidTypeError, brief

DType: TypeAlias = np.dtype[Any]
Number: TypeAlias = bool | int | float | complex

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

KIND: dict[DType, str] = {
    bool_: "b",
    **dict.fromkeys((int8, int16, int32, int64), "i"),
    **dict.fromkeys((uint8, uint16, uint32, uint64), "u"),
    **dict.fromkeys((float16, bfloat16, float32, float64), "f"),
    **dict.fromkeys((complex64, complex128), "c"),
}
NAME: dict[DType, str] = {dtype: dtype.name for dtype in KIND}
BY_NAME: dict[str, DType] = {name: dtype for dtype, name in NAME.items()}
HALVES = frozenset((float16, bfloat16))
INTEGER_RANGE: dict[DType, range] = {
    dtype: range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) for dtype, kind in KIND.items() if kind in "iu"
}
_KIND_ORDER = {"b": 0, "u": 1, "i": 2, "f": 3, "c": 4}


def as_dtype(value: Any) -> DType:
    """The dtype that a name, a Python or NumPy type, or a dtype of either byte order stands for."""
    if type(value) is str and value in BY_NAME:
        return BY_NAME[value]
    try:
        dtype = np.dtype(value)
        if value is not None:
            return BY_NAME[NAME[dtype if dtype.isnative else dtype.newbyteorder()]]
    except (TypeError, ValueError, KeyError, SyntaxError, OverflowError):
        pass
    shown = value if isinstance(value, np.dtype) else brief(value)
    raise InvalidTypeError(f"dtype {shown} is not supported; the dtypes are {', '.join(BY_NAME)}")


def promote(*operands: DType | Number) -> DType:
    """NumPy's promotion, with bfloat16 ranking as float16 does. A Python number is weak."""
    dtypes = {operand for operand in operands if isinstance(operand, np.dtype)}
    if bfloat16 not in dtypes:
        return np.result_type(*operands)
    stand_in = float32 if float16 in dtypes else float16
    result = np.result_type(*(stand_in if isinstance(o, np.dtype) and o == bfloat16 else o for o in operands))
    return bfloat16 if result == float16 else result


def casts_within_kind(source: DType, target: DType) -> bool:
    """Whether an in-place operator may store `source` into `target`: NumPy's `same_kind` rule."""
    return _KIND_ORDER[KIND[source]] <= _KIND_ORDER[KIND[target]]


def working(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is carried out in."""
    return float32 if dtype in HALVES else dtype


def inexact(dtype: DType) -> DType:
    return dtype if KIND[dtype] in "fc" else float64


def real_of(dtype: DType) -> DType:
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    return complex64 if working(dtype) in (float32, complex64) else complex128
