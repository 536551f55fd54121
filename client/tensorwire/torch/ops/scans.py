"""Running reductions that the server has no kernel for, each in as many passes as its length has bits."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tensorwire.torch.table import translates

Combine = Callable[[Tensor, Tensor], Tensor]


def _gaps(length: int) -> Iterator[int]:
    return (1 << bit for bit in range(max(length - 1, 0).bit_length()))


def _after(x: Tensor, gap: int, tail: Tensor) -> Tensor:
    return torch.cat([x[:gap], tail])


def _running_extreme(wins: Combine, x: Tensor, values: Tensor, indices: Tensor, dim: int) -> None:
    """The last of equal elements wins, and so does a NaN."""
    best = x.movedim(dim, 0)
    where = torch.arange(len(best), device=x.device).reshape(-1, *[1] * (x.ndim - 1)).expand_as(best)
    for gap in _gaps(len(best)):
        is_later = wins(best[gap:], best[:-gap]) | best[gap:].isnan()
        best, where = (_after(y, gap, torch.where(is_later, y[gap:], y[:-gap])) for y in (best, where))
    values.copy_(best.movedim(0, dim))
    indices.copy_(where.movedim(0, dim))


translates("_cummax_helper")(functools.partial(_running_extreme, torch.ge))
translates("_cummin_helper")(functools.partial(_running_extreme, torch.le))


@translates("_logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    total: Tensor = torch.atleast_1d(x).movedim(dim, 0).to(torch.promote_types(x.dtype, torch.float64))
    for gap in _gaps(len(total)):
        total = _after(total, gap, torch.logaddexp(total[gap:], total[:-gap]))
    return total.movedim(0, dim).reshape(x.shape).to(x.dtype, copy=True, memory_format=torch.contiguous_format)


def combined_at(combine: Combine, x: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    """The vector `x`, with each value combined into it at its position. Positions may repeat."""
    positions, order = positions.sort(stable=True)
    values = values[order]
    for gap in _gaps(len(values)):
        is_same = positions[gap:] == positions[:-gap]
        values = _after(values, gap, torch.where(is_same, combine(values[gap:], values[:-gap]), values[gap:]))
    is_last = torch.cat([positions[1:] != positions[:-1], positions.new_ones(min(1, len(values)), dtype=torch.bool)])
    spare = torch.cat([x, x.new_zeros(1)])  # for the totals that are not yet whole
    return spare.index_put((torch.where(is_last, positions, len(x)),), combine(x[positions], values))[:-1].clone()
