"""Other libraries' data as NumPy arrays. Neither PyTorch nor pandas is imported: whoever has such data has done so."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire.core.sink import Value
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief
from tensorwire_shared.host_arrays import FLOAT8, widened

REMOTE_DEVICES: dict[str, Callable[[Any], Value]] = {}  # by PyTorch's name, each with what gives a tensor's value


def is_torch(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(obj, torch.Tensor)


def remote_value(obj: Any) -> Value | None:
    """That of a PyTorch tensor which is on the server already."""
    read = REMOTE_DEVICES.get(obj.device.type) if REMOTE_DEVICES and is_torch(obj) else None
    return read(obj) if read else None


def is_pandas(obj: Any) -> bool:
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return False
    return isinstance(obj, pandas.DataFrame | pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray)


def from_torch(tensor: Any) -> Any:
    """Its values, without its history. A plain tensor on the CPU is not copied."""
    torch = sys.modules["torch"]
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = dtypes.bfloat16 if name == "bfloat16" else FLOAT8.get(name)
    try:
        if dtype is None:
            return tensor.numpy(force=True)
        bits = tensor.detach().resolve_neg().view(torch.int16 if dtype.itemsize == 2 else torch.int8)
        return bits.numpy(force=True).view(dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(f"cannot read this PyTorch tensor: {error}") from None


def without_torch(obj: Any) -> Any:
    """Nested lists with an array in place of each PyTorch tensor."""
    if isinstance(obj, list | tuple):
        return [without_torch(item) for item in obj]
    return widened(from_torch(obj)) if is_torch(obj) else obj


def from_pandas(data: Any, dtype: dtypes.DType | None) -> Any:
    """A frame's columns side by side, or one column. Columns that differ are cast to `dtype`, or else promoted."""
    pandas = sys.modules["pandas"]
    if isinstance(data, pandas.Index):
        data = data.to_series()
    if not isinstance(data, pandas.DataFrame):
        return _column(pandas.Series(data, copy=False), getattr(data, "name", None))
    kinds = set(data.dtypes)
    if len(kinds) <= 1 and all(isinstance(kind, np.dtype) and kind in dtypes.KIND for kind in kinds):
        return np.asarray(data)
    columns = [_column(column, name) for name, column in data.items()]
    if dtype is None:
        dtype = dtypes.promote(*{column.dtype for column in columns})
    array = np.empty(data.shape, dtype, order="F")
    for position, column in enumerate(columns):
        array[:, position] = column
    return array


def _column(series: Any, name: Any) -> Any:
    pandas = sys.modules["pandas"]
    what = "the column" if name is None else f"the column {brief(name)}"
    array = np.asarray(series.infer_objects() if series.dtype == object else series)
    numeric = pandas.api.types.is_numeric_dtype(series.dtype)
    if numeric and getattr(series.dtype, "na_value", None) is pandas.NA and series.hasnans:
        raise InvalidArgumentError(f"{what} has missing values (NA); use fillna or dropna, or astype(float) for NaN")
    if numeric and array.dtype == object and hasattr(series.dtype, "numpy_dtype"):  # as pandas before 2.2 gives
        array = series.to_numpy(series.dtype.numpy_dtype)
    if array.dtype.newbyteorder("=") not in dtypes.KIND:
        found = pandas.api.types.infer_dtype(array)
        missing = " and missing values (NA)" if series.hasnans else ""
        raise InvalidTypeError(
            f"{what} holds {found} values{missing}, and a tensor holds only numbers; drop it, or encode it as numbers"
        )
    return array
