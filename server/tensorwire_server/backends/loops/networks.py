"""Recipes of the ops that normalise rows."""

from typing import Any

from tensorwire_server.backends.base import Space
from tensorwire_server.backends.loops.graph import Expr, where
from tensorwire_server.backends.loops.recipes import (
    Case,
    Context,
    Number,
    Recipe,
    kept,
    recipe,
    reducing_space,
    space_of,
)
from tensorwire_server.backends.loops.reductions import mean, moments, reduced, total
from tensorwire_shared import dtypes
from tensorwire_shared.ops.shapes import normal_axes

Operand = Expr | Number
ROW_LOSSES: dict[str, Recipe] = {}  # for the loop that is only a part of its op's kernel


def _along_axis(case: Case) -> Space | None:
    x = case.inputs[0]
    return reducing_space(case, x.shape, [case.attrs["axis"] % x.ndim], [x.shape])


@recipe("softmax", "log_softmax", space=_along_axis)
def _softmax(k: Context, x: Expr, *, axis: int) -> Expr:
    shifted = k.cast(x) - reduced("max", k.cast(x))
    weights = shifted.apply("exp")
    return weights / total(weights) if k.name == "softmax" else shifted - total(weights).apply("log")


def _factor(k: Context, variance: Expr, eps: float) -> Expr:
    return 1 / (variance + k.given(eps)).apply("sqrt")


def _normalised(k: Context, x: Expr, weight: Operand, bias: Operand, eps: float, centred: bool) -> list[Expr]:
    x = k.cast(x)
    centre, deviation, variance = moments(k, x, k.divisor()) if centred else (x.like(0), x, mean(k, x * x))
    return [deviation * _factor(k, variance, eps) * k.cast(weight) + k.cast(bias), centre, variance]


def _over_last_axes(case: Case) -> Space | None:
    x, weight, bias = case.inputs
    return reducing_space(case, x.shape, range(x.ndim - max(1, weight.ndim, bias.ndim), x.ndim), [x.shape])


@recipe("layer_norm", space=_over_last_axes)
def _layer_norm(k: Context, x: Expr, weight: Operand, bias: Operand, *, eps: float) -> Expr:
    return _normalised(k, x, weight, bias, eps, True)[0]


def _with_statistics(case: Case) -> Space | None:
    x = case.inputs[0]
    axes = normal_axes(case.attrs["axis"], x.ndim)
    return reducing_space(case, x.shape, axes, [spec.shape for spec in case.outputs])


@recipe("normalize", space=_with_statistics)
def _normalize(k: Context, x: Expr, weight: Operand, bias: Operand, *, eps: float, centred: bool, axis: Any) -> Any:
    return _normalised(k, x, weight, bias, eps, centred)


@recipe("normalize_gradient", space=_with_statistics)
def _normalize_gradient(
    k: Context, g: Expr, x: Expr, centre: Expr, variance: Expr, *, eps: float, centred: bool, axis: Any
) -> list[Expr]:
    factor = _factor(k, k.cast(variance), eps)
    unit = (k.cast(x) - k.cast(centre)) * factor
    g, count = k.cast(g), k.divisor()
    plain, along = total(g), total(g * unit)
    rest = g - unit * (along / count)
    return [(rest - plain / count if centred else rest) * factor, along, plain]


def _labelled_rows(case: Case) -> Space | None:
    logits = case.inputs[0]
    row = kept(logits.shape, [logits.ndim - 1])
    space = space_of(logits.shape, [logits.ndim - 1], [logits.shape, row], [row])
    return space if space.reduced and logits.shape[-1] < 1 << 31 else None


@recipe("cross_entropy", space=_labelled_rows, table=ROW_LOSSES)
def _row_losses(k: Context, logits: Expr, label: Expr, **attrs: Any) -> Expr:
    """For labels that have been checked, and are negative where the row is ignored."""
    shifted = k.cast(logits) - reduced("max", k.cast(logits))
    is_label = k.position(k.space.reduced).cast(dtypes.int32).equals(label.cast(dtypes.int32))
    return where(label < 0, 0, total(shifted.apply("exp")).apply("log") - total(where(is_label, shifted, 0)))
