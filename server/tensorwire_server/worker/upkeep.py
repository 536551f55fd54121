"""A worker's chores: giving memory back to its places, and keeping the front process up to date about them.

They have a thread of their own, because freeing device memory waits for running kernels.
"""

import contextlib
import itertools
import logging
import queue
from collections.abc import Iterator, Mapping

from tensorwire_server.backends.ceiling import CEILING, start_thread
from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_server.runtime.accounts import Pool
from tensorwire_server.runtime.process import Process
from tensorwire_server.runtime.users import User
from tensorwire_server.worker.front import Front
from tensorwire_server.worker.messages import Answer, Facts, PlaceFacts, Question, Repay
from tensorwire_server.worker.session import Session
from tensorwire_shared.ops import OPS
from tensorwire_shared.places import CPU, Place

log = logging.getLogger("tensorwire")
TRIM_AFTER_SECONDS = 10
_LOOKS_BEFORE_TRIM = 20


class Upkeep:
    def __init__(
        self,
        front: Front,
        process: Process,
        pools: Mapping[Place, Pool],
        users: Mapping[str, User],
        sessions: Mapping[str, Session],
    ) -> None:
        self.reclaims: queue.SimpleQueue[Question] = queue.SimpleQueue()
        self._front, self._process, self._pools, self._users, self._sessions = front, process, pools, users, sessions
        self._backends = {CPU: CpuBackend(CPU), **process.planner.backends}
        self._marks: dict[tuple[Place, bool], tuple[object, int]] = {}  # what was last seen, and for how many looks
        self._facts = {
            place: PlaceFacts(
                backend.describe(),
                backend.capacity(),
                backend.own_bytes(),
                *backend.sources(),
                [name for name in OPS if not backend.supports(name)],
            )
            for place, backend in self._backends.items()
        }

    def start(self) -> None:
        CEILING.start()
        self._update_facts()
        start_thread(self._run, "upkeep")

    def _run(self) -> None:
        while True:
            try:
                question = self.reclaims.get(timeout=TRIM_AFTER_SECONDS / _LOOKS_BEFORE_TRIM)
            except queue.Empty:
                with self._surviving():
                    self._update_facts()
                    self._trim_when_idle()
            else:
                with self._surviving():
                    self._trim(question.message.place)
                self._front.tell(Answer(question.serial))

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._process.check_fatal(error)
            log.exception("a worker's upkeep failed")

    def _update_facts(self) -> None:
        facts = {}
        for place, backend in self._backends.items():
            known, (kernels, aten_problem) = self._facts[place], backend.sources()
            facts[place] = known._replace(
                capacity=backend.capacity() if backend.can_grow else known.capacity,
                own_bytes=CEILING.own_bytes if place == CPU else known.own_bytes,
                kernels=kernels,
                aten_problem=aten_problem,
            )
        if facts != self._facts:
            planner, self._facts = self._process.planner, facts
            self._front.tell(Facts(facts, list(planner.backends), planner.gpu_problem))

    def _trim(self, place: Place) -> None:
        nbytes = self._pools[place].give_up_free()
        try:
            self._backends[place].trim()
        finally:
            if nbytes:
                self._front.tell(Repay(place, nbytes))

    def _trim_when_idle(self) -> None:
        """A place is trimmed once its use has stopped changing, and again once the whole worker is quiet."""
        users, sessions = list(self._users.values()), list(self._sessions.values())
        activity = sum(u.ops + u.bytes_in + u.bytes_out for u in users) + sum(s.executor.ops for s in sessions)
        for (place, pool), whole in itertools.product(self._pools.items(), (False, True)):
            mark = pool.lent - pool.free, whole and activity
            before, looks = self._marks.get((place, whole), (None, 0))
            self._marks[place, whole] = mark, (looks := looks + 1 if mark == before else 0)
            self._backends[place].shrink(pool.free)  # small results are charged with no look at idle storage
            if looks == _LOOKS_BEFORE_TRIM:
                self._trim(place)
