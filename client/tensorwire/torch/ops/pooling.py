"""Pooling. Our kernels take two axes, so three are pooled in two passes, and `ceil_mode` pads first.

Integers, dilation and uneven adaptive windows gather each window instead.
"""

import functools
import math
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorwire.torch.emitting import emit, emit_all, recording, reshape
from tensorwire.torch.ops.images import batched
from tensorwire.torch.promotion import working
from tensorwire.torch.storage import wrap
from tensorwire.torch.table import translates

Sizes: TypeAlias = tuple[int, ...]
Window: TypeAlias = dict[str, Sizes]
_STILL = {"kernel_size": 1, "stride": 1, "padding": 0}  # along an axis that is not pooled


def _each(sizes: Any, rank: int) -> Sizes:
    return tuple(sizes) * (rank // len(sizes))


def _window(rank: int, kernel_size: Any, stride: Any, padding: Any) -> Window:
    return {
        "kernel_size": _each(kernel_size, rank),
        "stride": _each(stride or kernel_size, rank),
        "padding": _each(padding, rank),
    }


def _passes(window: Window, overhang: Sizes) -> tuple[tuple[Window, Sizes], tuple[Window, Sizes]]:
    """For the last two of three axes, and then for the first, beside those two as one."""
    planes: Window = {name: sizes[1:] for name, sizes in window.items()}
    depth: Window = {name: (sizes[0], _STILL[name]) for name, sizes in window.items()}
    return (planes, overhang[1:]), (depth, (overhang[0], 0))


def _count(length: int, span: int, step: int, margin: int, ceil_mode: bool) -> int:
    """Of the windows along an axis."""
    count = (length + 2 * margin - span + ceil_mode * (step - 1)) // step + 1
    count -= ceil_mode and (count - 1) * step >= length + margin
    if count < 1 or not 0 <= 2 * margin <= span:
        raise RuntimeError(f"a window of {span} with a padding of {margin} does not fit a length of {length}")
    return count


def _overhang(x: Tensor, window: Window, ceil_mode: bool) -> Sizes:
    """For each axis, the further padding at its end that stands for `ceil_mode`."""
    axes = list(zip(x.shape[-len(window["stride"]) :], *window.values()))
    if not ceil_mode:
        return (0,) * len(axes)
    is_exported = (graph := recording.get()) is not None and graph.session is None  # so any size must do
    if not is_exported and all((length + 2 * margin - span) % step == 0 for length, span, step, margin in axes):
        return (0,) * len(axes)
    return tuple(min(step, span - margin) - 1 for _, span, step, margin in axes)


def _extended(x: Tensor, overhang: Sizes, fill: float) -> Tensor:
    return pad(x, (0, overhang[1], 0, overhang[0]), value=fill) if any(overhang) else x


def _taps(size: Any, window: Window, dilation: Sizes, ceil_mode: bool) -> list[Tensor]:
    """For each axis, where each window's taps fall. They are worked out on the client."""
    return [
        torch.arange(_count(length, gap * (taps - 1) + 1, step, margin, ceil_mode), device="cpu")[:, None] * step
        + torch.arange(taps, device="cpu") * gap
        - margin
        for length, taps, step, margin, gap in zip(size, *window.values(), dilation)
    ]


def _flat(taps: list[Tensor], size: Any) -> tuple[Tensor, Tensor]:
    """For each window and tap, its position in the flattened image, and whether it is inside."""
    rank, positions, inside = len(taps), torch.tensor(0, device="cpu"), torch.tensor(True, device="cpu")
    for n, (along, length) in enumerate(zip(taps, size)):
        shape = [1] * (2 * rank)
        shape[n], shape[rank + n] = along.shape
        along = along.reshape(shape)
        positions, inside = positions * length + along, inside & (along >= 0) & (along < length)
    return positions.flatten(rank), inside.flatten(rank)


def _largest_gathered(x: Tensor, taps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A tap in the padding reads the window's first element again."""
    positions, inside = _flat(taps, x.shape[-len(taps) :])
    first = positions.gather(-1, inside.int().argmax(-1, keepdim=True))
    positions = torch.where(inside, positions, first).to(x.device)
    windows = x.flatten(-len(taps))[..., positions]
    values, which = windows.max(-1)
    if not (sees := inside.any(-1)).all():  # a dilated window may miss the image
        values = values.where(sees.to(x.device), -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
    indices = positions.expand_as(windows).gather(-1, which[..., None])[..., 0]
    return values, indices.maximum(torch.where(windows.isnan(), positions, 0).amax(-1))  # the last NaN wins


def _largest(x: Tensor, window: Window, overhang: Sizes) -> tuple[Tensor, Tensor]:
    if len(overhang) == 3:
        planes, depth = _passes(window, overhang)
        values, within = _largest(x.flatten(-4, -3), *planes)
        columns = *x.shape[:-2], math.prod(values.shape[-2:])
        largest, chosen = _largest(values.reshape(columns), *depth)
        within = within.reshape(columns).flatten(-2).gather(-1, chosen.flatten(-2)).reshape(chosen.shape)
        indices = chosen // columns[-1] * math.prod(x.shape[-2:]) + within
        return largest.unflatten(-1, values.shape[-2:]), indices.unflatten(-1, values.shape[-2:])
    found = emit_all("max_pool2d", batched(_extended(x, overhang, -math.inf), 2), return_indices=True, **window)
    values, indices = (wrap(reshape(each, each.spec.shape[-x.ndim :])) for each in found)
    return values, indices - indices // (x.shape[-1] + overhang[1]) * overhang[1] if overhang[1] else indices


def _max_pool(
    rank: int,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    window, dilation = _window(rank, size, stride, padding), _each(dilation, rank)
    if x.is_floating_point() and max(dilation) == 1:
        return _largest(x, window, _overhang(x, window, ceil_mode))
    return _largest_gathered(x, _taps(x.shape[-rank:], window, dilation, ceil_mode))


def _to_winners(rank: int, g: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return (
        g.new_zeros(x.shape).flatten(-rank).scatter_add(-1, indices.flatten(-rank), g.flatten(-rank)).reshape(x.shape)
    )


def _max_pool_backward(rank: int, g: Tensor, x: Tensor, *options: Any) -> Any:
    size, stride, padding, dilation, ceil_mode, indices = options
    window = _window(rank, size, stride, padding)
    if rank == 3 or max(dilation) > 1 or any(_overhang(x, window, ceil_mode)):
        return _to_winners(rank, g, x, indices)
    return reshape(emit("max_pool2d_backward", *(batched(each, 2) for each in (g, x, indices)), **window), x.shape)


def _adaptive_max_pool(x: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
    axes = list(zip(x.shape[-len(size) :], size))
    if x.is_floating_point() and all(count and length % count == 0 for length, count in axes):
        return _largest(x, _window(len(size), [length // count for length, count in axes], (), (0,)), (0,) * len(size))
    taps = []
    for length, count in axes:
        windows = torch.arange(count, device="cpu")[:, None]
        starts, ends = windows * length // max(count, 1), -(-(windows + 1) * length // max(count, 1))
        taps.append(torch.minimum(starts + torch.arange(-(-length // max(count, 1)) + 1, device="cpu"), ends - 1))
    return _largest_gathered(x, taps)


def _mean(x: Tensor, window: Window, overhang: Sizes) -> Tensor:
    """Each window's sum is divided by its full size."""
    if len(overhang) == 3:
        planes, depth = _passes(window, overhang)
        means = _mean(x.flatten(-4, -3), *planes)
        columns = means.reshape(*x.shape[:-2], math.prod(means.shape[-2:]))
        return torch.unflatten(_mean(columns, *depth), -1, means.shape[-2:])
    found = emit("avg_pool2d", batched(_extended(x, overhang, 0), 2), **window)
    return wrap(reshape(found, found.spec.shape[-x.ndim :]))


def _mean_backward(g: Tensor, shape: Any, window: Window, overhang: Sizes, x: Tensor | None = None) -> Tensor:
    """The kernel takes the input for its shape alone."""
    if len(overhang) == 3:
        planes, depth = _passes(window, overhang)
        columns = _mean_backward(g.flatten(-2), (*shape[:-2], math.prod(g.shape[-2:])), *depth)
        g = columns.unflatten(-1, g.shape[-2:]).flatten(-4, -3)
        return _mean_backward(g, (*g.shape[:-2], *shape[-2:]), *planes).reshape(shape)
    if x is None or any(overhang):
        x = g.new_zeros((*shape[:-2], shape[-2] + overhang[0], shape[-1] + overhang[1]))
    found = wrap(reshape(emit("avg_pool2d_backward", batched(g, 2), batched(x, 2), **window), x.shape))
    return found[..., : shape[-2], : shape[-1]].clone() if any(overhang) else found


def _mean_window(
    x: Tensor,
    rank: int,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[Window, Sizes, Tensor | int | None]:
    """With the overhang, and what divides each window's sum unless that is its full size."""
    window = _window(rank, size, stride, padding)
    overhang = _overhang(x, window, ceil_mode)
    if divisor or not (any(overhang) or (any(padding) and not counts_padding)):
        return window, overhang, divisor
    margins = [margin * counts_padding for margin in window["padding"]]
    counted = x.new_ones([1, *(n + 2 * margin for n, margin in zip(x.shape[-rank:], margins))], dtype=torch.float32)
    shares = _mean(counted, {**window, "padding": (0,) * rank} if counts_padding else window, overhang)
    return window, overhang, (shares * math.prod(window["kernel_size"])).round().long()


def _mean_pool(rank: int, x: Tensor, *options: Any) -> Tensor:
    window, overhang, divisor = _mean_window(x, rank, *options)
    full, size = math.prod(window["kernel_size"]), x.shape[-rank:]
    if not x.is_floating_point():
        positions, inside = _flat(_taps(size, window, (1,) * rank, any(overhang)), size)
        total = pad(x.flatten(-rank), (0, 1))[..., torch.where(inside, positions, math.prod(size))].sum(-1)
        return total.div(full if divisor is None else divisor, rounding_mode="trunc")
    if rank == 2 and divisor is None:
        return _mean(x, window, overhang)
    means = _mean(x.to(working(x.dtype)), window, overhang)
    return (means if divisor is None else means * full / divisor).to(x.dtype)


def _mean_pool_backward(rank: int, g: Tensor, x: Tensor, *options: Any) -> Tensor:
    window, overhang, divisor = _mean_window(x, rank, *options)
    if rank == 2 and divisor is None:
        return _mean_backward(g, x.shape, window, overhang, x)
    g = g.to(working(x.dtype))
    g = g if divisor is None else g * math.prod(window["kernel_size"]) / divisor
    return _mean_backward(g, x.shape, window, overhang, x if x.dtype is g.dtype else None).to(x.dtype)


for _rank in 2, 3:
    translates(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    translates(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    translates(f"adaptive_max_pool{_rank}d")(_adaptive_max_pool)
    translates(f"adaptive_max_pool{_rank}d_backward")(functools.partial(_to_winners, _rank))
    translates(f"avg_pool{_rank}d")(functools.partial(_mean_pool, _rank))
    translates(f"avg_pool{_rank}d_backward")(functools.partial(_mean_pool_backward, _rank))
