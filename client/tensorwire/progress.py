"""Progress bars for transfers. One appears only on a terminal or in a notebook, and once a transfer proves slow."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from tensorwire.scope import setting
from tensorwire_shared import wire
from tensorwire_shared.limits import MIB

DELAY_SECONDS = 0.5
_outer: ContextVar["Bar | None"] = ContextVar("bar", default=None)


def _is_watched() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


class Bar:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._watched = _is_watched()
        self._due = time.monotonic() + DELAY_SECONDS
        self._display: Any = None

    def counting(self, pieces: Iterable[memoryview]) -> Iterator[memoryview]:
        start = self._done
        try:
            for piece in pieces:
                for part in self._parts(piece):
                    yield part
                    self.advance(len(part))
        except GeneratorExit:  # the link broke, and the tensor will be sent again
            self._done = start
            raise

    def counted(self, fill: wire.Fill) -> wire.Fill:
        def counting_fill(target: memoryview) -> None:
            for part in self._parts(target):
                fill(part)
                self.advance(len(part))

        return counting_fill

    def _parts(self, data: memoryview) -> list[memoryview]:
        return [data[start : start + MIB] for start in range(0, len(data), MIB)] if self._watched else [data]

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._watched and time.monotonic() >= self._due:
            self._due = time.monotonic() + 0.1
            self._display = self._display or self._start()
            self._display.update(self._display.task_ids[0], completed=min(self._done, self._total), refresh=True)

    def _start(self) -> Any:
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
        display.add_task(self._label, total=self._total, completed=self._done)
        display.start()
        return display

    def close(self) -> None:
        if self._display is not None:
            self._display.stop()


@contextlib.contextmanager
def bar(label: str, total: int) -> Iterator[Bar]:
    """A bar for `total` bytes. Inside another, such as a whole file's, it is that one."""
    if (outer := _outer.get()) is not None:
        yield outer
        return
    with contextlib.closing(Bar(label, total)) as own, setting(_outer, own):
        yield own
