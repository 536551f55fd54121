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
    v, scalar = Vectors(f, SQUARE), stored_type(dtype)
    with f.loop(columns.first, columns.end, SQUARE) as wanted_column:
        column = f.least(wanted_column, f.integer("sub", columns.size, SQUARE))
        sources = f.offset(source, f.integer("mul", column, columns.stride))
        targets = f.offset(target, f.integer("mul", column, dtype.itemsize))
        with f.loop(lines.first, lines.end, SQUARE) as wanted_line:
            line = f.least(wanted_line, f.integer("sub", lines.size, SQUARE))
            starts = _stepped(f, f.offset(sources, f.integer("mul", line, lines.stride)), columns.stride)
            square = [f.variable(v.of(scalar)) for _ in starts]
            for is_dense in f.either(f.integer("icmp eq", lines.stride, dtype.itemsize)):
                for variable, start in zip(square, starts):
                    if is_dense:
                        f.set(variable, v.load(start, dtype, None))
                    else:
                        f.set(variable, v.gather(start, dtype, None, lambda lane: f.integer("mul", lane, lines.stride)))
            for start in starts:
                f.prefetch(f.offset(start, f.integer("mul", columns.stride, _AHEAD_COLUMNS)))
            places = _stepped(f, f.offset(targets, f.integer("mul", line, pitch)), pitch)
            for place, vector in zip(places, _transposed(v, [f.get(variable) for variable in square], scalar)):
                v.store(place, dtype, None, vector)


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
