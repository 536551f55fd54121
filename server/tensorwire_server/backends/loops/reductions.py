"""Recipes of reductions."""

import math
from typing import Any

from tensorwire_server.backends.base import Space
from tensorwire_server.backends.loops.graph import Expr, where
from tensorwire_server.backends.loops.recipes import Case, Context, kept, recipe, reducing_space, space_of
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType
from tensorwire_shared.ops.shapes import normal_axes


def reduced(name: str, x: Expr) -> Expr:
    if x.kind == "b":
        return reduced(name, x.cast(dtypes.int32)).cast(dtypes.bool_)
    return x.apply("reduce", data=name)


def total(x: Expr) -> Expr:
    return reduced("sum", x)


def mean(k: Context, x: Expr) -> Expr:
    return total(x) / k.divisor()


def moments(k: Context, x: Expr, divisor: Expr) -> tuple[Expr, Expr, Expr]:
    """The mean, the deviations from it, and the sum of their squares over `divisor`.

    A rounded mean can be further off than the elements are apart. The second pass finds by how much, and corrects all.
    """
    rough = mean(k, x)
    residual = x - rough
    error, spread = mean(k, residual), total(residual * residual) / divisor
    excess, is_finite = error * (total(residual) / divisor), spread < math.inf
    variance = spread - where(excess < spread, excess, where(is_finite, spread, 0))
    error = where(is_finite, error, 0)
    return rough + error, residual - error, variance


def _over_axes(case: Case) -> Space | None:
    x, axis = case.inputs[0], case.attrs["axis"]
    axes = normal_axes((axis,) if isinstance(axis, int) else axis, x.ndim)
    return reducing_space(case, x.shape, axes, [kept(x.shape, axes)])


def _accumulating(case: Case) -> Space | None:
    x, out = case.inputs[0], case.out
    if case.name == "prod" and out.kind == "f":  # lanes would overflow where neighbouring factors cancel
        return None
    casts_oddly = out.kind == "b" or (x.kind == "f" and out.kind != "f")
    return None if casts_oddly or (out.dtype in dtypes.HALVES and x.dtype.itemsize == 8) else _over_axes(case)


@recipe("sum", "prod", space=_accumulating)
def _accumulate(k: Context, x: Expr, *, dtype: DType | None, **attrs: Any) -> Expr:
    """An explicit 16-bit dtype rounds the input first, as the standard says."""
    return reduced(k.name, x if k.inputs[0].dtype == k.out.dtype else x.rounded(k.out.dtype))


@recipe("max", "min", space=_over_axes)
def _extreme(k: Context, x: Expr, **attrs: Any) -> Expr:
    return reduced(k.name, x)


@recipe("any", "all", space=_over_axes)
def _truth(k: Context, x: Expr, **attrs: Any) -> Expr:
    return reduced("max" if k.name == "any" else "min", x.cast(dtypes.bool_))


@recipe("count_nonzero", space=_over_axes)
def _count_nonzero(k: Context, x: Expr, **attrs: Any) -> Expr:
    return total(x.cast(dtypes.bool_).cast(_counter(k)))


def _counter(k: Context) -> DType:
    return dtypes.int32 if k.count < 1 << 31 else dtypes.int64


@recipe("mean", space=_over_axes)
def _mean(k: Context, x: Expr, **attrs: Any) -> Expr:
    return mean(k, k.cast(x))


@recipe("var", "std", space=_over_axes)
def _spread(k: Context, x: Expr, *, correction: float, **attrs: Any) -> Expr:
    divisor = k.given(max(k.count - correction, 0.0)) if correction else k.divisor()
    variance = moments(k, k.cast(x), divisor)[2]
    return variance if k.name == "var" else variance.apply("sqrt")


@recipe("vector_norm", space=_over_axes)
def _vector_norm(k: Context, x: Expr, *, ord: float, **attrs: Any) -> Expr:
    x = k.cast(x)
    if ord == 2:
        return total(x * x).apply("sqrt")
    if ord == 0:
        return total(x.cast(dtypes.bool_).cast(_counter(k)))
    if math.isinf(ord):
        return reduced("max" if ord > 0 else "min", abs(x))
    return total(abs(x)) if ord == 1 else total(abs(x).apply("pow", k.given(ord))).apply("pow", k.given(1 / ord))


@recipe("argmax", "argmin", space=_over_axes)
def _extreme_position(k: Context, x: Expr, **attrs: Any) -> Expr:
    wins = x.equals(reduced(k.name.removeprefix("arg"), x)) | x.is_nan()
    position = k.position(k.space.reduced).cast(_counter(k))
    return reduced("min", where(wins, position, dtypes.INTEGER_RANGE[position.dtype].stop - 1))


def _down_to_like(case: Case) -> Space | None:
    x, like = case.inputs
    padded = (1,) * (x.ndim - like.ndim) + like.shape
    axes = [axis for axis, size in enumerate(padded) if size != x.shape[axis]]
    return None if x.kind == "b" else reducing_space(case, x.shape, axes, [like.shape])


@recipe("sum_like", space=_down_to_like)
def _sum_like(k: Context, x: Expr, like: Expr) -> Expr:
    return total(x)


def _vector_product(case: Case) -> Space | None:
    """A 16-bit vector times a matrix, whose time goes to reading the matrix. Widening it first would triple that."""
    if case.out.dtype not in dtypes.HALVES or max(spec.ndim for spec in case.inputs[1:]) > 2:
        return None
    x, y, *bias = case.inputs
    inner, count = x.shape[-1], case.out.size
    if y.size == inner and x.ndim <= 2 and not bias:
        shape, axis, inputs = (count, inner), 1, [(count, inner), (inner,)]
    elif x.size == inner and case.name == "linear":
        shape, axis, inputs = (count, inner), 1, [(inner,), (count, inner), *[(spec.size, 1) for spec in bias]]
    elif x.size == inner:
        shape, axis, inputs = (inner, count), 0, [(inner, 1), (inner, count)]
    else:
        return None
    return space_of(shape, [axis], inputs, [kept(shape, [axis])]) if inner > 1 else None


@recipe("matmul", "linear", space=_vector_product)
def _product(k: Context, x: Expr, y: Expr, bias: Expr | None = None) -> Expr:
    product = total(k.cast(x) * k.cast(y))
    return product if bias is None else product + k.cast(bias)
