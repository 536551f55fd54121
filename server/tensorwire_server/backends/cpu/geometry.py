"""How the CPU walks a loop: its axes as tasks for threads, and a run of elements as vectors.

The innermost axes are the *run*. Other reduced axes are the *middle*, and other kept ones are *outer*. If the last
axis is reduced, or none is, the nest goes row by row. A row is a sequence of *pieces*, each up to a block of the run.
Otherwise the run is of kept axes, and the nest adds whole rows of it up, a block at a time.

Either way a sum adds a few terms in its own dtype, and then adds that to a float64 total. Which terms those are
follows from the sizes alone: never from the strides, the other ops in the loop or the number of threads.

An operand that is dense along another axis than the run would cost a cache miss for each element. So a thread copies
some *lines* of it at a time into a tile. Those are a task's rows, or else follow each other along the middle.
"""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorwire_server.backends.base import Axes
from tensorwire_server.backends.loops.assembly import Loop
from tensorwire_server.backends.loops.stages import Strategy
from tensorwire_server.backends.loops.strides import Dimension, dimensions_of, merged
from tensorwire_shared.limits import KIB, MIB

FIXED, NEIGHBOURS, SAME, STRIDED, TABLED = "FCBST"  # how a stream moves along the run; a fixed one, not in the middle
ROW_TILED, MIDDLE_TILED = "RM"  # a strided one that is read from a tile, by the axis of its lines
SQUARE = 8  # lines and columns that are transposed in registers
MAX_WIDTH = 32  # lanes
TERMS_AT_A_TIME = SQUARE  # of a sum, in each lane; so the rows that are added at a time lie in one tile
LONGEST_SAVED_ROW = 1 << 16  # a longer one would not stay in the cache between passes
_SHORTEST_RUN = 32
TABLE_WORDS = _SHORTEST_RUN + MAX_WIDTH
_BLOCK = 1024
_SHORTEST_BLOCK, _ADDED_BLOCK = 2 * MAX_WIDTH, 4096
_CACHED_ELEMENTS = 1 << 21
_TASK_ELEMENTS = 1 << 14
_SEGMENT_ELEMENTS = 1 << 16
_DENSE_BYTES = 16  # the longest stride that is dense
_TILE_COLUMNS = 256  # where the order is free
_USUAL_TILE_BYTES, _MOST_LINES = 256 * KIB, 256
_ALL_TILES_BYTES, _THREAD_TILES_BYTES = 16 * MIB, MIB  # whichever is more is the limit


class Fields(NamedTuple):
    """The first words of a geometry. The strides follow, and then the tables that the last three point to."""

    tasks: int
    grain: int  # the fewest tasks to claim at a time
    shares: int  # a claim takes this fraction of what is left, so threads read long stretches and still end together
    segments: int
    pieces: int  # in a row; when rows are added up, how many there are
    blocks: int  # in the run
    block: int
    run: int
    period: int  # of a tabled stream
    rows: int  # the size of the last outer axis
    rows_per_task: int
    chunks: int  # of those rows; when rows are added up, times the blocks
    scratch_elements: int
    scratch_at: int  # in bytes; every thread's tiles come first
    tile_bytes: int
    lines: int  # in a tile
    line_elements: int  # from one to the next
    run_elements: int  # likewise, for the runs within a line of rows
    outer_at: int  # in words; a size and the strides for each axis, last first
    middle_at: int
    tables_at: int


STRIDES = "row", "run", "segment"  # each has a word for every stream


class Tiles(NamedTuple):
    lines: int  # 0 if too few would fit, or be used
    line_elements: int
    nbytes: int  # of each


class Geometry(NamedTuple):
    adds_rows: bool
    has_middle: bool
    saves: bool  # whether costly values are kept from one pass to the next
    modes: str
    fields: Fields
    packed: bytes


def strategy(sizes: tuple[int, ...], reduced: Axes) -> Strategy:
    count = math.prod(sizes[axis] for axis in reduced)
    kept = math.prod(sizes) // count
    if not reduced or reduced[-1] == len(sizes) - 1:
        return Strategy(max(1, min(count // _SEGMENT_ELEMENTS, 512)) if kept < 32 else 1)
    if kept >= 2 * _SHORTEST_BLOCK and kept * count <= _CACHED_ELEMENTS:  # narrower blocks spare the second launch
        return Strategy(1, False)
    return Strategy(max(1, min(kept * count // _SEGMENT_ELEMENTS, count // 64, 32 * _ADDED_BLOCK // kept, 512)), False)


def _run_of(dimensions: Sequence[Dimension]) -> int:
    """How many of the last of these neighbouring axes make a run that is long enough."""
    sizes = itertools.accumulate((size for size, _ in reversed(dimensions)), lambda total, size: total * size)
    return next((count for count, size in enumerate(sizes, 1) if size >= _SHORTEST_RUN), len(dimensions))


def _offsets(run: Sequence[Dimension], stream: int, period: int) -> list[int]:
    """Of the first elements of a run, as many as a vector that starts in its first period reaches."""
    inner = [0]
    for size, strides in run[1:]:
        inner = [offset + n * strides[stream] for offset in inner for n in range(size)]
    return [n // period * run[0].strides[stream] + inner[n % period] for n in range(TABLE_WORDS)]


def _dense_along(axis: Dimension, streams: Sequence[int]) -> list[int]:
    return [n for n in streams if axis.size >= SQUARE and 0 < abs(axis.strides[n]) <= _DENSE_BYTES]


def _tiles(elements: int, itemsizes: Sequence[int], wanted: int, threads: int) -> Tiles:
    """Lines of so many elements are padded to an odd multiple of 16, or they would evict each other."""
    apart, each = (-(-(elements + SQUARE) // 16) | 1) * 16, max(itemsizes) * len(itemsizes)
    most = max(_ALL_TILES_BYTES // threads, _THREAD_TILES_BYTES) // (apart * each)
    usual = max(_USUAL_TILE_BYTES // (elements * each) // 16 * 16, 64 // max(itemsizes))
    lines = min(most, usual, _MOST_LINES, wanted + SQUARE // 2) // SQUARE * SQUARE
    return Tiles(lines, apart, lines * apart * max(itemsizes))


def geometry_of(loop: Loop, arrays: Sequence[Any], itemsizes: Sequence[int], threads: int) -> Geometry:
    dimensions, between_segments = dimensions_of(loop, arrays)
    count, rank = len(itemsizes), len(dimensions)
    adds_rows = bool(loop.reduced) and loop.reduced[-1] != rank - 1
    trailing = rank - max([axis + 1 for axis in range(rank) if (axis in loop.reduced) == adds_rows], default=0)
    if loop.reduced and not adds_rows:
        start = rank - _run_of(dimensions[rank - trailing :])
        run, rest = dimensions[start:], []
    else:  # the order makes no difference here, so the strides may decide
        start = rank - trailing if adds_rows else 0
        last = merged(dimensions[start:]) or [Dimension(1, (0,) * count)]
        cut = len(last) - (1 if last[-1].size >= _SHORTEST_RUN // 2 else _run_of(last))
        run, rest = last[cut:], last[:cut]
    middle = merged([dimensions[axis] for axis in loop.reduced if axis < start])
    outer = merged([dimensions[axis] for axis in loop.kept if axis < start] + rest)
    length, period = math.prod(size for size, _ in run), math.prod(size for size, _ in run[1:])

    modes, along_run, tables = "", [], []
    for stream, itemsize in enumerate(itemsizes):
        own = merged([Dimension(size, (strides[stream],)) for size, strides in run])
        stride = own[0].strides[0]
        if len(own) > 1:
            modes, stride = modes + TABLED, run[0].strides[stream]
            tables += _offsets(run, stream, period)
        elif stride == 0:
            modes += SAME if adds_rows or any(strides[stream] for _, strides in middle) else FIXED
        else:
            modes += NEIGHBOURS if stride == itemsize else STRIDED
        along_run.append(stride)

    far = [
        n
        for n, stream in enumerate(loop.graph.streams)
        if stream.slot is not None and modes[n] == STRIDED and abs(along_run[n]) > _DENSE_BYTES and length >= SQUARE
    ]
    outer.sort(key=lambda axis: len(_dense_along(axis, far)))  # any of them can be the rows
    tiled, tiling = _dense_along(outer[-1], far) if outer else [], ROW_TILED
    rows, row_strides = outer.pop() if tiled or (outer and not adds_rows) else Dimension(1, (0,) * count)
    if not tiled and len(middle) == 1:
        tiled, tiling = _dense_along(middle[0], far), MIDDLE_TILED

    middle_size, outer_size = (math.prod(size for size, _ in axes) for axes in (middle, outer))
    if adds_rows:
        shared_out = -(-length * loop.segments // (threads * _SHORTEST_BLOCK)) * _SHORTEST_BLOCK
        block = min(_TILE_COLUMNS if tiled else _ADDED_BLOCK, shared_out)
    else:
        block = _BLOCK if loop.reduced else _TILE_COLUMNS if tiled else _TASK_ELEMENTS
    blocks = -(-length // block)
    pieces, across = (middle_size, blocks) if adds_rows else (middle_size * blocks, 1)
    segments = loop.segments if loop.reduced else pieces
    # The most that a task takes of the middle and of the run. A segment may start and end within a run.
    share = -(-pieces // segments)
    runs = share if adds_rows else min(middle_size, share // blocks + 2)
    columns = min(length, block if adds_rows else length if middle else share * block)
    tiles, run_elements = Tiles(0, 0, 0), min(length, columns + SQUARE)
    if tiled:
        own_rows = rows // -(-threads // (outer_size * across * segments))
        elements, wanted = runs * run_elements, max(SQUARE, own_rows)
        if tiling == MIDDLE_TILED:
            elements, wanted = run_elements, middle_size // segments
        tiles = _tiles(elements, [itemsizes[n] for n in tiled], wanted, threads)
        modes = "".join(tiling if tiles.lines and n in tiled else mode for n, mode in enumerate(modes))
    each = min(length, block) * pieces // segments if adds_rows else middle_size * length // segments
    rows_per_task = min(rows, tiles.lines if ROW_TILED in modes else max(1, _TASK_ELEMENTS // each))
    chunks, each = -(-rows // rows_per_task) * across, each * rows_per_task
    assert segments <= pieces
    padded = pieces * -(-min(length, block) // MAX_WIDTH) * MAX_WIDTH
    saves = bool(loop.reduced) and not adds_rows and padded <= LONGEST_SAVED_ROW

    lists = [[word for size, strides in reversed(axes) for word in (size, *strides)] for axes in (outer, middle)]
    outer_at = len(Fields._fields) + len(STRIDES) * count
    tasks = outer_size * chunks * segments
    fields = Fields(
        tasks=tasks,
        grain=max(1, _TASK_ELEMENTS // each),
        shares=2 * threads,
        segments=segments,
        pieces=pieces,
        blocks=blocks,
        block=block,
        run=length,
        period=period,
        rows=rows,
        rows_per_task=rows_per_task,
        chunks=chunks,
        scratch_elements=block if adds_rows else padded * saves,
        scratch_at=threads * len(tiled) * tiles.nbytes,
        tile_bytes=tiles.nbytes,
        lines=tiles.lines,
        line_elements=tiles.line_elements,
        run_elements=run_elements,
        outer_at=outer_at,
        middle_at=outer_at + len(lists[0]),
        tables_at=outer_at + len(lists[0]) + len(lists[1]),
    )
    words = [*fields, *row_strides, *along_run, *between_segments, *lists[0], *lists[1], *tables]
    return Geometry(adds_rows, bool(middle), saves, modes, fields, struct.pack(f"{len(words)}q", *words))
