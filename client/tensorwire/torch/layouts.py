"""The strides that PyTorch gives an op's result. They decide what `view` accepts, and whether `contiguous` copies."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._prims_common import compute_elementwise_output_strides, suggest_memory_format

from tensorwire.torch.strides import Shape

Order: TypeAlias = Shape | None  # axes, the outermost in memory first. None is C order.
Rule: TypeAlias = Callable[[Sequence[int], Sequence[Any]], Order]  # from a result's shape and the op's arguments
_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def order_in_memory(strides: Sequence[Any]) -> Shape:
    """A stride that varies counts as it was traced, and one from data as large."""
    hints = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in strides]
    return tuple(sorted(range(len(hints)), key=lambda axis: -math.inf if hints[axis] is None else -hints[axis]))


def like_operands(shape: Sequence[int], args: Sequence[Any]) -> Order:
    for x in args:
        if isinstance(x, Tensor) and not x.is_contiguous():
            return _shared_order(shape, *[(x.shape, x.stride()) for x in args if isinstance(x, Tensor)])
    return None


@functools.lru_cache(4096)
def _shared_order(shape: Shape, *operands: tuple[Shape, Shape]) -> Order:
    try:
        spread = [torch.empty_strided(*each, device="meta").expand(shape) for each in operands]
    except RuntimeError:  # the result is not of each element, as a loss that is reduced
        return None
    return order_in_memory(compute_elementwise_output_strides(*spread))


def like_first(shape: Sequence[int], args: Sequence[Any]) -> Order:
    """Only its number of axes need be the result's."""
    return like_operands(args[0].shape, args[:1]) if args[0].ndim == len(shape) else None


def _has_channels_last(x: Tensor) -> bool:
    return x.ndim in _CHANNELS_LAST and x.stride(1) <= x.stride(-1) and _looks_channels_last(x.shape, x.stride())


@functools.lru_cache(1024)
def _looks_channels_last(shape: Shape, strides: Shape) -> bool:
    return suggest_memory_format(torch.empty_strided(shape, strides, device="meta")) is not torch.contiguous_format


def like_image(shape: Sequence[int], args: Sequence[Any]) -> Order:
    return _CHANNELS_LAST.get(len(shape)) if _has_channels_last(args[0]) else None


def like_either_image(shape: Sequence[int], args: Sequence[Any]) -> Order:
    return like_image(shape, args) or like_image(shape, args[1:])


def like_every_image(shape: Sequence[int], args: Sequence[Any]) -> Order:
    return _CHANNELS_LAST.get(len(shape)) if all(map(_has_channels_last, args[0])) else None


_NAMED: dict[Rule, str] = {
    like_operands: "complex floor_divide",
    lambda shape, args: like_operands(shape, args[::-1]): "rsub",
    like_first: "flip index_put native_dropout sort",
    like_image: """
        native_batch_norm _native_batch_norm_legit native_group_norm
        max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d adaptive_max_pool2d _adaptive_avg_pool2d
        max_unpool2d channel_shuffle constant_pad_nd
        reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
        upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bilinear2d
        _upsample_bilinear2d_aa upsample_bicubic2d _upsample_bicubic2d_aa upsample_trilinear3d
    """,
    like_either_image: "convolution _convolution",
    like_every_image: "cat",
    lambda shape, args: None: "log_sigmoid_forward masked_fill normal pow.Scalar",
}
_RULES = {name: rule for rule, names in _NAMED.items() for name in names.split()}


def rule_for(op: Any) -> Rule | None:
    """None if its results stay as its kernel makes them."""
    if op._schema.is_mutable or op.is_view:
        return None
    named = _RULES.get(op.__name__) or _RULES.get(op.overloadpacket.__name__)
    return named or (like_operands if torch.Tag.pointwise in op.tags else None)
