"""Kernels that normalise."""

import math
from typing import Any

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.reductions import deviations
from tensorwire_server.backends.reference.table import Context, cast_bytes, kernel
from tensorwire_shared.ops.reductions import Axes
from tensorwire_shared.ops.shapes import normal_axes


def _total(x: Array, axis: Axes) -> Array:
    return x.sum(axis=axis, keepdims=True) if normal_axes(axis, x.ndim) else x


def _count(x: Array, axis: Axes) -> float:
    return float(math.prod(x.shape[n] for n in normal_axes(axis, x.ndim)))


@kernel("normalize", workspace=2, extra=cast_bytes)
def _normalize(k: Context, x: Array, weight: Any, bias: Any, *, axis: Axes, eps: float, centred: bool) -> Any:
    x, count = k.cast(x), _count(x, axis)
    mean, deviation = deviations(k, x, axis) if centred else (None, x)
    variance = _total(deviation * deviation, axis) / count
    result = deviation / k.xp.sqrt(variance + eps) * weight + bias
    return result, k.xp.zeros_like(variance) if mean is None else mean, variance


@kernel("layer_norm", workspace=2, extra=cast_bytes)
def _layer_norm(k: Context, x: Array, weight: Any, bias: Any, *, eps: float) -> Array:
    axes = tuple(range(x.ndim - max(1, k.inputs[1].ndim, k.inputs[2].ndim), x.ndim))
    return _normalize(k, x, weight, bias, axis=axes, eps=eps, centred=True)[0]


@kernel("normalize_gradient", workspace=3, extra=cast_bytes)
def _gradient(
    k: Context, g: Array, x: Array, mean: Array, variance: Array, *, axis: Axes, eps: float, centred: bool
) -> Any:
    g, factor, count = k.cast(g), 1 / k.xp.sqrt(k.cast(variance) + eps), _count(x, axis)
    unit = (k.cast(x) - mean) * factor
    along, plain = _total(g * unit, axis), _total(g, axis)
    rest = g - unit * (along / count)
    return (rest - plain / count if centred else rest) * factor, along, plain
