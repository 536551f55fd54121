"""Convolution: oneDNN on a CPU and cuDNN on a GPU."""

import math
import platform
from typing import Any

from tensorwire_server.backends.aten.images import as_nchw, in_layout, is_modest
from tensorwire_server.backends.aten.table import Case, Context, Tensor, itemsize, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.limits import MIB
from tensorwire_shared.ops.images import channels_first, per_axis
from tensorwire_shared.specs import Shape

_HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64")
_MOST_COLUMNS = 256 * MIB  # beyond this the reference kernel is better, since it takes a few images at a time
_BLOCK = 16  # oneDNN's layouts hold channels in blocks of this many


def _layout(case: Case) -> str:
    return str(case.attrs["layout"] or case.inputs[0].layout.value)


def _shapes(case: Case) -> tuple[Shape, Shape, Shape]:
    """Those of the convolution's input and result, channels first, and of its weight."""
    y, x, weight = case.inputs if case.name == "convolution_backward" else (case.out, *case.inputs[:2])
    return channels_first(x, _layout(case)), channels_first(y, _layout(case)), weight.shape


def _columns(case: Case) -> int:
    """Where neither library applies, ATen lays out every window of the whole batch."""
    x, y, weight = _shapes(case)
    # ATen's own rule for when oneDNN pays. Of a volume's sizes it counts only the first four.
    pays = x[0] > 1 or math.prod(x[:4]) > 20480 or case.attrs["groups"] > 1 or min((1, *weight[2:])[-2:]) > 3
    if case.on_gpu or (_HAS_ONEDNN and case.out.dtype != dtypes.float64 and pays):
        return 0
    positions = math.prod((x if case.attrs.get("transposed") else y)[2:])
    return int(x[0] * positions * math.prod(weight[1:]) * case.attrs["groups"] * itemsize(case))


def _accepts(case: Case) -> bool:
    # oneDNN cannot take output padding that reaches past a stride, and ATen then lays the windows out.
    rank = case.inputs[0].ndim - 2
    extra, stride = (per_axis(case.attrs.get(name, (0,)), rank) for name in ("output_padding", "stride"))
    fits = all(more < step for more, step in zip(extra, stride))
    return fits and is_modest(case.attrs) and _columns(case) <= _MOST_COLUMNS


def _workspace(case: Case) -> int:
    """Each operand may be made dense, and each operand and result is held again in the library's own layout."""
    x, y, weight = _shapes(case)
    blocked = sum(math.prod(shape) // shape[1] * -(-shape[1] // _BLOCK) * _BLOCK for shape in (x, y, weight))
    passes = 2 if case.name == "convolution_backward" or case.attrs.get("transposed") else 1
    return int((passes * blocked + sum(spec.size for spec in case.inputs)) * itemsize(case) + _columns(case))


def _geometry(k: Context) -> tuple[Any, ...]:
    """ATen's arguments from the stride to the groups."""
    stride, padding, dilation, extra = (
        per_axis(k.attrs.get(name, (0,)), k.inputs[0].ndim - 2)
        for name in ("stride", "padding", "dilation", "output_padding")
    )
    return stride, padding, dilation, k.attrs.get("transposed", False), extra, k.attrs["groups"]


@kernel("convolution", "conv2d", accepts=_accepts, workspace=_workspace)
def _convolution(k: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None, **attrs: Any) -> Tensor:
    layout, bias = _layout(k), None if bias is None else k.cast(bias).contiguous()
    return in_layout(k.torch.convolution(as_nchw(k.cast(x), layout), k.cast(weight), bias, *_geometry(k)), layout)


@kernel("convolution_backward", accepts=_accepts, workspace=_workspace)
def _convolution_backward(
    k: Context, g: Tensor, x: Tensor, weight: Tensor, *, layout: str, gradients: tuple[bool, ...], **attrs: Any
) -> Any:
    g, x = as_nchw(k.cast(g), layout), as_nchw(k.cast(x), layout)
    backward = k.torch.ops.aten.convolution_backward.default
    g_x, g_weight, g_bias = backward(g, x, k.cast(weight), g.shape[1:2], *_geometry(k), gradients)
    found = in_layout(g_x, layout) if gradients[0] else None, g_weight, g_bias
    results = [result for result, is_wanted in zip(found, gradients) if is_wanted]
    return results if len(results) > 1 else results[0]
