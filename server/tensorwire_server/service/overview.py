"""What the workers report, put together for one viewer. A user sees only their own part, unless they are an admin."""

import asyncio
import time
from collections import Counter
from typing import Any

from tensorwire_server.service.records import Session, User, added
from tensorwire_server.service.service import Service
from tensorwire_server.service.traffic import Traffic
from tensorwire_server.service.worker import Worker
from tensorwire_server.worker.messages import Counts, NameReport, SessionReport, Sizes
from tensorwire_shared import __version__
from tensorwire_shared.places import Place

_UNREPORTED = SessionReport(busy=False, working=False, connected=True, queued=0, ops=0, tensors=0, bytes={})
_STARTED = time.time()


class Overview:
    def __init__(self, service: Service, viewer: User) -> None:
        self._service, self._viewer, self._ledger = service, viewer, service.workers.ledger
        self.users = list(service.users.values()) if viewer.admin else [viewer]
        self._workers = list(self._ledger.lent)

    @classmethod
    async def take(cls, service: Service, viewer: User) -> "Overview":
        await asyncio.gather(*(worker.survey(memory=True) for worker in service.workers.ledger.lent))
        return cls(service, viewer)

    def used(self, place: Place, user: User | None = None) -> int:
        """By one user, or by everyone."""
        total = 0
        for worker in self._workers:
            total += sum(used[place] for name, used in worker.report.used.items() if user is None or name == user.name)
            total += self._unreported(worker)[place] if user in (None, worker.owner) else 0
        return total

    def counts(self, user: User) -> Counts:
        return added([user.counts, *(w.counts[user.name] for w in self._workers if user.name in w.counts)])

    def queued(self, user: User) -> int:
        return sum(
            self._reported(session, worker).queued for session, worker in self._sessions() if session.user is user
        )

    def status(self) -> dict[str, Any]:
        service, viewer, total = self._service, self._viewer, added(map(self.counts, self.users))
        own = [worker for worker in self._workers if worker.owner in self.users]
        common = [worker for worker in self._workers if worker.is_common]
        return {
            "version": __version__,
            "user": viewer.name,
            "admin": viewer.admin,
            "time": time.time(),
            "started": _STARTED,
            "state": "failed" if service.workers.failures else "stopping" if service.draining else "serving",
            "gpu_problem": service.workers.facts.gpu_problem,
            "places": [self._place(place) for place in service.workers.facts.served],
            "sessions": [self._session(session, worker) for session, worker in self._sessions()],
            "published": [_named(worker, row) for worker in own for row in worker.report.published],
            "programs": [_program(worker, row) for worker in own + common for row in worker.report.programs],
            "workers": [self._worker(worker) for worker in own + common * viewer.admin],
            "ops": total.ops,
            "bytes_in": total.bytes_in,
            "bytes_out": total.bytes_out,
        }

    def _unreported(self, worker: Worker) -> Counter[Place]:
        """A worker that does not answer may be using all that it has borrowed."""
        if worker.is_responsive:
            return Counter()
        return self._ledger.lent[worker] - sum(map(Counter, worker.report.used.values()), Counter[Place]())

    def _sessions(self) -> list[tuple[Session, Worker]]:
        pairs = [(session, worker) for worker in self._workers for session in worker.sessions.values()]
        visible = set(self.users)
        return sorted(
            (pair for pair in pairs if {pair[0].user, pair[1].owner} & visible), key=lambda pair: pair[0].opened
        )

    def _reported(self, session: Session, worker: Worker) -> SessionReport:
        return worker.report.sessions.get(session.id, _UNREPORTED)

    def _place(self, place: Place) -> dict[str, Any]:
        limit, used, overhead = self._ledger.limits[place], self.used(place), self._ledger.overhead(place)
        return {
            "place": str(place),
            "description": self._service.workers.facts.places[place].description,
            "problem": self._service.workers.failures.get(place),
            "limit": limit,
            "used": used,
            "overhead": overhead,
            "free": max(0, limit - used - overhead),
            "your_limit": self._service.limit(self._viewer, place),
            "your_used": self.used(place, self._viewer),
        }

    def _session(self, session: Session, worker: Worker) -> dict[str, Any]:
        row, op = self._reported(session, worker), worker.process.board.op(session.slot)
        state = "busy" if row.busy or op or session.requests else "idle"
        return {
            "id": session.id,
            "user": session.user.name,
            "label": session.label,
            "mode": session.mode,
            "state": "closing" if session.closed.done() else state if row.connected else "disconnected",
            "op": op,
            "age": time.time() - session.opened,
            "tensors": row.tensors,
            "ops": row.ops,
            **_held(worker, row.bytes),
        }

    def _worker(self, worker: Worker) -> dict[str, Any]:
        assert worker.owner is not None
        gone = [row.bytes for id, row in worker.report.sessions.items() if id not in worker.sessions]
        other = sum(map(Counter, [worker.report.other, *gone]), self._unreported(worker))
        costs = {place: self._ledger.cost(worker, place) for place in self._ledger.limits}
        return {
            "user": worker.owner.name,
            "pid": worker.process.pid,
            "state": "starting" if worker.facts is None else "running" if worker.is_responsive else "unresponsive",
            "age": time.monotonic() - worker.started,
            "overhead": {str(place): cost for place, cost in costs.items() if cost},
            **_held(worker, other),
        }


def _held(worker: Worker, sizes: Sizes) -> dict[str, Any]:
    places = {str(place): nbytes for place, nbytes in sizes.items() if nbytes}
    return {"bytes": sum(sizes.values()), "places": places, "stale": not worker.is_responsive}


def _named(worker: Worker, row: NameReport) -> dict[str, Any]:
    assert worker.owner is not None
    age = time.time() - row.time
    return {"user": worker.owner.name, "name": row.name, "age": age, "tensors": row.tensors, **_held(worker, row.bytes)}


def _program(worker: Worker, row: NameReport) -> dict[str, Any]:
    """One that is still being stored has no traffic."""
    assert worker.owner is not None
    program = worker.owner.programs.get(row.name)
    traffic = program.traffic if program else Traffic()
    return _named(worker, row) | {
        "shared": bool(program and program.options.shared),
        "requests": traffic.requests,
        "errors": traffic.errors.total(),
        "latency": traffic.seconds.mean,
        "batch_size": traffic.batches.mean,
    }
