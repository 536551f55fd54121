"""Normalisation layers. All but `layer_norm` take PyTorch's arguments."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwire.autograd.shaping import filled
from tensorwire.functions import arguments, statistical
from tensorwire.functions.arguments import Integers, Operand, integer, tensor
from tensorwire.functions.creation import asarray, ones_like
from tensorwire.functions.data_types import finfo
from tensorwire.functions.statistical import count, var, widened
from tensorwire.functions.transcendental import sqrt
from tensorwire.nn.naming import stands_for
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.rules import joint_gradient
from tensorwire.tensor.scope import no_grad
from tensorwire.tensor.tape import Like
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief
from tensorwire_shared.ops.shapes import agree, check_kind, check_rank, normal_axes, shapes_agree, stated
from tensorwire_shared.places import Layout

Axes = tuple[int, ...]


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, axis: Axes, eps: float, centred: bool = True
) -> list[Tensor]:
    operands = [x, 1 if weight is None else weight, 0 if bias is None else bias]
    return dispatch("normalize", operands, {"axis": axis, "eps": float(eps), "centred": centred})


def _gradients(
    g: Tensor, x: Tensor, weight: Any, bias: Any, statistics: Sequence[Tensor], wanted: Sequence[bool], **attrs: Any
) -> list[Any]:
    """For the input, the weight and the bias."""
    g, (mean, variance), axes = widened(g), statistics, normal_axes(attrs["axis"], x.ndim)
    shapes = [getattr(each, "shape", ()) for each in (weight, bias)]
    if all(size == 1 for shape in shapes for n, size in enumerate(shape, x.ndim - len(shape)) if n in axes):
        # As in a batch norm, each weight scales a whole row, so the sums for the input are their gradients too.
        scaled, along, plain = dispatch("normalize_gradient", [g, x, mean, variance], attrs)
        return [scaled * weight if wanted[0] else None, along, plain]
    for_x = dispatch("normalize_gradient", [g * weight, x, mean, variance], attrs)[0] if wanted[0] else None
    for_weight = g * (x - mean) * (1 / sqrt(variance + attrs["eps"])) if wanted[1] else None
    return [for_x, for_weight, g]


def _normalize_gradient(
    gs: Sequence[Tensor | None],
    x: Tensor,
    y: Any,
    likes: Sequence[Like],
    outs: Sequence[Tensor],
    wanted: Sequence[bool],
    attrs: dict[str, Any],
) -> list[Any]:
    (g, for_mean, for_variance), (_, mean, variance) = gs, outs
    found: list[Tensor | None] = [None, None, None]
    if g is not None:
        found = _gradients(g, x, y, likes[2], (mean, variance), wanted, **attrs)
    terms = [] if for_variance is None else [2 * for_variance * (x - mean)]
    if for_mean is not None and attrs["centred"]:
        terms.append(for_mean * filled("ones", likes[0]))
    for term in terms:
        share = term / count(x, attrs["axis"])
        found[0] = share if found[0] is None else found[0] + share
    return found


def _second_gradient(
    gs: Sequence[Any], xs: Sequence[Tensor], outs: Sequence[Tensor], attrs: dict[str, Any]
) -> list[Any]:
    (g, x, mean, variance), axis = map(widened, xs), attrs["axis"]
    h, for_along, for_plain = (0 if each is None else widened(each) for each in gs)
    factor, size = 1 / sqrt(variance + attrs["eps"]), count(x, axis)
    unit, scaled = (x - mean) * factor, h * factor * ones_like(g)
    for_along = for_along - statistical.sum(scaled * unit, axis, keepdims=True) / size
    if attrs["centred"]:
        for_plain = for_plain - statistical.sum(scaled, axis, keepdims=True) / size
    for_unit = for_along * g - scaled * outs[1] / size
    for_variance = -0.5 * factor * factor * (h * outs[0] + for_unit * unit)
    return [scaled + for_along * unit + for_plain, for_unit * factor, -for_unit * factor, for_variance]


joint_gradient("normalize", _normalize_gradient)
joint_gradient("normalize_gradient", _second_gradient)


def layer_norm(x: Operand, weight: Operand = None, bias: Operand = None, eps: float = 1e-5) -> Tensor:
    """Bring the last axes (as many as the weight has, or one) to mean 0 and variance 1, then scale and shift."""
    return apply("layer_norm", x, 1 if weight is None else weight, 0 if bias is None else bias, eps=float(eps))


def _layer_norm_gradient(g: Tensor, x: Tensor, y: Any, likes: Sequence[Any], wanted: Sequence[bool], eps: float) -> Any:
    axes, x = tuple(range(-max(1, *(getattr(like, "ndim", 0) for like in likes[1:])), 0)), widened(x)
    statistics = statistical.mean(x, axes, keepdims=True), var(x, axes, keepdims=True)
    return _gradients(g, x, y, likes[2], statistics, wanted, axis=axes, eps=eps, centred=True)


joint_gradient("layer_norm", _layer_norm_gradient)


@stands_for("normalize")
def rms_norm(input: Operand, normalized_shape: Integers, weight: Operand = None, eps: float | None = None) -> Tensor:
    """Divide by the root mean square over the last axes, which have `normalized_shape`, and then scale.

    `eps` defaults to the machine epsilon of the dtype that it is computed in.
    """
    x, shape = tensor(input), arguments.sizes(normalized_shape)
    check_kind(x._value.spec, "f", "rms_norm: the input")
    if not shape or not shapes_agree(x.shape[-len(shape) :], shape):
        raise InvalidArgumentError(f"rms_norm: the shape {x.shape} does not end in the normalized_shape {shape}")
    weight = _shaped("rms_norm", "weight", weight, shape, shape, x)
    eps = float(finfo(dtypes.working(x.dtype)).eps) if eps is None else eps
    return _like_input(_normalize(x, weight, None, tuple(range(-len(shape), 0)), eps, centred=False)[0], x)


def _shaped(name: str, what: str, given: Operand, shape: Axes, target: Axes, near: Tensor) -> Tensor | None:
    if given is None:
        return None
    found = to_tensor(given, near=near)
    if not shapes_agree(found.shape, shape):
        raise InvalidArgumentError(f"{name}: the {what} must have the shape {shape}, not {found.shape}")
    return found if shape == target else apply("reshape", found, shape=target)


def _like_input(result: Tensor, x: Tensor) -> Tensor:
    """As in PyTorch, float32 parameters leave 16-bit activations as they are."""
    return result.astype(x.dtype, copy=False)


def _channel_axis(name: str, x: Tensor) -> int:
    check_kind(x._value.spec, "f", f"{name}: the input")
    check_rank(x._value.spec, 2, what=f"{name}: the input")
    return 3 if x.ndim == 4 and x.layout is Layout.NHWC else 1


@stands_for("normalize")
def batch_norm(
    input: Operand,
    running_mean: Operand,
    running_var: Operand,
    weight: Operand = None,
    bias: Operand = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel, then scale and shift it. The channels are on axis 1, or last in an NHWC tensor.

    While `training` it uses the batch's statistics, and moves the running ones in place towards them. Otherwise it uses
    the running ones.
    """
    x, running = tensor(input), (running_mean, running_var)
    axis = _channel_axis("batch_norm", x)
    shape = stated(x.shape[axis : axis + 1], "batch_norm")
    given = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    column = shape + (1,) * (x.ndim - axis - 1)
    mean, variance, weight, bias = (_shaped("batch_norm", *each, shape, column, x) for each in given.items())
    if (mean is None) != (variance is None) or (mean is None and not training):
        raise InvalidArgumentError("batch_norm: give both running_mean and running_var, or while training neither")
    if not eps >= 0:
        raise InvalidArgumentError(f"batch_norm: eps cannot be negative or NaN: {eps}")
    if not training:
        assert variance is not None
        factor = (1 if weight is None else widened(weight)) / sqrt(widened(variance) + eps)
        result = (widened(x) - mean) * factor
        return _like_input(result if bias is None else result + bias, x)
    if mean is not None and not all(isinstance(each, Tensor) and dtypes.KIND[each.dtype] == "f" for each in running):
        raise InvalidTypeError("batch_norm: training updates the running statistics, so they must be floating tensors")
    if mean is not None and not isinstance(momentum, numbers.Real | Tensor | np.ndarray):
        raise InvalidTypeError(
            f"batch_norm: momentum must be a number, not {brief(momentum)}; "
            "for the plain average of the batches, pass 1 / n with the n-th"
        )
    axes = tuple(n for n in range(x.ndim) if n != axis)
    size = count(x, axes)
    if isinstance(size, int) and size == 1:
        raise InvalidArgumentError(f"batch_norm: training needs more than one value for each channel, not {x.shape}")
    result, batch_mean, batch_variance = _normalize(x, weight, bias, axes, eps)
    if mean is not None and x.size != 0:
        with no_grad():
            unbiased = batch_variance * (size / (size - 1))
            for old, new in zip(running, (batch_mean, unbiased)):
                old += momentum * (apply("reshape", new, shape=shape) - old)
    return _like_input(result, x)


@stands_for("normalize")
def group_norm(
    input: Operand, num_groups: int, weight: Operand = None, bias: Operand = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each sample's groups of neighbouring channels, then scale and shift each channel."""
    x, groups = tensor(input), integer(num_groups)
    axis, sizes = _channel_axis("group_norm", x), stated(x.shape[1:], "group_norm")
    channels, batch = sizes[axis - 1], -1 if x.shape[0] is None else x.shape[0]
    if groups < 1 or not agree(channels % groups, 0):
        raise InvalidArgumentError(f"group_norm: {channels} channels cannot be cut into {groups} equal groups")
    split, before, after = (groups, channels // groups), math.prod(sizes[: axis - 1]), math.prod(sizes[axis:])
    given = {"weight": weight, "bias": bias}
    weight, bias = (_shaped("group_norm", *each, (channels,), (*split, 1), x) for each in given.items())
    result = _normalize(apply("reshape", x, shape=(batch, before, *split, after)), weight, bias, (1, 3, 4), eps)[0]
    return asarray(apply("reshape", _like_input(result, x), shape=(batch, *sizes)), layout=x.layout)
