"""The limit that the operating system holds this process's memory to, where a kernel's estimate falls short.

Linux can limit only the private memory that is mapped, touched or not. So the limit is the resident memory that is
allowed, plus what is mapped and untouched at the time: threads' stacks, and libraries' buffers. Past it an allocation
fails, which raises MemoryError. Other systems have no such limit.
"""

import contextlib
import ctypes
import importlib
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from tensorwire_server.backends import blas, machine
from tensorwire_shared.limits import MIB

_STALE_SECONDS = 0.02
_LEAST_UNMEASURED = 16 * MIB
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's
_SPARE_CALLERS = 4  # looking for the libraries takes milliseconds, so it is not done for every thread


class Ceiling:
    def __init__(self) -> None:
        self.allowance = (96 + 16 * machine.cpu_count()) * MIB  # each core has threads, with stacks and buffers
        self.own_bytes = 0  # what the process takes with no tensor in it
        self._limit: int | None = None
        self._followed = 0.0
        self._unmeasured = 0  # bytes that may be allocated before the next look at what is resident
        self._lifts = 0
        self._callers = 0  # threads that BLAS has buffers for
        self._lock = threading.Lock()
        self._process = psutil.Process()

    def start(self) -> None:
        self.own_bytes = self._resident()

    def allow(self, nbytes: int) -> None:
        self._limit, self._unmeasured = nbytes, 0
        self.follow(now=True)

    def follow(self, now: bool = False) -> None:
        """Call where much may soon be allocated."""
        if sys.platform != "linux" or not (now or time.monotonic() > self._followed + _STALE_SECONDS):
            return
        with self._lock:
            self._followed = time.monotonic()
            ceiling = hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
            if self._limit is not None and not self._lifts:
                memory = self._process.memory_info()
                untouched = max(0, memory.data - (memory.rss - memory.shared))
                ceiling = min(self.own_bytes + self._limit + self.allowance + untouched, hard % (1 << 63))
            resource.setrlimit(resource.RLIMIT_DATA, (ceiling, hard))

    def expect(self, nbytes: int) -> None:
        """Call before that much is allocated, so that what was freed earlier is not in its way."""
        self._unmeasured -= nbytes
        if self._unmeasured >= 0 or self._limit is None:
            return
        most = self.own_bytes + self._limit + self.allowance // 2 - nbytes
        if (room := most - self._resident()) < 0:
            self.trim()
        self._unmeasured = max(room, _LEAST_UNMEASURED)

    def trim(self) -> None:
        """Give the heap's free pages to the system. Until then they stay resident, and count against the ceiling."""
        if _trim_heap is not None:
            _trim_heap(ctypes.c_size_t(0))
        self.follow(now=True)

    def load(self, module: str) -> Any:
        """Import a library. It maps far more than it touches, and may abort if that is refused."""
        if module in sys.modules:
            return importlib.import_module(module)
        with self.lifted():
            before = self._resident()
            try:
                return importlib.import_module(module)
            finally:
                # Another session may have allocated meanwhile, and that must not pass for the library's.
                self.own_bytes += min(max(0, self._resident() - before), 512 * MIB)
                self._map_blas_buffers()

    def expect_thread(self) -> None:
        """Its stack and its buffer for BLAS are mapped whole, and many of them would use up the allowance."""
        callers = min(threading.active_count(), blas.MOST_BUFFERS)
        if callers <= self._callers:
            self.follow(now=True)
            return
        self._callers = min(callers + _SPARE_CALLERS, blas.MOST_BUFFERS)
        with self.lifted():
            self._map_blas_buffers()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self._lifts += 1
        try:
            self.follow(now=True)
            yield
        finally:
            self._lifts -= 1
            self.follow(now=True)

    def _map_blas_buffers(self) -> None:
        for library in blas.libraries() if sys.platform == "linux" else ():
            blas.map_buffers(library, self._callers)

    def _resident(self) -> int:
        """Without the pages of files, which all workers share."""
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))


CEILING = Ceiling()


def start_thread(work: Callable[[], object], name: str) -> None:
    CEILING.expect_thread()
    threading.Thread(target=work, name=name, daemon=True).start()
