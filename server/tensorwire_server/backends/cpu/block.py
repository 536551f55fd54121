"""The block of 8-byte words that generated code takes. It starts with three counters that the threads share."""

from tensorwire_server.backends.cpu.text import Function

CLAIMED, FINISHED, THREADS = range(3)
SCRATCH = 8  # so that nothing else is on the counters' cache line
_DATA_OFFSET = object.__basicsize__  # of an array's pointer to its elements, which NumPy's binary interface fixes


class BlockPrinter:
    """What every printer of a function of `%block` needs, to read it."""

    def __init__(self) -> None:
        self._f = Function()

    def _word(self, index: int | str, kind: str = "i64") -> str:
        address = self._f.let(f"getelementptr i64, ptr %block, i64 {index}")
        return self._f.let(f"load {kind}, ptr {address}, !invariant.load !{{}}")

    def _count(self, counter: int, step: str | int) -> str:
        return self._f.let(f"atomicrmw add ptr {self._f.offset('%block', 8 * counter)}, i64 {step} acq_rel")

    def _data(self, word: int) -> str:
        """The elements of the NumPy array whose `id` is in that word."""
        return self._f.let(f"load ptr, ptr {self._f.offset(self._word(word, 'ptr'), _DATA_OFFSET)}")
