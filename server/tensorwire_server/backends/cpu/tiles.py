"""Copying a part of a transposed operand to a thread's scratch, where a loop finds its elements side by side.

A *line* is the run at one index of the axis along which the operand is dense, and a *column* is an index into the run.
"""

from typing import NamedTuple, TypeAlias

from tensorwire_server.backends.cpu.geometry import SQUARE
from tensorwire_server.backends.cpu.text import Function
from tensorwire_server.backends.cpu.vectors import Vectors, stored_type
from tensorwire_shared.dtypes import DType

_AHEAD_COLUMNS = 2 * SQUARE
Range: TypeAlias = tuple[str, str]  # the first index, and the one after the last


class Span(NamedTuple):
    """The indices to copy along one axis. Whole squares are copied, so a few that follow may be, within the axis."""

    first: str  # at most `size - SQUARE`
    end: str
    size: str
    stride: str  # the operand's, in bytes


def span(f: Function, wanted: Range, size: str, stride: str) -> Span:
    return Span(f.least(wanted[0], f.integer("sub", size, SQUARE)), wanted[1], size, stride)


def copy_tile(f: Function, dtype: DType, source: str, target: str, pitch: str, lines: Span, columns: Span) -> None:
    """Both pointers are to line 0 and column 0, even if that is not in the tile. `pitch` is the target's stride."""
    for is_dense in f.either(f.integer("icmp eq", lines.stride, dtype.itemsize)):
        with f.loop(columns.first, columns.end, SQUARE) as wanted:
            column = f.least(wanted, f.integer("sub", columns.size, SQUARE))
            sources = f.offset(source, f.integer("mul", column, columns.stride))
            targets = f.offset(target, f.integer("mul", column, dtype.itemsize))
            (_by_squares if is_dense else _by_lines)(f, dtype, sources, targets, pitch, lines, columns.stride)


def _by_squares(f: Function, dtype: DType, source: str, target: str, pitch: str, lines: Span, stride: str) -> None:
    v = Vectors(f, SQUARE)
    with f.loop(lines.first, lines.end, SQUARE) as wanted:
        line = f.least(wanted, f.integer("sub", lines.size, SQUARE))
        starts = _stepped(f, f.offset(source, f.integer("mul", line, dtype.itemsize)), stride)
        square = _transposed(v, [v.load(start, dtype, None) for start in starts], stored_type(dtype))
        for start in starts:
            f.prefetch(f.offset(start, f.integer("mul", stride, _AHEAD_COLUMNS)))
        for place, vector in zip(_stepped(f, f.offset(target, f.integer("mul", line, pitch)), pitch), square):
            v.store(place, dtype, None, vector)


def _by_lines(f: Function, dtype: DType, source: str, target: str, pitch: str, lines: Span, stride: str) -> None:
    v = Vectors(f, SQUARE)
    with f.loop(lines.first, lines.end) as line:
        start = f.offset(source, f.integer("mul", line, lines.stride))
        vector = v.gather(start, dtype, None, lambda lane: f.integer("mul", lane, stride))
        v.store(f.offset(target, f.integer("mul", line, pitch)), dtype, None, vector)


def _stepped(f: Function, pointer: str, stride: str) -> list[str]:
    pointers = [pointer]
    while len(pointers) < SQUARE:
        pointers.append(f.offset(pointers[-1], stride))
    return pointers


def _transposed(v: Vectors, vectors: list[str], scalar: str) -> list[str]:
    """By the three rounds of shuffles that x86 has single instructions for."""

    def shuffled(first: int, second: int, picks: tuple[int, ...], shift: int) -> str:
        mask = ", ".join(f"i32 {pick + shift}" for pick in picks)
        kind = v.of(scalar)
        return v.function.let(f"shufflevector {kind} {vectors[first]}, {kind} {vectors[second]}, <8 x i32> <{mask}>")

    vectors = [shuffled(n, n + 1, (0, 8, 1, 9, 4, 12, 5, 13), shift) for n in (0, 2, 4, 6) for shift in (0, 2)]
    vectors = [shuffled(n, n + 2, (0, 1, 8, 9, 4, 5, 12, 13), shift) for n in (0, 1, 4, 5) for shift in (0, 2)]
    return [shuffled(n, n + 4, (0, 1, 2, 3, 8, 9, 10, 11), shift) for shift in (0, 4) for n in range(4)]
