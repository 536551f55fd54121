"""A session: one connection's worth of tensors, its queue, and the threads that keep both moving."""

import atexit
import contextlib
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self

from tensorwire.connection.channel import Channel, Download, Upload
from tensorwire.connection.endpoint import Endpoint, LinkDown
from tensorwire.connection.links import separate
from tensorwire.connection.private import PrivateServer
from tensorwire_shared.errors import (
    InvalidArgumentError,
    SessionLostError,
    TensorwireError,
    UnavailableError,
    brief,
    from_code,
)
from tensorwire_shared.limits import MIB
from tensorwire_shared.places import Place, missing_place
from tensorwire_shared.wire import PROTOCOL_VERSION

BATCH_INSTRUCTIONS = 1024
_TICK_SECONDS = 0.002
_TICKS_BEFORE_FLUSH = 5
_TICKS_BEFORE_REST = 100
_CLOSING_PATIENCE = 2.0


class Stats(NamedTuple):
    tensors: int  # held on the server
    bytes: int
    round_trips: int  # waits for a result or a sync


def _signalled(signals: SimpleQueue[None], seconds: float) -> bool:
    """These queues stand in for events, whose lock a finalizer or Ctrl-C could find held, or leave so."""
    try:
        signals.get(timeout=max(seconds, 0))
    except Empty:
        return False
    return True


class Session:
    """Made by `connect`. As a context manager it closes itself."""

    def __init__(self, endpoint: Endpoint, transport: str, server: PrivateServer | None = None) -> None:
        self._endpoint, self._wanted_transport, self._server = endpoint, transport, server
        label = f"{os.path.basename(sys.argv[0]) if sys.argv else ''} (pid {os.getpid()} on {socket.gethostname()})"
        try:
            request = {"mode": "batches", "protocol": PROTOCOL_VERSION, "label": ascii(label)[1:-1][:200]}
            info = endpoint.request("POST", "/v1/sessions", request)
            self.id: str = info["id"]
            self._path = f"/v1/sessions/{self.id}"
            try:
                self.channel = Channel(
                    endpoint, self._path, transport, info["lease"], server.exited if server else bool
                )
            except Exception:
                self._delete()
                raise
        except LinkDown as error:
            raise UnavailableError(f"cannot reach a Tensorwire server at {endpoint.url}: {error}") from None
        self.places = [Place(entry["place"]) for entry in info["places"]]
        self.limits = {Place(entry["place"]): entry["memory_limit"] for entry in info["places"]}
        self.unsupported = {Place(entry["place"]): frozenset(entry["unsupported"]) for entry in info["places"]}
        self._gpu_problem = info["gpu_problem"]
        self.queue, self.sites, self.ids = self.channel.queue, self.channel.sites, self.channel.ids
        self.waits_each_op = os.environ.get("TENSORWIRE_SYNC", "").strip().lower() not in ("", "0", "false", "no")
        self.threshold = BATCH_INSTRUCTIONS  # an op that finds this many instructions queued calls `attend`
        self.entries: dict[tuple[Any, ...], Any] = {}  # inference, cached
        self.write_lock = threading.RLock()
        self.random_state = (secrets.randbits(63), 0)
        self.profile: Any = None
        self.round_trips = 0
        self._queued_bytes = 0
        self._ended = False
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._stop: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._flush_when_idle, name="tensorwire-flush", daemon=True).start()
        threading.Thread(target=self._beat, args=(info["heartbeat"],), name="tensorwire-heartbeat", daemon=True).start()

    @property
    def url(self) -> str:
        return self._endpoint.url

    @property
    def transport(self) -> str:
        """ "stream" or "http"."""
        return self.channel.transport

    @property
    def closed(self) -> bool:
        return self.channel.dead is not None

    def place(self, name: object = None) -> Place:
        """One of the server's places, by any of its spellings. None is the default one."""
        place = self.places[0] if name is None else Place(name)
        if place not in self.limits:
            raise missing_place(place, self.places, self._gpu_problem)
        return place

    def attend(self) -> None:
        """Before an op, when the queue is full, the flusher is resting, or the session has ended."""
        self.channel.check()
        if not self.threshold:
            self.threshold = BATCH_INSTRUCTIONS
            self._wake.put(None)
        if len(self.queue) >= BATCH_INSTRUCTIONS or self._queued_bytes >= MIB:
            self._queued_bytes = 0
            self.channel.flush(give_way=self.write_lock._is_owned())  # type: ignore[attr-defined]

    def submit(self, instruction: tuple[Any, ...], nbytes: int = 0) -> None:
        if len(self.queue) >= self.threshold or self._queued_bytes >= MIB or self.channel.dead:
            self.attend()
        self._queued_bytes += nbytes
        self.queue.append(instruction)

    def ask(
        self,
        queries: Sequence[tuple[Any, ...]],
        *,
        uploads: Sequence[Upload] = (),
        download: Download | None = None,
        counts: bool = True,
        raises: bool = True,
    ) -> list[Any]:
        """Wait for the answers to queries. Unless `raises` is false, an op that failed earlier raises here."""
        started = time.perf_counter() if self.profile else 0
        self.round_trips += counts
        self._queued_bytes = 0
        results = self.channel.exchange(queries, uploads, download)
        if started and self.profile:
            self.profile.record_wait(started)
        if raises and self.channel.failures:
            self._raise_deferred()
        answers = []
        for failure, answer in results:
            if failure is not None:
                raise self._error(failure)
            answers.append(answer)
        return answers

    def _raise_deferred(self) -> None:
        failures = self.channel.failures[:]
        del self.channel.failures[: len(failures)]
        if failures:
            raise self._error(failures[0][0], sum(count for _, count in failures) - 1)

    def _error(self, failure: Any, others: int = 0) -> TensorwireError:
        origin, code, message = failure
        site = self.channel.failed_at.get(origin)
        return from_code(
            code,
            message + f" (issued at {site})" * bool(site) + f"; at least {others} more failed since" * bool(others),
        )

    def synchronize(self) -> None:
        """Wait until everything issued so far has run."""
        self.ask([("sync", next(self.ids))])

    def stats(self) -> Stats:
        """What the session holds once everything issued so far has run. It does not count as a round trip."""
        (held,) = self.ask([("stats", next(self.ids))], counts=False, raises=False)
        return Stats(held["tensors"], held["bytes"], self.round_trips)

    def close(self) -> None:
        """Wait for queued work, free the session's tensors, and raise for an op that failed unseen."""
        try:
            if not self.closed:
                self.channel.patience = _CLOSING_PATIENCE
                with contextlib.suppress(SessionLostError):
                    self.ask([("sync", next(self.ids))], counts=False)
        finally:
            self._end()

    def _end(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._stop.put(None)
        reachable = not self.closed
        self.channel.dead = reason = self.channel.dead or SessionLostError(
            "the session is closed, and its tensors are gone"
        )
        self.threshold = 0
        with contextlib.suppress(ValueError):
            _open.remove(self)
        if reachable:
            self._delete()  # before the link goes, which the server would log as a disconnection
        self.channel.close(reason)
        if self._server is not None:
            self._server.stop()

    def _delete(self) -> None:
        # If this fails, the lease ends it.
        with contextlib.suppress(LinkDown, TensorwireError), contextlib.closing(separate(self._endpoint)) as own:
            own.request("DELETE", self._path, timeout=_CLOSING_PATIENCE)

    def _disown(self) -> None:
        """In a forked child."""
        self.channel.close(SessionLostError("this tensor's session belongs to the parent process"), forked=True)
        self.threshold, self.write_lock = 0, threading.RLock()
        self._ended = True
        if self._server is not None:
            self._server.let_go()
            self._server = None

    def _flush_when_idle(self) -> None:
        channel, seen, age, idle = self.channel, (0, 0), 0, 0
        while not self.closed:
            if idle < _TICKS_BEFORE_REST:
                time.sleep(_TICK_SECONDS)
            else:  # the next op wakes it; a finalizer cannot, so it still looks now and then
                self.threshold = 0
                idle = 0 if _signalled(self._wake, 0.05) else idle
            now = channel.sealed, len(self.queue)
            age = age + 1 if now[1] and now[0] == seen[0] else 0
            idle = idle + 1 if not now[1] and now[0] == seen[0] else 0
            if channel.needs_mending or (age and (now == seen or age >= _TICKS_BEFORE_FLUSH)):
                try:
                    channel.flush_if_free(settled=now == seen)
                except Exception:  # the next wait meets the same trouble, and has someone to tell
                    time.sleep(0.1)
            if idle and channel.entered:  # a long wait: each tick would take a core from a kernel on this machine
                idle = _TICKS_BEFORE_REST
            seen = now
        self.threshold = 0

    def _beat(self, period: float) -> None:
        with contextlib.closing(self._endpoint):  # its pool is this thread's alone
            due = time.monotonic() + period
            while not _signalled(self._stop, due - time.monotonic()) and not self.closed:
                due = time.monotonic() + period
                with contextlib.suppress(Exception):
                    self.channel.heartbeat()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._end()

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot be pickled or copied; call connect() in the other process")

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self.transport}, places {', '.join(self.places)}"
        return f"<Session {self.id} at {self.url}: {state}>"


_open: list[Session] = []  # the last is the current one
_connecting = threading.RLock()
home: ContextVar[Session | None] = ContextVar("home", default=None)  # overrides the current session


def connect(
    url: str | None = None,
    token: str | None = None,
    transport: str = "auto",
    *,
    ca_file: str | os.PathLike[str] | None = None,
) -> Session:
    """Open a session and make it the current one, where new tensors are made.

    The defaults are TENSORWIRE_URL, TENSORWIRE_TOKEN and TENSORWIRE_CA_FILE. With no URL, a private server is
    started. `transport` is "stream", "http", or "auto": the stream, unless a proxy is in its way.
    """
    if transport not in ("auto", "stream", "http"):
        raise InvalidArgumentError(f'the transport must be "auto", "stream" or "http", not {brief(transport)}')
    url = url or os.environ.get("TENSORWIRE_URL", "").strip()
    server = None if url else PrivateServer()
    try:
        token = server.token if server else token or os.environ.get("TENSORWIRE_TOKEN")
        endpoint = Endpoint(
            server.url if server else url, token, ca_file or os.environ.get("TENSORWIRE_CA_FILE") or None
        )
        try:
            session = Session(endpoint, transport, server)
        except Exception:
            endpoint.close()
            raise
    except BaseException:
        if server is not None:
            server.stop()
        raise
    _open.append(session)
    return session


def current_session() -> Session:
    """The session where new tensors are made. One is opened if there is none, or if it was lost."""
    session = home.get() or (_open[-1] if _open else None)
    if session is not None and (session.channel.dead is None or home.get()):
        return session
    with _connecting:
        if not _open:
            return connect()
        last = _open[-1]
        if not last.closed:
            return last
        old = last._endpoint
        session = connect(None if last._server else old.url, old.token, last._wanted_transport, ca_file=old.ca_file)
        last._end()
        with contextlib.suppress(ValueError):
            _open.remove(last)
        return session


def synchronize() -> None:
    """Wait until everything issued in the current session has run."""
    (home.get() or (_open[-1] if _open else current_session())).synchronize()


@atexit.register
def _close_all() -> None:
    for session in _open[:]:
        session._end()


def _after_fork() -> None:
    global _connecting
    _connecting = threading.RLock()
    for session in _open:
        session._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
