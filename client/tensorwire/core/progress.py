"""Progress bars for transfers. One appears only on a terminal or in a notebook, and once a transfer proves slow."""

import contextlib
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
        self._due = time.monotonic() + DELAY_SECONDS
        self._display: Any = None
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
        display = self._display = self._display or self._new_display()
        display.update(display.task_ids[0], completed=min(self._done, self._total))
        if not _in_notebook():
            display.start()
            display.refresh()
        elif self._cell is None:  # Rich's own live display would need ipywidgets
            self._cell = sys.modules["IPython"].display.display(
                display.make_tasks_table(display.tasks), display_id=True
            )
        else:
            self._cell.update(display.make_tasks_table(display.tasks))

    def _new_display(self) -> Any:
        from rich import progress
        from rich.console import Console

        columns = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
        display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            *columns,
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        label = "".join(c if c.isprintable() else "?" for c in self._label)
        display.add_task(label, total=self._total, completed=self._done)
        return display

    def close(self) -> None:
        self._watched = False  # an upload that nobody waited for may yet be sent again
        if self._cell is not None:
            self._cell.update({"text/plain": "", "text/html": ""}, raw=True)
        elif self._display is not None:
            self._display.stop()


@contextlib.contextmanager
def bar(label: str, total: int) -> Iterator[Bar]:
    """A bar for `total` bytes. Inside another, such as a whole file's, it is that one."""
    if (whole := outer.get()) is not None:
        yield whole
        return
    with contextlib.closing(Bar(label, total)) as own, setting(outer, own):
        yield own
