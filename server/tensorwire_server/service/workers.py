"""Starting, watching and ending workers: one for each active user, and one for the programs that are everyone's."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from tensorwire_server.service.ledger import Ledger
from tensorwire_server.service.process import WorkerProcess
from tensorwire_server.service.records import User, added
from tensorwire_server.service.worker import Worker, wait_for
from tensorwire_server.worker.messages import Adopt, Answer, Borrow, Facts, Limits, Question, Repay, Start
from tensorwire_shared.errors import UnavailableError
from tensorwire_shared.places import Place

log = logging.getLogger("tensorwire")
# One that holds nothing is kept for the longer of these: so many seconds, or so many times as long as it took to start.
LINGER_SECONDS = LINGER_STARTS = 10
STUCK_SECONDS = 2  # how long a closed session's kernel may keep a worker that holds nothing else


class Workers:
    facts: Facts  # as the first worker found them
    ledger: Ledger

    def __init__(self, start: Start, memory_limit: int | None, on_event: Callable[[Worker, Any], None]) -> None:
        """`on_event` is told of a broken session or a change of programs, and with None of a worker's end."""
        self.all: list[Worker] = []
        self.failures: dict[Place, str] = {}  # devices that no new worker can open
        self._start, self._memory_limit, self._on_event = start, memory_limit, on_event
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, process: WorkerProcess) -> None:
        """The first worker finds out what the places are, and then goes to the first user."""
        first = self._spawn(process)
        await first.ready.wait()
        if first.facts is None:
            raise UnavailableError(first.cause)
        self.facts, places = first.facts, first.facts.places
        limit = self._memory_limit
        limits = {place: facts.capacity if limit is None else limit for place, facts in places.items()}
        self.ledger = Ledger(limits, {place: facts.own_bytes for place, facts in places.items()})
        self._start = self._start._replace(
            places=list(self.facts.served), is_first=False, gpu_problem=self.facts.gpu_problem
        )

    def of(self, owner: User | None) -> Worker | None:
        return next((worker for worker in self.all if worker.owner is owner and worker.cause is None), None)

    def adopt(self, owner: User) -> Worker:
        """A new worker, which takes messages at once. The ledger must have room for it."""
        try:
            worker = self.of(None) or self._spawn(WorkerProcess())
        except OSError as error:
            raise UnavailableError(f"the server cannot start a worker process: {error.strerror}") from None
        worker.owner, worker.wanted = owner, time.monotonic()
        self.ledger.lent[worker] = Counter()
        worker.tell(Adopt(owner.name, owner.loss))
        self.admit(worker, owner)
        return worker

    def admit(self, worker: Worker, user: User) -> None:
        """Give the user accounts in the worker, or new limits."""
        worker.members[user.name] = user
        limits = self.ledger.limits
        worker.tell(Limits(user.name, {place: user.quota(place) for place in limits}, dict(limits), user.home))

    def send_limits(self) -> None:
        for worker in self.all:
            for user in list(worker.members.values()):
                self.admit(worker, user)

    def end_unwanted(self) -> None:
        """The worker of everyone's programs stays while it is idle, and holds nothing that cannot be loaded again."""
        now = time.monotonic()
        for worker in self.all:
            if any(not session.closed.done() for session in worker.sessions.values()):
                continue
            leaves = worker.wanted + max(LINGER_SECONDS, LINGER_STARTS * worker.start_seconds)
            if any(worker.holding) and not worker.is_common:
                worker.wanted = now
            elif any(now - session.closed_at > STUCK_SECONDS for session in worker.sessions.values()):
                worker.stop("a closed session's kernel would not stop")
            elif worker.facts is not None and not worker.is_common and not worker.sessions and now > leaves:
                worker.stop("it held nothing")

    async def stop(self, workers: list[Worker], cause: str) -> None:
        for worker in workers:
            worker.stop(cause)
        await asyncio.gather(*(wait_for(worker.ended, 5) for worker in workers))

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def cancel_background(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, process: WorkerProcess) -> Worker:
        self.all.append(Worker(process, self._start, self._handle))
        return self.all[-1]

    def _handle(self, worker: Worker, message: Any) -> None:
        match message:
            case Question(message=Borrow()):
                self.in_background(self._lend(worker, message))
            case Repay(place, nbytes):
                self.ledger.lent[worker][place] -= nbytes
            case Facts() if not self._start.is_first:
                self._follow_capacity(message)
            case None if not self._start.is_first:
                self._after_end(worker)
            case Facts() | None:
                pass
            case _:
                self._on_event(worker, message)

    async def _lend(self, worker: Worker, question: Question) -> None:
        worker.tell(Answer(question.serial, await self.ledger.lend(worker, question.message)))

    def _follow_capacity(self, facts: Facts) -> None:
        """A cluster grows as its own workers join."""
        limits = self.ledger.limits
        for place, found in facts.places.items():
            if place.kind == "cluster" and self._memory_limit is None and found.capacity > limits[place]:
                limits[place] = found.capacity
                self.send_limits()

    def _after_end(self, worker: Worker) -> None:
        self.all.remove(worker)
        self.ledger.lent.pop(worker, None)
        for name, counts in worker.counts.items():
            worker.members[name].counts = added([worker.members[name].counts, counts])
        if not worker.was_stopped and (ops := worker.running_ops()):
            worker.cause = f"{worker.cause}, while it ran {' and '.join(ops)}"
        if not worker.was_stopped or worker.running_ops():
            whose = "a new worker" if worker.owner is None else f"the worker of {worker.owner.name!r}"
            log.log(logging.WARNING if worker.was_stopped else logging.ERROR, "%s ended: %s", whose, worker.cause)
        self._on_event(worker, None)
        assert worker.cause is not None
        has_gpu = any(place.kind == "gpu" for place in self.facts.served)
        if worker.unusable is not None and "out of memory" not in worker.cause.lower():  # a full device is not gone
            self.failures[worker.unusable] = worker.cause
            log.critical("%s is unusable: %s", worker.unusable, worker.cause)
        elif not worker.was_stopped and worker.facts is not None and has_gpu and self.of(None) is None:
            self._spawn(WorkerProcess())  # only a new process can tell whether the device still works
