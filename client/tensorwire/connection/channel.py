"""Numbered batches over links that fail: each batch runs exactly once, whatever happens to the connection.

Instructions are appended to `queue` without a lock, by any thread and by finalizers. One thread at a time seals them
into batches and talks to the server. A batch is kept until its reply has been read, and what the server lacks of it is
sent on every new link. A waiting batch's reply is read before anything else is sent, and few batches may be unanswered,
so the two ends never both block in `send`.

Ctrl-C can arrive after any call. State that must change together is therefore changed with no call in between.
"""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from tensorwire.connection.batch import Batch, Download, Upload
from tensorwire.connection.endpoint import OPENING_PATIENCE, SILENCE_SECONDS, Endpoint
from tensorwire.connection.links import HttpLink, Link, StreamLink, in_background, separate
from tensorwire.connection.outage import Backoff, LinkDown, Outage, Throttled, patiently
from tensorwire.connection.sites import Site, describe_line
from tensorwire_shared import wire
from tensorwire_shared.caches import Cache
from tensorwire_shared.errors import (
    AuthenticationError,
    LimitError,
    ProtocolError,
    SessionLostError,
    TensorwireError,
    UnsupportedError,
)
from tensorwire_shared.instructions import Encoded, Failure, Reply, Told, encode
from tensorwire_shared.limits import MAX_HEADER_BYTES, MAX_UNACKNOWLEDGED, MIB

_MAX_UNACKNOWLEDGED_BYTES = 128 * MIB
_MAX_INSTRUCTIONS = 1 << 16
_MAX_REMEMBERED_FAILURES = 4096
_MAX_REMEMBERED_SITES = 1 << 14  # many times the kernels that a GPU's driver queues
_GIVE_WAY_SECONDS = 0.25
_PRIVATE_GONE = "the private server has exited, and its tensors are gone"
_NO_BATCH = 1 << 62
_ASLEEP_SECONDS = 15  # with no heartbeat, as after a laptop's sleep
_TUNNEL_SECONDS = 5  # that ssh may take to be started again
_WAKING_SECONDS = 30  # that its network and its tunnel may then take to come back

cancel_listeners: list[Callable[[], None]] = []  # told when any session's queued ops may have been cancelled


class Channel:
    setbacks = 0  # the errors raised and the cancels, in any session

    def __init__(
        self,
        endpoint: Endpoint,
        path: str,
        transport: str,
        lease: float,
        server_exited: Callable[[], bool],
        features: frozenset[str],
    ) -> None:
        self.queue: list[Encoded] = []
        self.sites: list[Site] = []
        self.ids = itertools.count(1)
        self.failures: list[tuple[Failure, int]] = []  # not yet raised: a failure, and how many came with it
        self.failed_at: Cache[int | None, str] = Cache(_MAX_REMEMBERED_FAILURES)
        self.told = 0  # the user knows of the failures that began before this id
        self._answered_sites: deque[Site] = deque(maxlen=_MAX_REMEMBERED_SITES)
        self.dead: TensorwireError | None = None
        self.patience = lease  # seconds for which to keep reconnecting
        self.silence = min(max(lease / 4, 1.0), SILENCE_SECONDS)  # seconds without a byte that put a link in doubt
        self.needs_mending = False  # set by the heartbeat, which must not wait for the link itself
        self.sealed = 0
        self.cached: set[bytes] = set()  # the keys of the uploads that the server is thought to have kept
        self.has_missed = False  # one of those was not there
        self._resumes, self._reports_skips = "resume" in features, "told" in features
        self._agreed = 1  # the last connection on which it is known what the server lacks
        self._beaten, self._next_proof = time.time(), 0.0  # by the clock that goes on while the machine sleeps
        self._endpoint, self._path, self._server_exited = endpoint, path, server_exited
        self._lock = threading.RLock()
        self.entered = False  # a thread is sending, or waiting for a reply
        self._packer = msgpack.Packer()
        self._batches: dict[int, Batch] = {}
        self._sent = self._answered = self._held_bytes = self._connections = 0
        self._cancelled = self._cancel_delivered = -1
        self._doubted = 0  # a connection that the server says is gone
        self._torn = False  # an exchange did not end, and has not been tidied up after
        self._link: Link | None = None
        self._throttled_beats: Backoff | None = None
        self.transport = "http" if transport == "http" or (transport == "auto" and endpoint.needs_proxy) else "stream"
        try:
            # No heartbeat renews the lease yet.
            patiently(self._connect, lambda: min(OPENING_PATIENCE, lease / 2), last_try=False)
        except (LinkDown, ProtocolError):
            if transport != "auto":
                raise
            self.transport = "http"

    @property
    def is_down(self) -> bool:
        return self._link is None

    def exchange(
        self,
        queries: Sequence[Encoded],
        uploads: Sequence[Upload] = (),
        download: Download | None = None,
        ahead: bool = False,
    ) -> Sequence[Any]:
        """Send what is queued and the queries, and wait for their results if there are any.

        With `ahead` the queries go before the uploads, so that their small answers return while the data is on its way.
        """
        try:
            with self._lock:
                if self.entered:
                    raise UnsupportedError(
                        "a finalizer or signal handler cannot wait for the session that it interrupted"
                    )
                carrier = None
                try:
                    self.entered = True
                    if self._torn:
                        self._abandon()
                    self._torn = True
                    if ahead:
                        batch = self._seal(len(self.queue), queries)
                        batch.waits = False
                        carrier = self._seal(0, (), uploads)
                        self._pump(until=self.sealed - 1)
                    else:
                        if uploads and self.queue:
                            self._seal(len(self.queue))  # a batch runs only once its uploads have arrived
                        batch = self._seal(0 if uploads else len(self.queue), queries, uploads, download)
                        self._pump()
                    self._torn = False
                    return batch.results
                finally:
                    self.entered = False
                    if self._torn:
                        if carrier is not None:  # the caller will never hold these tensors
                            carrier.uploads, carrier.skipped = (), 0
                        self._abandon()
        except (TensorwireError, MemoryError):
            raise
        except BaseException as error:  # Ctrl-C, or what another signal's handler raised; in an upload, maybe its file
            if not (uploads and isinstance(error, Exception)):
                self.cancel()
            raise

    def flush(self, give_way: bool = False) -> None:
        """Send what is queued. Waits only if too much is unanswered.

        With `give_way` it soon stops waiting for another thread, whose finalizers may need a lock of the caller's.
        """
        locked: list[bool] = []
        seconds = _GIVE_WAY_SECONDS if give_way else -1
        try:
            try:
                locked += map(self._lock.acquire, [True], [seconds])  # leaves Ctrl-C no gap before it is noted
                if locked[0] and not self.entered:
                    self._flush(None)
            finally:
                if locked == [True]:
                    self._lock.release()
        except KeyboardInterrupt:
            self.cancel()
            raise

    def _flush(self, count: int | None, until: int = 0) -> None:
        try:
            self.entered = True
            if self._torn:
                self._abandon()
            if self._doubted == self._connections:
                self._drop()
            self._torn, self.needs_mending = True, False
            if self.queue and count != 0:
                self._seal(len(self.queue) if count is None else count)
            self._pump(until)
            self._torn = False
        finally:
            self.entered = False
            if self._torn:
                self._abandon()

    def flush_if_free(self, settled: bool) -> None:
        """For a background thread. Unless the queue has `settled`, its last op stays, to travel with its releases."""
        if self._lock.acquire(blocking=False):
            try:
                count = len(self.queue)
                if not settled:
                    count = next((n for n in reversed(range(count)) if type(self.queue[n]) is not int), count)
                self._flush(count)
            finally:
                self._lock.release()

    def look_if_free(self) -> None:
        """For a background thread of an idle session: read the replies that have come, and notice a link's end."""
        if self._lock.acquire(blocking=False):
            try:
                while self._link is not None and self._link.has_news():
                    if self._sent == self._answered:
                        self._drop()
                    else:
                        self._flush(0, until=self._answered + 1)
            finally:
                self._lock.release()

    def prove(self) -> None:
        """If there is reason to think that the server has restarted, ask it. That sets `dead` if it has."""
        link, now = self._link, time.time()
        was_asleep = now - self._beaten > _ASLEEP_SECONDS
        if self.dead or now < self._next_proof or (link is not None and link.is_watched() and not was_asleep):
            return
        with contextlib.closing(separate(self._endpoint)) as own:
            while self.dead is None:
                try:
                    self._beat(own)
                    break
                except (SessionLostError, AuthenticationError) as error:
                    self.dead = self.dead or error
                except (LinkDown, ProtocolError):
                    if self._server_exited():
                        self.dead = self.dead or SessionLostError(_PRIVATE_GONE)
                    wait = _WAKING_SECONDS if was_asleep else _TUNNEL_SECONDS * self._endpoint.is_tunnelled
                    if time.time() - now >= min(wait, self.patience):
                        break
                    time.sleep(0.25)
        self._beaten = time.time()
        self._next_proof = self._beaten + max(0.5, min(self._beaten - now, _ASLEEP_SECONDS))

    def cancel(self) -> None:
        """Cancel everything issued so far. If the request is lost, the next link or heartbeat carries the same word."""
        self._cancelled = next(self.ids)
        self.note_setback()
        for listener in cancel_listeners:
            listener()

        def request() -> None:
            with contextlib.suppress(LinkDown, TensorwireError), contextlib.closing(separate(self._endpoint)) as own:
                self._deliver_cancel(own)

        if self.dead is None:
            in_background(request).acquire(timeout=0.3)

    def note_setback(self) -> None:
        """The user is told of what has failed so far, and will take later writes to work unless told otherwise."""
        Channel.setbacks += 1
        self.told = next(self.ids)
        if self._reports_skips:
            self.queue.append(encode(Told(self.told)))

    def _deliver_cancel(self, endpoint: Endpoint) -> None:
        if (through := self._cancelled) > self._cancel_delivered:
            endpoint.request("POST", f"{self._path}/cancel", {"through": through}, self.silence)
            self._cancel_delivered = through

    def heartbeat(self) -> None:
        """Renew the lease, and notice a connection that broke while nobody was using it. For one thread only."""
        connections, linked = self._connections, self._link is not None
        try:
            state = self._beat(self._endpoint)
        except LinkDown:
            return
        except (SessionLostError, AuthenticationError) as error:
            self.dead = self.dead or error
            return
        if state is None:
            return
        if linked and not state["connected"]:
            self._doubted = connections
        self.needs_mending = not (linked and state["connected"])

    def _beat(self, endpoint: Endpoint) -> Any:
        """The session's state, or None while a proxy wants no requests. The pause ends in time to renew the lease."""
        backoff = self._throttled_beats
        if backoff is not None and time.monotonic() < backoff.due:
            return None
        try:
            self._deliver_cancel(endpoint)
            state = endpoint.request("POST", f"{self._path}/heartbeat", timeout=self.silence)
        except Throttled as error:
            backoff = self._throttled_beats = backoff or Backoff()
            backoff.note(error, longest=max(self.patience - 3 * self.silence, self.patience / 3))
            return None
        self._throttled_beats, self._beaten = None, time.time()
        return state

    def _patience_now(self) -> float:
        return self.patience if self.dead is None else 0.0

    def check(self) -> None:
        if self.dead is not None:
            raise type(self.dead)(str(self.dead))

    def close(self, reason: TensorwireError, forked: bool = False) -> None:
        self.dead = self.dead or reason
        if forked:  # whichever thread held the lock does not exist here
            self._lock, self.entered = threading.RLock(), False
            if self.transport == "http":  # nor may its pool be touched; closing our copy of a socket is harmless
                self._inherited, self._link = self._link, None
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
    ) -> Batch:
        if self.dead is not None:
            self.check()
        while count > _MAX_INSTRUCTIONS:
            part = self._cut_near(_MAX_INSTRUCTIONS)
            self._seal(part)
            count -= part
        instructions, number = self.queue[:count], self.sealed + 1
        count = len(instructions)
        instructions += queries
        header = self._packer.pack((number, self._answered, instructions, ()))
        if len(header) > MAX_HEADER_BYTES:
            if not count or (count == 1 and not queries):
                del self.queue[:count]
                raise LimitError(f"one instruction may take {MAX_HEADER_BYTES // MIB} MiB")
            half = self._cut_near((count + 1) // 2)
            self._seal(half)
            return self._seal(count - half, queries, uploads, download)
        batch = Batch()
        batch.frame, batch.waits, batch.uploads, batch.download = wire.frame(header), bool(queries), uploads, download
        batch.sites, batch.results, batch.landing, batch.skipped = self.sites[:], (), None, 0
        sites, nbytes = len(batch.sites), len(batch.frame)
        if uploads:
            nbytes += sum(upload.spec.nbytes for upload in uploads if upload.is_own)
        batch.nbytes, batch.read_to = nbytes, self._answered
        self._batches[number] = batch
        self.sealed = number
        self._held_bytes += nbytes
        del self.queue[:count], self.sites[:sites]
        return batch

    def _cut_near(self, count: int) -> int:
        """Where a batch can end, at or before `count`, without parting an op from the releases that follow it."""
        ends = (n for n in range(count, 0, -1) if n >= len(self.queue) or type(self.queue[n]) is not int)
        return next(ends, count)

    def _pump(self, until: int = 0) -> None:
        """Send every sealed batch and read the replies that are due, reconnecting for as long as it takes."""
        outage = None
        while True:
            try:
                if self.dead is not None:
                    self.check()
                link = self._link or patiently(self._connect, self._patience_now)
                if self._agreed != self._connections:
                    self._agree(link)
                while self._sent < self.sealed:
                    while self._sent - self._answered >= MAX_UNACKNOWLEDGED - 1 or (
                        self._held_bytes > _MAX_UNACKNOWLEDGED_BYTES and self._sent > self._answered
                    ):
                        self._read_replies(link, (self._answered + self._sent + 1) // 2)
                    batch = self._batches[self._sent + 1]
                    if self._sent - batch.read_to > MAX_UNACKNOWLEDGED:  # others were unsent when it was sealed
                        batch.acknowledge(self._answered)
                    if batch.uploads or batch.skipped:
                        batch.send(link, self._resumes)
                    else:
                        link.send(batch.frame)
                    self._sent += 1
                    if batch.waits or (outage and outage.flapping):  # or a long backlog would never get through
                        self._read_replies(link, self._sent)
                link.flush()
                if until > self._answered:
                    self._read_replies(link, until)
                return
            except (SessionLostError, AuthenticationError) as error:
                self.dead = self.dead or error
                raise
            except Throttled as error:
                self._drop()
                self.dead = self.dead or SessionLostError(f"gave up after {self.patience:.0f} s: {error}")
            except LinkDown as error:
                reached = self._link.reached if self._link else None
                outage = outage or Outage(self._endpoint.name)
                self._drop()
                if self._server_exited():
                    self.dead = self.dead or SessionLostError(_PRIVATE_GONE)
                progress = self._answered, sum(batch.skipped for batch in self._batches.values())
                try:
                    outage.bear(self._endpoint.explained(error), reached, progress, self.patience)
                except SessionLostError as lost:
                    self.dead = self.dead or lost
            except Exception:
                self.check()  # a finalizer may have closed the session under us
                raise

    def _agree(self, link: Link) -> None:
        """On a new link, ask how much of the uploads the server has."""
        if self._resumes and any(batch.uploads for batch in self._batches.values()):
            link.until = _NO_BATCH
            link.send(wire.frame(wire.pack({"resume": True})))
            state = self._reader.header()
            if state["cached"] is not None:
                self.cached, self.has_missed = wire.keys_in(state["cached"]), True
            for number, batch in self._batches.items():
                if number <= state["done"]:
                    batch.has_run()
                elif batch.uploads:
                    batch.skipped = state["received"] if number == state["done"] + 1 else 0
                    if state["cached"] is not None:
                        batch.offer_only(self.cached)
        self._agreed = self._connections

    def _read_replies(self, link: Link, until: int) -> None:
        link.until = until
        while self._answered < until:
            number, following, failed, results = Reply._make(self._reader.header())
            if number != self._answered + 1:
                raise ProtocolError(f"expected the reply to batch {self._answered + 1}, not {number}")
            batch = self._batches[number]
            if following:
                try:
                    results = batch.read(self._reader, results, following)
                except (TensorwireError, MemoryError):  # the batch has run, and asking again would not help
                    self._drop()
                    self._settle(number, failed, ())
                    raise
            self._settle(number, failed, results)

    def _settle(self, number: int, failed: Any, results: Sequence[Any]) -> None:
        batch = self._batches[number]
        failures = [self._locate(*failed)] if failed else ()
        nbytes = batch.nbytes
        batch.results = results
        self._answered_sites += batch.sites
        self.failures += failures
        self._answered = number
        self._held_bytes -= nbytes
        del self._batches[number]

    def _locate(self, encoded: Sequence[Any], other_origins: Sequence[int]) -> tuple[Failure, int]:
        """Remember the line that issued each failed op. A GPU may report one of a batch that has been answered."""
        failure = Failure._make(encoded)
        origins = {failure.origin, *other_origins}
        for sites in [self._answered_sites, *(batch.sites for batch in self._batches.values()), self.sites[:]]:
            for id, code, offset in sites:
                if id in origins:
                    self.failed_at.put(id, describe_line(code, offset))
        return failure, 1 + len(other_origins)

    def _connect(self) -> Link:
        self._connections += 1
        query = f"connection={self._connections}&cancelled={self._cancelled}"
        link: Link
        if self.transport == "stream":
            link = StreamLink(self._endpoint, self._path, query, self.silence, self._is_busy)
        else:
            link = HttpLink(self._endpoint, self._path, query, self.silence, self._patience_now)
        self._reader = wire.FrameReader(link.receive)
        self._sent, self._link = self._answered, link
        if isinstance(link, HttpLink) and self._connections > 1:
            link.greet()
        return link

    def _is_busy(self) -> bool:
        """While a proxy throttles the question, the link is trusted: a new one would be one more request."""
        if self.dead is not None:
            return False
        with contextlib.closing(separate(self._endpoint)) as own:
            try:
                state = self._beat(own)
            except ProtocolError:  # a proxy's own page
                return False
        if state is not None:
            return bool(state["busy"])
        backoff = self._throttled_beats
        return backoff is None or time.monotonic() - backoff.since < self.patience

    def _drop(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()

    def _abandon(self) -> None:
        self._drop()
        for batch in list(self._batches.values()):
            batch.abandon()
        self._torn = False
