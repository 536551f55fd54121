"""Convolution, resizing and sampling."""

import functools
import math
from typing import Any

from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch.emitting import emit, emit_all, emit_large, make, reshape
from tensorwire.torch.ops.linalg import check_dtypes
from tensorwire.torch.storage import held, ours, read
from tensorwire.torch.table import decomposed, gradients_through, overload, translates

_GEOMETRY = "stride", "padding", "dilation", "transposed", "output_padding", "groups"


def _geometry(options: Any) -> dict[str, Any]:
    """A second derivative passes an output padding on to a plain convolution, which PyTorch's own ignore."""
    found = {name: tuple(x) if isinstance(x, list) else x for name, x in zip(_GEOMETRY, options)}
    return found if found["transposed"] else found | {"output_padding": (0,) * len(found["output_padding"])}


@translates("convolution _convolution", hot=True)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Value:
    check_dtypes(x, weight, bias)
    operands = [read(each) for each in (x, weight, bias) if each is not None]
    return emit_large("convolution", *operands, **_geometry(options))


@translates("convolution_backward", hot=True)
def _convolution_backward(g: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *options: Any) -> Any:
    wanted = tuple(options[-1])
    found = iter(
        emit_all("convolution_backward", read(g), read(x), read(weight), gradients=wanted, **_geometry(options))
    )
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _resizing(mode: str, antialias: bool, old: Any, size: list[int], rest: Any) -> dict[str, Any]:
    """A scale factor that is given sets where the samples fall, as well as the size."""
    align_corners, scales = (rest[0], rest[1:]) if mode in ("linear", "cubic") else (False, rest)
    attrs = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
    if len(scales) == len(size) and all(s and math.floor(n * s) == new for s, n, new in zip(scales, old[2:], size)):
        return attrs | {"scale_factor": tuple(scales)}
    return attrs | {"size": tuple(size)}


def _resize(mode: str, antialias: bool, x: Tensor, size: list[int], *rest: Any) -> Value:
    return emit("interpolate", read(x), **_resizing(mode, antialias, x.shape, size, rest))


def _resize_backward(mode: str, antialias: bool, g: Tensor, size: list[int], shape: list[int], *rest: Any) -> Value:
    like = emit("broadcast_to", make("zeros", held(g), shape=(), dtype=ours(g.dtype)), shape=tuple(shape))
    return emit("interpolate_backward", read(g), like, **_resizing(mode, antialias, shape, size, rest))


for _names, _mode in (
    ("upsample_nearest1d upsample_nearest2d upsample_nearest3d", "nearest"),
    ("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", "nearest-exact"),
    ("upsample_linear1d upsample_bilinear2d upsample_trilinear3d _upsample_bilinear2d_aa", "linear"),
    ("upsample_bicubic2d _upsample_bicubic2d_aa", "cubic"),
):
    for _name in _names.split():
        translates(_name)(functools.partial(_resize, _mode, _name.endswith("_aa")))
        translates(f"{_name}_backward")(functools.partial(_resize_backward, _mode, _name.endswith("_aa")))


def batched(x: Tensor, rank: int) -> Value:
    """With a batch axis, which PyTorch lets images of so many spatial axes lack."""
    return read(x) if x.ndim == rank + 2 else reshape(read(x), [1, *x.shape])


def _adaptive_mean(x: Tensor, size: list[int]) -> Value:
    return reshape(
        emit("interpolate", batched(x, len(size)), size=tuple(size), mode="area"), [*x.shape[: -len(size)], *size]
    )


def _adaptive_mean_backward(rank: int, g: Tensor, x: Tensor) -> Value:
    size = tuple(g.shape[-rank:])
    return reshape(emit("interpolate_backward", batched(g, rank), batched(x, rank), size=size, mode="area"), x.shape)


for _rank in 2, 3:
    translates(f"_adaptive_avg_pool{_rank}d")(_adaptive_mean)
    translates(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(_adaptive_mean_backward, _rank))


@translates("grid_sampler_2d_backward")
def _grid_sampler_backward(g: Tensor, x: Tensor, grid: Tensor, *options: Any) -> tuple[Tensor, ...]:
    sample: Any = decomposed(overload("grid_sampler_2d"))
    return gradients_through(lambda x, grid: sample(x, grid, *options[:3]), g, x, grid)


@translates("im2col")
def _windows(x: Tensor, kernel_size: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Value:
    geometry = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
    found = emit("unfold", batched(x, 2), **{name: tuple(sizes) for name, sizes in geometry.items()})
    shape = found.spec.shape
    return reshape(found, [*x.shape[:-3], shape[1] * shape[2], shape[3] * shape[4]])
