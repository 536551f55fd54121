"""Shape and dtype helpers for gradient rules. They work as well where a program leaves a size open."""

from typing import Any

from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.ops import create, is_weak
from tensorwire.tensor.tape import Like
from tensorwire_shared import dtypes
from tensorwire_shared.ops.shapes import normal_axes


def expand(g: Tensor, like: Like) -> Tensor:
    if isinstance(like, Tensor) and like.size is None:
        return apply("broadcast_like", g, like)
    return g if g.shape == like.shape else apply("broadcast_to", g, shape=like.shape)


def reshape_as(g: Tensor, like: Like) -> Tensor:
    if isinstance(like, Tensor) and like.size is None:
        return apply("reshape_like", g, like)
    return g if g.shape == like.shape else apply("reshape", g, shape=like.shape)


def filled(name: str, like: Like, dtype: dtypes.DType | None = None) -> Tensor:
    """The op "zeros" or "ones", in the shape of `like` and on its place."""
    dtype = like.dtype if dtype is None else dtype
    if None in like.shape:
        return expand(create(name, like.place, shape=(), dtype=dtype), like)
    return create(name, like.place, shape=like.shape, dtype=dtype)


def unbroadcast(g: Tensor, like: Like) -> Tensor:
    if isinstance(like, Tensor) and like.size is None:
        more = (None,) * (like.ndim - g.ndim)  # an assigned value may have leading axes of size 1
        return apply("sum_like", apply("getitem", g, index=more) if more else g, like)
    extra = g.ndim - like.ndim
    axes = tuple(n for n, size in enumerate(g.shape) if n < extra or (like.shape[n - extra] == 1 and size != 1))
    return reshape_as(apply("sum", g, axis=axes) if axes else g, like)


def restore_axes(g: Tensor, like: Like, axis: tuple[int, ...] | None, keepdims: bool) -> Tensor:
    """A reduction's result, or its gradient, with the reduced axes back at size 1."""
    if keepdims or not g.ndim:
        return g
    axes = normal_axes(axis, like.ndim)
    return apply("getitem", g, index=tuple(None if n in axes else (None, None, None) for n in range(like.ndim)))


def widened(x: Tensor) -> Tensor:
    """A 16-bit float as float32, for a rule whose steps could overflow. The engine rounds the gradient back, once."""
    return x.astype(dtypes.working(x.dtype), copy=False)


def beside_numbers(*operands: Any) -> tuple[Any, ...]:
    """An op's operands as it saw them: a 16-bit float meets a number in float32. A comparison rounds the number."""
    if not any(map(is_weak, operands)):
        return operands
    return tuple(x if is_weak(x) else widened(x) for x in operands)


def conjugate(x: Any) -> Any:
    if isinstance(x, Tensor):
        return apply("conj", x) if dtypes.KIND[x.dtype] == "c" else x
    return x.conjugate()
