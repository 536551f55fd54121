"""One worker, as the event loop sees it. It may be frozen or die at any moment, so no wait for it is unbounded."""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from tensorwire_server.service.process import WorkerProcess
from tensorwire_server.service.records import Session, User
from tensorwire_server.worker.messages import Answer, Dying, Facts, Freed, Holding, Question, Report, Start, Survey
from tensorwire_shared.places import Place

PATIENCE_SECONDS = 1.0
_NOTHING = Report({}, {}, {}, [], [], {})


class Worker:
    def __init__(self, process: WorkerProcess, start: Start, on_event: Callable[["Worker", Any], None]) -> None:
        """`on_event` gets the messages that concern more than this worker, and None once it has ended."""
        self.process, self._on_event = process, on_event
        self.owner: User | None = None
        self.members: dict[str, User] = {}  # those with accounts in it
        self.sessions: dict[str, Session] = {}  # the closed ones too, until they are freed
        self.facts: Facts | None = None
        self.holding = Holding(0, 0)
        self.report = _NOTHING  # the latest with memory in it
        self.counts = _NOTHING.counts
        self.started = self.wanted = time.monotonic()  # the latter is when it last held anything
        self.start_seconds = 0.0
        self.cause: str | None = None  # set once it is ending
        self.was_stopped = False
        self.unusable: Place | None = None
        self.ready, self.ended = asyncio.Event(), asyncio.Event()  # it is ready too once it has ended
        self._serials = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._overdue: set[int] = set()
        later = asyncio.get_running_loop().call_soon_threadsafe
        process.listen(lambda message: later(self._on_message, message), lambda cause: later(self._on_exit, cause))
        process.send(start)

    @property
    def is_responsive(self) -> bool:
        """False while a kernel holds its interpreter lock, say."""
        return not self._overdue

    @property
    def is_common(self) -> bool:
        return self.owner is not None and self.owner.is_everyone

    @property
    def is_wanted(self) -> bool:
        return any(self.holding) or any(not session.closed.done() for session in self.sessions.values())

    def tell(self, message: Any, descriptor: int | None = None) -> None:
        if not self.ended.is_set():
            self.process.send(message, descriptor)
        elif descriptor is not None:
            os.close(descriptor)

    def put(self, question: Any, descriptor: int | None = None) -> asyncio.Future[Answer | None]:
        """The result is None if the worker ends first."""
        serial, answer = next(self._serials), asyncio.get_running_loop().create_future()
        self.tell(Question(serial, question), descriptor)
        if self.ended.is_set():
            answer.set_result(None)
        else:
            self._answers[serial] = answer
        return answer

    async def ask(self, question: Any, seconds: float = PATIENCE_SECONDS) -> Any:
        """The answer, or None if it is not to be had in time."""
        if not self.is_responsive or not self.ready.is_set():
            return None
        pending = self.put(question)
        await asyncio.wait([pending], timeout=seconds)
        if not pending.done():
            self._overdue.add(id(pending))
            pending.add_done_callback(lambda _: self._overdue.discard(id(pending)))
            return None
        answer = pending.result()
        return answer and answer.value

    async def survey(self, memory: bool) -> Report | None:
        report: Report | None = await self.ask(Survey(memory))
        return report

    def stop(self, cause: str) -> None:
        if self.cause is None:
            self.cause, self.was_stopped = cause, True
        self.process.kill()

    def running_ops(self) -> list[str]:
        return sorted({op for session in self.sessions.values() if (op := self.process.board.op(session.slot))})

    def _on_message(self, message: Any) -> None:
        match message:
            case Answer(serial, value):
                if isinstance(value, Report):  # even one that comes late
                    self.counts, self.report = value.counts, value if value.has_memory else self.report
                self._answers.pop(serial).set_result(message)
            case Holding():
                self.holding = message
            case Freed(id, counts):
                self.sessions.pop(id).freed.set()
                self.wanted, self.counts = time.monotonic(), counts
            case Dying(cause, device):
                self.cause, self.unusable = self.cause or cause, device
            case Facts():
                if self.facts is None:
                    self.wanted = time.monotonic()
                    self.start_seconds = self.wanted - self.started
                self.facts = message
                self._on_event(self, message)
                self.ready.set()
            case _:
                self._on_event(self, message)

    def _on_exit(self, cause: str) -> None:
        self.cause = self.cause or cause
        self.ended.set()
        self.ready.set()
        self.process.close()
        while self._answers:
            self._answers.popitem()[1].set_result(None)
        self._on_event(self, None)
        for session in self.sessions.values():
            session.freed.set()


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
