"""A view's offset, sizes and strides as ordinary slicing and permuting ops on the value that its storage holds."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensorwire_shared.attributes import ELLIPSIS

Shape = tuple[int, ...]
Step = tuple[str, dict[str, Any]]
Axis = tuple[int, int]  # a stride and a size
WHOLE = (None, None, None)


class Route(NamedTuple):
    """From a value to a view of it, each of whose elements it reaches once unless the view is a broadcast."""

    into_part: tuple[Step, ...]  # to the selected elements, in the order of memory
    is_whole: bool  # they are all that there are
    part_shape: Shape
    order: Shape | None  # the view's axes in the order of memory, unless that is theirs
    compact_shape: Shape  # the view's, with 1 where it is a broadcast
    steps: tuple[Step, ...]  # all the way


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(max(1, size) for size in shape[n + 1 :]) for n in range(len(shape)))


def extent(offset: int, shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements that a storage needs for this view."""
    return 0 if 0 in shape else offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


@functools.lru_cache(4096)
def route(base: Shape, offset: int, shape: Shape, strides: Shape) -> Route | None:
    """None if the elements overlap, or lie on no grid. The view must have some."""
    compact = tuple(size if stride else 1 for size, stride in zip(shape, strides))
    moving = [n for n, size in enumerate(compact) if size > 1]
    by_stride = sorted(moving, key=lambda n: -strides[n])
    selection = next(_selections(base, offset, [(strides[n], shape[n]) for n in by_stride]), None)
    if selection is None:
        return None
    (into_part, part_shape), order = selection, list(range(len(shape)))
    for position, axis in zip(moving, by_stride):
        order[position] = axis
    ordered = tuple(compact[n] for n in order)
    is_whole = math.prod(compact) == math.prod(base)
    steps = [] if is_whole else list(into_part)
    if steps[1:] and part_shape and part_shape == tuple(size for size in ordered if size > 1):
        steps[-2:] = _at_rank_of(ordered, *steps[-2:])
    elif (base if is_whole else part_shape) != ordered:
        steps.append(("reshape", {"shape": ordered}))
    if by_stride != moving:
        steps.append(("permute_dims", {"axes": tuple(map(order.index, range(len(shape))))}))
    if compact != shape:
        steps.append(("broadcast_to", {"shape": shape}))
    return Route(into_part, is_whole, part_shape, None if by_stride == moving else tuple(order), compact, tuple(steps))


def _at_rank_of(shape: Shape, regrid: Step, selection: Step) -> tuple[Step, Step]:
    """With the shape's axes of size 1 put into the grid, so that no reshape has to follow."""
    axes = zip(regrid[1]["shape"], selection[1]["index"])
    grid, index = zip(*(next(axes) if size > 1 else (1, WHOLE) for size in shape))
    return ("reshape", {"shape": grid}), ("getitem", {"index": (*index, ELLIPSIS)})


def _selections(base: Shape, offset: int, axes: list[Axis]) -> Iterator[tuple[tuple[Step, ...], Shape]]:
    """Ways to select the elements, the one with the fewest ops first."""
    total, merged = math.prod(base), _merged(axes)
    window = merged[0][0] * merged[0][1] if merged else 1
    flat: tuple[Step, ...] = (("reshape", {"shape": (total,)}),)
    ways: list[tuple[tuple[Step, ...], Shape, int, list[Axis]]] = [
        ((), base, offset, axes),
        ((), _grid(total, axes), offset, axes),
        ((), _grid(total, merged), offset, merged),
    ]
    if offset + window <= total:
        cut: Step = "getitem", {"index": ((offset, offset + window, None),)}
        ways.append(((*flat, cut), _grid(window, merged), 0, merged))
    for before, grid, start, wanted in ways:
        if (found := _slices(grid, start, wanted)) is not None:
            regrid: tuple[Step, ...] = (("reshape", {"shape": grid}),) if before or grid != base else ()
            yield (*before, *regrid, ("getitem", {"index": (*found[0], ELLIPSIS)})), found[1]


def _merged(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for stride, size in axes:
        if merged and merged[-1][0] == stride * size:
            size *= merged.pop()[1]
        merged.append((stride, size))
    return merged


def _grid(total: int, axes: list[Axis]) -> Shape:
    """A shape for so many elements that has an axis for each stride, if that can be."""
    pitches = [total]
    for stride, _ in [*axes, (1, 1)]:
        pitches.append(math.gcd(pitches[-1], stride))
    return tuple(outer // inner for outer, inner in itertools.pairwise(pitches) if outer > inner)


def _slices(grid: Shape, offset: int, axes: list[Axis]) -> tuple[tuple[Any, ...], Shape] | None:
    """The index, and the shape that it selects."""
    index: list[Any] = []
    shape, left = [], list(axes)
    for length, pitch in zip(grid, contiguous_strides(grid)):
        start, offset = divmod(offset, pitch)
        if length > 1 and left and left[0][0] % pitch == 0:
            stride, size = left.pop(0)
            last = start + (size - 1) * (stride // pitch)
            if last >= length:
                return None
            index.append(WHOLE if size == length else (start, last + 1, stride // pitch))
        else:
            size = 1
            index.append((start, start + 1, None))
        shape.append(size)
    return None if left else (tuple(index), tuple(shape))
