"""The engine: places, users and sessions, and the housekeeping that ends leases."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from tensorwire_server.backends.base import Backend
from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_server.compile.plans import Planner
from tensorwire_server.runtime.memory import Pool, bytes_by_place
from tensorwire_server.runtime.turns import Turns
from tensorwire_server.runtime.users import User
from tensorwire_server.worker.session import Session
from tensorwire_shared.errors import AuthenticationError, LimitError, SessionLostError, UnavailableError, brief
from tensorwire_shared.instructions import Failure
from tensorwire_shared.limits import MAX_SESSIONS, format_size
from tensorwire_shared.places import CPU, Place

log = logging.getLogger("tensorwire")
TRIM_AFTER_SECONDS = 10
_LOOKS_BEFORE_TRIM = 20


class Engine:
    def __init__(
        self,
        backends: Mapping[Place, Backend],
        gpu_problem: str | None = None,
        memory_limit: int | None = None,
        lease: float = 600,
        optimise: bool = True,
    ) -> None:
        self.planner = Planner(backends, gpu_problem, optimise)
        # Programs and request bodies are charged to the host, whether or not it is a place.
        self.pools = {
            place: Pool(place, backend.capacity() if memory_limit is None else memory_limit)
            for place, backend in {CPU: CpuBackend(CPU), **backends}.items()
        }
        self.descriptions = {place: backend.describe() for place, backend in backends.items()}
        self.lease = lease
        self.heartbeat = min(lease / 4, 5.0)
        self.users: dict[str, User] = {}
        self.everyone = User("(everyone)", self.pools)  # owns the programs given by --program
        self.sessions: dict[str, Session] = {}
        self.turns = Turns()
        self.draining = False
        self.fatal: str | None = None
        self.chores: list[Callable[[], None]] = []  # run a few times a second, off the event loop
        self._lock = threading.Lock()
        threading.Thread(target=self._keep_house, name="housekeeping", daemon=True).start()
        threading.Thread(target=self._trim_when_idle, name="trimming", daemon=True).start()

    def user(self, name: str) -> User:
        with self._lock:
            if name not in self.users:
                self.users[name] = User(name, self.pools)
            return self.users[name]

    def remove_user(self, user: User) -> None:
        with self._lock:
            self.users.pop(user.name, None)
        for session in self.sessions_of(user):
            self.close_session(session, "its user's token was revoked")
        user.published.clear()
        user.programs.clear()

    def sessions_of(self, user: User | None) -> list[Session]:
        return [session for session in list(self.sessions.values()) if user in (None, session.user)]

    def open_session(self, user: User, mode: str, label: str = "") -> Session:
        """`mode` is "batches", "rest", or "request" for one that lasts a single request."""
        if self.draining or self.fatal:
            raise UnavailableError("the server is shutting down")
        with self._lock:
            if self.users.get(user.name) is not user:
                raise AuthenticationError("the token has been revoked")
            if len(self.sessions_of(user)) >= MAX_SESSIONS:
                raise LimitError(f"a user may have {MAX_SESSIONS} sessions; list them with `tensorwire status`")
            session = Session(self, user, mode, label)
            self.sessions[session.id] = session
        if mode != "request":
            session.log(logging.INFO, f"opened by {user.name!r}" + f" from {label!r}" * bool(label))
        return session

    def session(self, user: User, id: str, or_admin: bool = False) -> Session:
        """Renews the lease. Another user's session gets the same answer as one that never was."""
        session = self.sessions.get(id)
        if session is None or not (session.user is user or (or_admin and user.admin)):
            raise SessionLostError(
                f"there is no session {brief(id)}: it was closed, its lease ran out, or the server restarted"
            )
        session.idle = 0.0
        return session

    def close_session(self, session: Session, reason: str) -> None:
        with self._lock:  # so that `ops_of` never sees the count dip
            if self.sessions.pop(session.id, None) is None:
                return
            session.user.ops += session.executor.ops
        session.close()
        if session.mode != "request":
            session.log(logging.INFO, f"closed ({reason})")

    def is_connected(self, session: Session) -> bool:
        connection = session.connection
        return (connection is None or connection.open) and session.idle < 3 * self.heartbeat

    def disconnected_advice(self, user: User, place: Place) -> str:
        """What the user holds on a place outside their connected sessions, to end an out-of-memory message."""
        held = {
            session.id: nbytes
            for session in self.sessions_of(user)
            if not self.is_connected(session) and (nbytes := bytes_by_place(session.tensors()).get(place))
        }
        advice = ""
        cells = [cell for holder in list(user.published.values()) for cell in holder.data.cells]
        if nbytes := bytes_by_place(cells).get(place):
            advice += f". Your published tensors hold {format_size(nbytes)}; see tw.published() and tw.unpublish(name)"
        if held:
            largest = sorted(held, key=held.__getitem__, reverse=True)[:4]
            advice += (
                f". Your disconnected sessions hold {format_size(sum(held.values()))}; "
                f"free it with `tensorwire sessions close {' '.join(largest)}`"
            )
        return advice

    def report(self, session: Session, failures: Sequence[Failure]) -> None:
        session.user.errors.update(failure.code for failure in failures)
        more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
        session.log(logging.WARNING, f"{failures[0].code}: {failures[0].message}{more}")

    def check_fatal(self, error: BaseException) -> None:
        for backend in self.planner.backends.values():
            if self.fatal is None and backend.is_fatal(error):
                self.fatal = f"{backend.place} is unusable until the server restarts: {error}"
                log.critical("%s", self.fatal)

    def ops_of(self, user: User) -> int:
        with self._lock:
            return user.ops + sum(session.executor.ops for session in self.sessions_of(user))

    def activity(self) -> int:
        """A number that changes whenever an op runs or data moves."""
        return sum(self.ops_of(user) + user.bytes_in + user.bytes_out for user in list(self.users.values()))

    def close(self) -> None:
        for session in self.sessions_of(None):
            self.close_session(session, "the server stopped")
        for backend in self.planner.backends.values():
            backend.close()

    def _keep_house(self) -> None:
        tick = min(self.lease / 10, 0.25)
        while True:
            time.sleep(tick)
            try:
                # Time is counted in ticks, so that a stall of this process does not end every lease at once.
                for session in self.sessions_of(None):
                    session.idle += tick
                    if session.idle > self.lease and (session.mode == "batches" or not session.busy):
                        self.close_session(session, "its lease ran out")
                for chore in self.chores:
                    chore()
            except Exception as error:
                self.check_fatal(error)
                log.exception("housekeeping failed")

    def _trim_when_idle(self) -> None:
        """A place is trimmed once its use has stopped changing, and again once the whole server is quiet.

        It has a thread of its own because freeing device memory waits for running kernels.
        """
        marks: dict[tuple[Place, bool], tuple[object, int]] = {}  # what was last seen, and for how many looks
        while self.fatal is None:
            time.sleep(TRIM_AFTER_SECONDS / _LOOKS_BEFORE_TRIM)
            activity = self.activity()
            for (place, backend), whole in itertools.product(self.planner.backends.items(), (False, True)):
                mark = self.pools[place].used, whole and activity
                before, looks = marks.get((place, whole), (None, 0))
                marks[place, whole] = mark, (looks := looks + 1 if mark == before else 0)
                try:
                    backend.shrink(self.pools[place].free)  # small results are charged with no look at idle storage
                    if looks == _LOOKS_BEFORE_TRIM:
                        backend.trim()
                except Exception as error:
                    self.check_fatal(error)
                    log.exception("trimming %s failed", place)
