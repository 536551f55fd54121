"""Host data as tensors."""

from typing import Any

import numpy as np

from tensorwire.core import transfer
from tensorwire.tensor import dlpack, foreign
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import create, destination, issue, moved
from tensorwire.tensor.scope import scope
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError, TensorwireError, brief
from tensorwire_shared.host_arrays import castable, widened
from tensorwire_shared.places import Layout
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import spec_of


def to_tensor(
    obj: Any, *, dtype: Any = None, device: object = None, layout: Any = None, near: Tensor | None = None
) -> Tensor:
    """`obj` itself if it is a tensor, or else an upload of it, by default to the session and place of `near`."""
    if isinstance(obj, Tensor):
        return obj
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if (value := foreign.remote_value(obj)) is not None:
        return _placed(_cast(Tensor(value), dtype), device, layout)
    if (inner := _tensor_inside(obj)) is not None:
        return _stacked([to_tensor(item, dtype=dtype, near=inner) for item in obj], dtype, device, layout)
    if isinstance(obj, Scalar) or (layout is None and isinstance(obj, int | float | complex | np.number | np.bool_)):
        number = obj.astype(dtype) if isinstance(obj, np.generic) and dtype is not None else obj
        return create("full", device, near=near, shape=(), fill_value=Scalar(number, dtype))
    array = host_array(obj, dtype)
    session, place = destination(device, near)
    spec = spec_of(
        array.shape, dtypes.as_dtype(array.dtype) if dtype is None else dtype, place, Layout(layout or "NCHW")
    )
    array = castable(array, spec.dtype)
    if (region := scope.get().region) is not None:
        return region.constant(array, spec, obj)
    assert session is not None
    return Tensor(transfer.upload(session, array, spec))


def _stacked(items: list[Tensor], dtype: dtypes.DType | None, device: object, layout: Any) -> Tensor:
    return _placed(issue("stack", [_cast(x, dtype) for x in items], {"axis": 0})[0], device, layout)


def _cast(x: Tensor, dtype: dtypes.DType | None) -> Tensor:
    return x if dtype is None or x.dtype == dtype else issue("astype", [x], {"dtype": dtype})[0]


def _placed(x: Tensor, device: object, layout: Any) -> Tensor:
    if device is not None:
        x = moved(x, destination(device, x)[1])
    if layout is not None and Layout(layout) is not x.layout:
        (x,) = issue("set_layout", [x], {"layout": Layout(layout).value})
    return x


def host_array(obj: Any, dtype: dtypes.DType | None = None) -> Any:
    """`obj` as a NumPy array of a supported dtype. One that is such an array already is neither copied nor cast."""
    try:
        array = widened(obj if type(obj) is np.ndarray else _as_array(obj, dtype))
    except TensorwireError:
        raise
    except OverflowError as error:
        raise OutOfRangeError(str(error)) from None
    except (TypeError, ValueError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
        raise kind(f"cannot make a tensor of {brief(obj)}: {error}") from None
    dtypes.as_dtype(array.dtype)
    return array


def _as_array(obj: Any, dtype: dtypes.DType | None) -> Any:
    if isinstance(obj, list | tuple | range | int | float):
        try:
            return np.asarray(obj, dtype)
        except TensorwireError:
            raise
        except (TypeError, RuntimeError):  # PyTorch gives NumPy neither a parameter nor bfloat16
            return np.asarray(foreign.without_torch(obj), dtype)
    if foreign.is_torch(obj):
        return foreign.from_torch(obj)
    if foreign.is_pandas(obj):
        return foreign.from_pandas(obj, dtype)
    if hasattr(obj, "_mask") and np.ma.is_masked(obj):
        raise InvalidTypeError("a masked array's mask would be lost; pass array.filled(value)")
    if hasattr(obj, "__dlpack__") and not hasattr(obj, "__array__"):
        return dlpack.array_of(obj)
    return np.asarray(obj)


def _tensor_inside(obj: Any) -> Tensor | None:
    """A tensor in the outer list, or at the start of an inner one. Looking everywhere would slow plain lists."""
    for _ in range(64):
        if not isinstance(obj, list | tuple) or not obj:
            break
        if any(issubclass(kind, Tensor) for kind in set(map(type, obj))):
            return next(item for item in obj if isinstance(item, Tensor))
        obj = obj[0]
    return None
