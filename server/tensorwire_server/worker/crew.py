"""Threads that take another job after their first.

OpenMP and the libraries under ATen keep their teams and buffers for each calling thread, so a model's first run on a
thread takes half as long again. The thread that was last at work is the first to be asked.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeAlias, TypeVar

from tensorwire_server.backends.ceiling import start_thread

_IDLE_SECONDS = 10
_Job: TypeAlias = Callable[[], Callable[[], None] | None]  # it may give what to do once its thread can be asked again
_T = TypeVar("_T")


class Crew:
    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._idle: list[queue.SimpleQueue[_Job]] = []

    def start(self, job: _Job) -> None:
        with self._lock:
            is_new, inbox = not self._idle, self._idle.pop() if self._idle else queue.SimpleQueue[_Job]()
            inbox.put(job)
        if is_new:
            start_thread(lambda: self._work(inbox), self._name)

    def call(self, fn: Callable[[], _T]) -> _T:
        outcome = Future[_T]()

        def job() -> Callable[[], None]:
            try:
                result = fn()
            except BaseException as error:
                return lambda error=error: outcome.set_exception(error)  # type: ignore[misc]
            return lambda: outcome.set_result(result)

        self.start(job)
        return outcome.result()

    def _work(self, inbox: "queue.SimpleQueue[_Job]") -> None:
        while True:
            try:
                job = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if inbox.empty():
                        self._idle.remove(inbox)
                        return
                continue
            finish = job()
            with self._lock:
                self._idle.append(inbox)
            if finish is not None:
                finish()
            del job, finish
