"""Generated float32 matrix products, for AMD's processors with AVX-512, on which ATen's BLAS is slow."""

import ctypes
import functools
import math

import numpy as np

from tensorwire_server.backends.base import Array, Kernel
from tensorwire_server.backends.cpu.block import SCRATCH
from tensorwire_server.backends.cpu.buffers import Buffers
from tensorwire_server.backends.cpu.compiler import FEATURES, Code, processor
from tensorwire_server.backends.cpu.geometry import SQUARE
from tensorwire_server.backends.cpu.product_printer import COLUMNS, ROWS, Fields, ProductPrinter
from tensorwire_server.backends.cpu.threads import TEAM
from tensorwire_shared.calls import Call
from tensorwire_shared.dtypes import float32
from tensorwire_shared.specs import Spec

_WORK = range(1 << 18, 1 << 32)  # multiplications; NumPy's BLAS is as fast for more
_TERMS = range(SQUARE, 4097)  # so that a panel fits a core's cache
_FEWEST_ROWS, _MOST_ROWS = 48, 264  # of a task, each of which fills its panel afresh
_MOST_WASTE = 1.4  # by a last panel that overlaps
_Block = ctypes.c_int64 * (SCRATCH + len(Fields._fields))


def suits_this_processor() -> bool:
    return FEATURES.get("AVX512F", False) and processor().startswith("znver")


@functools.cache
def _code() -> Code:
    return Code(ProductPrinter().text())


def product_kernel(buffers: Buffers, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel | None:
    """For `matmul` or `linear` with one matrix as the second operand."""
    (first, second, *bias), (out,), is_linear = inputs, outputs, call.name == "linear"
    if any(spec.dtype != float32 for spec in inputs) or first.ndim < 2 or second.ndim != 2:
        return None
    rows, terms, columns = math.prod(first.shape[:-1]), first.shape[-1], second.shape[0 if is_linear else 1]
    panels, work = -(-columns // COLUMNS), rows * terms * columns
    if work not in _WORK or terms not in _TERMS or rows < ROWS or any(spec.shape != (columns,) for spec in bias):
        return None
    if columns < COLUMNS or panels * COLUMNS > _MOST_WASTE * columns:
        return None
    parts = max(-(-rows // _MOST_ROWS), min(-(-4 * TEAM.size // panels), rows // _FEWEST_ROWS))
    task_rows = min(rows, -(-rows // (parts * ROWS)) * ROWS)
    tasks, scratch_shape, empty = -(-rows // task_rows) * panels, (TEAM.size, terms, COLUMNS), buffers.empty
    counters = 0, 0, 0, tasks, *[0] * (SCRATCH - 4)

    def fn(x1: Array, x2: Array, row: Array = None) -> Array:
        x1, row = x1.reshape(rows, terms), None if row is None else np.ascontiguousarray(row)
        scratch, result = empty(scratch_shape, float32), empty(out.shape, float32)
        arrays = id(scratch), id(x1), id(x2), 0 if row is None else id(row), id(result)
        strides = x1.strides + (x2.strides[::-1] if is_linear else x2.strides)
        TEAM.run(_code(), _Block(*counters, *arrays, *strides, rows, terms, columns, task_rows), work // 4, tasks)
        return result

    workspace = 4 * math.prod(scratch_shape) + first.nbytes * (first.ndim > 2) + sum(spec.nbytes for spec in bias)
    return Kernel(call, inputs, outputs, fn, workspace)
