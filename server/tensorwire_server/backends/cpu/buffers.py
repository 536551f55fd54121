"""Storage for large results. A fresh page costs about as much as the loop that fills it, so freed blocks are reused."""

import itertools
import math
import time
import weakref
from collections import OrderedDict, deque
from threading import Lock
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_shared.dtypes import DType
from tensorwire_shared.limits import GIB, KIB

SMALLEST = 64 * KIB
_MOST_IDLE = GIB  # beyond this, a block that has to be made first frees as much of the others
_STALE_SECONDS = 5  # it also frees all that have been idle this long, or sizes that keep changing would pile up
_LINE_BYTES = 64
_STARTS = 16  # blocks start on different cache lines of a page, or a loop's streams would evict each other


class _Block(np.ndarray[Any, Any]):
    """Of a type of its own, so that NumPy gives a view the array over it as a base, and not the block."""

    start: int
    freed_at: float


class Buffers:
    """Idle blocks are charged to nobody. The place's pool has them `shrink`, so that they only use what is free."""

    def __init__(self) -> None:
        self.idle_bytes = 0
        self._lock = Lock()
        self._lent: dict[int, tuple[weakref.ref[Array], _Block]] = {}
        self._returned: deque[_Block] = deque()  # a finalizer can run at any moment, so it takes no lock
        self._idle: OrderedDict[int, list[_Block]] = OrderedDict()  # by size, with the least recently used size first
        self._starts = itertools.cycle(range(0, _STARTS * 3 * _LINE_BYTES, 3 * _LINE_BYTES))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < SMALLEST:
            return np.empty(shape, dtype)
        nbytes += _STARTS * 3 * _LINE_BYTES
        with self._lock:
            self._collect()
            if nbytes in self._idle:
                block = self._take(nbytes)
            else:
                self._free_down_to(0, time.monotonic() - _STALE_SECONDS)
                self._free_down_to(max(_MOST_IDLE, self.idle_bytes - nbytes))
                block = _Block(nbytes, np.uint8)
                block.start = next(self._starts) + -block.ctypes.data % _LINE_BYTES
        array = np.ndarray(shape, dtype, block, block.start)
        reference = weakref.ref(array, self._give_back)
        self._lent[id(reference)] = reference, block
        return array

    def shrink(self, nbytes: int) -> None:
        with self._lock:
            self._collect()
            self._free_down_to(nbytes)

    def _give_back(self, reference: weakref.ref[Array]) -> None:
        block = self._lent.pop(id(reference))[1]
        block.freed_at = time.monotonic()
        self._returned.append(block)
        nbytes = len(block)
        self.idle_bytes += nbytes  # with no call in it, the interpreter lock makes this atomic

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._idle.setdefault(len(block), []).append(block)
            self._idle.move_to_end(len(block))

    def _take(self, nbytes: int) -> _Block:
        """The one that was freed last, which may still be in the cache."""
        block = self._idle[nbytes].pop()
        if not self._idle[nbytes]:
            del self._idle[nbytes]
        self.idle_bytes -= nbytes
        return block

    def _free_down_to(self, nbytes: int, before: float = math.inf) -> None:
        while self._idle and self.idle_bytes > nbytes:
            size, blocks = next(iter(self._idle.items()))
            if blocks[-1].freed_at >= before:
                return
            self._take(size)
