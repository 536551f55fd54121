"""A page of shared memory on which each session shows its running op, so that a frozen or dead worker still tells."""

import mmap
import os
import tempfile

SLOTS = 1024
_SLOT_BYTES = 64  # as a plan's label


def new_file() -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("tensorwire")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, SLOTS * _SLOT_BYTES)
    return descriptor


class Board:
    def __init__(self, descriptor: int) -> None:
        self._memory = memoryview(mmap.mmap(descriptor, 0))

    def slot(self, number: int) -> memoryview:
        start = number % SLOTS * _SLOT_BYTES
        return self._memory[start : start + _SLOT_BYTES]

    def op(self, number: int) -> str | None:
        return bytes(self.slot(number)).partition(b"\0")[0].decode(errors="replace") or None
