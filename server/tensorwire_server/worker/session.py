"""A session: its cells, its lease, and the numbering that makes each batch run exactly once."""

import contextlib
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorwire_server.runtime.executor import Executor
from tensorwire_server.runtime.interpreter import Interpreter, Outcome
from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell
from tensorwire_server.runtime.users import User
from tensorwire_shared import wire
from tensorwire_shared.errors import CancelledError, LimitError, ProtocolError, SessionLostError, TensorwireError, brief
from tensorwire_shared.instructions import Reply
from tensorwire_shared.limits import MAX_TENSORS, MAX_UNACKNOWLEDGED
from tensorwire_shared.polling import polling
from tensorwire_shared.specs import Spec, spec_from_wire

if TYPE_CHECKING:
    from tensorwire_server.worker.engine import Engine

log = logging.getLogger("tensorwire")
_EVERYTHING = 1 << 64


class Disconnected(BaseException):
    """The connection ended or was fenced off. Not an Exception, so that no op is blamed for it."""


class Connection:
    """One socket's worth of batches. A session serves only its connection with the highest number."""

    def __init__(self, number: int, sock: socket.socket, on_fence: Callable[[], object] | None = None) -> None:
        self.number, self._socket, self._on_fence = number, sock, on_fence
        self.waiting = False  # on the network, rather than at work
        self.transferring = False  # between a batch's header and the end of its reply
        self.heard = 0.0  # when bytes last arrived; 0 once they have been answered
        self.open = True
        # Otherwise it is one of a pair, fed by the event loop, which needs the interpreter lock.
        is_direct = sock.family in (socket.AF_INET, socket.AF_INET6)
        self._receive = polling(sock.fileno(), sock.recv_into) if is_direct else sock.recv_into

    def receive(self, target: memoryview) -> int:
        self.waiting = True
        try:
            count = self._receive(target)
        except OSError:
            count = 0
        self.waiting = False
        if not count:
            raise Disconnected
        self.heard = time.monotonic()
        return count

    def send(self, data: bytes | memoryview) -> None:
        self.waiting = True
        try:
            self._socket.sendall(data)
        except OSError:
            raise Disconnected from None
        self.waiting = False

    def fence(self) -> None:
        self.open = False
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._on_fence is not None:
            self._on_fence()

    def close(self) -> None:
        self.open = False
        self._socket.close()


class Session:
    def __init__(self, engine: "Engine", user: User, mode: str, label: str = "") -> None:
        self.id = secrets.token_hex(8)
        self.engine, self.user, self.mode, self.label = engine, user, mode, label
        self.executor = Executor(engine, user)
        self.interpreter = Interpreter(self.executor)
        self.opened = time.time()
        self.idle = 0.0  # seconds without a request, as counted by the engine
        self.queued = 0  # instructions in the batch that is running
        self.closed = False
        self.connection: Connection | None = None
        self.attachment: Any = None  # the HTTP layer's own state
        self.undelivered: Callable[[], bool] = bool  # whether that layer still holds part of a reply
        self._lock = threading.Lock()  # held while a batch is received and run
        self._done = 0
        self._replies: dict[int, Outcome] = {}

    @property
    def busy(self) -> bool:
        """At work, or still being sent a batch: either way the client should go on waiting."""
        connection = self.connection
        if self.queued or connection is None or not connection.open:
            return self.queued > 0
        return not connection.waiting or time.monotonic() - connection.heard < max(self.engine.heartbeat, 1) / 2

    @property
    def transferring(self) -> bool:
        connection = self.connection
        return connection is not None and connection.open and (connection.transferring or self.undelivered())

    def log(self, level: int, event: str) -> None:
        log.log(level, "session %s: %s", self.id, event, extra={"session": self.id, "user": self.user.name})

    def tensors(self) -> list[Cell]:
        return [cell for cell in list(self.interpreter.cells.values()) if cell.spec is not NOT_A_TENSOR]

    def check_connection(self, number: int) -> None:
        if self.connection is not None and number <= self.connection.number:
            raise CancelledError(f"connection {number} was replaced by connection {self.connection.number}")

    def attach(self, number: int, sock: socket.socket, on_fence: Callable[[], object] | None = None) -> None:
        """Serve batches from a blocking socket, on a thread of its own, and fence off the connection before it."""
        connection = Connection(number, sock, on_fence)
        if self.connection is not None and number <= self.connection.number:
            connection.close()
            return
        previous, self.connection, self.undelivered = self.connection, connection, bool
        if previous is not None:
            previous.fence()
        if self.closed:  # looked at last, since another thread may be closing it now
            connection.fence()
        threading.Thread(target=self._serve, args=(connection,), name=f"session-{self.id}", daemon=True).start()

    def cancel(self, through: int) -> None:
        self.executor.cancelled = max(self.executor.cancelled, through)

    def close(self) -> None:
        self.closed = True
        if self.connection is not None:
            self.connection.fence()  # first, so that the client learns of the loss and not of a cancel
        self.cancel(_EVERYTHING)
        if self._lock.acquire(blocking=False):
            self._free()
        else:  # a kernel has to finish first
            threading.Thread(target=self._free_later, daemon=True).start()

    def _free_later(self) -> None:
        self._lock.acquire()
        self._free()

    def _free(self) -> None:
        self.interpreter.cells.clear()
        self._replies.clear()
        self._lock.release()

    def run(self, instructions: Sequence[Any], given: Mapping[int, Cell] | None = None) -> Outcome:
        """Run instructions for a caller in this process, after storing the `given` cells."""
        with self._lock, np.errstate(all="ignore"):
            if self.closed:
                raise SessionLostError("the session is closed")
            self.interpreter.cells.update(given or {})
            return self._run(instructions, settles=True)

    def _run(self, instructions: Sequence[Any], settles: bool = False) -> Outcome:
        self.queued = len(instructions)
        try:
            outcome = self.interpreter.run(instructions, settles)
        finally:
            self.queued, self.idle = 0, 0.0
        if outcome.failures:
            self.engine.report(self, outcome.failures)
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
                if len(self.interpreter.cells) >= MAX_TENSORS:
                    self.interpreter.fail(LimitError(f"a session may hold {MAX_TENSORS:,} tensors"), (id,))
                elif isinstance(result, Cell):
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
            for piece in self.engine.planner.backend(cell.spec.place).pieces(cell.data, cell.spec):
                connection.send(wire.PREFIX.pack(wire.BIN32, len(piece)))
                connection.send(piece)


def _declared(uploads: Sequence[Any]) -> Iterator[tuple[int, Spec]]:
    for upload in uploads:
        if type(upload) is not tuple or len(upload) != 2 or type(upload[0]) is not int:
            raise ProtocolError(f"an upload is [id, spec], not {brief(upload)}")
        yield upload[0], spec_from_wire(upload[1])
