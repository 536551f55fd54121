"""A session in its worker: its cells, its connection, and the numbering that makes each batch run exactly once."""

import functools
import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorwire_server.backends.ceiling import start_thread
from tensorwire_server.logs import log_session
from tensorwire_server.runtime.interpreter import Interpreter
from tensorwire_server.runtime.memory import Cell
from tensorwire_server.runtime.table import Outcome
from tensorwire_server.store.cache import Miss
from tensorwire_server.worker.arrival import Arrival, Declared, declared
from tensorwire_server.worker.connection import Connection, Disconnected
from tensorwire_server.worker.messages import Pulse
from tensorwire_shared import wire
from tensorwire_shared.errors import CancelledError, LimitError, ProtocolError, SessionLostError, TensorwireError, brief
from tensorwire_shared.instructions import Reply
from tensorwire_shared.limits import MAX_UNACKNOWLEDGED

_EVERYTHING = 1 << 64
_LOOK_SECONDS = 0.01
_PAUSE_SECONDS, _STREAK_SECONDS = 1.0, 0.5  # batches with no such pause, for that long, show a script at work


class Session:
    def __init__(
        self, id: str, mode: str, interpreter: Interpreter, heartbeat: float, on_broken: Callable[[str], None]
    ) -> None:
        self.id, self.mode, self.interpreter = id, mode, interpreter
        self.executor, self.user = interpreter.executor, interpreter.executor.user
        self.queued = 0  # instructions in the batch that is running
        self.closed = False
        self.connection: Connection | None = None
        self.workspace: Any = None  # what REST keeps between requests
        self._heartbeat, self._on_broken = heartbeat, on_broken
        self._heard = self._ran = time.monotonic()  # the last heartbeat, and the end of the last batch
        self._streak = float("inf")  # when the batches began that have followed each other with no pause
        self._lock = threading.Lock()  # held while a batch is received and run
        self._done = 0
        self._arrival: Arrival | None = None
        self._has_missed = False  # the next batch has offered something that the cache lacks
        self._replies: dict[int, Outcome] = {}

    @property
    def busy(self) -> bool:
        """At work, or still being sent a batch: either way the client should go on waiting."""
        connection = self.connection
        if self.queued or connection is None or not connection.open:
            return self.queued > 0
        return not connection.waiting or time.monotonic() - connection.heard < max(self._heartbeat, 1) / 2

    @property
    def is_streaming(self) -> bool:
        return time.monotonic() - self._ran < _PAUSE_SECONDS and self._ran - self._streak > _STREAK_SECONDS

    @property
    def transferring(self) -> bool:
        connection = self.connection
        return connection is not None and connection.open and (connection.transferring or connection.is_delivering)

    @property
    def is_connected(self) -> bool:
        """A REST client sends no heartbeats, so only its lease can tell."""
        if self.mode != "batches":
            return True
        is_open = self.connection is None or (self.connection.open and not self.connection.is_deaf)
        return is_open and time.monotonic() - max(self._heard, self._ran) < 3 * self._heartbeat

    def pulse(self, is_heartbeat: bool) -> Pulse:
        if is_heartbeat:
            self._heard = time.monotonic()
        return Pulse(self.busy, self.is_connected, time.monotonic() - self._ran)

    def log(self, level: int, event: str) -> None:
        log_session(level, self.id, self.user.name, event)

    def cells(self) -> list[Cell]:
        return list(self.interpreter.cells.values())

    def attach(self, number: int, sock: socket.socket) -> None:
        """Serve batches from a blocking socket, on a thread of its own, and fence off the connection before it."""
        connection = Connection(number, sock)
        if self.connection is not None and number <= self.connection.number:
            connection.close()
            return
        previous, self.connection, self._heard = self.connection, connection, time.monotonic()
        if previous is not None:
            previous.fence()
        start_thread(functools.partial(self._serve, connection), f"session-{self.id}")

    def cancel(self, through: int) -> None:
        self.executor.cancelled = max(self.executor.cancelled, through)
        if (arrival := self._arrival) is not None and arrival.uploads[0].id <= through:
            arrival.give_up()

    def close(self, later: Callable[[], None]) -> bool:
        """Gives whether its cells have been freed. If not, a kernel has to finish first, and `later` is called then."""
        self.closed = True
        if self.connection is not None:
            self.connection.fence()  # first, so that the client learns of the loss and not of a cancel
        self.cancel(_EVERYTHING)

        def free_later() -> None:
            self._lock.acquire()
            self._free()
            later()

        if self._lock.acquire(blocking=False):
            self._free()
            return True
        start_thread(free_later, f"closing-{self.id}")
        return False

    def _free(self) -> None:
        self.interpreter.cells.clear()
        self._replies.clear()
        self.workspace = None
        self._lock.release()

    def run(self, instructions: Sequence[Any]) -> Outcome:
        """Run instructions for a caller in this process."""
        with self._lock, np.errstate(all="ignore"):
            if self.closed:
                raise SessionLostError("the session is closed")
            return self._run(instructions, settles=True)

    def hold(self, id: int, cell: Cell) -> None:
        with self._lock:
            if self.closed:
                raise SessionLostError("the session is closed")
            self.interpreter.cells[id] = cell

    def _run(self, instructions: Sequence[Any], settles: bool = False) -> Outcome:
        self.queued = len(instructions)
        try:
            outcome = self.interpreter.run(instructions, settles)
        except Exception as error:  # some of it has run, so sending it again would run that twice
            self.closed = True
            self._on_broken(str(self.executor.translate(error, "a batch")))
            raise SessionLostError("a batch broke off on the server, which has closed the session") from None
        finally:
            now = time.monotonic()
            if now - self._ran > _PAUSE_SECONDS or self._streak > now:
                self._streak = now
            self.queued, self._ran = 0, now
        if failures := outcome.failures:
            self.user.errors.update(failure.code for failure in failures)
            more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
            self.log(logging.WARNING, f"{failures[0].code}: {failures[0].message}{more}")
        return outcome

    def _serve(self, connection: Connection) -> None:
        np.seterr(all="ignore")
        try:
            try:
                while True:
                    self._answer(connection, connection.reader.header())
                    connection.transferring, connection.heard = False, 0.0
            except Exception as error:
                translated = self.executor.translate(error, "")
                self.log(logging.WARNING, f"connection ended: {translated}")
                connection.send(wire.error_frame(translated))
        except Miss:
            self.log(logging.INFO, "an upload that was offered is not in the cache, or is damaged there")
        except Disconnected:
            if connection.open:
                self.log(logging.INFO, "disconnected")
        finally:
            connection.close()

    def _answer(self, connection: Connection, header: Any) -> None:
        connection.transferring = True
        match header:
            case (int(number), int(acknowledged), tuple(instructions), tuple(uploads)):
                skipped = None
            case (int(number), int(acknowledged), tuple(instructions), tuple(uploads), int(skipped)) if skipped >= 0:
                pass
            case {"resume": True}:
                connection.send(wire.frame(wire.pack(self._progress(connection))))
                return
            case _:
                raise ProtocolError(f"a batch is [number, acknowledged, instructions, uploads], not {brief(header)}")
        listed = declared(uploads) if uploads else []
        if skipped and listed:
            if (arrival := self._arrival) is None or number != self._done + 1:
                raise Disconnected
            arrival.resume(connection, listed, skipped)
            listed, skipped = [], 0
        if not listed and (kept := self._replies.get(number)) is not None:  # a later batch's upload may be paused
            self._reply(connection, number, kept, skipped or 0)
            return
        if not self._lock.acquire(False):
            while (arrival := self._lock_unless_paused(connection)) is not None:
                arrival.give_up()
        try:
            outcome = self._outcome(connection, number, acknowledged, instructions, listed, skipped is not None)
        finally:
            self._lock.release()
        self._reply(connection, number, outcome, skipped or 0)

    def _lock_unless_paused(self, connection: Connection) -> Arrival | None:
        """Take the lock, or else give the upload that holds it and is waiting for a connection."""
        while not self._lock.acquire(timeout=_LOOK_SECONDS):
            if not connection.open:
                raise Disconnected
            if (arrival := self._arrival) is not None and arrival.is_paused:
                return arrival
        return None

    def _progress(self, connection: Connection) -> dict[str, Any]:
        """What a client need not send again."""
        arrival = self._lock_unless_paused(connection)
        done, cache = self._done, self.user.cache
        if arrival is None:
            self._lock.release()
        cached = (cache.listing() if cache else b"") if self._has_missed and arrival is None else None
        return {"done": done, "received": arrival.received if arrival else 0, "cached": cached}

    def _outcome(
        self,
        connection: Connection,
        number: int,
        acknowledged: int,
        instructions: Sequence[Any],
        uploads: list[Declared],
        can_pause: bool,
    ) -> Outcome:
        if self.closed or not connection.open:
            raise Disconnected
        replies = self._replies
        while replies and (oldest := next(iter(replies))) <= acknowledged:
            del replies[oldest]
        if number != self._done + 1:
            if number not in replies:
                raise ProtocolError(f"the next batch is number {self._done + 1}, not {number}")
            connection.reader.skip_to(sum(upload.spec.nbytes for upload in uploads if not upload.is_offered))
            return replies[number]
        if len(replies) > MAX_UNACKNOWLEDGED:
            raise LimitError(f"a session may leave {MAX_UNACKNOWLEDGED} replies unacknowledged")
        if uploads:
            self._receive(Arrival(uploads, connection, can_pause))
        outcome = replies[number] = self._run(instructions)
        self._done = number
        return outcome

    def _receive(self, arrival: Arrival) -> None:
        self._arrival = arrival
        try:
            if self.closed:
                raise Disconnected
            arrived = arrival.store(self.executor)
        except Miss:
            self._has_missed = True  # before the lock is released, and so before the client can ask
            raise
        finally:
            self._arrival = None
        if self.closed:
            raise Disconnected
        self._has_missed = False
        for id, result in arrived:
            try:
                self.interpreter.check_room()
            except TensorwireError as error:
                result = error.with_traceback(None)
            if isinstance(result, Cell):
                self.interpreter.cells[id] = result
            else:
                self.interpreter.fail(result, (id,))

    def _reply(self, connection: Connection, number: int, outcome: Outcome, skipped: int) -> None:
        if 0 <= outcome.last_ticket <= self.executor.cancelled:  # nobody is waiting for these any more
            cancelled = (None, CancelledError.code, "cancelled"), None
            outcome.results, outcome.downloads = [cancelled] * len(outcome.results), []
        failures, downloads, results = outcome.failures, outcome.downloads, outcome.results
        first = failures[0] if failures else outcome.skipped
        failed = (first, [failure.origin for failure in failures[1:32]]) if first else None
        following = max(0, sum([cell.spec.nbytes for cell in downloads]) - skipped) if downloads else 0
        connection.send(wire.frame(wire.pack(Reply(number, following, failed, results))))
        for cell in downloads:
            for piece in wire.after(self.executor.pieces(cell), skipped) if skipped < cell.spec.nbytes else ():
                if connection.is_deaf:
                    return
                connection.send(wire.PREFIX.pack(wire.BIN32, len(piece)))
                connection.send(piece)
            skipped = max(0, skipped - cell.spec.nbytes)
