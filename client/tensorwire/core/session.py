"""A session: one connection's worth of tensors, its queue, and the threads that keep both moving."""

import contextlib
import itertools
import operator
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from types import MethodType
from typing import Any, NamedTuple, NoReturn, Protocol, Self

from tensorwire.connection.batch import Download, Upload
from tensorwire.connection.channel import Channel
from tensorwire.connection.endpoint import LinkDown
from tensorwire.connection.links import separate
from tensorwire.connection.route import Route
from tensorwire.connection.sites import site_of, warn
from tensorwire.connection.uplink import Uplink
from tensorwire.core.sink import Assignment, Draft, Inference, Sink, Value
from tensorwire_shared import instructions
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import (
    InvalidArgumentError,
    ProgramError,
    SessionLostError,
    TensorwireError,
    UnavailableError,
    UnsupportedError,
    from_code,
)
from tensorwire_shared.instructions import SKIPPED, Control, Describe, Encoded, Failure, Query, Sync, encode, encode_op
from tensorwire_shared.limits import MIB
from tensorwire_shared.places import Place, missing_place
from tensorwire_shared.specs import Spec, spec_from_wire
from tensorwire_shared.wire import PROTOCOL_VERSION

BATCH_INSTRUCTIONS = 1024
_LONGEST_SHARE = 256  # instructions
_TICK_SECONDS = 0.002
_TICKS_BEFORE_FLUSH = 5
_TICKS_BEFORE_REST = 100
_CLOSING_PATIENCE = 2.0
_ID = operator.attrgetter("id")
_ONE_HOLDER = next(map(sys.getrefcount, [object()])) + 1  # as counted in a list


class _Released:
    """Queues its id when it dies. That can happen on any thread, so it takes no lock and does no I/O."""

    __slots__ = ()
    __del__ = property(operator.attrgetter("release"))  # a finalizer written in Python would swallow Ctrl-C


class Remote(Value, _Released):
    """A tensor's value, which the server holds for as long as this object lives."""

    __slots__ = ("release",)
    owner: "Session"

    def __init__(self, id: int, spec: Spec, owner: "Session") -> None:
        self.id, self.spec, self.owner = id, spec, owner
        self.release = MethodType(owner.enqueue, id)


class Handle(_Released):
    """Something else that the server holds for as long as this object lives: a program, or a looked-up value."""

    __slots__ = ("id", "release")

    def __init__(self, owner: "Session") -> None:
        self.id = next(owner.ids)
        self.release = MethodType(owner.enqueue, self.id)


class Observer(Protocol):
    bytes_up: int
    bytes_down: int

    def record_wait(self, started: float) -> None: ...
    def record_download(self, nbytes: int) -> None: ...
    def record_op(self, call: Call, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None: ...


class Stats(NamedTuple):
    tensors: int  # held on the server
    bytes: int
    round_trips: int  # waits for a result or a sync


class Memory(NamedTuple):
    """A session's bytes on one place."""

    held: int
    peak: int
    free: int  # of what its user may hold


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no")


def _signalled(signals: SimpleQueue[None], seconds: float) -> bool:
    """These queues stand in for events, whose lock a finalizer or Ctrl-C could find held, or leave so."""
    try:
        signals.get(timeout=max(seconds, 0))
    except Empty:
        return False
    return True


class Session(Sink):
    """Made by `connect`. As a context manager it closes itself."""

    def __init__(self, route: Route, transport: str, lease: float | None = None) -> None:
        super().__init__()
        self.endpoint, self.server, self.tunnel = endpoint, server, _ = route
        self.wanted_transport, self.wanted_lease = transport, lease
        label = f"{os.path.basename(sys.argv[0]) if sys.argv else ''} (pid {os.getpid()} on {socket.gethostname()})"
        try:
            request = {
                "mode": "batches",
                "protocol": PROTOCOL_VERSION,
                "label": label.encode(errors="replace").decode()[:200],
            }
            info = endpoint.request("POST", "/v1/sessions" + (f"?lease={lease:f}" if lease else ""), request)
            self.features = frozenset(info.get("features", ()))  # a server of an earlier release has none
            self.id: str = info["id"]
            self._path = f"/v1/sessions/{self.id}"
            try:
                self.channel = Channel(
                    endpoint, self._path, transport, info["lease"], server.exited if server else bool, self.features
                )
            except Exception:
                self._delete()
                raise
        except LinkDown as error:
            reason = endpoint.explained(error)
            raise UnavailableError(f"cannot reach a Tensorwire server at {endpoint.name}: {reason}") from None
        self.lease: float = info["lease"]
        self.has_rested = False  # since the server was last asked whether it has restarted
        self.uplink = Uplink(self.channel, self.features)
        self.places = [Place(entry["place"]) for entry in info["places"]]
        self.limits = {Place(entry["place"]): entry["memory_limit"] for entry in info["places"]}
        self.unsupported = {Place(entry["place"]): frozenset(entry["unsupported"]) for entry in info["places"]}
        self._gpu_problem = info["gpu_problem"]
        self.queue, self.sites, self.ids = self.channel.queue, self.channel.sites, self.channel.ids
        self.enqueue = self.queue.append
        self.waits_each_op = is_switched_on("TENSORWIRE_SYNC")
        self.threshold = BATCH_INSTRUCTIONS  # an op that finds this many instructions queued calls `attend`
        self.write_lock = threading.RLock()
        self.random_state = (secrets.randbits(63), 0)
        self.profile: Observer | None = None
        self.round_trips = 0
        self._queued_bytes = 0
        self._share = 1  # `hand_over` sends no fewer instructions
        self._ended = False
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._stop: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._flush_when_idle, name="tensorwire-flush", daemon=True).start()
        threading.Thread(target=self._beat, args=(info["heartbeat"],), name="tensorwire-heartbeat", daemon=True).start()
        if lease and self.lease < lease - 1:
            warn(f"this server is too old to take a lease, so the session's is {self.lease:g} s")

    @property
    def url(self) -> str:
        return self.endpoint.name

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
            self.threshold, self.has_rested = BATCH_INSTRUCTIONS, True
            self._wake.put(None)
        if len(self.queue) >= BATCH_INSTRUCTIONS or self._queued_bytes >= MIB:
            self._queued_bytes = 0
            self.channel.flush(give_way=self.write_lock._is_owned())  # type: ignore[attr-defined]

    def hand_over(self) -> None:
        """Call between ops that would not be fused. It sends what is queued, if that is worth a batch.

        After a wait the server is idle, so the first batches are short. Those that end here also end at the same
        ops in every step of a loop, as the flusher's do not, so the server meets no new groups to compile.
        """
        if len(self.queue) >= self._share and self.channel.transport == "stream":
            self._share = min(2 * len(self.queue), _LONGEST_SHARE)
            self.channel.flush(give_way=self.write_lock._is_owned())  # type: ignore[attr-defined]

    def submit(self, instruction: Control, nbytes: int = 0) -> None:
        """Queue an instruction that is not an op, and whose result nobody waits for."""
        self._make_room()
        self._queued_bytes += nbytes
        self.sites.append(site_of(instruction[0]))
        self.queue.append(encode(instruction))

    def _make_room(self) -> None:
        if len(self.queue) >= self.threshold or self._queued_bytes >= MIB or self.channel.dead:
            self.attend()

    def new_value(self, spec: Spec) -> Remote:
        return Remote(next(self.ids), spec, self)

    def commit(self, draft: Draft) -> None:
        self.queue.append(self._encoded(draft))
        if self.waits_each_op:
            self.synchronize()
        if draft.call.op.dynamic:
            described = self.ask([Describe(next(self.ids), value.id) for value in draft.results])
            for value, spec in zip(draft.results, described):
                value.spec = spec_from_wire(spec)

    def overwrite(self, draft: Draft, olds: list[Value], assignments: Sequence[Assignment]) -> None:
        """The write consumes each old value that nothing else holds, so the server can reuse its storage.

        It says so by the releases that it ends with. Those and the assignments are lazy, and run in C with no call
        between them, so neither another thread nor Ctrl-C can part them from the write.
        """
        draft.reads = list(set(draft.reads).difference(olds))
        consumed = itertools.compress(list(map(_ID, olds)), map(_ONE_HOLDER.__eq__, map(sys.getrefcount, olds)))
        write = itertools.chain([self._encoded(draft)], consumed)
        rebinding = itertools.starmap(setattr, assignments)
        done: list[None] = []
        self.queue += write
        done += rebinding
        if self.waits_each_op:
            self.synchronize()

    def _encoded(self, draft: Draft) -> Encoded:
        self._make_room()
        outputs = tuple(map(_ID, draft.results))
        self.sites.append(site_of(outputs[0], 3))
        return encode_op(draft.call.packed, outputs, draft.operands, draft.replaces)

    def refuse(self, value: Value) -> NoReturn:
        self.channel.check()
        session_of(value).channel.check()
        raise InvalidArgumentError("the inputs belong to different sessions; move one with tw.asarray(x.numpy())")

    def _observe(self, call: Call, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
        if self.profile:
            self.profile.record_op(call, inputs, outputs)

    def _infer(self, call: Call, specs: Sequence[Spec]) -> Inference:
        found = super()._infer(call, specs)
        first = found.specs[0]
        if first.place is not None and call.name in self.unsupported.get(first.place, ()):
            raise UnsupportedError(f'{call.name} does not run on {first.place}; move its inputs with copy_to("cpu")')
        if len(found.specs) > 1 or call.op.dynamic or self.waits_each_op or self.profile:
            return found
        return found._replace(simple=first)

    def take_keys(self, draws: int) -> tuple[int, int]:
        """The seed and counter for the next random draws."""
        with self.write_lock:
            seed, counter = self.random_state
            self.random_state = seed, counter + draws
        return seed, counter

    def ask(
        self,
        queries: Sequence[Query],
        *,
        uploads: Sequence[Upload] = (),
        download: Download | None = None,
        counts: bool = True,
        raises: bool = True,
        ahead: bool = False,
    ) -> list[Any]:
        """Wait for the answers to queries. Unless `raises` is false, an op that failed earlier raises here."""
        started = time.perf_counter() if self.profile else 0
        self.round_trips += 1 if counts else 0
        self._queued_bytes, self._share = 0, 1
        results = self.channel.exchange(list(map(encode, queries)), uploads, download, ahead)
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
        if errors := [(failure, count) for failure, count in failures if failure.code != SKIPPED]:
            raise self._error(errors[0][0], others=sum(count for _, count in errors) - 1)
        if failures:
            origin, _, cause = failures[0][0]
            write = f"the write at {site}" if (site := self.channel.failed_at.get(origin)) else "a write"
            warn(f"{write} changed nothing, as it uses a tensor that failed earlier ({cause}); make that tensor afresh")

    def _error(self, failure: Failure, others: int = 0) -> TensorwireError:
        self.channel.note_setback()
        origin, code, message = failure
        if site := self.channel.failed_at.get(origin):
            message += f" (issued at {site})"
        if others:
            message += f"; at least {others} more failed since"
        return from_code(code, message)

    def failed_among(self, values: Sequence[Remote]) -> set[Remote]:
        """Those with a failure that the user has been told of. It waits, and raises none of their errors."""
        results = self.channel.exchange([encode(Describe(next(self.ids), x.id)) for x in values], (), None, False)
        return {x for x, (failure, _) in zip(values, results) if failure and (failure[0] or 0) < self.channel.told}

    def synchronize(self) -> None:
        """Wait until everything issued so far has run."""
        self.ask([Sync(next(self.ids))])

    def stats(self) -> Stats:
        """What the session holds once everything issued so far has run. It does not count as a round trip."""
        (held,) = self.ask([instructions.Stats(next(self.ids))], counts=False, raises=False)
        return Stats(held["tensors"], held["bytes"], self.round_trips)

    def memory(self, place: Place, reset_peak: bool = False) -> Memory:
        """As `stats`, for one place. The peak includes kernels' workspaces."""
        answers = self.ask([instructions.Usage(next(self.ids), str(place), reset_peak)], counts=False, raises=False)
        if not answers:
            raise UnsupportedError("this server is too old to report its memory by place")
        return Memory(*answers[0])

    def close(self) -> None:
        """Wait for queued work, free the session's tensors, and raise for an op that failed unseen."""
        try:
            if not self.closed:
                self.channel.patience = _CLOSING_PATIENCE
                with contextlib.suppress(SessionLostError):
                    self.ask([Sync(next(self.ids))], counts=False)
        finally:
            self.end()

    def end(self) -> None:
        """Close without waiting."""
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
            opened.remove(self)
        if reachable:
            self._delete()  # before the link goes, which the server would log as a disconnection
        self.channel.close(reason)
        Route(self.endpoint, self.server, self.tunnel).stop()

    def _delete(self) -> None:
        # If this fails, the lease ends it.
        with contextlib.suppress(LinkDown, TensorwireError), contextlib.closing(separate(self.endpoint)) as own:
            own.request("DELETE", self._path, timeout=_CLOSING_PATIENCE)

    def disown(self) -> None:
        """In a forked child."""
        self.channel.close(SessionLostError("this tensor's session belongs to the parent process"), forked=True)
        self.threshold, self.write_lock = 0, threading.RLock()
        self._ended = True
        if self.server is not None:
            self.server.let_go()
            self.server = None
        if self.tunnel is not None:
            self.tunnel.stop()

    def _flush_when_idle(self) -> None:
        channel, seen, age, idle = self.channel, (0, 0), 0, 0
        while not self.closed:
            if idle < _TICKS_BEFORE_REST:
                time.sleep(_TICK_SECONDS)
            else:  # the next op wakes it; a finalizer cannot, so it still looks now and then
                self.threshold = 0
                with contextlib.suppress(Exception):
                    channel.look_if_free()
                idle = 0 if _signalled(self._wake, 0.05) else idle
            sealed, queued = now = channel.sealed, len(self.queue)
            nothing_sent = sealed == seen[0]
            age = age + 1 if nothing_sent and queued else 0
            idle = idle + 1 if nothing_sent and not queued else 0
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
        with contextlib.closing(self.endpoint):  # its pool is this thread's alone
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
            self.end()

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot be pickled or copied; call connect() in the other process")

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self.transport}, places {', '.join(self.places)}"
        return f"<Session {self.id} at {self.url}: {state}>"


opened: list[Session] = []  # the last is the current one


def session_of(value: Value) -> Session:
    if not isinstance(value.owner, Session):
        raise ProgramError("this tensor is symbolic: use it inside its program_guard, or the function that made it")
    return value.owner
