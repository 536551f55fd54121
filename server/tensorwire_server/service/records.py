"""Users, sessions and programs, as the front process knows them."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tensorwire_server.logs import log_session
from tensorwire_server.service.traffic import Traffic
from tensorwire_server.store.home import Home
from tensorwire_server.store.programs import Options
from tensorwire_server.worker.messages import Counts
from tensorwire_shared.places import Place


class User:
    def __init__(self, name: str, is_everyone: bool = False) -> None:
        self.name, self.is_everyone, self.admin = name, is_everyone, False
        self.quota: Callable[[Place], int | None] = lambda place: None
        self.home: Home | None = None
        self.counts = Counts()  # of workers that have ended
        self.programs: dict[str, Program] = {}
        self.waiting = 0  # their requests for programs that batch
        self.deaths = 0  # of workers that nobody had stopped
        self.loss: str | None = None  # why their published names are gone, if they are


class Program:
    def __init__(self, owner: User, name: str, options: Options) -> None:
        self.owner, self.name, self.options = owner, name, options
        self.traffic = Traffic()
        self.calls: set[asyncio.Future[None]] = set()  # one for each request under way, done when it is


def added(counts: Iterable[Counts]) -> Counts:
    ops, bytes_in, bytes_out, errors = zip(Counts(), *counts)
    return Counts(sum(ops), sum(bytes_in), sum(bytes_out), dict(sum(map(Counter, errors), Counter[str]())))


class Session:
    def __init__(self, user: User, mode: str, label: str, slot: int, lease: float) -> None:
        """`mode` is "batches", "rest", or "request" for one that lasts a single request."""
        self.id = secrets.token_hex(8)
        self.user, self.mode, self.label, self.slot, self.lease = user, mode, label, slot, lease
        self.opened = time.time()
        self.idle = 0.0  # seconds without a request, as the service counts them
        self.requests = 0  # REST requests that wait for its worker
        self.connection = 0  # the number of its latest
        self.cancelled = -1
        self.pipe: Any = None  # the HTTP transport's own state
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # with the reason
        self.closed_at = float("inf")
        self.freed = asyncio.Event()

    def log(self, level: int, event: str) -> None:
        if self.mode != "request":
            log_session(level, self.id, self.user.name, event)
