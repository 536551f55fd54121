"""A worker's main thread: it carries out the front process's messages, and leaves all long work to other threads."""

import contextlib
import functools
import os
import socket
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tensorwire_server.backends.ceiling import CEILING, start_thread
from tensorwire_server.backends.places import open_backends
from tensorwire_server.compile.plans import Planner
from tensorwire_server.runtime.accounts import Loan, Pool
from tensorwire_server.runtime.executor import Executor
from tensorwire_server.runtime.interpreter import Interpreter
from tensorwire_server.runtime.memory import Cell
from tensorwire_server.runtime.process import Process
from tensorwire_server.runtime.programs import control_flow
from tensorwire_server.runtime.shelves import Shelf
from tensorwire_server.runtime.users import User
from tensorwire_server.store.programs import Options
from tensorwire_server.worker import messages, reports
from tensorwire_server.worker.board import Board
from tensorwire_server.worker.crew import Crew
from tensorwire_server.worker.front import Front
from tensorwire_server.worker.session import Session
from tensorwire_server.worker.upkeep import Upkeep
from tensorwire_shared.errors import NotFoundError, OutOfMemoryError, TensorwireError
from tensorwire_shared.instructions import Serve
from tensorwire_shared.places import CPU, Place


class Host:
    """It has one user, but for the worker of everyone's programs, where each caller has accounts too."""

    def __init__(self, front: Front, board: Board, start: messages.Start) -> None:
        self._front, self._board, self._heartbeat = front, board, start.heartbeat
        backends, gpu_problem = open_backends(start.places, start.dask, start.dask_chunk, start.aten, start.is_first)
        planner = Planner(backends, gpu_problem if start.is_first else start.gpu_problem, start.optimise, control_flow)
        self._process = Process(planner, front.die, self._advice, self._serve)
        # Programs and request bodies are charged to the host, whether or not it is a place.
        self._pools = {place: Pool(place, self._borrow) for place in (CPU, *backends)}
        self._users: dict[str, User] = {}
        self._sessions: dict[str, Session] = {}  # the closed ones too, until they are freed
        self._owner, self._crew = "", Crew("request")
        self._counting, self._loading = threading.Lock(), threading.Lock()
        self._stored_programs: Any = None
        self._published, self._programs = Shelf(self._on_shelving), Shelf(self._on_shelving, for_programs=True)
        self._upkeep = Upkeep(front, self._process, self._pools, self._users, self._sessions)

    def serve(self) -> None:
        self._upkeep.start()
        while True:
            message, descriptor = self._front.inbox.get()
            if not isinstance(message, messages.Question):
                self._carry_out(message, descriptor)
            elif isinstance(message.message, messages.Reclaim):
                self._upkeep.reclaims.put(message)
            else:
                try:
                    answer = messages.Answer(message.serial, self._answer(message.message, descriptor))
                except TensorwireError as error:
                    answer = messages.Answer(message.serial, error=error.with_traceback(None))
                except MemoryError:  # somebody's look at the status must not cost this user their work
                    answer = messages.Answer(message.serial, error=OutOfMemoryError("the worker is out of memory"))
                self._front.tell(answer)

    def _carry_out(self, message: Any, descriptor: int | None) -> None:
        match message:
            case messages.Adopt(user, loss):
                self._owner, self._published.loss = user, loss
            case messages.Limits():
                self._set_limits(message)
            case messages.Open(id, user, mode, slot):
                self._sessions[id] = self._open(id, self._users[user], mode, self._board.slot(slot))
            case messages.Close(id):
                freed = messages.Freed(id, {}), None
                if self._sessions[id].close(later=functools.partial(self._front.inbox.put, freed)):
                    self._forget(id)
            case messages.Freed(id):  # from the thread that waited for its kernel
                self._forget(id)
            case messages.Cancel(id, through):
                self._sessions[id].cancel(through)
            case messages.Attach(id, number) if descriptor is not None:
                self._sessions[id].attach(number, _blocking(descriptor))
            case messages.Withdraw(name):
                start_thread(functools.partial(self._withdraw, name), "withdrawing")
            case messages.Rest() if descriptor is not None:
                session, sock = self._sessions[message.session], _blocking(descriptor)
                self._crew.start(functools.partial(self._rest.serve, self._stored, session, message, sock))

    def _answer(self, question: Any, descriptor: int | None) -> Any:
        match question:
            case messages.Probe(id, is_heartbeat):
                return self._sessions[id].pulse(is_heartbeat)
            case messages.Survey(memory):
                return reports.survey(self._users, self._sessions, self._published, self._programs, memory)
            case messages.Unpublish(name):
                self._published.remove(name)
            case messages.Load(name, path) if descriptor is not None:
                with open(descriptor, "rb") as file:
                    file.seek(0)
                    self._stored.load(name, file, path, Options())

    @functools.cached_property
    def _rest(self) -> ModuleType:
        """Loaded on first need, since pydantic would add half to a worker's start."""
        return CEILING.load("tensorwire_server.worker.rest.requests")  # type: ignore[no-any-return]

    @property
    def _stored(self) -> Any:
        with self._loading:
            if self._stored_programs is None:
                owner = self._users[self._owner]
                open_session = functools.partial(self._open, "", owner, "request", None)
                self._stored_programs = self._rest.Programs(open_session, owner, self._front.ask)
        return self._stored_programs

    def _serve(self, query: Serve, weights: dict[int, Cell]) -> None:
        self._stored.store_cells(query, weights)

    def _withdraw(self, name: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._stored.remove(name, only_if_shared=True)

    def _open(self, id: str, user: User, mode: str, label: memoryview | None) -> Session:
        shelf = self._published if mode == "batches" else self._programs
        interpreter = Interpreter(Executor(self._process, user, label), shelf)
        on_broken: Callable[[str], None] = lambda cause: self._front.tell(messages.Broken(id, cause))  # noqa: E731
        return Session(id, mode, interpreter, self._heartbeat, on_broken)

    def _forget(self, id: str) -> None:
        executor = self._sessions.pop(id).executor
        executor.user.ops += executor.ops
        self._front.tell(messages.Freed(id, reports.counts(self._users, self._sessions)))

    def _on_shelving(self) -> None:
        with self._counting:  # if an older count came last, a worker that holds something could be ended as idle
            programs = len(reports.program_names(self._programs))
            self._front.tell(messages.Holding(len(self._published.holders), programs))

    def _borrow(self, place: Place, needed: int, wanted: int) -> Loan:
        return Loan(*self._front.ask(messages.Borrow(place, needed, wanted)))

    def _set_limits(self, limits: messages.Limits) -> None:
        if limits.user not in self._users:
            self._users[limits.user] = User(limits.user, self._pools)
        accounts = self._users[limits.user].accounts
        for place, account in accounts.items():
            quota, whole = limits.quotas[place], limits.places[place]
            account.set_limit(whole if quota is None else min(quota, whole), quota is not None and quota < whole)
        if limits.user == self._owner:
            if limits.home is not None:
                self._users[limits.user].set_home(limits.home)
            allowed = {place: max(account.limit, account.used) for place, account in accounts.items()}
            CEILING.allow(sum(nbytes for place, nbytes in allowed.items() if place.kind == "cpu"))
            for place, backend in self._process.planner.backends.items():
                backend.confine(allowed[place])

    def _advice(self, user: User, place: Place) -> str:
        return reports.advice([s for s in list(self._sessions.values()) if s.user is user], self._published, place)


def _blocking(descriptor: int) -> socket.socket:
    os.set_blocking(descriptor, True)
    return socket.socket(fileno=descriptor)
