"""The norms, each as `normalize` over some axes. That gives a variance, where PyTorch keeps the inverse deviation."""

from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Operand, Value
from tensorwire.torch.emitting import emit, emit_all, reshape
from tensorwire.torch.promotion import working
from tensorwire.torch.storage import THEIRS, cast, read, wrap
from tensorwire.torch.table import translates

Axes = tuple[int, ...]


def _shaped(x: Tensor | None, shape: Any, otherwise: Operand = 1) -> Any:
    return otherwise if x is None else reshape(read(x), shape)


def _normalize(x: Value, weight: Operand, bias: Operand, axes: Axes, eps: float, centred: bool = True) -> list[Value]:
    """The result, the mean, the inverse deviation and the variance."""
    out, mean, variance = emit_all("normalize", x, weight, bias, axis=axes, eps=eps, centred=centred)
    return [cast(out, THEIRS[x.spec.dtype]), mean, emit("pow", emit("add", variance, eps), -0.5), variance]


def _sums(g: Value, x: Value, mean: Value, factor: Value, axes: Axes, centred: bool = True) -> list[Value]:
    """The gradient of `x`, the sums of `g` times the normalised `x`, and those of `g`."""
    return emit_all(
        "normalize_gradient",
        g,
        x,
        mean,
        emit("pow", emit("reciprocal", factor), 2),
        axis=axes,
        eps=0.0,
        centred=centred,
    )


def _gradients(
    g: Value, x: Value, weight: Operand, statistics: tuple[Value, Value], axes: Axes, wanted: Any, centred: bool = True
) -> list[Value | None]:
    """Where the weight varies along the normalised axes. The last two are still to be summed."""
    g, (mean, factor) = cast(g, working(THEIRS[g.spec.dtype])), statistics
    for_x = for_weight = None
    if wanted[0]:
        scaled = emit("multiply", g, weight) if isinstance(weight, Value) else g
        for_x = cast(_sums(scaled, x, mean, factor, axes, centred)[0], THEIRS[x.spec.dtype])
    if wanted[1]:
        for_weight = emit("multiply", g, emit("multiply", emit("subtract", x, mean) if centred else x, factor))
    return [for_x, for_weight, g if wanted[2] else None]


def _summed(g: Value | None, axes: Axes, like: Tensor | None, x: Tensor) -> Value | None:
    return g and cast(emit("sum", g, axis=axes) if axes else g, (x if like is None else like).dtype)


def _last_axes(x: Tensor, shape: list[int], *parameters: Tensor | None) -> Axes:
    if (
        not shape
        or list(x.shape[-len(shape) :]) != shape
        or any(p is not None and list(p.shape) != shape for p in parameters)
    ):
        raise RuntimeError(f"Given normalized_shape={shape}, expected the input and its parameters to end in it")
    return tuple(range(x.ndim - len(shape), x.ndim))


@translates("native_layer_norm", hot=True)
def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> list[Value]:
    axes = _last_axes(x, shape, weight, bias)
    return _normalize(read(x), _shaped(weight, shape), _shaped(bias, shape, 0), axes, eps)[:3]


@translates("native_layer_norm_backward", hot=True)
def _layer_norm_backward(
    g: Tensor, x: Tensor, shape: list[int], mean: Tensor, factor: Tensor, weight: Any, bias: Any, wanted: list[bool]
) -> Any:
    axes = _last_axes(x, shape)
    for_x, *rest = _gradients(read(g), read(x), _shaped(weight, shape), (read(mean), read(factor)), axes, wanted)
    return for_x, *(_summed(each, tuple(range(axes[0])), like, x) for each, like in zip(rest, (weight, bias)))


@translates("_fused_rms_norm", hot=True)
def _rms_norm(x: Tensor, shape: list[int], weight: Any, eps: float | None) -> tuple[Value, Value]:
    eps = torch.finfo(working(x.dtype)).eps if eps is None else eps
    out, _, factor, _ = _normalize(read(x), _shaped(weight, shape), 0, _last_axes(x, shape, weight), eps, centred=False)
    return out, factor


@translates("_fused_rms_norm_backward", hot=True)
def _rms_norm_backward(g: Tensor, x: Tensor, shape: list[int], factor: Tensor, weight: Any, wanted: list[bool]) -> Any:
    axes, statistics = _last_axes(x, shape), (read(torch.zeros_like(factor)), read(factor))
    for_x, for_weight, _ = _gradients(
        read(g), read(x), _shaped(weight, shape), statistics, axes, [*wanted, False], False
    )
    return for_x, _summed(for_weight, tuple(range(axes[0])), weight, x)


@translates("native_group_norm", hot=True)
def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, size: int, groups: int, eps: float
) -> Any:
    column = groups, channels // groups, 1
    split = _shaped(x, (batch, *column[:2], size))
    out, mean, factor, _ = _normalize(split, _shaped(weight, column), _shaped(bias, column, 0), (2, 3), eps)
    return reshape(out, x.shape), reshape(mean, (batch, groups)), reshape(factor, (batch, groups))


@translates("native_group_norm_backward", hot=True)
def _group_norm_backward(g: Tensor, x: Tensor, mean: Tensor, factor: Tensor, weight: Any, *sizes: Any) -> Any:
    batch, channels, size, groups, wanted = sizes
    split = batch, groups, channels // groups, size
    statistics = _shaped(mean, (batch, groups, 1, 1)), _shaped(factor, (batch, groups, 1, 1))
    column = _shaped(weight, (*split[1:3], 1))
    for_x, *rest = _gradients(_shaped(g, split), _shaped(x, split), column, statistics, (2, 3), wanted)
    totals = (_summed(each, (0, 3), weight, x) for each in rest)
    return for_x and reshape(for_x, x.shape), *(total and reshape(total, [channels]) for total in totals)


def _per_channel(x: Tensor) -> tuple[Axes, Axes]:
    """The other axes, and the shape of a channel's numbers."""
    return (0, *range(2, x.ndim)), (1, x.shape[1], *[1] * (x.ndim - 2))


def _running_factor(variance: Tensor, column: Axes, eps: float) -> Value:
    return emit("pow", emit("add", cast(_shaped(variance, column), working(variance.dtype)), eps), -0.5)


@translates("native_batch_norm _native_batch_norm_legit", hot=True)
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float, eps: float
) -> Any:
    (axes, column), wide = _per_channel(x), working(x.dtype)
    if not training:
        factor = emit("multiply", _running_factor(running_var, column, eps), _shaped(weight, column))
        out = emit("multiply", emit("subtract", cast(read(x), wide), _shaped(running_mean, column)), factor)
        out = cast(emit("add", out, _shaped(bias, column, 0)), x.dtype)
        return out, x.new_empty(0, dtype=wide), x.new_empty(0, dtype=wide)
    out, *statistics = _normalize(read(x), _shaped(weight, column), _shaped(bias, column, 0), axes, eps)
    mean, factor, variance = (reshape(each, column[1:2]) for each in statistics)
    if running_mean is not None:
        running_mean.lerp_(wrap(cast(mean, running_mean.dtype)), momentum)
    if running_var is not None:
        count = x.numel() // column[1]
        unbiased = emit("multiply", variance, count / (count - 1) if count > 1 else torch.nan)
        running_var.lerp_(wrap(cast(unbiased, running_var.dtype)), momentum)
    return out, mean, factor


translates("_native_batch_norm_legit.no_stats")(
    lambda x, weight, bias, *rest: _batch_norm(x, weight, bias, None, None, *rest)
)


@translates("native_batch_norm_backward", hot=True)
def _batch_norm_backward(g: Tensor, x: Tensor, weight: Any, *saved: Any) -> Any:
    running_mean, running_var, mean, factor, training, eps, wanted = saved
    (axes, column), wide = _per_channel(x), cast(read(g), working(g.dtype))
    if training:
        for_x, along, plain = _sums(wide, read(x), _shaped(mean, column), _shaped(factor, column), axes)
    else:
        for_x = emit("multiply", wide, _running_factor(running_var, column, eps))
        centred = emit("subtract", read(x), _shaped(running_mean, column))
        along, plain = emit("sum", emit("multiply", for_x, centred), axis=axes), emit("sum", wide, axis=axes)
    for_x = cast(emit("multiply", for_x, _shaped(weight, column)), x.dtype)
    totals = (cast(reshape(total, column[1:2]), (x if weight is None else weight).dtype) for total in (along, plain))
    return [each if is_wanted else None for each, is_wanted in zip((for_x, *totals), wanted)]


@translates("_weight_norm_interface_backward")
def _weight_norm_backward(g: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> Any:
    unit = direction / norms
    along = (g * unit).sum_to_size(length.shape)
    return (length / norms * (g - unit * along)).to(direction.dtype), along.to(length.dtype)
