"""Pooling and resizing. A size is one integer, or one for each spatial axis."""

import numbers
from collections.abc import Sequence
from typing import Any

from tensorwire.autograd.shaping import filled, reshape_as
from tensorwire.functions.arguments import Integers, Operand, integers, sizes, tensor
from tensorwire.functions.indexing import take
from tensorwire.functions.manipulation import permute_dims, reshape
from tensorwire.functions.statistical import cumulative_sum
from tensorwire.nn.naming import stands_for
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.rules import gradient
from tensorwire.tensor.tape import Like, is_recorded
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief
from tensorwire_shared.ops.images import Sizes
from tensorwire_shared.ops.interpolation import KEEP
from tensorwire_shared.ops.shapes import stated
from tensorwire_shared.places import Layout

# PyTorch's names, each with the op's mode and the number of spatial axes that it implies.
_MODES = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest-exact", None),
    "area": ("area", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}


def layout_of(x: Tensor, layout: Layout | str | None = None) -> str:
    return (x.layout if layout is None else Layout(layout)).value


def tensors(*operands: Operand) -> list[Tensor]:
    """Host data joins the session and the place of the first tensor."""
    near = next((x for x in operands if isinstance(x, Tensor)), None)
    return [x if isinstance(x, Tensor) else to_tensor(x, near=near) for x in operands]


def batched(name: str, x: Tensor, rank: int) -> Tensor:
    """`x` with a batch axis before its channels and its `rank` spatial axes."""
    if x.ndim not in (rank + 1, rank + 2):
        raise InvalidArgumentError(
            f"{name}: the input must have {rank + 1} or {rank + 2} axes, not the shape {x.shape}"
        )
    if x.layout is Layout.NHWC and (rank, x.ndim) != (2, 4):
        raise InvalidArgumentError(f"{name}: only a batch of images can be NHWC; put the channels first")
    return x if x.ndim == rank + 2 else x[None]


def _pool_attributes(
    x: Tensor, kernel_size: Integers, stride: Integers | None, padding: Integers, layout: Layout | str | None
) -> dict[str, Any]:
    window = sizes(kernel_size)
    steps = window if stride is None else sizes(stride)
    return {"kernel_size": window, "stride": steps, "padding": sizes(padding), "layout": layout_of(x, layout)}


def max_pool2d(
    x: Operand,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    layout: Layout | str | None = None,
) -> Tensor:
    """The largest element of each window. The stride defaults to the window. In a tie the first gets the gradient."""
    x = tensor(x)
    attrs = _pool_attributes(x, kernel_size, stride, padding, layout)
    if is_recorded(x):
        return dispatch("max_pool2d", [x], {**attrs, "return_indices": True})[0]
    return apply("max_pool2d", x, **attrs)


def _max_pool_gradient(
    g: Tensor, x: Tensor, outs: Sequence[Tensor], kernel_size: Sizes, stride: Sizes, padding: Sizes, layout: str | None
) -> Tensor:
    attrs = _pool_attributes(x, kernel_size, stride, padding, layout)
    _, indices = outs if len(outs) == 2 else dispatch("max_pool2d", [x.detach()], {**attrs, "return_indices": True})
    return apply("max_pool2d_backward", g, x.detach(), indices, **attrs)


def _at_indices(g: Tensor, z: Tensor, layout: str) -> Tensor:
    """The elements of the images `g` at the indices `z`. It names no size, since a program may leave any open."""
    if layout == "NHWC":
        g, z = (permute_dims(x, (0, 3, 1, 2)) for x in (g, z))
        return permute_dims(_at_indices(g, z, "NCHW"), (0, 2, 3, 1))
    flat = reshape(g, -1)
    starts = reshape_as(cumulative_sum(filled("ones", flat, dtypes.int64)) - 1, g)[:, :, :1, :1]
    return take(flat, starts + z)


gradient("max_pool2d", _max_pool_gradient)
gradient("max_pool2d_backward", _at_indices)


def avg_pool2d(
    x: Operand,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    layout: Layout | str | None = None,
) -> Tensor:
    """The mean of each window, with padding counted as zeros. The stride defaults to the window."""
    x = tensor(x)
    return apply("avg_pool2d", x, **_pool_attributes(x, kernel_size, stride, padding, layout))


def _avg_pool_gradient(g: Tensor, x: Tensor, attrs: dict[str, Any]) -> Tensor:
    return apply("avg_pool2d_backward", g, x.detach(), **_pool_attributes(x, **attrs))


gradient("avg_pool2d", _avg_pool_gradient)
gradient("avg_pool2d_backward", lambda g, attrs: apply("avg_pool2d", g, **attrs))


def _new_sizes(name: str, size: Integers | Sequence[int | None], rank: int) -> Sizes:
    """None keeps a size as it is."""
    if isinstance(size, list | tuple):
        given = tuple(size)
    elif getattr(size, "ndim", 0):
        given = integers(size)
    else:
        given = sizes(size) * rank
    if any(n is not None and sizes(n)[0] < 0 for n in given):
        raise InvalidArgumentError(f"{name}: a size cannot be negative: {size}")
    return tuple(KEEP if n is None else sizes(n)[0] for n in given)


@stands_for("interpolate")
def adaptive_avg_pool2d(input: Operand, output_size: Integers | Sequence[int | None]) -> Tensor:
    """The means of as many windows as `output_size` says, spread evenly. None keeps a size, as in PyTorch."""
    x, size = tensor(input), _new_sizes("adaptive_avg_pool2d", output_size, 2)
    out = apply("interpolate", batched("adaptive_avg_pool2d", x, 2), size=size, mode="area", layout=layout_of(x))
    return out if x.ndim == out.ndim else out[0]


def interpolate(
    input: Operand,
    size: Integers | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the one to three axes after the batch and the channels, with arguments as in PyTorch.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" or "trilinear".
    """
    x = tensor(input)
    if mode not in _MODES:
        raise InvalidArgumentError(f"interpolate: the mode must be one of {', '.join(_MODES)}, not {brief(mode)}")
    method, rank = _MODES[mode]
    attrs: dict[str, Any] = {}
    if rank is None and align_corners is not None:
        raise InvalidArgumentError(f"interpolate: the mode {mode} has no align_corners")
    if rank not in (None, x.ndim - 2):
        raise InvalidArgumentError(f"interpolate: the mode {mode} does not suit the shape {x.shape}")
    if size is not None:
        attrs["size"] = _new_sizes("interpolate", size, x.ndim - 2)
    if scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * (x.ndim - 2)
        if not all(isinstance(factor, numbers.Real) for factor in factors):
            raise InvalidTypeError(f"interpolate: scale_factor must be plain numbers, not {brief(scale_factor)}")
        attrs["scale_factor"] = tuple(map(float, factors))  # type: ignore[arg-type]
    flags = {"align_corners": align_corners, "recompute_scale_factor": recompute_scale_factor, "antialias": antialias}
    attrs |= {name: True for name, is_set in flags.items() if is_set}
    return apply("interpolate", x, mode=method, layout=layout_of(x), **attrs)


gradient("interpolate", lambda g, x, attrs: apply("interpolate_backward", g, x.detach(), **attrs))
gradient("interpolate_backward", lambda g, attrs: apply("interpolate", g, **attrs))


def _window(attrs: dict[str, Any]) -> dict[str, Any]:
    return {name: attrs[name] for name in ("kernel_size", "stride", "padding", "dilation")}


def _unfold_gradient(g: Tensor, x_like: Like, attrs: dict[str, Any]) -> Tensor:
    return apply("fold", g, size=stated(x_like.shape[2:], "the gradient of unfold"), **_window(attrs))


gradient("unfold", _unfold_gradient)
gradient("fold", lambda g, attrs: apply("unfold", g, **_window(attrs)))
