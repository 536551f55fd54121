"""Numbered batches over links that fail: each batch runs exactly once, whatever happens to the connection.

Instructions are appended to `queue` without a lock, by any thread and by finalizers. One thread at a time seals them
into batches and talks to the server. A batch is kept until its reply has been read, and is sent again on every new
link. A waiting batch's reply is read before anything else is sent, and few batches may be unanswered, so the two
ends never both block in `send`.

Ctrl-C can arrive after any call. State that must change together is therefore changed with no call in between.
"""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgpack

from tensorwire.connection.endpoint import Endpoint, LinkDown
from tensorwire.connection.links import HttpLink, Link, StreamLink
from tensorwire.sites import Site, describe_site
from tensorwire_shared import wire
from tensorwire_shared.errors import (
    AuthenticationError,
    LimitError,
    ProtocolError,
    SessionLostError,
    TensorwireError,
    UnsupportedError,
)
from tensorwire_shared.limits import MAX_HEADER_BYTES, MAX_UNACKNOWLEDGED, MIB
from tensorwire_shared.specs import Spec

log = logging.getLogger("tensorwire")
_MAX_UNACKNOWLEDGED_BYTES = 32 * MIB
_MAX_INSTRUCTIONS = 1 << 16
_MAX_REMEMBERED_FAILURES = 4096

# Reads the data that follows a reply's header, given its results. It is called afresh after each reconnection.
Download = Callable[[Sequence[Any], wire.Fill], Sequence[Any]]


class Upload(NamedTuple):
    id: int
    spec: Spec
    pieces: Callable[[], Iterable[memoryview]]  # called afresh after each reconnection


class _Batch:
    __slots__ = ("frame", "sites", "waits", "uploads", "download", "results")
    frame: bytes
    sites: list[Site]
    waits: bool
    uploads: Sequence[Upload]
    download: Download | None
    results: Sequence[Any]


class Channel:
    def __init__(
        self, endpoint: Endpoint, path: str, transport: str, patience: float, server_exited: Callable[[], bool]
    ) -> None:
        self.queue: list[Any] = []
        self.sites: list[Site] = []
        self.ids = itertools.count(1)
        self.failures: list[tuple[Any, int]] = []  # not yet raised: a failure, and how many came with it
        self.failed_at: dict[int, str] = {}
        self.dead: TensorwireError | None = None
        self.patience = patience  # seconds for which to keep reconnecting
        self.sealed = 0
        self._endpoint, self._path, self._server_exited = endpoint, path, server_exited
        self._lock = threading.RLock()
        self._entered = False
        self._packer = msgpack.Packer()
        self._batches: dict[int, _Batch] = {}
        self._sent = self._answered = self._held_bytes = self._connections = 0
        self._cancelled = -1
        self._link: Link | None = None
        self.transport = "http" if transport == "http" or (transport == "auto" and endpoint.needs_proxy) else "stream"
        try:
            self._connect()
        except (LinkDown, ProtocolError):
            if transport != "auto":
                raise
            self.transport = "http"

    def exchange(
        self, queries: Sequence[Any], uploads: Sequence[Upload] = (), download: Download | None = None
    ) -> Sequence[Any]:
        """Send what is queued and the queries, and wait for their results."""
        nested = False
        try:
            with self._lock:
                if nested := self._entered:
                    raise UnsupportedError(
                        "a finalizer or signal handler cannot wait for the session that it interrupted"
                    )
                try:
                    self._entered = True
                    if uploads and self.queue:
                        self._seal(len(self.queue))  # a batch runs only once its uploads have arrived
                    batch = self._seal(len(self.queue), queries, uploads, download)
                    try:
                        self._pump()
                    except BaseException:
                        self._abandon(batch)
                        raise
                    return batch.results
                finally:
                    self._entered = False
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or not (uploads or nested):
                self.cancel()
            raise

    def flush(self, count: int | None = None) -> None:
        """Send the first `count` queued instructions. Waits only if too much is unanswered."""
        try:
            with self._lock:
                if self._entered:
                    return
                try:
                    self._entered = True
                    if self.queue and count != 0:
                        self._seal(len(self.queue) if count is None else count)
                    self._pump()
                except BaseException:
                    self._drop()
                    raise
                finally:
                    self._entered = False
        except KeyboardInterrupt:
            self.cancel()
            raise

    def flush_if_free(self, settled: bool) -> None:
        """For a background thread. Unless the queue has `settled`, its last op stays, to travel with its releases."""
        if self._lock.acquire(blocking=False):
            try:
                count = len(self.queue)
                if not settled:
                    count = next((n for n in reversed(range(count)) if type(self.queue[n]) is not int), count)
                self.flush(count)
            finally:
                self._lock.release()

    def cancel(self) -> None:
        """Cancel everything issued so far. If the request is lost, the next link carries the same word."""
        self._cancelled = through = next(self.ids)

        def request() -> None:
            with contextlib.suppress(LinkDown, TensorwireError, RuntimeError):
                self._endpoint.request("POST", f"{self._path}/cancel", {"through": through})

        if self.dead is None:
            thread = threading.Thread(target=request, daemon=True)
            thread.start()
            thread.join(0.3)

    def heartbeat(self) -> None:
        """Renew the lease, and mend a connection that broke while nobody was using it."""
        connections = self._connections
        try:
            state = self._endpoint.request("POST", f"{self._path}/heartbeat")
        except LinkDown:
            return
        except (SessionLostError, AuthenticationError) as error:
            self.dead = self.dead or error
            return
        if not state["connected"] and self._lock.acquire(blocking=False):
            try:
                if connections == self._connections:
                    self._drop()
                    self.flush(0)
            finally:
                self._lock.release()

    def check(self) -> None:
        if self.dead is not None:
            raise type(self.dead)(str(self.dead))

    def close(self, reason: TensorwireError, forked: bool = False) -> None:
        self.dead = self.dead or reason
        if forked:  # whichever thread held the lock does not exist here, and the socket is the parent's to end
            self._lock, self._entered = threading.RLock(), False
            self._link = self._link if self.transport == "stream" else None
        if self._lock.acquire(blocking=False):  # otherwise its holder drops the link on seeing `dead`
            try:
                self._drop()
                self._batches.clear()
                self.queue.clear()
                self.sites.clear()
            finally:
                self._lock.release()

    def _seal(
        self, count: int, queries: Sequence[Any] = (), uploads: Sequence[Upload] = (), download: Download | None = None
    ) -> _Batch:
        if self.dead is not None:
            self.check()
        while count > _MAX_INSTRUCTIONS:
            self._seal(_MAX_INSTRUCTIONS)
            count -= _MAX_INSTRUCTIONS
        instructions, number = self.queue[:count], self.sealed + 1
        count = len(instructions)
        instructions += queries
        declared = [(upload.id, upload.spec.wire) for upload in uploads] if uploads else ()
        header = self._packer.pack((number, self._answered, instructions, declared))
        if len(header) > MAX_HEADER_BYTES:
            if not count or (count == 1 and not queries):
                del self.queue[:count]
                raise LimitError(f"one instruction may take {MAX_HEADER_BYTES // MIB} MiB")
            half = (count + 1) // 2
            self._seal(half)
            return self._seal(count - half, queries, uploads, download)
        batch = _Batch()
        batch.frame, batch.waits, batch.uploads, batch.download = wire.frame(header), bool(queries), uploads, download
        batch.sites = self.sites[:]
        sites, nbytes = len(batch.sites), len(batch.frame)
        self._batches[number] = batch
        self.sealed = number
        self._held_bytes += nbytes
        del self.queue[:count], self.sites[:sites]
        return batch

    def _pump(self) -> None:
        """Send every sealed batch and read the replies that are due, reconnecting for as long as it takes."""
        down_since, delay, noticed, progress = None, 0.0, False, self._answered
        while True:
            try:
                if self.dead is not None:
                    self.check()
                link = self._link or self._connect()
                while self._sent < self.sealed:
                    if (
                        self._sent - self._answered >= MAX_UNACKNOWLEDGED - 1
                        or self._held_bytes > _MAX_UNACKNOWLEDGED_BYTES
                    ):
                        self._read_replies(link, (self._answered + self._sent + 1) // 2)
                    batch = self._batches[self._sent + 1]
                    link.send(batch.frame)
                    for upload in batch.uploads:
                        for piece in upload.pieces():
                            link.send(wire.PREFIX.pack(wire.BIN32, len(piece)))
                            link.send(piece)
                    self._sent += 1
                    if batch.waits:
                        self._read_replies(link, self._sent)
                link.flush()
                return
            except (SessionLostError, AuthenticationError) as error:
                self.dead = self.dead or error
                raise
            except LinkDown as error:
                self._drop()
                if down_since is None or self._answered > progress:
                    down_since, delay, progress = time.monotonic(), 0.0, self._answered
                waited, url = time.monotonic() - down_since, self._endpoint.url
                if self._server_exited():
                    self.dead = self.dead or SessionLostError("the private server has exited, and its tensors are gone")
                elif waited > self.patience:
                    self.dead = self.dead or SessionLostError(f"{url} could not be reached for {waited:.0f} s: {error}")
                elif waited > 0.5 and not noticed:
                    noticed = True
                    log.warning("tensorwire: lost %s (%s); retrying for up to %.0f s", url, error, self.patience)
                time.sleep(delay)
                delay = min(1.5 * delay + 0.001, 0.5)

    def _read_replies(self, link: Link, until: int) -> None:
        link.until = until
        while self._answered < until:
            number, following, failed, results = self._reader.header()
            if number != self._answered + 1:
                raise ProtocolError(f"expected the reply to batch {self._answered + 1}, not {number}")
            batch = self._batches[number]
            if following:
                results = batch.download(results, self._reader.fill) if batch.download else results
                self._reader.skip_to(following)
            failures = [self._locate(*failed)] if failed else ()
            nbytes = len(batch.frame)
            batch.results = results
            self.failures += failures
            self._answered = number
            self._held_bytes -= nbytes
            del self._batches[number]

    def _locate(self, failure: Any, other_origins: Sequence[int]) -> tuple[Any, int]:
        """Remember the line that issued each failed op, while its batch is still at hand."""
        origins = {failure[0], *other_origins}
        for sites in [*(batch.sites for batch in self._batches.values()), self.sites[:]]:
            self.failed_at.update((site[0], describe_site(site)) for site in sites if site[0] in origins)
        while len(self.failed_at) > _MAX_REMEMBERED_FAILURES:
            del self.failed_at[next(iter(self.failed_at))]
        return failure, 1 + len(other_origins)

    def _connect(self) -> Link:
        self._connections += 1
        query = f"connection={self._connections}&cancelled={self._cancelled}"
        link: Link
        if self.transport == "stream":
            link = StreamLink(self._endpoint, self._path, query, self._is_busy)
        else:
            link = HttpLink(self._endpoint, self._path, query)
        self._reader = wire.FrameReader(link.receive)
        self._sent, self._link = self._answered, link
        return link

    def _is_busy(self) -> bool:
        return self.dead is None and bool(self._endpoint.request("POST", f"{self._path}/heartbeat")["busy"])

    def _drop(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()

    def _abandon(self, batch: _Batch) -> None:
        """Nobody waits for this batch any more. It still has to run, but without the caller's arrays and files."""
        self._drop()
        batch.download = None
        if batch.uploads:
            number, acknowledged, instructions, _ = wire.unpack(batch.frame[wire.PREFIX.size :])
            frame = wire.frame(wire.pack((number, acknowledged, instructions, ())))
            change = len(frame) - len(batch.frame)
            batch.frame, batch.uploads = frame, ()
            self._held_bytes += change
