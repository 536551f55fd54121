"""Reductions. PyTorch lets a tensor without axes be reduced over axis 0, and mostly takes no axes for all of them."""

import functools
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch.emitting import emit, reshape
from tensorwire.torch.promotion import inexact
from tensorwire.torch.storage import cast, ours, read
from tensorwire.torch.table import translates

Dims = list[int] | int | None


def axes_of(x: Tensor, dim: Dims) -> tuple[int, ...] | None:
    dims = (dim,) if isinstance(dim, int) else tuple(dim or ())
    if not x.ndim and not {*dims} <= {0, -1}:
        raise IndexError(f"Dimension out of range (expected to be in range of [-1, 0], but got {dims[0]})")
    return dims if dims and x.ndim else None


def lifted(x: Tensor) -> Value:
    """With an axis, if it has none."""
    return read(x) if x.ndim else reshape(read(x), [1])


def accumulator(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if inexact(x.dtype) is x.dtype else torch.int64)


def _total(name: str, x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    dtype = accumulator(x, dtype)
    return emit(name, cast(read(x), dtype), axis=axes_of(x, dim), keepdims=keepdim, dtype=ours(dtype))


def _plain(name: str, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Value:
    return emit(name, read(x), axis=axes_of(x, dim), keepdims=keepdim)


def _truth(name: str, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Value:
    value = cast(read(x), torch.bool) if dim == [] else _plain(name, x, dim, keepdim)
    return cast(value, torch.uint8) if x.dtype is torch.uint8 else value


def _position(name: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Value:
    axes = axes_of(x, dim)
    return emit(name, read(x), axis=axes and axes[0], keepdims=keepdim)


def _with_position(name: str, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return _plain(name, x, dim, keepdim), _position(f"arg{name}", x, dim, keepdim)


def _spread(name: str, x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Value:
    if inexact(x.dtype) is not x.dtype:
        raise RuntimeError("std and var only support floating point and complex dtypes")
    correction = 1.0 if correction is None else float(correction)
    return emit(name, read(x), axis=axes_of(x, dim), keepdims=keepdim, correction=correction)


def _with_mean(name: str, x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return _spread(name, x, dim, correction=correction, keepdim=keepdim), _plain("mean", x, dim, keepdim)


def _running(name: str, x: Tensor, dim: int, *, dtype: Any = None) -> Value:
    dtype = accumulator(x, dtype)
    return reshape(emit(name, cast(lifted(x), dtype), axis=dim, dtype=ours(dtype)), x.shape)


for _names, _kernel, _name in (
    ("sum sum.dim_IntList", _total, "sum"),
    ("prod prod.dim_int", _total, "prod"),
    ("max amax", _plain, "max"),
    ("min amin", _plain, "min"),
    ("max.dim", _with_position, "max"),
    ("min.dim", _with_position, "min"),
    ("argmax", _position, "argmax"),
    ("argmin", _position, "argmin"),
    ("all all.dim all.dims", _truth, "all"),
    ("any any.dim any.dims", _truth, "any"),
    ("count_nonzero.dim_IntList", _plain, "count_nonzero"),
    ("var.correction", _spread, "var"),
    ("std.correction", _spread, "std"),
    ("var_mean.correction", _with_mean, "var"),
    ("std_mean.correction", _with_mean, "std"),
    ("cumsum", _running, "cumulative_sum"),
    ("cumprod", _running, "cumulative_prod"),
):
    translates(_names, hot=True)(functools.partial(_kernel, _name))


@translates("mean mean.dim", hot=True)
def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    if inexact(dtype := dtype or x.dtype) is not dtype:
        raise RuntimeError(f"mean(): could not infer output dtype. Input dtype must be floating point, not {dtype}")
    return emit("mean", cast(read(x), dtype), axis=axes_of(x, dim), keepdims=keepdim)


@translates("linalg_vector_norm", hot=True)
def _norm(x: Tensor, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    if inexact(x.dtype) is not x.dtype:
        raise RuntimeError(f"linalg.vector_norm: Expected a floating point or complex tensor as input. Got {x.dtype}")
    return emit("vector_norm", cast(read(x), dtype or x.dtype), axis=axes_of(x, dim), keepdims=keepdim, ord=float(ord))


@translates("norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def _old_norm(x: Tensor, p: Any, dim: Dims, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _norm(x, 2 if p is None else p, dim, keepdim, dtype=dtype)


@translates("aminmax")
def _extremes(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return _plain("min", x, dim, keepdim), _plain("max", x, dim, keepdim)


@translates("equal")
def _equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and bool((x == y).all())


@translates("_assert_async _assert_async.msg")
def _assert(x: Tensor, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    """It fails at the next wait, as an index out of range."""
    emit("take", reshape(read(x), [1]), cast(emit("logical_not", reshape(read(x), [1])), torch.int64))
