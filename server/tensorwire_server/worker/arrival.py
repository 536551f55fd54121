"""A batch's uploads on their way in: from the cache, or over one connection after another.

A back end pulls a tensor's bytes and cannot be left half-way. So the thread that began stays in that call when its
connection breaks, and the thread of the next connection lends it the socket.
"""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorwire_server.runtime.executor import Executor
from tensorwire_server.runtime.memory import Cell
from tensorwire_server.store.cache import Miss
from tensorwire_server.worker.connection import Connection, Disconnected
from tensorwire_shared import wire
from tensorwire_shared.errors import LimitError, ProtocolError, TensorwireError, brief
from tensorwire_shared.specs import Spec, spec_from_wire


class Declared(NamedTuple):
    id: int
    spec: Spec
    digest: bytes | None = None  # under which it is cached
    is_offered: bool = False  # no data follows


def declared(uploads: Sequence[Any]) -> list[Declared]:
    found = []
    for upload in uploads:
        match upload:
            case (id, spec) if type(id) is int:
                found.append(Declared(id, spec_from_wire(spec)))
            case (id, spec, bytes(digest), bool(is_offered)) if type(id) is int and len(digest) == 32:
                found.append(Declared(id, spec_from_wire(spec), digest, is_offered))
            case _:
                raise ProtocolError(f"an upload is [id, spec] or [id, spec, digest, offered], not {brief(upload)}")
    return found


class Arrival:
    def __init__(self, uploads: list[Declared], connection: Connection, can_pause: bool) -> None:
        self.uploads, self.connection = uploads, connection
        self.received = 0
        self.is_paused = False
        self._can_pause, self._is_over, self._is_whole = can_pause, False, False
        self._repeated = 0  # bytes that the present connection brings again
        self._changed = threading.Condition()

    def store(self, executor: Executor) -> list[tuple[int, Cell | TensorwireError]]:
        """Offers come first, so that no data has been taken if one of them misses."""
        try:
            in_order = sorted(self.uploads, key=lambda upload: not upload.is_offered)
            results = [(upload.id, self._store(executor, upload)) for upload in in_order]
            self.connection.reader.check_end()
            self._is_whole = True
            return results
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()

    def resume(self, connection: Connection, uploads: list[Declared], skipped: int) -> None:
        """For the thread of a later connection. It returns once the rest has been read from there."""
        with self._changed:
            if not self.is_paused or skipped > self.received or uploads != self.uploads:
                raise Disconnected
            self.connection, self._repeated, self.is_paused = connection, self.received - skipped, False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_over or self.is_paused or self.connection is not connection)
            if not self._is_whole or self.connection is not connection:
                raise Disconnected

    def give_up(self) -> None:
        """It will not outlast its connection."""
        with self._changed:
            self._can_pause = False
            self._changed.notify_all()

    def _store(self, executor: Executor, upload: Declared) -> Cell | TensorwireError:
        id, spec, digest, is_offered = upload
        cache, end = executor.user.cache, self.received + (0 if is_offered else spec.nbytes)
        source: contextlib.AbstractContextManager[wire.Fill] = contextlib.nullcontext(self._fill)
        if cache is not None and digest is not None:
            source = cache.reading(digest) if is_offered else cache.keeping(digest, spec.nbytes, self._fill)
        elif is_offered:
            raise Miss
        executor.running = id
        executor.user.bytes_in += end - self.received
        try:
            with source as fill:
                return executor.store(spec, fill)
        except (ProtocolError, LimitError):
            raise
        except Exception as error:
            failure = executor.translate(error, "upload").with_traceback(None)
        wire.discard(self._fill, end - self.received)
        return failure

    def _fill(self, target: memoryview) -> None:
        while len(target):
            try:
                if self._repeated:
                    wire.discard(self.connection.reader.fill, self._repeated)
                    self._repeated = 0
                count = self.connection.reader.fill_some(target)
            except Disconnected:
                self._pause()
            else:
                self.received += count
                target = target[count:]

    def _pause(self) -> None:
        with self._changed:
            if self._can_pause:
                self.connection.fence()
                self.is_paused = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: not (self.is_paused and self._can_pause))
                is_resumed, self.is_paused = not self.is_paused, False
                if is_resumed:
                    return
        raise Disconnected
