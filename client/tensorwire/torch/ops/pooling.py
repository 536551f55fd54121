"""Pooling. What our own kernels do not take (three axes, dilation, `ceil_mode`) gathers each window."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tensorwire.torch.emitting import emit, emit_all, reshape
from tensorwire.torch.ops.images import batched
from tensorwire.torch.storage import wrap
from tensorwire.torch.table import gradients_through, translates

Sizes = tuple[int, ...]


def _each(sizes: Any, rank: int) -> Sizes:
    return tuple(sizes) * (rank // len(sizes))


def _window(rank: int, kernel_size: Any, stride: Any, padding: Any) -> dict[str, Sizes]:
    return {
        "kernel_size": _each(kernel_size, rank),
        "stride": _each(stride or kernel_size, rank),
        "padding": _each(padding, rank),
    }


def _taps(size: Any, window: dict[str, Sizes], dilation: Sizes, ceil_mode: bool) -> list[Tensor]:
    """For each axis, where each window's taps fall. They are worked out on the client."""
    found = []
    for length, taps, step, margin, gap in zip(size, *window.values(), dilation):
        count = (length + 2 * margin - gap * (taps - 1) - 1 + ceil_mode * (step - 1)) // step + 1
        count -= ceil_mode and (count - 1) * step >= length + margin
        if count < 1 or not 0 <= 2 * margin <= gap * (taps - 1) + 1:
            raise RuntimeError(f"a window of {taps} with a padding of {margin} does not fit a length of {length}")
        found.append(
            torch.arange(count, device="cpu")[:, None] * step - margin + torch.arange(taps, device="cpu") * gap
        )
    return found


def _flat(taps: list[Tensor], size: Any) -> tuple[Tensor, Tensor]:
    """For each window and tap, its position in the flattened image, and whether it is inside."""
    rank, positions, inside = len(taps), torch.tensor(0, device="cpu"), torch.tensor(True, device="cpu")
    for n, (along, length) in enumerate(zip(taps, size)):
        shape = [1] * (2 * rank)
        shape[n], shape[rank + n] = along.shape
        along = along.reshape(shape)
        positions, inside = positions * length + along, inside & (along >= 0) & (along < length)
    return positions.flatten(rank), inside.flatten(rank)


def _largest(x: Tensor, taps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A tap in the padding reads the window's first element again."""
    positions, inside = _flat(taps, x.shape[-len(taps) :])
    first = positions.gather(-1, inside.int().argmax(-1, keepdim=True))
    positions = torch.where(inside, positions, first).to(x.device)
    values, which = x.flatten(-len(taps))[..., positions].max(-1, keepdim=True)
    return values[..., 0], positions.expand(*which.shape[:-1], -1).gather(-1, which)[..., 0]


def _is_whole(x: Tensor, rank: int, window: dict[str, Sizes], dilation: Sizes, ceil_mode: bool) -> bool:
    """Whether our kernel takes it."""
    lengths = zip(x.shape[-rank:], *window.values())
    is_even = not ceil_mode or all((n + 2 * margin - taps) % step == 0 for n, taps, step, margin in lengths)
    return rank == 2 and x.is_floating_point() and is_even and max(dilation) == 1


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
    if not _is_whole(x, rank, window, dilation, ceil_mode):
        return _largest(x, _taps(x.shape[-rank:], window, dilation, ceil_mode))
    found = emit_all("max_pool2d", batched(x, 2), return_indices=True, **window)
    return [reshape(each, each.spec.shape[-x.ndim :]) for each in found]


def _to_winners(rank: int, g: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return (
        g.new_zeros(x.shape).flatten(-rank).scatter_add(-1, indices.flatten(-rank), g.flatten(-rank)).reshape(x.shape)
    )


def _max_pool_backward(rank: int, g: Tensor, x: Tensor, *options: Any) -> Any:
    size, stride, padding, dilation, ceil_mode, indices = options
    window = _window(rank, size, stride, padding)
    if not _is_whole(x, rank, window, dilation, ceil_mode):
        return _to_winners(rank, g, x, indices)
    return reshape(emit("max_pool2d_backward", *(batched(each, 2) for each in (g, x, indices)), **window), x.shape)


def _adaptive_max_pool(x: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
    taps = []
    for length, count in zip(x.shape[-len(size) :], size):
        windows = torch.arange(count, device="cpu")[:, None]
        starts, ends = windows * length // max(count, 1), -(-(windows + 1) * length // max(count, 1))
        taps.append(torch.minimum(starts + torch.arange(-(-length // max(count, 1)) + 1, device="cpu"), ends - 1))
    return _largest(x, taps)


def _mean_window(
    x: Tensor,
    rank: int,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[dict[str, Sizes], bool, bool, int | None, bool]:
    window = _window(rank, size, stride, padding)
    is_plain = divisor is None and (counts_padding or not any(padding))
    return window, ceil_mode, counts_padding, divisor, is_plain and _is_whole(x, rank, window, (1,), ceil_mode)


def _mean_pool(rank: int, x: Tensor, *options: Any) -> Tensor:
    window, ceil_mode, counts_padding, divisor, is_whole = _mean_window(x, rank, *options)
    if is_whole:
        found = emit("avg_pool2d", batched(x, 2), **window)
        return wrap(reshape(found, found.spec.shape[-x.ndim :]))
    size = x.shape[-rank:]
    taps = _taps(size, window, (1,) * rank, ceil_mode)
    positions, inside = _flat(taps, size)
    margins = window["padding"] if counts_padding else (0,) * rank
    counted = _flat([along + m for along, m in zip(taps, margins)], [n + 2 * m for n, m in zip(size, margins)])[1]
    spare = torch.nn.functional.pad(x.flatten(-rank), (0, 1))
    total = spare[..., torch.where(inside, positions, math.prod(size))].sum(-1)
    return total.div(divisor or counted.sum(-1).to(x.device), rounding_mode=None if x.is_floating_point() else "trunc")


def _mean_pool_backward(rank: int, g: Tensor, x: Tensor, *options: Any) -> Any:
    window, *_, is_whole = _mean_window(x, rank, *options)
    if is_whole:
        return reshape(emit("avg_pool2d_backward", batched(g, 2), batched(x, 2), **window), x.shape)
    return gradients_through(lambda x: _mean_pool(rank, x, *options), g, x)[0]


for _rank in 2, 3:
    translates(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    translates(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    translates(f"adaptive_max_pool{_rank}d")(_adaptive_max_pool)
    translates(f"adaptive_max_pool{_rank}d_backward")(functools.partial(_to_winners, _rank))
    translates(f"avg_pool{_rank}d")(functools.partial(_mean_pool, _rank))
    translates(f"avg_pool{_rank}d_backward")(functools.partial(_mean_pool_backward, _rank))
