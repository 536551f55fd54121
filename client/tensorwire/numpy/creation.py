"""Making arrays from data, from a shape, and over a range.

`subok` and `like` are about subclasses and other libraries' arrays. There are none here, so either way they are met.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire.functions import arithmetic, creation, logic, manipulation
from tensorwire.functions.arguments import size, sizes
from tensorwire.functions.transcendental import log10
from tensorwire.numpy.conventions import (
    ArrayLike,
    as_array,
    as_arrays,
    as_operands,
    is_fortran,
    lined_up,
    or_text,
    public,
    stored,
    unless,
)
from tensorwire.numpy.data_types import result_type
from tensorwire.tensor.base import NUMPY_ARRAY, Tensor, is_scalar
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.reshapes import reshapes_as_view
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, brief


def _made(x: Tensor, order: Any = None) -> Tensor:
    """Even if it is 0-d, it is an array."""
    x = stored(x, order)
    x._manner = NUMPY_ARRAY
    return x


@or_text(1)
def array(
    object: ArrayLike,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
    device: Any = None,
) -> Tensor:
    """An array of the data, by default a copy. Data on the client is always one."""
    if copy is False and not isinstance(object, Tensor):
        raise InvalidArgumentError("data from the client is always copied to the server, and copy=False")
    if isinstance(object, Tensor) and not is_scalar(object):
        x = creation.asarray(object, dtype, device=device, copy=copy)
    elif isinstance(object, Tensor | list | tuple):
        x = creation.asarray(as_array(object, dtype), device=device, copy=isinstance(object, Tensor) or None)
    else:
        x = to_tensor(object, dtype=dtype, device=device)
    if is_fortran(order):
        x = x if _is_dense(x.T) else x.T.copy().T
    elif order in ("C", "c") and not _is_dense(x):
        x = x.copy()
    x = x[(*[None] * (ndmin - x.ndim), ...)] if x.ndim < ndmin else x
    return x if x is object else _made(x)


def _is_dense(x: Tensor) -> bool:
    return reshapes_as_view(x, (-1,), contiguous=True)


@or_text(1)
def asarray(
    a: ArrayLike,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Tensor:
    """An array of the data. One that is on the server already is not copied."""
    return array(a, dtype, copy=copy, order=order, device=device)


asanyarray = asarray


def ascontiguousarray(a: ArrayLike, dtype: Any = None, *, like: Any = None) -> Tensor:
    """The array, or a copy if it is a view with gaps or in another order."""
    return array(a, dtype, copy=None, order="C", ndmin=1)


def asfortranarray(a: ArrayLike, dtype: Any = None, *, like: Any = None) -> Tensor:
    """The array, or a copy if its transpose is not contiguous."""
    return array(a, dtype, copy=None, order="F", ndmin=1)


def asarray_chkfinite(a: ArrayLike, dtype: Any = None, order: Any = None) -> Tensor:
    """As `asarray`, but it waits, and raises for an infinity or a NaN."""
    x = asarray(a, dtype, order)
    return unless(~logic.isfinite(x), x, "array must not contain infs or NaNs")


def copy(a: ArrayLike, order: Any = "K", subok: bool = False) -> Tensor:
    """A copy."""
    return array(a, order=order)


@public
def astype(x: ArrayLike, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """The array in another dtype."""
    return creation.asarray(as_array(x), dtypes.as_dtype(dtype), device=device, copy=copy or None)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """An array of anything that exports DLPack to the host."""
    found = creation.from_dlpack(x, device=device, copy=copy)
    return found if found is x else _made(found)


def zeros(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Tensor:
    """An array of zeros."""
    return _made(creation.zeros(shape, dtype, device=device), order)


def ones(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Tensor:
    """An array of ones."""
    return _made(creation.ones(shape, dtype, device=device), order)


def empty(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Tensor:
    """An array to fill. It starts as zeros."""
    return zeros(shape, dtype, order, device=device)


def full(
    shape: Any, fill_value: ArrayLike, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Tensor:
    """An array filled with a value, or with data that broadcasts to the shape."""
    return _made(creation.full(shape, fill_value, dtype, device=device), order)


def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    """An array filled with a value, by default with the shape and dtype of `a`."""
    return _made(creation.full_like(as_array(a), fill_value, dtype, device=device, shape=shape), order)


def zeros_like(
    a: ArrayLike, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Any = None
) -> Tensor:
    """Zeros, by default with the shape and dtype of `a`."""
    return full_like(a, 0, dtype, order, subok, shape, device=device)


def ones_like(
    a: ArrayLike, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Any = None
) -> Tensor:
    """Ones, by default with the shape and dtype of `a`."""
    return full_like(a, 1, dtype, order, subok, shape, device=device)


def empty_like(
    prototype: ArrayLike,
    /,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    """An array to fill, by default with the shape and dtype of `prototype`. It starts as zeros."""
    return full_like(prototype, 0, dtype, order, subok, shape, device=device)


def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None, like: Any = None
) -> Tensor:
    """Values from `start` up to but without `stop`, `step` apart. One argument is the stop."""
    start = 0 if start is None and stop is not None else start
    return _made(creation.arange(start, stop, 1 if step is None else step, dtype=dtype, device=device))


@public
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced values. The ends may be arrays."""
    if size(num) < 0:
        raise InvalidArgumentError(f"the number of samples, {num}, must be non-negative")
    gaps = num - 1 if endpoint else num
    if all(isinstance(end, int | float | complex) for end in (start, stop)):
        values = creation.linspace(start, stop, num, endpoint=endpoint, device=device)
        step = np.divide(stop - start, gaps) if retstep and gaps > 0 else np.nan
    else:
        ends = as_operands(start, stop)
        first, last = (x.astype(result_type(*ends, 1.0), copy=False) for x in as_arrays(*ends))
        step = (last - first) / gaps if gaps > 0 else np.nan
        counts = creation.arange(num, dtype=first.dtype, device=first.place)[
            (..., *[None] * max(first.ndim, last.ndim))
        ]
        values = first + counts * (step if gaps > 0 else last - first)
        values = logic.where(counts == gaps, last, values) if endpoint and gaps > 0 else values
    if dtype is not None and dtypes.KIND[dtypes.as_dtype(dtype)] in "iu":
        values = arithmetic.floor(values)
    values = creation.asarray(manipulation.moveaxis(values, 0, axis) if axis else values, dtype, device=device)
    return (values, step) if retstep else values


@public
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    """`base` to the power of evenly spaced values."""
    if not isinstance(base, int | float):
        start, stop, base = manipulation.broadcast_arrays(*as_arrays(start, stop, base))
    values = base ** linspace(start, stop, num, endpoint)
    return creation.asarray(manipulation.moveaxis(values, 0, axis) if axis else values, dtype)


@public
def geomspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Tensor:
    """Values with a constant ratio. It waits, to refuse an end that is zero."""
    first, last = as_arrays(start, stop)
    wide = result_type(first, last, dtypes.float64, dtypes.float64 if dtype is None else dtype)
    first, last = first.astype(wide), last.astype(wide)
    first = unless((first == 0) | (last == 0), first, "a geometric sequence cannot include zero")
    direction = arithmetic.sign(first)
    values = direction * logspace(log10(first / direction), log10(last / direction), num, endpoint)
    values[:1] = first
    if endpoint and num > 1:
        values[-1] = last
    return creation.asarray(manipulation.moveaxis(values, 0, axis) if axis else values, dtype)


@public
def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids of vectors. With "xy" the first two axes are swapped, with "ij" they are not."""
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f"indexing must be 'xy' or 'ij', not {brief(indexing)}")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = tuple(lined_up(x, axis, len(xi)) for x, axis in zip(as_arrays(*xi), axes))
    grids = grids if sparse else manipulation.broadcast_arrays(*grids)
    return tuple(x.copy() for x in grids) if copy else grids


@public
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    """For each axis of a grid, every element's position along it."""
    grids = meshgrid(
        *(arange(n).astype(dtype, copy=False) for n in sizes(dimensions)), copy=False, sparse=sparse, indexing="ij"
    )
    return grids if sparse else manipulation.stack(grids) if grids else zeros(0, dtype)


def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    """Call a function once, on the `indices` of a shape."""
    return function(*indices(shape, dtype), **kwargs)
