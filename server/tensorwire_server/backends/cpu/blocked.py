"""Elementwise chains on the CPU, a cache-sized block at a time and on every allowed core.

Each block goes through the very kernels that the whole array would, so the results are the same to the bit. What is
saved is the trip through main memory, and the fresh pages, of every intermediate.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tensorwire_server.backends import machine
from tensorwire_server.backends.base import Array, Group, Kernel
from tensorwire_shared.dtypes import DType
from tensorwire_shared.limits import KIB, MIB

MIN_ELEMENTS = 1 << 16
BLOCK_BYTES = 256 * KIB
PARALLEL_BLOCK_BYTES = MIB  # threads take the interpreter lock between kernels, and smaller blocks queue for it
# Below this, waking a thread costs more than it saves. It also keeps the updates of a small model, which come between
# matrix products, from competing with BLAS's threads, which spin for a while after each.
PARALLEL_ELEMENTS = 1 << 20

_LINE_BYTES = 64
_HELPERS = machine.cpu_count() - 1
_pool = ThreadPoolExecutor(max(1, _HELPERS), "blocks", lambda: np.seterr(all="ignore"))


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """An array that starts on a cache line. NumPy's large ones start 16 bytes in, which slows BLAS by a few percent."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + _LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _LINE_BYTES)


def can_block(kernel: Kernel) -> bool:
    """Leaves out what can fail on some elements, and what would round otherwise in blocks.

    A complex product depends on its alignment. A power takes short cuts where a block has only one exponent.
    """
    call, out = kernel.call, kernel.outputs[0]
    may_fail = (call.name == "pow" and out.kind == "i") or bool(call.variables)
    is_real = all(spec.kind != "c" for spec in (*kernel.inputs, out))
    many_exponents = call.name == "pow" and kernel.inputs[1].size > 1
    return call.op.elementwise and out.size >= MIN_ELEMENTS and is_real and not (may_fail or many_exponents)


def in_c_order(kernel: Kernel) -> None:
    """Lay the result out as blocks do, whatever the operands' strides. The order of a later sum depends on it."""
    fn, kernel.raw = kernel.fn, kernel.raw or kernel.fn
    is_ufunc = isinstance(fn, np.ufunc)
    kernel.fn = functools.partial(fn, order="C") if is_ufunc else lambda *operands: np.ascontiguousarray(fn(*operands))


def _cuts(shape: tuple[int, ...], elements: int) -> Iterator[tuple[Any, ...]]:
    axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= elements)
    rows = elements // math.prod(shape[axis + 1 :])
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], rows)):
        yield (*outer, slice(start, start + rows))


class Blocked:
    def __init__(self, group: Group) -> None:
        specs, count, last_use = group.specs, len(group.inputs), group.last_uses()
        self._shape, self._size = specs[-1].shape, specs[-1].size
        self._helpers = _HELPERS * (self._size >= PARALLEL_ELEMENTS)
        nbytes = PARALLEL_BLOCK_BYTES if self._helpers else BLOCK_BYTES
        self._elements = nbytes // max(spec.dtype.itemsize for spec in specs if spec.size > 1)
        self._out_dtypes = [specs[slot].dtype for slot in group.outputs]
        self._large = [n for n, spec in enumerate(group.inputs) if spec.size > 1]
        self._integers = [n for n, spec in enumerate(group.inputs) if spec.weak and spec.kind == "i"]
        # The registers are the inputs, then the outputs, then scratch blocks.
        self._scratch: list[Any] = []
        self._steps: list[tuple[Any, Any, bool, list[int], int]] = []
        register = {slot: slot for slot in range(count)} | {slot: count + n for n, slot in enumerate(group.outputs)}
        first_scratch = len(register)
        free: dict[Any, list[int]] = {}
        for number, (kernel, operands) in enumerate(group.steps):
            for slot in set(operands):
                if last_use[slot] == number and register[slot] >= first_scratch:
                    free.setdefault(specs[slot].dtype, []).append(register[slot])
            slot, dtype = count + number, kernel.outputs[0].dtype
            if slot not in register and free.get(dtype):
                register[slot] = free[dtype].pop()
            elif slot not in register:
                register[slot] = first_scratch + len(self._scratch)
                self._scratch.append(dtype)
            fn = kernel.raw or kernel.fn
            sources = [register[n] for n in operands]
            self._steps.append((fn, kernel.fn, isinstance(fn, np.ufunc), sources, register[slot]))

    def __call__(self, arrays: Sequence[Array], outs: Sequence[Array | None]) -> list[Array]:
        may_overflow = any(not 0 <= arrays[n] < 128 for n in self._integers)
        if self._size <= self._elements and not may_overflow:
            return self._at_once(arrays, outs)
        results = [
            aligned_empty(self._shape, dtype) if out is None else out for out, dtype in zip(outs, self._out_dtypes)
        ]
        flat = all(arrays[n].shape == self._shape and arrays[n].flags.c_contiguous for n in self._large)
        shape = (self._size,) if flat else self._shape
        wholes = [x.reshape(()) if isinstance(x, np.ndarray) and x.size == 1 else x for x in arrays]
        for n in self._large:
            wholes[n] = arrays[n].reshape(-1) if flat else np.broadcast_to(arrays[n], shape)
        wholes += [result.reshape(shape) for result in results]
        if may_overflow:  # an integer that does not fit must fail before any storage is overwritten
            self._work(wholes, iter([(slice(0),)]))
        cuts = iter(list(_cuts(shape, self._elements)))  # a list's iterator can be shared between threads
        helpers = [_pool.submit(self._work, wholes, cuts) for _ in range(self._helpers)]
        try:
            self._work(wholes, cuts)
        finally:
            for helper in helpers:
                if not helper.cancel():  # if the pool is busy with another session's work, this thread does it all
                    helper.result()
        return results

    def _at_once(self, arrays: Sequence[Array], outs: Sequence[Array | None]) -> list[Array]:
        """A single block needs no cutting up, and no copy of a result."""
        registers = [*arrays, *outs, *[None] * len(self._scratch)]
        for _, fn, is_ufunc, sources, target in self._steps:
            operands = [registers[n] for n in sources]
            registers[target] = fn(*operands, out=registers[target]) if is_ufunc else fn(*operands)
        return registers[len(arrays) : len(arrays) + len(outs)]

    def _work(self, wholes: list[Any], cuts: Iterator[tuple[Any, ...]]) -> None:
        count, shape = len(wholes), None
        cut_up = [*self._large, *range(count - len(self._out_dtypes), count)]
        registers = list(wholes)
        buffers = [aligned_empty((min(self._elements, self._size),), dtype) for dtype in self._scratch]
        for cut in cuts:
            for n in cut_up:
                registers[n] = wholes[n][cut]
            block = registers[count - 1]
            if block.shape != shape:
                shape = block.shape
                registers[count:] = [buffer[: block.size].reshape(shape) for buffer in buffers]
            for fn, _, is_ufunc, sources, target in self._steps:
                if is_ufunc:
                    fn(*[registers[n] for n in sources], out=registers[target])
                else:
                    np.copyto(registers[target], fn(*[registers[n] for n in sources]), casting="unsafe")
