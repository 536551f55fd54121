"""A session in its worker: its cells, its connection, and the numbering that makes each batch run exactly once."""

import functools
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorwire_server.backends.ceiling import start_thread
from tensorwire_server.logs import log_session
from tensorwire_server.runtime.interpreter import Interpreter
from tensorwire_server.runtime.memory import Cell
from tensorwire_server.runtime.table import Outcome
from tensorwire_server.worker.connection import Connection, Disconnected
from tensorwire_server.worker.messages import Pulse
from tensorwire_shared import wire
from tensorwire_shared.errors import CancelledError, LimitError, ProtocolError, SessionLostError, TensorwireError, brief
from tensorwire_shared.instructions import Reply
from tensorwire_shared.limits import MAX_UNACKNOWLEDGED
from tensorwire_shared.specs import Spec, spec_from_wire

_EVERYTHING = 1 << 64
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
        return connection is not None and connection.open and connection.transferring

    @property
    def is_connected(self) -> bool:
        """A REST client sends no heartbeats, so only its lease can tell."""
        if self.mode != "batches":
            return True
        is_open = self.connection is None or self.connection.open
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
        reader = wire.FrameReader(connection.receive)
        try:
            try:
                while True:
                    self._reply(connection, *self._next_batch(connection, reader))
                    connection.transferring, connection.heard = False, 0.0
            except Exception as error:
                translated = self.executor.translate(error, "")
                self.log(logging.WARNING, f"connection ended: {translated}")
                connection.send(wire.error_frame(translated))
        except Disconnected:
            if connection.open:
                self.log(logging.INFO, "disconnected")
        finally:
            connection.close()

    def _next_batch(self, connection: Connection, reader: wire.FrameReader) -> tuple[int, Outcome]:
        match reader.header():
            case (int(number), int(acknowledged), tuple(instructions), tuple(uploads)):
                pass
            case header:
                raise ProtocolError(f"a batch is [number, acknowledged, instructions, uploads], not {brief(header)}")
        connection.transferring = True
        while not (self._lock.acquire(False) or self._lock.acquire(timeout=1)):
            if not connection.open:
                raise Disconnected
        try:
            if self.closed:
                raise Disconnected
            replies = self._replies
            while replies and (oldest := next(iter(replies))) <= acknowledged:
                del replies[oldest]
            if number != self._done + 1:
                if number not in replies:
                    raise ProtocolError(f"the next batch is number {self._done + 1}, not {number}")
                reader.skip_to(sum(spec.nbytes for _, spec in _declared(uploads)))
                return number, replies[number]
            if len(replies) > MAX_UNACKNOWLEDGED:
                raise LimitError(f"a session may leave {MAX_UNACKNOWLEDGED} replies unacknowledged")
            arrived = self._receive(reader, uploads) if uploads else ()
            if not connection.open:
                raise Disconnected
            for id, result in arrived:
                try:
                    self.interpreter.check_room()
                except TensorwireError as error:
                    result = error.with_traceback(None)
                if isinstance(result, Cell):
                    self.interpreter.cells[id] = result
                else:
                    self.interpreter.fail(result, (id,))
            arrived = result = ()  # type: ignore[assignment]  # a release in this batch must free them
            outcome = replies[number] = self._run(instructions)
            self._done = number
            return number, outcome
        finally:
            self._lock.release()

    def _receive(self, reader: wire.FrameReader, uploads: Sequence[Any]) -> list[tuple[int, Cell | TensorwireError]]:
        arrived: list[tuple[int, Cell | TensorwireError]] = []
        for id, spec in list(_declared(uploads)):
            end = reader.data_read + spec.nbytes
            self.executor.running = id
            try:
                arrived.append((id, self.executor.store(spec, reader.fill)))
            except (ProtocolError, LimitError):
                raise
            except Exception as error:
                arrived.append((id, self.executor.translate(error, "upload").with_traceback(None)))
                reader.skip_to(end)
            self.user.bytes_in += spec.nbytes
        reader.check_end()
        return arrived

    def _reply(self, connection: Connection, number: int, outcome: Outcome) -> None:
        if 0 <= outcome.last_ticket <= self.executor.cancelled:  # nobody is waiting for these any more
            cancelled = (None, CancelledError.code, "cancelled"), None
            outcome.results, outcome.downloads = [cancelled] * len(outcome.results), []
        failures, downloads, results = outcome.failures, outcome.downloads, outcome.results
        failed = (failures[0], [failure.origin for failure in failures[1:32]]) if failures else None
        following = sum([cell.spec.nbytes for cell in downloads]) if downloads else 0
        connection.send(wire.frame(wire.pack(Reply(number, following, failed, results))))
        for cell in downloads:
            for piece in self.executor.pieces(cell):
                connection.send(wire.PREFIX.pack(wire.BIN32, len(piece)))
                connection.send(piece)


def _declared(uploads: Sequence[Any]) -> Iterator[tuple[int, Spec]]:
    for upload in uploads:
        if type(upload) is not tuple or len(upload) != 2 or type(upload[0]) is not int:
            raise ProtocolError(f"an upload is [id, spec], not {brief(upload)}")
        yield upload[0], spec_from_wire(upload[1])
