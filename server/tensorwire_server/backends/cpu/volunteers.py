"""Threads that share in a short job only if they have a core at that moment.

OpenMP and BLAS wait for every thread, so one that has lost its core to another program holds up each job. Between
jobs these offer their cores to any other thread, and nobody waits for one that has not begun.
"""

import ctypes
import functools
import queue
import threading
from typing import Any

from tensorwire_server.backends import machine
from tensorwire_server.backends.ceiling import CEILING
from tensorwire_server.backends.cpu.compiler import Code
from tensorwire_server.backends.cpu.text import Function

# The words of the board on which a job is posted.
_BLOCK, _NUMBER, _INSIDE, _CODE, _NEXT_BLOCK, _YIELD = range(6)
_IDLE_LOOKS = 2000  # about a millisecond on a free core, after which a thread sleeps


class _Printer:
    def __init__(self) -> None:
        self._f = Function()

    def _at(self, word: int) -> str:
        return self._f.offset("%board", 8 * word)

    def _load(self, word: int, kind: str = "i64") -> str:
        return self._f.let(f"load atomic {kind}, ptr {self._at(word)} seq_cst, align 8")

    def _change(self, word: int, op: str, value: str | int) -> None:
        self._f.let(f"atomicrmw {op} ptr {self._at(word)}, i64 {value} seq_cst")

    def _offer_core(self) -> None:
        self._f.let(f"call i32 {self._load(_YIELD, 'ptr')}()")

    def leading(self) -> str:
        """Post the job, do its tasks, take it down, and wait for those that are still in one."""
        f = self._f
        self._change(_BLOCK, "xchg", self._load(_NEXT_BLOCK))
        self._change(_NUMBER, "add", 1)
        f.do(f"call void {self._load(_CODE, 'ptr')}(ptr {self._load(_NEXT_BLOCK, 'ptr')})")
        self._change(_BLOCK, "xchg", 0)
        with f.forever() as done:
            f.go_on_if(f.integer("icmp ne", self._load(_INSIDE), 0), done)
            self._offer_core()
        return f.text("@run(ptr %board)")

    def helping(self) -> str:
        """A thread is counted as inside before it reads the block, which therefore outlasts its work."""
        f = self._f
        seen, looks = f.variable("i64", 0), f.variable("i64", 0)
        with f.forever() as done:
            f.go_on_if(f.integer("icmp slt", f.get(looks), _IDLE_LOOKS), done)
            number = self._load(_NUMBER)
            for is_old in f.either(f.integer("icmp eq", number, f.get(seen))):
                f.set(looks, f.integer("add", f.get(looks), 1) if is_old else 0)
                if not is_old:
                    f.set(seen, number)
                    self._join()
            self._offer_core()
        return f.text("@run(ptr %board)")

    def _join(self) -> None:
        f = self._f
        self._change(_INSIDE, "add", 1)
        block = self._load(_BLOCK, "ptr")
        for is_posted in f.either(f.let(f"icmp ne ptr {block}, null")):
            if is_posted:
                f.do(f"call void {self._load(_CODE, 'ptr')}(ptr {block})")
        self._change(_INSIDE, "sub", 1)


class Volunteers:
    def __init__(self) -> None:
        self._board = (ctypes.c_int64 * (_YIELD + 1))()
        self._size, self._lock = machine.cpu_count(), threading.Lock()
        self._asleep: list[queue.SimpleQueue[None]] = []

    def run(self, code: Code, block: Any, wanted: int) -> None:
        """`code` claims tasks from `block` until there are none. Sleepers are woken until `wanted` can help."""
        if not self._lock.acquire(blocking=False):  # another session has them
            code.run(block)
            return
        try:
            lead, board = self._lead, self._board
            while self._asleep and self._size - 1 - len(self._asleep) < wanted:
                self._asleep.pop().put(None)
            board[_CODE], board[_NEXT_BLOCK] = code.address, ctypes.addressof(block)
            lead.run(board)
        finally:
            self._lock.release()

    @functools.cached_property
    def _lead(self) -> Code:
        self._board[_YIELD] = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
        helping = Code(_Printer().helping())
        with CEILING.lifted():  # for their stacks
            for _ in range(self._size - 1):
                threading.Thread(target=self._help, args=(helping,), name="volunteer", daemon=True).start()
        return Code(_Printer().leading())

    def _help(self, helping: Code) -> None:
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        while True:
            self._asleep.append(bell)
            bell.get()
            helping.run(self._board)


VOLUNTEERS = Volunteers()
