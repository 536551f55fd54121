"""Finding the elements of some ranks without sorting."""

import math

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, kernel
from tensorwire_shared import dtypes

_FEW_RANKS, _LONG_LANE, _SAMPLED_LANE = 16, 512, 1 << 17
_SAMPLE, _BLOCK = 1 << 13, 1 << 15
_MARGIN = 2 * math.isqrt(_SAMPLE)  # four standard deviations of a rank in the sample


@kernel("select_ranks", workspace=2)
def _select_ranks(k: Context, x: Array, *, ranks: tuple[int, ...], axis: int) -> Array:
    lanes, wanted = k.xp.moveaxis(x, axis, -1), sorted(set(ranks))
    selects = k.xp is np and len(wanted) <= _FEW_RANKS and x.shape[axis] >= _LONG_LANE
    if selects and x.shape[axis] >= _SAMPLED_LANE and x.dtype.kind != "c":
        chosen = np.empty((*lanes.shape[:-1], len(ranks)), x.dtype)
        for index in np.ndindex(lanes.shape[:-1]):
            found = _by_sample(lanes[index], wanted)
            chosen[index] = [found[rank] for rank in ranks]
        return np.moveaxis(chosen, -1, axis)
    rows = lanes.copy(order="C").reshape(math.prod(lanes.shape[:-1]), x.shape[axis])
    if selects:
        _put_in_place(rows, wanted)
    else:
        rows.sort()
    chosen = rows[:, k.xp.asarray(ranks, dtype=dtypes.int64)]
    return k.xp.moveaxis(chosen.reshape(*lanes.shape[:-1], len(ranks)), -1, axis)


def _put_in_place(rows: Array, ranks: list[int]) -> None:
    """One rank at a time: given several, NumPy does without the processor's vectors."""
    if ranks:
        middle = len(ranks) // 2
        rank = ranks[middle]
        rows.partition(rank)
        _put_in_place(rows[..., :rank], ranks[:middle])
        _put_in_place(rows[..., rank + 1 :], [later - rank - 1 for later in ranks[middle + 1 :]])


def _by_sample(lane: Array, ranks: list[int]) -> dict[int, Array]:
    """A sample brackets each rank, so one pass leaves only a few hundredths to select from. After Floyd and Rivest."""
    sample = np.sort(lane[np.random.default_rng(0).integers(len(lane), size=_SAMPLE)])
    found: dict[int, Array] = {}
    for rank in ranks:
        if rank in found:
            continue
        at = rank * _SAMPLE // len(lane)
        below, near = _between(lane, *(sample[n] if 0 <= n < _SAMPLE else None for n in (at - _MARGIN, at + _MARGIN)))
        if not below <= rank < below + len(near):  # an unlucky sample, or one of NaNs
            below, near = 0, lane.copy()
        inside = [other - below for other in ranks if below <= other < below + len(near)]
        _put_in_place(near, inside)
        found |= {below + position: near[position] for position in inside}
    return found


def _between(lane: Array, low: Array | None, high: Array | None) -> tuple[int, Array]:
    """How many elements lie below the bounds, and those within them. With no upper one, that includes NaNs."""
    below, parts = 0, []
    for start in range(0, len(lane), _BLOCK):
        block = lane[start : start + _BLOCK]
        is_below = np.zeros(len(block), bool) if low is None else block < low
        below += int(np.count_nonzero(is_below))
        parts.append(block.compress(~is_below if high is None else (block <= high) > is_below))
    return below, np.concat(parts)
