"""A profile of a session: the server's time per op, the bytes moved, and the lines that made the client wait."""

import contextlib
import json
import linecache
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from tensorwire.connection.sites import is_library
from tensorwire.core.current import current_session
from tensorwire.core.session import Session
from tensorwire.files.atomic import replacing
from tensorwire_shared import dtypes, instructions
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import InvalidArgumentError, TensorwireError
from tensorwire_shared.limits import MAX_PROFILE_EVENTS, format_size
from tensorwire_shared.specs import Spec

_ROWS = 20
_NOT_PROMOTING = ("setitem", "cond", "while_loop")  # their results' dtypes do not come from their operands'


class Event(NamedTuple):
    name: str  # an op, or the file and line that waited
    track: str  # its place, or the thread that waited
    start: float  # seconds into the profile
    seconds: float


class Total(NamedTuple):
    calls: int
    seconds: float


class Download(NamedTuple):
    line: str  # "file:line"
    nbytes: int


def _totals(events: Iterable[Event]) -> dict[str, Total]:
    totals: dict[str, Total] = {}
    for event in events:
        calls, seconds = totals.get(event.name, (0, 0.0))
        totals[event.name] = Total(calls + 1, seconds + event.seconds)
    return dict(sorted(totals.items(), key=lambda pair: pair[1].seconds, reverse=True))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _callers() -> Iterator[FrameType]:
    """The frames outside Tensorwire, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if _package(frame) not in ("tensorwire", "tensorwire_shared", "contextlib") or frame.f_back is None:
            yield frame
        frame = frame.f_back


class Profile:
    """What `profile` gives. It is complete when the `with` block ends; print it, or call `export`."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.bytes_up = self.bytes_down = 0
        self.promotions: Counter[str] = Counter()  # ops that turned float32 into float64, by file and line
        self.downloads: list[Download] = []  # those that another library asked for
        self.op_events: list[Event] = []
        self.wait_events: list[Event] = []
        self._own_package = _package(next(_callers()))
        self.started = time.perf_counter()

    @property
    def ops(self) -> dict[str, Total]:
        """The server's time by op, longest first. A fused chain is one op."""
        return _totals(self.op_events)

    @property
    def waits(self) -> dict[str, Total]:
        """The client's waits by "file:line", longest first."""
        return _totals(self.wait_events)

    def _line(self) -> str:
        """The user's line that is running. One inside an installed library, such as NumPy, is not theirs to change."""
        own = (
            frame
            for frame in _callers()
            if _package(frame) == self._own_package or not is_library(frame.f_code.co_filename)
        )
        frame = next(own, None) or next(_callers())
        return f"{frame.f_code.co_filename}:{frame.f_lineno or frame.f_code.co_firstlineno}"

    def record_wait(self, started: float) -> None:
        seconds, thread = time.perf_counter() - started, threading.current_thread().name
        self.wait_events.append(Event(self._line(), thread, started - self.started, seconds))

    def record_download(self, nbytes: int) -> None:
        self.downloads.append(Download(self._line(), nbytes))

    def record_op(self, call: Call, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
        if call.name in _NOT_PROMOTING or call.attrs.get("dtype") is not None or outputs[0].dtype != dtypes.float64:
            return
        if any(spec.dtype == dtypes.float32 for spec in inputs):
            self.promotions[self._line()] += 1

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a trace in the Trace Event format, which Perfetto and chrome://tracing open."""
        trace: list[dict[str, Any]] = []
        for pid, (process, events) in enumerate((("client waits", self.wait_events), ("server", self.op_events)), 1):
            tracks = {track: 1000 * pid + n for n, track in enumerate(dict.fromkeys(event.track for event in events))}
            trace.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}})
            trace += [
                {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": t}}
                for t, tid in tracks.items()
            ]
            free_at = dict.fromkeys(tracks, 0.0)
            for name, track, start, seconds in events:
                start = max(start, free_at[track])  # a GPU starts a kernel once the one before has ended
                free_at[track] = start + seconds + 1e-8  # or rounding could make two slices overlap
                trace.append(
                    {"ph": "X", "name": name, "pid": pid, "tid": tracks[track], "ts": start * 1e6, "dur": seconds * 1e6}
                )
        with replacing(path) as file:
            file.write(json.dumps({"traceEvents": trace, "displayTimeUnit": "ms"}).encode())

    def __repr__(self) -> str:
        lines = [
            f"{self.seconds * 1e3:.1f} ms in all, {sum(e.seconds for e in self.op_events) * 1e3:.1f} ms in kernels; "
            f"{format_size(self.bytes_up)} up, {format_size(self.bytes_down)} down"
        ]
        if len(self.op_events) >= MAX_PROFILE_EVENTS:
            lines.append(f"Only the first {MAX_PROFILE_EVENTS:,} ops were timed.")
        ops = list(self.ops.items())
        lines += _table("Op on the server", ops[:_ROWS])
        if len(ops) > _ROWS:
            lines.append(f"{'':>31}and {len(ops) - _ROWS} more")
        lines += _table("Line that waited", [(_with_source(line), total) for line, total in self.waits.items()])
        if self.downloads:
            lines += ["", f"{'Count':>8} {'Each':>10}  Line that downloaded implicitly"]
            for (line, nbytes), count in Counter(self.downloads).items():
                lines.append(f"{count:>8} {format_size(nbytes):>10}  {_with_source(line)}")
        if self.promotions:
            lines += ["", f"{'Count':>8}  Line that promoted float32 to float64"]
            lines += [f"{count:>8}  {_with_source(line)}" for line, count in self.promotions.most_common()]
        return "\n".join(lines)


def _table(heading: str, rows: Sequence[tuple[str, Total]]) -> list[str]:
    lines = [
        f"{calls:>8} {seconds * 1e3:>10.2f} {seconds * 1e3 / calls:>9.3f}  {name}" for name, (calls, seconds) in rows
    ]
    return ["", f"{'Count':>8} {'Total ms':>10} {'Each ms':>9}  {heading}", *(lines or [f"{'':>31}none"])]


def _with_source(line: str) -> str:
    path, _, number = line.rpartition(":")
    source = linecache.getline(path, int(number)).strip()[:70]
    return f"{line.removeprefix(os.getcwd() + os.sep)}  {source}".rstrip()


@contextlib.contextmanager
def profile(session: Session | None = None) -> Iterator[Profile]:
    """Profile the block, in the current session by default. It waits for queued work on the way in and out."""
    session = session or current_session()
    if session.profile:
        raise InvalidArgumentError("this session is being profiled already")
    session.ask([instructions.Profile(next(session.ids), True)], counts=False, raises=False)
    result = Profile()
    try:
        session.profile = result
        session.inferences.clear()  # ops that are cached take a short cut that reports nothing
        yield result
    except BaseException:
        result.seconds = time.perf_counter() - result.started
        with contextlib.suppress(TensorwireError):
            session.submit(instructions.Profile(next(session.ids), None))
        raise
    finally:
        session.profile = None
        session.inferences.clear()
    (events,) = session.ask([instructions.Profile(next(session.ids), False)], counts=False, raises=False)
    result.seconds = time.perf_counter() - result.started
    result.op_events = [Event(name, place, max(0, start), seconds) for name, place, start, seconds in events]
