"""Pinned buffers that uploads leave behind until the device has drained them."""

import threading
from collections import deque
from typing import Any

from tensorwire_shared.limits import MIB

MAX_BYTES = 256 * MIB  # pinned memory is not charged to anyone, so past this an upload waits


class InFlight:
    def __init__(self) -> None:
        self._buffers: deque[tuple[Any, Any]] = deque()  # each after the event that ends its transfer
        self._nbytes = 0
        self._lock = threading.Lock()

    def hold(self, buffer: Any, drained: Any) -> None:
        with self._lock:
            self._buffers.append((drained, buffer))
            self._nbytes += buffer.nbytes

    def make_room(self, nbytes: int) -> None:
        """Hand the drained buffers back to CuPy's pool, and wait if the rest leave no room for `nbytes`."""
        while True:
            with self._lock:
                while self._buffers and self._buffers[0][0].done:
                    self._nbytes -= self._buffers.popleft()[1].nbytes
                if self._nbytes + nbytes <= MAX_BYTES or not self._buffers:
                    return
                oldest = self._buffers[0][0]
            oldest.synchronize()
