"""A loop's axes in terms of its arrays' strides, for the launchers of both printers."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorwire_server.backends.loops.assembly import Loop
from tensorwire_server.backends.loops.graph import Argument, Stream


class Dimension(NamedTuple):
    size: int
    strides: tuple[int, ...]  # for each stream: in bytes, or for a position in elements


def streams_of(loop: Loop) -> list[Stream]:
    """The loads and positions, and then the stores."""
    return [*loop.graph.streams, *(store.stream for store in loop.stores)]


def dimensions_of(loop: Loop, arrays: Sequence[Any]) -> tuple[list[Dimension], list[int]]:
    """One for each axis, and each stream's stride from a segment to the next. A store is C-contiguous."""
    table, between_segments = [], []
    for number, stream in enumerate(streams_of(loop)):
        sizes = [loop.sizes[axis] for axis in stream.axes]
        is_store = number >= len(loop.graph.streams)
        if stream.slot is None or is_store:
            unit = stream.dtype.itemsize if is_store else 1
            own = [unit * math.prod(sizes[n + 1 :]) for n in range(len(sizes))]
        else:
            array = arrays[stream.slot]
            own = [stride for size, stride in zip(array.shape, array.strides) if size != 1]
        along = dict(zip(stream.axes, own, strict=True))
        table.append([along.get(axis, 0) for axis in range(len(loop.sizes))])
        is_partial = is_store and len(sizes) < len(loop.sizes)
        between_segments.append(math.prod(sizes) * stream.dtype.itemsize if is_partial else 0)
    return [Dimension(size, strides) for size, strides in zip(loop.sizes, zip(*table))], between_segments


def merged(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """The same elements in the same order, with neighbours joined wherever every stream allows."""
    result: list[Dimension] = []
    for size, strides in dimensions:
        if result and all(outer == inner * size for outer, inner in zip(result[-1].strides, strides)):
            size *= result.pop().size
        result.append(Dimension(size, strides))
    return result


def words(before: str, arguments: Sequence[Argument], after: str) -> struct.Struct:
    """The layout of a launch's 8-byte words, in which each argument starts one of its own."""
    letters = [{"l": "q", "L": "Q"}.get(dtype.char) if dtype.itemsize == 8 else None for dtype, _ in arguments]
    fields = [f"{letter or dtype.char}{8 - dtype.itemsize}x" for letter, (dtype, _) in zip(letters, arguments)]
    return struct.Struct(f"={before}{''.join(fields)}{after}")
