"""Tensor data as requests and replies carry it: lists for JSON, and .npy files."""

import io
import math
import sys
from typing import Any

import numpy as np

from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError, brief
from tensorwire_shared.limits import KIB, MAX_RANK
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import spec_of

NPY_MAGIC = b"\x93NUMPY"
_NPY_HEADER_BYTES = 64 * KIB
_WORDS = {sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")}
_FITS_A_FLOAT = range(-int(sys.float_info.max), int(sys.float_info.max) + 1)


def number(value: Any) -> Any:
    """`value`, with the words for NaN and the infinities read as numbers."""
    return _WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value


def whole(value: Any) -> Any:
    """`value`, with each 3.0 in it as 3. JSON has one kind of number, and some languages write them all so."""
    if isinstance(value, list | tuple):
        return [whole(item) if not isinstance(item, list | tuple) else list(map(_whole, item)) for item in value]
    return _whole(value)


def _whole(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


def _flatten(data: Any) -> tuple[list[Any], tuple[int, ...]]:
    level = [data]
    shape: list[int] = []
    while level and isinstance(level[0], list | tuple):
        size = len(level[0])
        if len(shape) > MAX_RANK or not all(isinstance(row, list | tuple) and len(row) == size for row in level):
            raise InvalidArgumentError(f"the data must be a regular list, nested at most {MAX_RANK} deep")
        level = [item for row in level for item in row]
        shape.append(size)
    return level, tuple(shape)


def from_list(data: Any, dtype: DType | None, shape: tuple[int, ...] | None) -> Any:
    flat, nested = _flatten(data)
    if not set(map(type, flat)) <= {int, float, bool}:
        flat = list(map(number, flat))
    types = set(map(type, flat))
    if strange := types - {int, float, bool}:
        raise InvalidTypeError(f"the data must be numbers, not {brief(next(x for x in flat if type(x) in strange))}")
    if dtype is None:
        dtype = dtypes.bool_ if types == {bool} else dtypes.int64 if types and float not in types else dtypes.float64
    kind = dtypes.KIND[dtype]
    if kind in "iu" and float in types:
        for value in flat:
            if type(value) is float and not value.is_integer():
                raise InvalidArgumentError(f"{value} is not an integer, and the dtype is {dtype}")
        flat = list(map(int, flat))
    try:
        with np.errstate(over="ignore"):
            array = np.array(flat, dtypes.float64 if kind in "fc" else dtype)
            if kind == "c" and nested[-1:] == (2,) and (shape is None or len(flat) == 2 * math.prod(shape)):
                array, nested = array.view(dtypes.complex128), nested[:-1]
            array = array.astype(dtype)
    except OverflowError:
        allowed = dtypes.INTEGER_RANGE.get(dtype, _FITS_A_FLOAT)
        misfit = next(value for value in flat if type(value) is int and value not in allowed)
        raise OutOfRangeError(f"{brief(misfit)} does not fit {dtype}") from None
    if shape is None:
        shape = nested
    visible = shape[: shape.index(0) + 1] if 0 in shape else shape  # lists cannot show the sizes after a 0
    if array.size != math.prod(shape) or (len(nested) > 1 and nested != visible):
        raise InvalidArgumentError(f"the shape is {list(shape)}, but the data's is {list(nested)}")
    return array.reshape(spec_of(shape, dtype).shape)


def from_bytes(data: bytes | memoryview, dtype: DType, shape: tuple[int, ...]) -> Any:
    spec = spec_of(shape, dtype)
    if len(data) != spec.nbytes:
        raise InvalidArgumentError(f"{spec} takes {spec.nbytes} bytes, not {len(data)}")
    return np.frombuffer(data, dtype).reshape(shape)


def to_list(array: Any) -> Any:
    kind = dtypes.KIND[array.dtype]
    if kind not in "fc" or not array.size:
        return array.tolist()
    if kind == "c":
        if array.ndim == MAX_RANK:  # no axis is left for the pairs
            return list(map(to_list, array))
        array = np.stack([array.real, array.imag], axis=-1)
    array = array.astype(np.float64)
    if np.isfinite(array).all():
        return array.tolist()
    spelled = array.astype(object)
    for word, where in ("NaN", np.isnan(array)), ("Infinity", array == math.inf), ("-Infinity", array == -math.inf):
        spelled[where] = word
    return spelled.tolist()


def from_npy(body: bytearray) -> Any:
    """A view of the array in a .npy file, in the file's own byte order and memory order."""
    file = io.BytesIO(body[:_NPY_HEADER_BYTES])
    try:
        version = np.lib.format.read_magic(file)
        read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    except Exception as error:  # the header is a Python literal, and its parser raises many kinds
        raise InvalidArgumentError(f"the body is not a usable .npy file: {str(error)[:200]}") from None
    spec, data = spec_of(tuple(map(int, shape)), dtypes.as_dtype(dtype)), memoryview(body)[file.tell() :]
    if len(data) != spec.nbytes:
        raise InvalidArgumentError(f"the .npy file's {spec} takes {spec.nbytes} bytes, not {len(data)}")
    return np.frombuffer(data, dtype).reshape(spec.shape, order="F" if fortran_order else "C")


def scalar(value: Any) -> Any:
    """A Scalar attribute, given as a number, [real, imag] or {"value", "dtype"}."""
    match value:
        case {"value": inner, "dtype": dtype}:
            return Scalar(scalar(inner), dtype)
        case [real, imag]:
            return complex(from_list([real, imag], dtypes.complex128, ()))
    return number(value)
