"""Progress bars for transfers. One appears only on a terminal or in a notebook, and once a transfer proves slow."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from tensorwire.core.context import setting
from tensorwire_shared.limits import MIB

DELAY_SECONDS = 0.5
outer: ContextVar["Bar | None"] = ContextVar("bar", default=None)


def _in_notebook() -> bool:
    return hasattr(getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)(), "kernel")


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is None, a logger's stand-in, or closed
        return False


class Bar:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._watched = _in_notebook() or _on_terminal()
        self._started = time.monotonic()
        self._due = self._started + DELAY_SECONDS
        self._width = 0  # of what it has drawn on a terminal
        self._cell: Any = None  # the bar's output in a notebook

    def counting(self, pieces: Callable[[], Iterable[memoryview]]) -> Iterator[memoryview]:
        start = self._done
        try:
            for piece in pieces():
                for part in self._parts(piece):
                    yield part
                    self.advance(len(part))
        except GeneratorExit:  # the link broke, and the pieces will be asked for again
            self._done = start
            raise

    def _parts(self, data: memoryview) -> list[memoryview]:
        return [data[start : start + MIB] for start in range(0, len(data), MIB)] if self._watched else [data]

    def move_to(self, nbytes: int) -> None:
        self.advance(nbytes - self._done)

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._watched and time.monotonic() >= self._due:
            self._due = time.monotonic() + 0.1
            self._draw()

    def _draw(self) -> None:
        from tqdm import tqdm

        label = "".join(c if c.isprintable() else "?" for c in self._label)
        width = 100 if _in_notebook() else shutil.get_terminal_size().columns - 1
        done, seconds = min(self._done, self._total), time.monotonic() - self._started
        is_ascii = not _in_notebook() and "utf" not in (sys.stderr.encoding or "").lower()
        line = tqdm.format_meter(done, self._total, seconds, width, label, is_ascii, "B", True, unit_divisor=1024)
        if not _in_notebook():
            self._width = width
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        elif self._cell is None:  # tqdm's own display would need ipywidgets
            self._cell = sys.modules["IPython"].display.display({"text/plain": line}, raw=True, display_id=True)
        else:
            self._cell.update({"text/plain": line}, raw=True)

    def close(self) -> None:
        self._watched = False  # an upload that nobody waited for may yet be sent again
        if self._cell is not None:
            self._cell.update({"text/plain": ""}, raw=True)
        elif self._width:
            print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def bar(label: str, total: int) -> Iterator[Bar]:
    """A bar for `total` bytes. Inside another, such as a whole file's, it is that one."""
    if (whole := outer.get()) is not None:
        yield whole
        return
    with contextlib.closing(Bar(label, total)) as own, setting(outer, own):
        yield own
