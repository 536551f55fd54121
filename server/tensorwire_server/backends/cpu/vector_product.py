"""A float32 vector times a matrix whose rows are dense, as a decoder has for each token.

Its time goes to reading the matrix, which a core does fastest at several places at once. So a task is `_STREAMS` runs
of rows, walked side by side. A last task is moved back to end at the edge, and what it overlaps gets the same bits.
"""

import ctypes
import functools
from typing import NamedTuple

import numpy as np

from tensorwire_server.backends.base import Array, Kernel
from tensorwire_server.backends.cpu.block import CLAIMED, SCRATCH, BlockPrinter
from tensorwire_server.backends.cpu.buffers import Buffers
from tensorwire_server.backends.cpu.compiler import FEATURES, Code
from tensorwire_server.backends.cpu.text import Variable
from tensorwire_server.backends.cpu.vectors import Vectors
from tensorwire_server.backends.cpu.volunteers import VOLUNTEERS
from tensorwire_shared.calls import Call
from tensorwire_shared.dtypes import float32
from tensorwire_shared.specs import Spec

_STREAMS, _STREAM_ELEMENTS = 8, 4096
_TERMS = range(64, 1 << 14)  # a lane adds its share of them in sequence
_FEWEST_ELEMENTS = 1 << 16
_TASKS_FOR_A_THREAD = 4


class _Fields(NamedTuple):
    """The block's words from `SCRATCH` on. Arrays are given by their `id`."""

    vector: int
    matrix: int
    out: int
    pitch: int  # in bytes
    rows: int
    terms: int
    stream_rows: int


class _Printer(BlockPrinter):
    def __init__(self, lanes: int) -> None:
        super().__init__()
        self._v = Vectors(self._f, lanes)

    def text(self) -> str:
        f = self._f
        with f.forever() as done:
            task = self._count(CLAIMED, 1)
            f.go_on_if(f.integer("icmp slt", task, self._word(3)), done)
            each = self._field("stream_rows")
            span = f.integer("mul", each, _STREAMS)
            top = f.least(f.integer("mul", task, span), f.integer("sub", self._field("rows"), span))
            with f.loop(top, f.integer("add", top, each)) as first:
                self._rows([f.integer("add", first, f.integer("mul", each, n)) for n in range(_STREAMS)])
        return f.text("@run(ptr %block)")

    def _field(self, name: str) -> str:
        return self._word(SCRATCH + _Fields._fields.index(name))

    def _array(self, name: str) -> str:
        return self._data(SCRATCH + _Fields._fields.index(name))

    def _rows(self, rows: list[str]) -> None:
        f, v, terms = self._f, self._v, self._field("terms")
        vector, matrix, out = map(self._array, ("vector", "matrix", "out"))
        sums = {
            f.offset(matrix, f.integer("mul", row, self._field("pitch"))): f.variable(
                v.type(float32), "zeroinitializer"
            )
            for row in rows
        }
        whole = f.integer("and", terms, -v.width)
        with f.loop(0, whole, v.width) as term:
            self._add(vector, sums, term, None)
        for is_even in f.either(f.integer("icmp eq", whole, terms)):
            if not is_even:
                self._add(vector, sums, whole, f.integer("sub", terms, whole))
        for row, total in zip(rows, sums.values()):
            one = v.across("sum", f.get(total), float32)
            Vectors(f, 1).store(f.offset(out, f.integer("mul", row, 4)), float32, None, one)

    def _add(self, vector: str, sums: dict[str, Variable], term: str, count: str | None) -> None:
        f, v, kind = self._f, self._v, self._v.type(float32)
        at = f.integer("mul", term, 4)
        factor = v.load(f.offset(vector, at), float32, count)
        for start, total in sums.items():
            operands = factor, v.load(f.offset(start, at), float32, count), f.get(total)
            f.set(total, f.call(kind, f"llvm.fma.v{v.width}f32", *[(kind, value) for value in operands]))


@functools.cache
def _code() -> Code:
    return Code(_Printer(16 if FEATURES.get("AVX512F") else 8).text())


_Block = ctypes.c_int64 * (SCRATCH + len(_Fields._fields))


def vector_kernel(buffers: Buffers, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel | None:
    """For `linear` and `matmul`. A matrix that lies the other way is left to NumPy."""
    (first, second, *_), (out,), is_linear = inputs, outputs, call.name == "linear"
    if any(spec.dtype != float32 for spec in inputs) or second.ndim != 2 or second.size < _FEWEST_ELEMENTS:
        return None
    shape, rows, terms = out.shape, out.size, first.shape[-1]
    if first.size != terms or terms not in _TERMS or rows < _STREAMS or rows * terms != second.size:
        return None
    stream_rows = min(rows // _STREAMS, -(-_STREAM_ELEMENTS // terms))
    tasks, empty = -(-rows // (_STREAMS * stream_rows)), buffers.empty
    start = _Block(0, 0, 0, tasks, *[0] * (SCRATCH - 4), *_Fields(0, 0, 0, 0, rows, terms, stream_rows))

    def fn(x: Array, x2: Array, row: Array = None) -> Array:
        matrix, result = x2 if is_linear else x2.T, empty(shape, float32)
        pitch, step = matrix.strides
        if step == 4:
            x, block = np.ascontiguousarray(x), _Block.from_buffer_copy(start)
            block[SCRATCH : SCRATCH + 4] = [id(x), id(matrix), id(result), pitch]
            VOLUNTEERS.run(_code(), block, tasks // _TASKS_FOR_A_THREAD)
        else:
            np.matmul(x.reshape(terms), matrix.T, out=result.reshape(rows))
        return result if row is None else np.add(result, row, out=result)

    return Kernel(call, inputs, outputs, fn, first.nbytes)
