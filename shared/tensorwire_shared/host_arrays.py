"""NumPy arrays whose elements a tensor cannot hold as they are: 8-bit floats, and bools with other bytes."""

from typing import Any

import ml_dtypes
import numpy as np

from tensorwire_shared import dtypes

FLOAT8: dict[str, dtypes.DType] = {
    name: np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if name.startswith("float8_")
}
_FLOAT8_DTYPES = frozenset(FLOAT8.values())


def tensor_dtype(dtype: np.dtype[Any]) -> dtypes.DType:
    """The dtype of a tensor of such elements. bfloat16 holds every 8-bit float exactly."""
    return dtypes.bfloat16 if dtype in _FLOAT8_DTYPES else dtypes.as_dtype(dtype)


def widened(array: Any) -> Any:
    """The array itself, unless it is of 8-bit floats."""
    if array.dtype in _FLOAT8_DTYPES:
        return array.astype(np.float32).astype(dtypes.bfloat16)  # ml_dtypes lacks some of the direct casts
    return array


def castable(array: Any, dtype: dtypes.DType) -> Any:
    """An array whose cast to `dtype` is right even if it holds bools with bytes other than 0 and 1.

    NumPy takes any other byte as true, but copies it from bool to bool as it is, and kernels compute with the byte.
    """
    if array.dtype != dtypes.bool_:
        return array
    if dtype == dtypes.bool_:
        return array.view(np.uint8)
    if dtype == dtypes.bfloat16 and array.view(np.uint8).max(initial=0) > 1:  # ml_dtypes' cast trusts the bytes
        return array.view(np.uint8).astype(dtypes.bool_)
    return array
