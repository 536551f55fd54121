"""A loop as LLVM IR: the nests that `geometry` describes, around the instructions of `vectors`.

The function takes one block of 8-byte words. It starts with three counters that the threads share. Then come a NumPy
array for scratch, one for each stream, the arguments, and the geometry. Any number of threads may call it with the
same block, and each claims tasks until none is left.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorwire_server.backends.cpu import geometry as g
from tensorwire_server.backends.cpu.block import CLAIMED, FINISHED, SCRATCH, THREADS, BlockPrinter
from tensorwire_server.backends.cpu.text import Variable
from tensorwire_server.backends.cpu.tiles import Range, Span, copy_tile, span
from tensorwire_server.backends.cpu.totals import RowTotal, wide_dtype
from tensorwire_server.backends.cpu.vectors import Vectors, stored_type
from tensorwire_server.backends.loops.graph import FUNCTIONS, Node, depths, identity, is_float_sum, needed
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType

_AHEAD_BYTES = 1024
_COSTLY = FUNCTIONS | {"rem", "position"}


class Shape(NamedTuple):
    """All that the code depends on."""

    nodes: tuple[Node, ...]
    stored: tuple[DType, ...]  # by stream
    stores: tuple[tuple[int, bool], ...]  # for the last streams: a node, and whether it has every axis
    arguments: int
    adds_rows: bool
    has_middle: bool
    saves: bool
    modes: str
    width: int
    short_row: int = 0  # the length of a reduced row that is one vector, and so needs no loop


class Printer(BlockPrinter):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._shape, self._nodes, self._modes = shape, shape.nodes, shape.modes
        self._v = Vectors(self._f, shape.width)
        self._streams = range(len(shape.stored))
        self._positions = {node.data for node in shape.nodes if node.op == "position"}
        self._tiled = [n for n in self._streams if self._modes[n] in (g.ROW_TILED, g.MIDDLE_TILED)]
        self._geometry = SCRATCH + 1 + len(shape.stored) + shape.arguments
        stores = list(enumerate(shape.stores, len(shape.stored) - len(shape.stores)))
        self._full = {stream: id for stream, (id, is_full) in stores if is_full and self._modes[stream] != g.FIXED}
        self._small = {stream: id for stream, (id, _) in stores if stream not in self._full}
        self._live = needed(shape.nodes, [id for id, _ in shape.stores], {})
        self._varies: list[bool] = []  # within a row
        for node in shape.nodes:
            moves = node.op in ("load", "position") and self._modes[node.data] != g.FIXED
            self._varies.append(moves or (node.op != "reduce" and any(self._varies[arg] for arg in node.args)))
        self.scratch_arrays = 0  # each has the geometry's `scratch_elements`, of up to 8 bytes

    def text(self) -> str:
        f = self._f
        self._thread = self._count(THREADS, 1)
        with f.forever() as done:
            left = f.integer("sub", self._field("tasks"), self._count(CLAIMED, 0))
            share = f.integer("sdiv", left, self._field("shares"))
            claim = f.call("i64", "llvm.smax.i64", ("i64", share), ("i64", self._field("grain")))
            first = self._count(CLAIMED, claim)
            f.go_on_if(f.integer("icmp slt", first, self._field("tasks")), done)
            last = f.least(f.integer("add", first, claim), self._field("tasks"))
            with f.loop(first, last) as task:
                self._task(task)
            self._count(FINISHED, f.integer("sub", last, first))
        return f.text("@run(ptr %block)")

    def _field(self, name: str) -> str:
        return self._word(self._geometry + g.Fields._fields.index(name))

    def _stride(self, name: str, stream: int) -> str:
        return self._word(self._geometry + len(g.Fields._fields) + g.STRIDES.index(name) * len(self._streams) + stream)

    def _scratch(self, number: int) -> str:
        f, nbytes = self._f, self._f.integer("mul", self._field("scratch_elements"), 8)
        index = f.integer("add", f.integer("mul", self._thread, self.scratch_arrays), number)
        return f.offset(f.offset(self._data(SCRATCH), self._field("scratch_at")), f.integer("mul", index, nbytes))

    def _pitch(self, stream: int) -> str:
        return self._f.integer("mul", self._field("line_elements"), self._shape.stored[stream].itemsize)

    def _tile(self, stream: int, line: str, element: str) -> str:
        """Where line 0 would start, if the thread's tile starts at this element of this line."""
        f = self._f
        number = f.integer("add", f.integer("mul", self._thread, len(self._tiled)), self._tiled.index(stream))
        start = f.offset(self._data(SCRATCH), f.integer("mul", number, self._field("tile_bytes")))
        before = f.integer("add", f.integer("mul", line, self._field("line_elements")), element)
        return f.offset(start, f.integer("mul", before, -self._shape.stored[stream].itemsize))

    def _in_run(self, stream: int, pointer: str, middle: str) -> str:
        """A line of rows holds one run after another."""
        elements = self._f.integer("mul", middle, self._field("run_elements"))
        return self._f.offset(pointer, self._f.integer("mul", elements, self._shape.stored[stream].itemsize))

    def _columns(self, stream: int, columns: Range) -> Span:
        return span(self._f, columns, self._field("run"), self._stride("run", stream))

    def _tile_rows(self, stream: int, pointers: list[str], rows: Range, middles: Range, columns: Range) -> str:
        """Copy the task's part of its rows. Gives where row 0 would be."""
        f, own = self._f, self._columns(stream, columns)
        lines = span(f, rows, self._field("rows"), self._stride("row", stream))
        before = f.integer("add", f.integer("mul", middles[0], self._field("run_elements")), own.first)
        tile = self._tile(stream, lines.first, before)
        with f.loop(*middles) as middle:
            sources = self._walked(pointers, [stream], "middle", middle) if self._shape.has_middle else pointers
            target = self._in_run(stream, tile, middle)
            copy_tile(f, self._shape.stored[stream], sources[stream], target, self._pitch(stream), lines, own)
        return tile

    def _runs(
        self, pointers: list[str], streams: Sequence[int], columns: Range, limit: str
    ) -> Callable[[str], list[str]]:
        """Gives what moves the streams to an index into the middle. The indices must come in order, below `limit`.

        It copies tiles as it goes. They have a multiple of `SQUARE` lines, so each such batch of results stays valid.
        """
        f, untiled = self._f, [n for n in streams if n not in self._tiled]
        tiles = {n: f.variable("ptr", "null") for n in streams if self._modes[n] == g.MIDDLE_TILED}
        copied, axis = f.variable("i64", 0), f.integer("add", self._field("middle_at"), self._geometry)

        def copy_from(line: str) -> None:
            f.set(copied, f.least(f.integer("add", line, self._field("lines")), limit))
            for stream, variable in tiles.items():
                stride = self._word(f.integer("add", axis, 1 + stream))
                lines, own = span(f, (line, f.get(copied)), self._word(axis), stride), self._columns(stream, columns)
                tile = self._tile(stream, lines.first, own.first)
                copy_tile(f, self._shape.stored[stream], pointers[stream], tile, self._pitch(stream), lines, own)
                f.set(variable, tile)

        def moved_to(middle: str) -> list[str]:
            moved = self._walked(pointers, untiled, "middle", middle)
            if tiles:
                for is_there in f.either(f.integer("icmp slt", middle, f.get(copied))):
                    if not is_there:
                        copy_from(middle)
            for stream in streams:
                if stream in tiles:
                    moved[stream] = f.offset(f.get(tiles[stream]), f.integer("mul", middle, self._pitch(stream)))
                elif stream in self._tiled:
                    moved[stream] = self._in_run(stream, pointers[stream], middle)
            return moved

        return moved_to

    def _divmod(self, number: str, divisor: str) -> tuple[str, str]:
        return self._f.integer("udiv", number, divisor), self._f.integer("urem", number, divisor)

    def _moved(self, pointers: Sequence[str], streams: Iterable[int], name: str, steps: str) -> list[str]:
        f, moved = self._f, list(pointers)
        for stream in streams:
            moved[stream] = f.offset(pointers[stream], f.integer("mul", steps, self._stride(name, stream)))
        return moved

    def _walked(self, pointers: Sequence[str], streams: Sequence[int], axes: str, index: str) -> list[str]:
        """The pointers at a flat index into the outer or the middle axes."""
        f, moved = self._f, list(pointers)
        rest, variables = f.variable("i64", index), {stream: f.variable("ptr", pointers[stream]) for stream in streams}
        at = f.variable("i64", f.integer("add", self._field(f"{axes}_at"), self._geometry))
        with f.forever() as done:
            remaining, word = f.get(rest), f.get(at)
            f.go_on_if(f.integer("icmp ne", remaining, 0), done)
            size, steps = self._word(word), f.variable("i64")
            for is_last in f.either(f.integer("icmp ult", remaining, size)):
                quotient, remainder = ("0", remaining) if is_last else self._divmod(remaining, size)
                f.set(rest, quotient)
                f.set(steps, remainder)
            for stream, variable in variables.items():
                stride = self._word(f.integer("add", word, 1 + stream))
                f.set(variable, f.offset(f.get(variable), f.integer("mul", f.get(steps), stride)))
            f.set(at, f.integer("add", word, 1 + len(self._streams)))
        for stream, variable in variables.items():
            moved[stream] = f.get(variable)
        return moved

    def _task(self, task: str) -> None:
        f = self._f
        rest, segment = self._divmod(task, self._field("segments"))
        outer, chunk = self._divmod(rest, self._field("chunks"))
        bases = ["null" if n in self._positions else self._data(SCRATCH + 1 + n) for n in self._streams]
        pointers = self._moved(self._walked(bases, self._streams, "outer", outer), self._small, "segment", segment)
        lowest, highest = (
            f.integer("udiv", f.integer("mul", number, self._field("pieces")), self._field("segments"))
            for number in (segment, f.integer("add", segment, 1))
        )
        pieces, values = (lowest, highest), dict[int, str]()
        for id in self._live:  # those that are the same for every row
            node = self._nodes[id]
            if node.op not in ("load", "position", "reduce") and all(arg in values for arg in node.args):
                self._compute([id], values, pointers)
        block, blocks, run = self._field("block"), self._field("blocks"), self._field("run")
        if self._shape.adds_rows:
            chunk, number = self._divmod(chunk, blocks)
            begin = f.integer("mul", number, block)
            middles, columns = pieces, (begin, f.least(f.integer("add", begin, block), run))
        else:
            start = self._divmod(pieces[0], blocks)
            middles = start[0], f.integer("add", f.integer("udiv", f.integer("sub", pieces[1], 1), blocks), 1)
            begin, end = (f.least(f.integer("mul", piece, block), run) for piece in pieces)
            columns = ("0", run) if self._shape.has_middle else (begin, end)
        first = f.integer("mul", chunk, self._field("rows_per_task"))
        rows = first, f.least(f.integer("add", first, self._field("rows_per_task")), self._field("rows"))
        tiles = {
            n: self._tile_rows(n, pointers, rows, middles, columns) for n in self._tiled if g.ROW_TILED in self._modes
        }
        with f.loop(*rows) as row:
            moved = self._moved(pointers, self._streams, "row", row)
            for stream, tile in tiles.items():
                moved[stream] = f.offset(tile, f.integer("mul", row, self._pitch(stream)))
            if self._shape.adds_rows:
                self._add_rows(moved, values, middles, columns)
            else:
                self._row(moved, values, pieces, start, middles[1])

    def _row(
        self, pointers: list[str], values: dict[int, str], pieces: Range, start: tuple[str, str], limit: str
    ) -> None:
        f, v, nodes, depth = self._f, self._v, self._nodes, depths(self._nodes)
        reductions = [id for id in self._live if nodes[id].op == "reduce"]
        count = max([depth[id] for id in reductions] + [depth[id] + 1 for id in self._full.values()], default=0)
        passes = [[id for id in reductions if depth[id] == number] for number in range(1, count + 1)]
        roots = [[nodes[id].args[0] for id in ids] for ids in passes]
        for last in roots[-1:]:
            last += self._full.values()
        saved = self._worth_saving(roots) if self._shape.saves else {}
        self.scratch_arrays = len(saved)
        scratch = {id: self._scratch(number) for number, id in enumerate(saved)}
        for number, ids in enumerate(passes):
            earlier = [id for id, first in saved.items() if first < number]
            wanted = needed(nodes, roots[number], {*values, *earlier})
            self._compute([id for id in wanted if not self._varies[id]], values, pointers)
            earlier = [id for id in earlier if id in roots[number] or any(id in nodes[n].args for n in wanted)]
            totals, cursor = {id: RowTotal(v, nodes[id]) for id in ids}, f.variable("i64", 0)
            for moved, begin, end in self._pieces(pointers, pieces, start, limit):
                for index, sums in self._vectors(begin, end, totals):
                    inner, at = dict(values), f.get(cursor)
                    places = {
                        id: f.offset(x, f.integer("mul", at, nodes[id].dtype.itemsize)) for id, x in scratch.items()
                    }
                    for id in earlier:
                        inner[id] = v.loaded(v.load(places[id], nodes[id].dtype, None), nodes[id].dtype)
                    self._prefetch(moved, index, number, count)
                    self._step(roots[number], inner, moved, index, end, self._full if number == count - 1 else {}, sums)
                    for id in (id for id, first in saved.items() if first == number):
                        v.store(places[id], nodes[id].dtype, None, v.storable(inner[id], nodes[id].dtype))
                    f.set(cursor, f.integer("add", at, v.width))
            values.update((id, total.result()) for id, total in totals.items())
        self._compute(needed(nodes, self._small.values(), values), values, pointers)
        for stream, id in self._small.items():
            scalar = stored_type(self._shape.stored[stream])
            element = v.lane(v.storable(values[id], self._shape.stored[stream]), scalar)
            f.do(f"store {scalar} {element}, ptr {pointers[stream]}, align 1")

    def _vectors(
        self, begin: str, end: str, totals: Mapping[int, RowTotal]
    ) -> Iterator[tuple[str, dict[int, Variable]]]:
        """The loop over a piece. Gives each vector's index, and the parts to combine its terms with."""
        f, width, is_short = self._f, self._v.width, self._shape.short_row
        has_sums = any(is_float_sum(self._nodes[id]) for id in totals) and not is_short
        step = g.TERMS_AT_A_TIME * width
        with f.loop(begin, end, step) if has_sums else contextlib.nullcontext(begin) as first:
            parts = {id: self._accumulator(id) for id in totals}
            last = f.least(f.integer("add", first, step), end) if has_sums else end
            with contextlib.nullcontext(first) if is_short else f.loop(first, last, width) as index:
                yield index, parts
            for id, total in totals.items():
                total.add(f.get(parts[id]))

    def _prefetch(self, pointers: Sequence[str], index: str, number: int, passes: int) -> None:
        """Keep memory busy during the passes that find their row in the cache: fetch the result, and the next row."""
        f = self._f
        for stream in (n for n in self._streams if self._modes[n] == g.NEIGHBOURS and n not in self._positions):
            itemsize, is_store = self._shape.stored[stream].itemsize, stream in self._full
            if number != passes - (2 if is_store else 1):
                continue
            ahead = 0 if is_store else self._stride("row", stream) if passes > 1 else _AHEAD_BYTES
            address = f.offset(f.offset(pointers[stream], f.integer("mul", index, itemsize)), ahead)
            for line in range(0, self._v.width * itemsize, 64):
                f.prefetch(f.offset(address, line), is_store)

    def _worth_saving(self, roots: Sequence[Sequence[int]]) -> dict[int, int]:
        """The costly nodes that a later pass needs again, and the pass that first computes each."""
        nodes, first, saved, costly = self._nodes, dict[int, int](), dict[int, int](), set[int]()
        for id in self._live:
            if self._varies[id] and (nodes[id].op in _COSTLY or costly.intersection(nodes[id].args)):
                costly.add(id)
        costly -= {id for id in costly if nodes[id].op == "position"}
        for number, wanted in enumerate(roots):
            again = {id for id in first if id in costly} | {id for id in self._live if nodes[id].op == "reduce"}
            fresh = needed(nodes, wanted, again)
            used = {*wanted, *(arg for id in fresh for arg in nodes[id].args)}
            saved |= {id: first[id] for id in sorted(used & costly) if id in first}
            first = dict.fromkeys(fresh, number) | first
        return saved

    def _pieces(
        self, pointers: list[str], pieces: Range, start: tuple[str, str], limit: str
    ) -> Iterator[tuple[list[str], str, str]]:
        """The loop over a row's pieces. Gives the pointers at the start of the run, and the piece's range in it."""
        if self._shape.short_row:
            yield pointers, "0", str(self._shape.short_row)
            return
        f, size = self._f, self._field("block")
        middle, begin = f.variable("i64", start[0]), f.variable("i64", f.integer("mul", start[1], size))
        moving = [stream for stream in self._streams if self._modes[stream] != g.FIXED]
        moved_to = self._runs(pointers, moving, ("0", self._field("run")), limit)
        with f.loop(*pieces):
            moved = moved_to(f.get(middle)) if self._shape.has_middle else pointers
            end = f.least(f.integer("add", f.get(begin), size), self._field("run"))
            yield moved, f.get(begin), end
            wraps = f.integer("icmp eq", end, self._field("run"))
            f.set(begin, f.let(f"select i1 {wraps}, i64 0, i64 {end}"))
            f.set(middle, f.integer("add", f.get(middle), f.let(f"zext i1 {wraps} to i64")))

    def _add_rows(self, pointers: list[str], values: dict[int, str], rows: Range, columns: Range) -> None:
        f, v, nodes = self._f, self._v, self._nodes
        ids = [id for id in self._live if nodes[id].op == "reduce"]
        roots = [*(nodes[id].args[0] for id in ids), *self._full.values()]
        moving = [nodes[id].data for id in needed(nodes, roots, {}) if nodes[id].op in ("load", "position")]
        tables = {stream: f.variable(f"[{g.TERMS_AT_A_TIME} x ptr]").address for stream in (*moving, *self._full)}
        self.scratch_arrays, wide = len(ids), {id: wide_dtype(nodes[id]) for id in ids}
        scratch = {id: self._scratch(number) for number, id in enumerate(ids)}
        begin, end = columns

        def total(id: int, index: str) -> str:
            return f.offset(scratch[id], f.integer("mul", f.integer("sub", index, begin), wide[id].itemsize))

        def entry(stream: int, row: str) -> str:
            return f.let(f"getelementptr ptr, ptr {tables[stream]}, i64 {row}")

        with f.loop(begin, end, v.width) as index:
            for id in ids:
                v.store(total(id, index), wide[id], None, v.constant(identity(nodes[id]), wide[id]))
        moved_to = self._runs(pointers, list(tables), columns, rows[1])
        with f.loop(rows[0], rows[1], g.TERMS_AT_A_TIME) as first:
            count = f.least(f.integer("sub", rows[1], first), g.TERMS_AT_A_TIME)
            with f.loop(0, count) as row:
                moved = moved_to(f.integer("add", first, row))
                for stream in tables:
                    f.do(f"store ptr {moved[stream]}, ptr {entry(stream, row)}")
            with f.loop(begin, end, v.width) as index:
                sums = {id: self._accumulator(id) for id in ids}
                with f.loop(0, count) as row:
                    moved = [f.let(f"load ptr, ptr {entry(n, row)}") if n in tables else "" for n in self._streams]
                    self._step(roots, dict(values), moved, index, end, self._full, sums)
                for id in ids:
                    dtype, place = wide[id], total(id, index)
                    part = v.cast(f.get(sums[id]), nodes[id].dtype, dtype)
                    v.store(place, dtype, None, v.combine(nodes[id].data, v.load(place, dtype, None), part, dtype))
        with f.loop(begin, end, v.width) as index:
            for id in ids:
                values[id] = v.cast(v.load(total(id, index), wide[id], None), wide[id], nodes[id].dtype)
            self._step(list(self._small.values()), values, pointers, index, end, self._small, {})

    def _accumulator(self, id: int) -> Variable:
        node = self._nodes[id]
        return self._f.variable(self._v.type(node.dtype), self._v.constant(identity(node), node.dtype))

    def _step(
        self,
        roots: Sequence[int],
        values: dict[int, str],
        pointers: Sequence[str],
        index: str,
        end: str,
        stores: dict[int, int],
        sums: dict[int, Variable],
    ) -> None:
        """One vector. Only the loads and the stores differ for the last, so the arithmetic is compiled once.

        Every load comes before any store, since a result may have taken over an operand's storage.
        """
        f, v, nodes, stored = self._f, self._v, self._nodes, self._shape.stored
        wanted, left = needed(nodes, roots, values), f.integer("sub", end, index)
        whole = f.integer("icmp sge", left, v.width)
        loads = {id: f.variable(v.of(stored_type(stored[nodes[id].data]))) for id in wanted if nodes[id].op == "load"}
        for is_whole in f.either(whole):
            for id, variable in loads.items():
                f.set(variable, self._read(nodes[id].data, pointers, index, None if is_whole else left))
        for id, variable in loads.items():
            values[id] = v.loaded(f.get(variable), stored[nodes[id].data])
        self._compute([id for id in wanted if id not in loads], values, pointers, index)
        narrowed = {stream: v.storable(values[id], stored[stream]) for stream, id in stores.items()}
        for is_whole in f.either(whole):
            for stream, vector in narrowed.items():
                address = f.offset(pointers[stream], f.integer("mul", index, stored[stream].itemsize))
                v.store(address, stored[stream], None if is_whole else left, vector)
            for id, variable in sums.items():
                node, term = nodes[id], values[nodes[id].args[0]]
                if not is_whole:
                    term = v.select(v.first_lanes(left), term, v.constant(identity(node), node.dtype), node.dtype)
                f.set(variable, v.combine(node.data, f.get(variable), term, node.dtype))

    def _compute(self, ids: Iterable[int], values: dict[int, str], pointers: Sequence[str], index: str = "0") -> None:
        v = self._v
        for id in ids:
            node = self._nodes[id]
            if node.op == "argument":
                scalar = stored_type(node.dtype)
                word = self._word(self._geometry - self._shape.arguments + node.data, scalar)
                values[id] = v.loaded(v.splat(word, scalar), node.dtype)
            elif node.op == "load":
                values[id] = v.loaded(self._read(node.data, pointers, index, None), self._shape.stored[node.data])
            elif node.op == "position":
                values[id] = self._position(node.data, pointers[node.data], index)
            else:
                values[id] = v.compute(self._nodes, id, values)

    def _in_table(self, stream: int, pointer: str, index: str) -> tuple[str, str]:
        """Where the index's period starts, and where the table has its lanes' offsets from there."""
        f = self._f
        periods, rest = self._divmod(index, self._field("period"))
        word = self._geometry + self._modes[:stream].count(g.TABLED) * g.TABLE_WORDS
        word_at = f.integer("add", f.integer("add", self._field("tables_at"), rest), word)
        start = f.offset(pointer, f.integer("mul", periods, self._stride("run", stream)))
        return start, f.let(f"getelementptr i64, ptr %block, i64 {word_at}")

    def _read(self, stream: int, pointers: Sequence[str], index: str, count: str | None) -> str:
        f, v, mode, dtype, pointer = self._f, self._v, self._modes[stream], self._shape.stored[stream], pointers[stream]
        if mode in (g.FIXED, g.SAME):
            return v.splat(f.let(f"load {stored_type(dtype)}, ptr {pointer}, align 1"), stored_type(dtype))
        if mode == g.NEIGHBOURS or stream in self._tiled:
            return v.load(f.offset(pointer, f.integer("mul", index, dtype.itemsize)), dtype, count)
        if mode == g.STRIDED:
            stride = self._stride("run", stream)
            start = f.offset(pointer, f.integer("mul", index, stride))
            return v.gather(start, dtype, count, lambda lane: f.integer("mul", lane, stride))
        start, table = self._in_table(stream, pointer, index)
        return v.gather(
            start, dtype, count, lambda lane: f.let(f"load i64, ptr {f.offset(table, f.integer('mul', lane, 8))}")
        )

    def _position(self, stream: int, pointer: str, index: str) -> str:
        f, v, mode = self._f, self._v, self._modes[stream]
        if mode == g.TABLED:
            start, table = self._in_table(stream, pointer, index)
            offsets = v.load(table, dtypes.int64, None)
        else:
            stride = "1" if mode == g.NEIGHBOURS else self._stride("run", stream)
            start = f.offset(pointer, f.integer("mul", index, stride))
            offsets = v.binary("mul", v.lanes, v.splat(stride, "i64"), dtypes.int64)
        return v.binary("add", v.splat(f.let(f"ptrtoint ptr {start} to i64"), "i64"), offsets, dtypes.int64)
