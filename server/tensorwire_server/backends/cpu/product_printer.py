"""A float32 matrix product as LLVM IR. Its block starts with the counters that every loop's does.

A task is some rows of the result by a panel's columns. It copies the second operand's to a dense panel, and then holds
`ROWS` rows of sums in registers while it walks down that panel. A last tile is moved back to end at the edge. What it
overlaps gets the same bits again, since an element's terms are always added in one order.
"""

import itertools
from typing import NamedTuple

from tensorwire_server.backends.cpu.block import CLAIMED, FINISHED, SCRATCH, THREADS, BlockPrinter
from tensorwire_server.backends.cpu.text import Variable
from tensorwire_server.backends.cpu.tiles import Span, copy_tile
from tensorwire_server.backends.cpu.vectors import Vectors
from tensorwire_shared.dtypes import float32

ROWS = 6
_RUN = 256  # terms that are added in sequence
_AHEAD_TERMS = 8


class Fields(NamedTuple):
    """The block's words from `SCRATCH` on. Arrays are given by their `id`, and strides are in bytes."""

    panels: int  # one for each thread
    first: int
    second: int
    bias: int  # a dense row, or 0
    out: int
    first_row_stride: int
    first_term_stride: int
    second_term_stride: int
    second_column_stride: int
    rows: int
    terms: int
    columns: int
    task_rows: int


class ProductPrinter(BlockPrinter):
    def __init__(self, lanes: int, columns: int, streams: bool) -> None:
        """With `streams`, the first operand is taken to come from memory and not from a cache."""
        super().__init__()
        self._streams = streams
        self._v, self._lanes, self._width = Vectors(self._f, lanes), lanes, columns

    def text(self) -> str:
        f = self._f
        panel_bytes, thread = f.integer("mul", self._field("terms"), 4 * self._width), self._count(THREADS, 1)
        with f.forever() as done:
            task = self._count(CLAIMED, 1)
            f.go_on_if(f.integer("icmp slt", task, self._word(3)), done)
            # Only now: by the time that a late helper gets here with no task, the arrays may have been freed.
            self._panel = self._moved(self._array("panels"), thread, panel_bytes)
            self._task(task)
            self._count(FINISHED, 1)
        return f.text("@run(ptr %block)")

    def _field(self, name: str) -> str:
        return self._word(SCRATCH + Fields._fields.index(name))

    def _array(self, name: str) -> str:
        return self._data(SCRATCH + Fields._fields.index(name))

    def _moved(self, pointer: str, count: str | int, stride: str | int) -> str:
        return self._f.offset(pointer, self._f.integer("mul", count, stride))

    def _task(self, task: str) -> None:
        f, field = self._f, self._field
        rows, across = (
            field("task_rows"),
            f.integer("sdiv", f.integer("add", field("columns"), self._width - 1), self._width),
        )
        top = f.least(f.integer("mul", f.integer("sdiv", task, across), rows), f.integer("sub", field("rows"), rows))
        left = f.integer("mul", f.integer("srem", task, across), self._width)
        column = f.least(left, f.integer("sub", field("columns"), self._width))
        self._fill_panel(column)
        biases = self._biases(column)
        with f.loop(0, rows, ROWS) as wanted:
            row = f.integer("add", top, f.least(wanted, f.integer("sub", rows, ROWS)))
            first, stride = self._array("first"), field("first_row_stride")
            starts = [self._moved(first, f.integer("add", row, n), stride) for n in range(ROWS)]
            before = f.integer("add", f.integer("mul", row, field("columns")), column)
            self._tile(starts, biases, self._moved(self._array("out"), before, 4))

    def _fill_panel(self, column: str) -> None:
        f, v, terms = self._f, self._v, self._field("terms")
        down, along = self._field("second_term_stride"), self._field("second_column_stride")
        source = self._moved(self._array("second"), column, along)
        for is_dense in f.either(f.integer("icmp eq", along, 4)):
            if is_dense:
                with f.loop(0, terms) as term:
                    origin, target = self._moved(source, term, down), self._moved(self._panel, term, 4 * self._width)
                    for at in range(0, 4 * self._width, 4 * self._lanes):
                        f.prefetch(self._moved(f.offset(origin, at), _AHEAD_TERMS, down))
                        v.store(f.offset(target, at), float32, None, v.load(f.offset(origin, at), float32, None))
            else:
                lines, columns = Span("0", terms, terms, down), Span("0", str(self._width), str(self._width), along)
                copy_tile(f, float32, source, self._panel, str(4 * self._width), lines, columns)

    def _biases(self, column: str) -> list[Variable]:
        f, v = self._f, self._v
        biases = [f.variable(v.type(float32), "zeroinitializer") for _ in range(self._width // self._lanes)]
        for has_bias in f.either(f.integer("icmp ne", self._field("bias"), 0)):
            for n, bias in enumerate(biases if has_bias else ()):
                start = self._moved(self._array("bias"), f.integer("add", column, n * self._lanes), 4)
                f.set(bias, v.load(start, float32, None))
        return biases

    def _tile(self, starts: list[str], biases: list[Variable], out: str) -> None:
        f, v, kind, terms = self._f, self._v, self._v.type(float32), self._field("terms")
        pitch, term_stride = f.integer("mul", self._field("columns"), 4), self._field("first_term_stride")
        lines = [self._moved(out, row, pitch) for row in range(ROWS)]
        places = [f.offset(line, 4 * n) for line in lines for n in range(0, self._width, self._lanes)]
        totals = [f.variable(kind, f.get(bias)) for _ in range(ROWS) for bias in biases]
        for place in places:
            f.prefetch(place, to_write=True)
        following = f.offset(starts[-1], self._field("first_row_stride"))  # the next tile's rows, if they are dense
        with f.loop(0, terms, _RUN) as begin:
            sums = [[f.variable(kind, "zeroinitializer") for _ in biases] for _ in starts]
            with f.loop(begin, f.least(f.integer("add", begin, _RUN), terms)) as term:
                line, at = self._moved(self._panel, term, 4 * self._width), f.integer("mul", term, term_stride)
                seconds = [v.load(f.offset(line, 4 * n), float32, None) for n in range(0, self._width, self._lanes)]
                if self._streams:
                    f.prefetch(self._moved(following, term, 4 * ROWS))
                for start, row in zip(starts, sums):
                    factor = v.splat(f.let(f"load float, ptr {f.offset(start, at)}, align 1"), "float")
                    for second, total in zip(seconds, row):
                        operands = [(kind, value) for value in (factor, second, f.get(total))]
                        f.set(total, f.call(kind, f"llvm.fma.v{self._lanes}f32", *operands))
            for total, part in zip(totals, itertools.chain(*sums)):
                f.set(total, v.binary("add", f.get(total), f.get(part), float32))
        for place, total in zip(places, totals):
            v.store(place, float32, None, f.get(total))
