"""The front process's state: users, their sessions and leases. Everything here runs on the event loop."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

from tensorwire_server.service.catalogue import Catalogue
from tensorwire_server.service.process import WorkerProcess
from tensorwire_server.service.programs import CommonPrograms
from tensorwire_server.service.records import Program, Session, User
from tensorwire_server.service.worker import Worker, wait_for
from tensorwire_server.service.workers import Workers
from tensorwire_server.settings import Settings
from tensorwire_server.store import programs as on_disk
from tensorwire_server.store.home import Home
from tensorwire_server.store.layout import take_over
from tensorwire_server.worker.messages import (
    Answer,
    Attach,
    Broken,
    Cancel,
    Claim,
    Close,
    Listed,
    Open,
    Probe,
    Pulse,
    Question,
    Start,
    Withdraw,
)
from tensorwire_shared.caches import Cache
from tensorwire_shared.errors import (
    AuthenticationError,
    CancelledError,
    LimitError,
    NotFoundError,
    SessionLostError,
    TensorwireError,
    UnavailableError,
    brief,
)
from tensorwire_shared.limits import MAX_SESSIONS
from tensorwire_shared.places import Place

log = logging.getLogger("tensorwire")
_MAX_REMEMBERED = 4096
_MAX_BACKLOG = 1024  # messages that a frozen worker has not read, each of which may hold a socket
_PULSE_SECONDS = 0.25  # well within the second that the least patient client gives a heartbeat
_CANCEL_SECONDS = 3  # enough for a worker to start; one that is frozen runs no batch meanwhile
_AT_WORK = Pulse(busy=True, connected=True, quiet=float("inf"))


def heartbeat_for(lease: float) -> float:
    return min(lease / 4, 5.0)


class Service:
    def __init__(self, start: Start, settings: Settings) -> None:
        self.workers = Workers(start, settings.memory_limit, self._on_event)
        self.lease, self.heartbeat, self.programs = settings.lease, start.heartbeat, CommonPrograms(settings.program)
        self.max_lease = max(settings.max_lease, settings.lease)
        self.data_dir, self._cache_size = settings.data_dir and take_over(settings.data_dir), settings.cache_size
        self.transfers: dict[object, asyncio.Task[Any]] = {}  # the requests that are sending or taking a file
        self.finished_uploads: Cache[object, None] = Cache(_MAX_REMEMBERED)  # whose last reply may have been lost
        self.users: dict[str, User] = {}
        self.everyone = User("(everyone)", is_everyone=True)  # owns the programs given by --program
        self.catalogue = Catalogue(self.everyone, self.programs.files, self._withdraw)
        self.sessions: dict[str, tuple[Session, Worker]] = {}  # the open ones
        self.draining = False
        self.chores: list[Callable[[], None]] = []  # run a few times a second
        self._lost: Cache[str, tuple[User, str]] = Cache(_MAX_REMEMBERED)  # closed sessions, and why
        self._loading: asyncio.Future[None]  # of everyone's programs, into their latest worker

    async def start(self, first: WorkerProcess) -> None:
        await self.workers.start(first)
        if self.programs.files:
            await self._load_programs()
        self.workers.in_background(self._keep_house())

    @property
    def problem(self) -> str | None:
        """Why it takes no new session."""
        return (
            "a device is unusable" if self.workers.failures else "the server is shutting down" * self.draining or None
        )

    def user(self, name: str) -> User:
        if name not in self.users:
            self.users[name] = User(name)
            self.users[name].home = self.home_for(name, None)
            self.catalogue.reload(self.users[name])
        return self.users[name]

    def home_for(self, name: str, limit: int | None) -> Home | None:
        cache_limit = self._cache_size if limit is None else min(self._cache_size, limit)
        return Home(self.data_dir, name, limit, cache_limit) if self.data_dir else None

    def limit(self, user: User, place: Place) -> int:
        whole, quota = self.workers.ledger.limits[place], user.quota(place)
        return whole if quota is None else min(quota, whole)

    def remove_user(self, user: User) -> None:
        del self.users[user.name]
        self.catalogue.reload(user, is_gone=True)
        for session in self.sessions_of(user):
            self.close_session(session, "its user's token was revoked")
        if worker := self.workers.of(user):
            worker.stop("its user's token was revoked")

    def sessions_of(self, user: User | None) -> list[Session]:
        return [session for session, _ in self.sessions.values() if user in (None, session.user)]

    async def open_session(
        self, user: User, mode: str, label: str = "", owner: User | None = None, lease: float | None = None
    ) -> Session:
        """With another `owner`, it is in their worker, and is charged to them unless they are everyone."""
        owner = owner or user
        common, payer = owner is self.everyone, user if owner is self.everyone else owner
        if lease is not None and lease > self.max_lease:
            raise LimitError(f"a lease may be {self.max_lease:g} s at most, which is the server's --max-lease")
        self._check_may_open(user)
        if common:
            await self._load_programs()
        elif self.workers.of(owner) is None:
            await self.workers.ledger.make_room_for_worker()
        self._check_may_open(user)
        if self.users.get(payer.name) is not payer:
            raise NotFoundError("the program's owner has been removed")
        worker = self.workers.of(owner) or self.workers.adopt(owner)
        self._check_backlog(worker)
        if worker.members.get(payer.name) is not payer:
            self.workers.admit(worker, payer)
        taken = {session.slot for session in worker.sessions.values()}
        slot = next(slot for slot in itertools.count() if slot not in taken)
        session = Session(user, mode, label, slot, lease or self.lease)
        self.sessions[session.id], worker.sessions[session.id] = (session, worker), session
        worker.tell(Open(session.id, payer.name, mode, session.slot))
        session.log(_level(session), f"opened by {user.name!r}" + f" from {label!r}" * bool(label))
        return session

    def _check_may_open(self, user: User) -> None:
        if self.problem:
            raise UnavailableError(self.problem)
        if self.users.get(user.name) is not user:
            raise AuthenticationError("the token has been revoked")
        if len(self.sessions_of(user)) >= MAX_SESSIONS:
            raise LimitError(f"a user may have {MAX_SESSIONS} sessions; list them with `tensorwire status`")

    async def _load_programs(self) -> None:
        """Their worker has them when this returns, until the caller awaits."""
        while (worker := self.workers.of(self.everyone)) is None or not self._loading.done():
            if worker is None:
                self.programs.check_unchanged()
                self._loading = asyncio.ensure_future(self.programs.load(self.workers.adopt(self.everyone)))
            await asyncio.shield(self._loading)

    def _check_backlog(self, worker: Worker) -> None:
        if worker.process.backlog > _MAX_BACKLOG:
            raise UnavailableError("your worker process is not answering; `tensorwire workers stop` ends it")

    def session(self, user: User, id: str, or_admin: bool = False) -> Session:
        """Renews the lease. Another user's session gets the same answer as one that never was."""
        session, _ = self.sessions.get(id, (None, None))
        if session is None or not (session.user is user or (or_admin and user.admin)):
            owner, reason = self._lost.get(id, (None, ""))
            raise lost(id, reason if owner is user else "it was closed, its lease ran out, or the server restarted")
        session.idle = 0.0
        return session

    def send(self, session: Session, message: Any, sock: socket.socket | None = None) -> None:
        """Takes over `sock`."""
        with sock or contextlib.nullcontext():
            if session.closed.done():
                raise lost(session.id, session.closed.result())
            worker = self.sessions[session.id][1]
            self._check_backlog(worker)
            worker.tell(message, sock.detach() if sock else None)

    def check_connection(self, session: Session, number: int) -> None:
        if number <= session.connection:
            raise CancelledError(f"connection {number} was replaced by connection {session.connection}")

    def attach(self, session: Session, number: int, sock: socket.socket) -> None:
        """Give the worker the socket of a new connection, which fences off the one before it."""
        self.send(session, Attach(session.id, number), sock)
        if number > session.connection:
            session.connection = number
            _drop_pipe(session)

    def cancel(self, session: Session, through: int) -> None:
        if through > session.cancelled:
            self.send(session, Cancel(session.id, through))
            session.cancelled = through

    async def cancel_and_wait(self, session: Session, through: int) -> None:
        """Batches reach the worker by a socket of their own, so the next one could otherwise overtake this."""
        if through > session.cancelled:
            self.cancel(session, through)
            await asyncio.wait([self.sessions[session.id][1].put(Probe(session.id, False))], timeout=_CANCEL_SECONDS)

    async def pulse(self, session: Session, is_heartbeat: bool) -> Pulse:
        """A worker that is starting, or that a kernel keeps from answering, is at work."""
        worker = self.sessions[session.id][1]
        return await worker.ask(Probe(session.id, is_heartbeat), _PULSE_SECONDS) or _AT_WORK

    def close_session(self, session: Session, reason: str, logged: str | None = None) -> None:
        if session.closed.done():
            return
        _, worker = self.sessions.pop(session.id)
        session.closed.set_result(reason)
        session.closed_at = time.monotonic()
        if session.mode != "request":
            self._lost.put(session.id, (session.user, reason))
        _drop_pipe(session)
        worker.tell(Close(session.id))
        session.log(_level(session), f"closed ({logged or reason})")

    async def close_and_free(self, session: Session, closer: User) -> None:
        """It waits a moment, so that the memory is there for whatever the caller does next."""
        self.close_session(session, f"it was closed by {closer.name!r}", f"by {closer.name!r}")
        await wait_for(session.freed, 2 * _PULSE_SECONDS)

    async def activity(self) -> object:
        """Something that changes whenever an op runs or data moves, and never equals itself while work goes on."""
        workers = [worker for worker in self.workers.all if worker.is_wanted]
        reports = await asyncio.gather(*(worker.survey(memory=False) for worker in workers))
        rows = [row for report in reports if report for id, row in report.sessions.items() if id in self.sessions]
        in_front = any(s.requests or (s.pipe is not None and s.pipe.is_delivering) for s in self.sessions_of(None))
        if in_front or self.transfers or None in reports or any(row.working for row in rows):
            return object()
        return [worker.counts for worker in workers]

    async def close(self) -> None:
        for session in self.sessions_of(None):
            self.close_session(session, "the server stopped")
        await self.workers.stop(list(self.workers.all), "the server stopped")
        await self.workers.cancel_background()

    def _on_event(self, worker: Worker, message: Broken | Question | None) -> None:
        if isinstance(message, Question):
            worker.tell(Answer(message.serial, self._catalogued(worker, message.message)))
            return
        if message is not None:
            if message.session in self.sessions:
                self.close_session(self.sessions[message.session][0], message.cause)
            return
        reason = f"{'the common' if worker.owner is self.everyone else 'your'} worker process ended: {worker.cause}"
        for session in worker.sessions.values():
            is_guest = not worker.is_common and session.user is not worker.owner
            self.close_session(session, "the worker process of the program's owner ended" if is_guest else reason)
        if worker.owner is not None:
            if self.workers.of(worker.owner) is None or not worker.owner.home:
                self.catalogue.reload(worker.owner, is_gone=self.users.get(worker.owner.name) is not worker.owner)
            worker.owner.loss = reason if any(worker.holding) else None
            worker.owner.deaths += not worker.was_stopped

    def _catalogued(self, worker: Worker, message: Claim | Listed) -> TensorwireError | None:
        owner = worker.owner
        if owner is None or self.users.get(owner.name) is not owner:
            return AuthenticationError("the token has been revoked")
        try:
            if isinstance(message, Claim):
                self.catalogue.claim(owner, *message)
            else:
                self.catalogue.enter(owner, *message)
        except TensorwireError as error:
            return error.with_traceback(None)
        return None

    def _withdraw(self, program: Program) -> None:
        """Once the requests that are under way have been answered."""

        async def withdraw() -> None:
            await asyncio.gather(*program.calls)
            if worker := self.workers.of(owner):
                worker.tell(Withdraw(program.name))
            elif owner.home is not None and (found := on_disk.options_of(owner.home, program.name)) and found.shared:
                on_disk.remove(owner.home, program.name)

        owner = program.owner
        del owner.programs[program.name]
        self.workers.in_background(withdraw())

    async def _keep_house(self) -> None:
        tick = min(self.lease / 10, 0.25)
        while True:
            await asyncio.sleep(tick)
            try:
                # Time is counted in ticks, so that a stall of this process does not end every lease at once.
                for session in self.sessions_of(None):
                    session.idle = 0.0 if session.requests else session.idle + tick
                    if session.lease < session.idle < session.lease + 1.5 * tick:
                        self.workers.in_background(self._end_lease(session))
                self.workers.end_unwanted()
                for chore in self.chores:
                    chore()
            except Exception:
                log.exception("housekeeping failed")

    async def _end_lease(self, session: Session) -> None:
        """A batch on a stream renews it too, which only the worker sees."""
        if not session.closed.done():
            quiet = (await self.pulse(session, is_heartbeat=False)).quiet
            session.idle = min(session.idle, quiet)
            if session.idle > session.lease:
                self.close_session(session, "its lease ran out")


def lost(id: str, reason: str) -> SessionLostError:
    return SessionLostError(f"there is no session {brief(id)}: {reason}")


def _drop_pipe(session: Session) -> None:
    pipe, session.pipe = session.pipe, None
    if pipe is not None:
        pipe.close()


def _level(session: Session) -> int:
    """A served model would fill the log with two lines for each request."""
    return logging.DEBUG if session.mode == "request" else logging.INFO
