"""Deferred checks on a GPU.

A failed check leaves two marks. The offending value, in device memory, is for later kernels. A word in pinned memory,
which a kernel can write directly, is for the host, so that learning of a check that passed takes no transfer.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.checks import DeferredChecks, Event
from tensorwire_server.backends.cuda import compiler
from tensorwire_shared import dtypes

SLOTS = 1024  # about as many launches as the driver queues before it blocks
_PAIRS = 128  # a launch's arguments may take 4 KiB
_THREADS, _MAX_BLOCKS = 256, 512
_PORTABLE_AND_MAPPED = 3
_COPIES = np.dtype([("mask", np.uint32, SLOTS // 32), ("pairs", np.uint64, (_PAIRS, 3))])
_C_TYPES = {1: "char", 2: "short", 4: "int", 8: "long long"}

_CHECK = """
extern "C" __global__ void check(const T* values, long long* safe, long long count, long long lowest, long long size,
                                 int slot, long long* offenders, volatile int* seen_by_host) {
  const long long step = (long long)gridDim.x * blockDim.x;
  for (long long n = (long long)blockIdx.x * blockDim.x + threadIdx.x; n < count; n += step) {
    const T value = values[n];
    const bool is_negative = T(-1) < T(0) && (long long)value < 0;
    const bool fits = is_negative ? (long long)value >= lowest : (unsigned long long)value < (unsigned long long)size;
    if (safe) safe[n] = fits ? (long long)value : 0;
    if (fits) continue;
    if (is_negative) atomicMin(offenders + 2 * slot, (long long)value);
    else atomicMax((unsigned long long*)offenders + 2 * slot + 1, (unsigned long long)value);
    seen_by_host[slot] = 1;
  }
}
"""

RESTORE = f"""
struct Pair {{ char* target; const char* source; unsigned long long bytes; }};
struct Copies {{ unsigned mask[{SLOTS // 32}]; Pair pairs[{_PAIRS}]; }};
extern "C" __global__ void restore(const Copies copies, int count, const long long* offenders) {{
  bool failed = !offenders;
  for (int word = 0; word < {SLOTS // 32}; word++)
    for (unsigned left = copies.mask[word]; left; left &= left - 1) {{
      const int slot = 32 * word + __ffs(left) - 1;
      failed |= offenders[2 * slot] || offenders[2 * slot + 1];
    }}
  const unsigned long long first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  for (int n = 0; failed && n < count; n++) {{
    const Pair pair = copies.pairs[n];
    for (unsigned long long byte = first; byte < pair.bytes; byte += step) pair.target[byte] = pair.source[byte];
  }}
}}
"""


@functools.cache
def check_source(dtype: dtypes.DType) -> str:
    return f"typedef {'signed' if dtype.kind == 'i' else 'unsigned'} {_C_TYPES[dtype.itemsize]} T;{_CHECK}"


def _grid(count: int) -> tuple[int]:
    return (min(_MAX_BLOCKS, -(-count // _THREADS)),)


class CudaChecks(DeferredChecks):
    def __init__(self, cupy: Any, device: Any) -> None:
        super().__init__(SLOTS)
        self._cupy, self._device = cupy, device
        self._offenders = cupy.zeros((SLOTS, 2), dtype=np.int64)  # the least, and the greatest as unsigned; or 0
        pinned = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(4 * SLOTS, _PORTABLE_AND_MAPPED), 0)
        self._seen, self._seen_address = np.frombuffer(pinned, np.int32, SLOTS), np.uint64(pinned.ptr)
        self._seen[:] = 0

    def _launch(self, values: Array, lowest: int, size: int, slot: int, keep: bool) -> tuple[Array, Event]:
        cupy = self._cupy
        safe = cupy.empty(values.shape, dtype=np.int64) if keep else None
        limits = np.int64(values.size), np.int64(lowest), np.int64(size)
        flag = np.int32(slot), self._offenders, self._seen_address
        check = compiler.kernel(check_source(values.dtype), "check")
        check(_grid(values.size), (_THREADS,), (cupy.ascontiguousarray(values), safe, *limits, *flag))
        return safe, cupy.cuda.Stream.null.record(cupy.cuda.Event(disable_timing=True))

    def _take(self, slot: int) -> int | None:
        if not self._seen[slot]:
            return None
        with self._device:
            least, greatest = map(int, self._offenders[slot].get())
            self._offenders[slot].fill(0)
        self._seen[slot] = 0
        return least or greatest % (1 << 64)

    def _copy(self, pairs: Sequence[tuple[Array, Array]], slots: Sequence[int] | None) -> None:
        self._device.use()
        copies = np.zeros((), _COPIES)
        copies["mask"] = np.frombuffer(sum(1 << slot for slot in slots or ()).to_bytes(SLOTS // 8, "little"), "<u4")

        def launch(alike: Sequence[tuple[Array, Array]]) -> None:
            copies["pairs"][: len(alike)] = [(to.data.ptr, source.data.ptr, to.nbytes) for to, source in alike]
            arguments = copies, np.int32(len(alike)), None if slots is None else self._offenders
            compiler.kernel(RESTORE, "restore")(_grid(max(to.nbytes for to, _ in alike)), (_THREADS,), arguments)

        dense = []
        for target, source in pairs:
            if not target.size:
                continue
            if target.flags.c_contiguous and source.flags.c_contiguous:
                dense.append((target, source))
            else:
                flat = target.copy(order="C")
                launch([(flat, self._cupy.ascontiguousarray(source))])
                target[...] = flat
        for start in range(0, len(dense), _PAIRS):
            launch(dense[start : start + _PAIRS])


_solving = threading.local()


@contextlib.contextmanager
def solver_statuses() -> Iterator[list[Array]]:
    """Collects the status arrays of the solvers that this thread calls. An element that is not zero is a failure.

    CuPy can only ignore them or wait for each. It hands them to two private functions, which are replaced here. If a
    later CuPy goes round those, `errstate` has it wait and raise.
    """
    _intercept_statuses()
    statuses = _solving.statuses = []
    try:
        with importlib.import_module("cupyx").errstate(linalg="raise"):
            yield statuses
    finally:
        _solving.statuses = None


@functools.cache
def _intercept_statuses() -> None:
    def intercept(original: Any, routine: Any, status: Array) -> None:
        statuses = getattr(_solving, "statuses", None)
        if statuses is None:
            original(routine, status)
        else:
            statuses.append(status.flatten())  # a copy, since the next routine overwrites it

    module = importlib.import_module("cupy.linalg._util")
    for status in "cusolver_dev_info", "cublas_info_array":
        if hasattr(module, name := f"_check_{status}_if_synchronization_allowed"):
            setattr(module, name, functools.partial(intercept, getattr(module, name)))
