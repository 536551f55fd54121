"""Generated float32 matrix products, for AMD's processors, on which ATen's BLAS is slow."""

import ctypes
import functools
import math
from collections.abc import Callable

import numpy as np

from tensorwire_server.backends.base import Array, Kernel
from tensorwire_server.backends.cpu.block import SCRATCH
from tensorwire_server.backends.cpu.buffers import Buffers
from tensorwire_server.backends.cpu.compiler import FEATURES, Code, processor
from tensorwire_server.backends.cpu.geometry import SQUARE
from tensorwire_server.backends.cpu.product_printer import ROWS, Fields, ProductPrinter
from tensorwire_server.backends.cpu.threads import TEAM
from tensorwire_shared.calls import Call
from tensorwire_shared.dtypes import float32
from tensorwire_shared.specs import Shape, Spec

_WORK = range(1 << 18, 1 << 32)  # multiplications; NumPy's BLAS is as fast for more
_TERMS = range(SQUARE, 4097)  # so that a panel fits a core's cache
_FEWEST_ROWS, _MOST_ROWS = 48, 264  # of a task, each of which fills its panel afresh
_MOST_WASTE = 1.4  # by a last panel that overlaps
_WIDE, _NARROW = (16, 64), (8, 16)  # lanes and a panel's columns: 24 of AVX-512's 32 registers, and 12 of AVX2's 16
_FEW_ROWS = range(16, 97)
_NOTHING = np.float32(-0.0)
_Block = ctypes.c_int64 * (SCRATCH + len(Fields._fields))
_Product = Callable[[Array, Array, Array], Array]


def suits_this_processor(feature: str) -> bool:
    return FEATURES.get(feature, False) and processor().startswith("znver")


@functools.cache
def _code(tile: tuple[int, int]) -> Code:
    return Code(ProductPrinter(*tile, streams=tile == _NARROW).text())


def _product(
    buffers: Buffers, tile: tuple[int, int], shape: Shape, rows: int, terms: int, columns: int
) -> _Product | None:
    """It takes two matrices, and a dense row to add or None."""
    width, work, empty = tile[1], rows * terms * columns, buffers.empty
    panels = -(-columns // width)
    if work not in _WORK or terms not in _TERMS or rows < ROWS or columns < width:
        return None
    if panels * width > _MOST_WASTE * columns:
        return None
    parts = max(-(-rows // _MOST_ROWS), min(-(-4 * TEAM.size // panels), rows // _FEWEST_ROWS))
    task_rows = min(rows, -(-rows // (parts * ROWS)) * ROWS)
    tasks = -(-rows // task_rows) * panels
    counters, sizes = (0, 0, 0, tasks, *[0] * (SCRATCH - 4)), (rows, terms, columns, task_rows)

    def product(x1: Array, x2: Array, row: Array) -> Array:
        scratch, result = empty((TEAM.size, terms, width), float32), empty(shape, float32)
        arrays = id(scratch), id(x1), id(x2), 0 if row is None else id(row), id(result)
        TEAM.run(_code(tile), _Block(*counters, *arrays, *x1.strides, *x2.strides, *sizes), work // 4, tasks)
        return result

    return product


def _sizes(inputs: tuple[Spec, ...], out: Spec) -> tuple[int, int, int] | None:
    """The rows, terms and columns of a `matmul` or `linear` with one matrix as the second operand."""
    first, second, *bias = inputs
    if any(spec.dtype != float32 for spec in inputs) or first.ndim < 2 or second.ndim != 2:
        return None
    if any(spec.shape != out.shape[-1:] for spec in bias):
        return None
    return math.prod(first.shape[:-1]), first.shape[-1], out.shape[-1]


def product_kernel(buffers: Buffers, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel | None:
    """For AVX-512."""
    (first, _, *bias), (out,), is_linear = inputs, outputs, call.name == "linear"
    if (sizes := _sizes(inputs, out)) is None or (product := _product(buffers, _WIDE, out.shape, *sizes)) is None:
        return None

    def fn(x1: Array, x2: Array, row: Array = None) -> Array:
        row = None if row is None else np.ascontiguousarray(row)
        return product(x1.reshape(sizes[:2]), x2.T if is_linear else x2, row)

    copies = first.nbytes * (first.ndim > 2) + sum(spec.nbytes for spec in bias)
    return Kernel(call, inputs, outputs, fn, 4 * TEAM.size * sizes[1] * _WIDE[1] + copies)


def few_rows_kernel(buffers: Buffers, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel | None:
    """`linear` as `(weight @ x.T).T`, for AVX2. BLAS would take longer to lay the weight out than to multiply by it."""
    (out,) = outputs
    if call.name != "linear" or (sizes := _sizes(inputs, out)) is None or sizes[0] not in _FEW_ROWS:
        return None
    rows, terms, columns = sizes
    if columns < 2 * rows or (product := _product(buffers, _NARROW, (columns, rows), columns, terms, rows)) is None:
        return None

    def fn(x: Array, weight: Array, row: Array = None) -> Array:
        result = buffers.empty(out.shape, float32)
        turned = product(weight, np.ascontiguousarray(x.reshape(rows, terms).T), None).T
        np.add(turned, _NOTHING if row is None else row, out=result.reshape(rows, columns))
        return result

    return Kernel(call, inputs, outputs, fn, 4 * TEAM.size * terms * _NARROW[1] + 2 * inputs[0].nbytes + out.nbytes)
