"""Running one compiled function on every allowed core.

Thread pools that wait by spinning take each other's cores. So once ATen is loaded, loops run on its OpenMP threads,
which are still awake between its kernels. Until then they run on helpers that sleep.
"""

import ctypes
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from tensorwire_server.backends import machine
from tensorwire_server.backends.cpu.compiler import Code

_AWAKE_WORK, _ASLEEP_WORK = 1 << 16, 1 << 20  # in elements times nodes: what it takes for a second thread to pay
# A helper may still be in its last task. Waiting for it through Python would take longer than that task does.
_WAIT = """
define void @run(ptr %counters) nounwind {
  %finished = getelementptr i64, ptr %counters, i64 1
  %wanted = getelementptr i64, ptr %counters, i64 3
  %tasks = load i64, ptr %wanted
  br label %look
look:
  %looks = phi i32 [0, %0], [%more, %again]
  %more = add i32 %looks, 1
  %count = load atomic i64, ptr %finished acquire, align 8
  %done = icmp eq i64 %count, %tasks
  br i1 %done, label %leave, label %again
again:
  %patient = icmp ult i32 %more, 200000
  br i1 %patient, label %look, label %leave
leave:
  ret void
}
"""


class Team:
    def __init__(self) -> None:
        self.size = machine.cpu_count()
        self._parallel: Callable[..., None] | None = None
        self._jobs: queue.SimpleQueue[tuple[Code, Any]] = queue.SimpleQueue()

    def join_openmp(self, library: str) -> None:
        """Use the OpenMP threads of a shared library, if it has GNU's interface to them."""
        parallel = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
        if parallel is not None:
            parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
            self._parallel = parallel

    def run(self, code: Code, block: Any, work: int, claims: int) -> None:
        """`block` is as the printer describes it, with the number of tasks in its fourth word."""
        if self.size == 1 or claims == 1 or work < (_AWAKE_WORK if self._parallel else _ASLEEP_WORK):
            code.run(block)
        elif self._parallel is not None:
            self._parallel(code.address, block, self.size, 0)
        else:
            wait = self._wait
            for _ in range(min(self.size, claims, 2 * work // _ASLEEP_WORK) - 1):
                self._jobs.put((code, block))
            code.run(block)
            wait.run(block)
            while block[1] != block[3]:  # the helper has lost its core
                time.sleep(1e-4)
                wait.run(block)

    @functools.cached_property
    def _wait(self) -> Code:
        for _ in range(self.size - 1):
            threading.Thread(target=self._help, name="loops", daemon=True).start()
        return Code(_WAIT)

    def _help(self) -> None:
        while True:
            code, block = self._jobs.get()
            code.run(block)  # if it comes too late, it finds no task and touches no array


TEAM = Team()
