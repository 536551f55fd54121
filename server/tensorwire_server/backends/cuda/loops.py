"""Launching generated loops on a GPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array, Axes
from tensorwire_server.backends.cuda import compiler
from tensorwire_server.backends.cuda.printer import NAME, THREADS, Shape, source
from tensorwire_server.backends.loops.assembly import Loop
from tensorwire_server.backends.loops.kernels import Launch
from tensorwire_server.backends.loops.stages import Strategy
from tensorwire_server.backends.loops.strides import dimensions_of, merged, streams_of, words
from tensorwire_shared.dtypes import DType

_WARP = 32
_FULL_CARD = 1024  # blocks. It is the same for every card, so that they all add in one order.
_TERMS_PER_LANE = 8
_WHOLE_ROW = 1 << 15  # up to here a row is over sooner than a second launch would start

_source = functools.lru_cache(compiler.MAX_LOADED)(source)


def _power_of_two(least: int) -> int:
    return 1 << (max(1, least) - 1).bit_length()


def _lanes(rows: int, count: int, is_last_reduced: bool) -> int:
    """Neighbouring threads should read neighbouring elements: of one row, or else of neighbouring rows."""
    most = THREADS if is_last_reduced else THREADS // min(_WARP, _power_of_two(rows))
    return min(most, _power_of_two(count // _TERMS_PER_LANE))


class DeviceLoops:
    def __init__(self, empty: Callable[[tuple[int, ...], DType], Array]) -> None:
        self.empty = empty

    def strategy(self, sizes: tuple[int, ...], reduced: Axes) -> Strategy:
        count = math.prod(sizes[axis] for axis in reduced)
        rows, is_last_reduced = math.prod(sizes) // count, len(sizes) - 1 in reduced
        if count <= (_WHOLE_ROW if is_last_reduced else 1):
            return Strategy()
        lanes = _lanes(rows, count, is_last_reduced)
        blocks = -(-rows * lanes // THREADS)
        return Strategy(max(1, min(_FULL_CARD // blocks, count // (2 * _TERMS_PER_LANE * lanes))))

    def bind(self, loop: Loop, arrays: Sequence[Any]) -> Launch:
        graph, streams = loop.graph, streams_of(loop)
        dimensions, between_segments = dimensions_of(loop, arrays)
        kept, reduced = (merged([dimensions[axis] for axis in axes]) for axes in (loop.kept, loop.reduced))
        rows, count = (math.prod(size for size, _ in axes) for axes in (kept, reduced))
        is_last_reduced = len(loop.sizes) - 1 in loop.reduced
        lanes, each = _lanes(rows, count, is_last_reduced), 8 if max(s.dtype.itemsize for s in streams) < 4 else 4
        blocks = -(-rows * lanes // THREADS) * loop.segments if reduced else -(-rows // (THREADS * each))
        text = _source(
            Shape(
                tuple(graph.nodes),
                tuple(stream.dtype for stream in streams),
                tuple(store.node for store in loop.stores),
                len(graph.arguments),
                len(kept),
                len(reduced),
                tuple(any(strides[n] for _, strides in reduced) for n in range(len(streams))),
                each,
                max(rows, count) >= 1 << 31,
            )
        )
        fields = rows, count, loop.segments, lanes, 1 if is_last_reduced else THREADS // lanes
        axes = [word for size, strides in (*kept, *reduced) for word in (size, *strides)]
        layout = words(f"{len(fields) + 2 * len(streams)}q", graph.arguments, f"{len(axes)}q")
        slots, values = [stream.slot for stream in streams], [argument.value for argument in graph.arguments]
        structure = np.dtype((np.void, layout.size))

        def launch(arrays: Sequence[Any]) -> None:
            addresses = [0 if slot is None else arrays[slot].data.ptr for slot in slots]
            packed = layout.pack(*fields, *addresses, *between_segments, *[value(arrays) for value in values], *axes)
            compiler.kernel(text, NAME)((blocks,), (THREADS,), (np.frombuffer(packed, structure),))

        return launch
