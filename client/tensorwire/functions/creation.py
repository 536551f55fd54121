"""Making tensors."""

from typing import Any

import numpy as np

from tensorwire.functions.arguments import (
    Integers,
    Operand,
    formula,
    integer,
    offset,
    optional_dtype,
    size,
    sizes,
    tensor,
)
from tensorwire.tensor import dlpack
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.foreign import is_torch, remote_value
from tensorwire.tensor.ops import create, destination, local, moved, strong
from tensorwire.tensor.rules import gradient, no_gradient
from tensorwire.tensor.scope import grad_enabled
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import Var
from tensorwire_shared.errors import (
    GradientError,
    InvalidArgumentError,
)
from tensorwire_shared.places import Layout
from tensorwire_shared.scalar import Scalar

no_gradient("zeros", "ones", "arange", "linspace", "eye")


def asarray(
    obj: Any,
    /,
    dtype: Any = None,
    *,
    device: object = None,
    copy: bool | None = None,
    layout: Layout | str | None = None,
) -> Tensor:
    """A tensor of `obj`: a tensor, an array of any strides and byte order, a number, or nested lists of those.

    PyTorch's tensors and pandas' frames and series count as arrays. 8-bit floats become bfloat16.
    Host data is copied, so changing it afterwards changes nothing on the server. `layout` only tags the axes.
    """
    if not isinstance(obj, Tensor):
        if copy is False and remote_value(obj) is None:
            raise InvalidArgumentError("asarray: data from the client is always copied to the server")
        return to_tensor(obj, dtype=dtype, device=device, layout=layout)
    x = source = strong(obj)
    if dtype is not None and dtypes.as_dtype(dtype) != x.dtype:
        x = apply("astype", x, dtype=dtypes.as_dtype(dtype))
    if device is not None:
        x = moved(x, destination(device, x)[1])
    if copy is False and x is not source:
        raise InvalidArgumentError("asarray: another dtype or place needs a copy, and copy=False")
    if layout is not None and Layout(layout) is not x.layout:
        x = apply("set_layout", x, layout=Layout(layout).value)
    return apply("assign", x) if copy and x is source else x


def from_dlpack(x: Any, /, *, device: object = None, copy: bool | None = None) -> Tensor:
    """A tensor of anything that exports DLPack to the host."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if copy is False:
        raise BufferError("from_dlpack: data from the client is always copied to the server")
    if isinstance(x, np.ndarray) or is_torch(x):  # which would refuse to export bfloat16, or a parameter
        return to_tensor(x, device=device)
    return to_tensor(dlpack.array_of(x), device=device)


def zeros(shape: Integers, dtype: Any = None, *, device: object = None) -> Tensor:
    """A tensor of zeros, float64 by default."""
    return create("zeros", device, shape=sizes(shape), dtype=optional_dtype(dtype))


def ones(shape: Integers, dtype: Any = None, *, device: object = None) -> Tensor:
    """A tensor of ones, float64 by default."""
    return create("ones", device, shape=sizes(shape), dtype=optional_dtype(dtype))


def empty(shape: Integers, dtype: Any = None, *, device: object = None) -> Tensor:
    """The same as `zeros`: memory that was not cleared could hold another user's data."""
    return zeros(shape, dtype, device=device)


def full(shape: Integers, fill_value: Any, dtype: Any = None, *, device: object = None) -> Tensor:
    """A tensor filled with a number, a Scalar, or data that broadcasts to the shape, whose dtype is the default."""
    return _full(sizes(shape), fill_value, optional_dtype(dtype), device, None)


def _full(
    shape: tuple[int, ...], value: Any, dtype: dtypes.DType | None, device: object, near: Tensor | None
) -> Tensor:
    if isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim):
        value = to_tensor(value, dtype=dtype, device=device, near=near)
    if not isinstance(value, Tensor):
        return create("full", device, near=near, shape=shape, fill_value=Scalar(value, dtype))
    near = value if near is None and not value._value.spec.weak else near
    place = destination(device, near)[1]
    value = moved(local(value), place)
    if value.size != 1:
        return moved(apply("assign", apply("broadcast_to", asarray(value, dtype), shape=shape)), place)
    return create("full", device, value, near=near, shape=shape, fill_value=Var(0), dtype=dtype)


gradient("full", lambda g: g)


def full_like(
    x: Operand, /, fill_value: Any, dtype: Any = None, *, device: object = None, shape: Integers | None = None
) -> Tensor:
    """A tensor filled with one value, with the shape, dtype, place and layout of `x` by default."""
    x = strong(local(tensor(x)))
    dtype = x.dtype if dtype is None else dtypes.as_dtype(dtype)
    if shape is not None:
        return _full(sizes(shape), fill_value, dtype, device, x)
    if x.size is None:
        part = np.shape(fill_value)
        return moved(apply("broadcast_like", _full(part, fill_value, dtype, None, x), x), destination(device, x)[1])
    return asarray(_full(x.shape, fill_value, dtype, device, x), layout=x.layout)


def zeros_like(x: Operand, /, dtype: Any = None, *, device: object = None, shape: Integers | None = None) -> Tensor:
    """Zeros, with the shape, dtype, place and layout of `x` by default."""
    return full_like(x, 0, dtype, device=device, shape=shape)


def ones_like(x: Operand, /, dtype: Any = None, *, device: object = None, shape: Integers | None = None) -> Tensor:
    """Ones, with the shape, dtype, place and layout of `x` by default."""
    return full_like(x, 1, dtype, device=device, shape=shape)


def empty_like(x: Operand, /, dtype: Any = None, *, device: object = None, shape: Integers | None = None) -> Tensor:
    """The same as `zeros_like`."""
    return full_like(x, 0, dtype, device=device, shape=shape)


def _number(value: Any) -> Any:
    if (found := formula(value)) is not None:
        return found
    if value is None:
        integer(value)
    if isinstance(value, Tensor) and not value.stop_gradient and grad_enabled.get():
        raise GradientError("the ends of a range take no gradient; pass .detach(), or scale linspace(0, 1, n)")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        value = float(value)
    return Scalar(value.item() if isinstance(value, Tensor) else value)


def arange(start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: object = None) -> Tensor:
    """Values from `start` up to but without `stop`, `step` apart. One argument is the stop."""
    start, stop = (0, start) if stop is None else (start, stop)
    return create(
        "arange", device, start=_number(start), stop=_number(stop), step=_number(step), dtype=optional_dtype(dtype)
    )


def linspace(
    start: Any, stop: Any, /, num: int = 50, *, dtype: Any = None, device: object = None, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`."""
    ends = {"start": _number(start), "stop": _number(stop)}
    return create(
        "linspace", device, near=None, **ends, num=size(num), endpoint=bool(endpoint), dtype=optional_dtype(dtype)
    )


def eye(n_rows: int, n_cols: int | None = None, /, k: int = 0, *, dtype: Any = None, device: object = None) -> Tensor:
    """A matrix with ones on its k-th diagonal and zeros elsewhere."""
    return create(
        "eye",
        device,
        n_rows=size(n_rows),
        n_cols=None if n_cols is None else size(n_cols),
        k=offset(k),
        dtype=optional_dtype(dtype),
    )


def tril(x: Operand, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above its k-th diagonal."""
    return apply("tril", x, k=offset(k))


def triu(x: Operand, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below its k-th diagonal."""
    return apply("triu", x, k=offset(k))


gradient("tril", lambda g, k: tril(g, k))
gradient("triu", lambda g, k: triu(g, k))
