"""What the server is doing, for operators. A user sees only their own part of it, unless they are an admin."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorwire_server.http import codec
from tensorwire_server.http.context import engine_of, user_of
from tensorwire_server.runtime import published
from tensorwire_server.runtime.memory import bytes_by_place
from tensorwire_server.runtime.users import User
from tensorwire_server.worker.engine import Engine
from tensorwire_server.worker.session import Session
from tensorwire_shared import __version__
from tensorwire_shared.errors import ForbiddenError, NotFoundError, brief

router = APIRouter(tags=["server"])


class PlaceStatus(BaseModel):
    place: str
    description: str
    limit: int
    used: int = Field(description="By everyone.")
    your_limit: int
    your_used: int


class SessionStatus(BaseModel):
    id: str
    user: str
    label: str
    state: str = Field(json_schema_extra={"enum": ["busy", "idle", "disconnected"]})
    age: float = Field(description="In seconds.")
    tensors: int
    bytes: int
    ops: int


class PublishedStatus(BaseModel):
    user: str
    name: str
    age: float
    tensors: int
    bytes: int


class Status(BaseModel):
    version: str
    user: str
    admin: bool
    time: float = Field(description="The server's clock, in seconds.")
    places: list[PlaceStatus]
    sessions: list[SessionStatus]
    published: list[PublishedStatus]
    ops: int = Field(description="Since the server started, as are the bytes.")
    bytes_in: int
    bytes_out: int


def _visible(engine: Engine, viewer: User) -> list[User]:
    return list(engine.users.values()) if viewer.admin else [viewer]


def _session(engine: Engine, session: Session) -> dict[str, Any]:
    tensors = session.tensors()
    return {
        "id": session.id,
        "user": session.user.name,
        "label": session.label,
        "state": "disconnected" if not engine.is_connected(session) else "busy" if session.busy else "idle",
        "age": time.time() - session.opened,
        "tensors": len(tensors),
        "bytes": sum(bytes_by_place(tensors).values()),
        "ops": session.executor.ops,
    }


def _status(engine: Engine, viewer: User) -> dict[str, Any]:
    users, now = _visible(engine, viewer), time.time()
    places = [
        {
            "place": str(place),
            "description": description,
            "limit": engine.pools[place].limit,
            "used": engine.pools[place].used,
            "your_limit": viewer.accounts[place].limit,
            "your_used": viewer.accounts[place].used,
        }
        for place, description in engine.descriptions.items()
    ]
    bundles = [
        {
            "user": user.name,
            "name": name,
            "age": now - cell.data.time,
            "tensors": len(cell.data.cells),
            "bytes": sum(bytes_by_place(cell.data.cells).values()),
        }
        for user in users
        for name, cell in sorted(user.published.items())
    ]
    return {
        "version": __version__,
        "user": viewer.name,
        "admin": viewer.admin,
        "time": now,
        "places": places,
        "sessions": [_session(engine, session) for session in engine.sessions_of(None if viewer.admin else viewer)],
        "published": bundles,
        "ops": sum(map(engine.ops_of, users)),
        "bytes_in": sum(user.bytes_in for user in users),
        "bytes_out": sum(user.bytes_out for user in users),
    }


@router.get("/v1/status", response_model=Status)
async def status(request: Request) -> Response:
    """Memory, sessions, published tensors and totals."""
    return codec.respond(request.headers, await run_in_threadpool(_status, engine_of(request), user_of(request)))


@router.delete("/v1/published/{name:path}", status_code=204)
async def unpublish(
    request: Request,
    name: Annotated[str, Path(description="The name given to tw.publish.")],
    user: Annotated[str | None, Query(description="Whose it is. Only an admin may name another user.")] = None,
) -> None:
    """Remove a published name."""
    viewer = user_of(request)
    if user not in (None, viewer.name) and not viewer.admin:
        raise ForbiddenError("only an admin may remove what another user has published")
    owner = viewer if user is None else engine_of(request).users.get(user)
    if owner is None:
        raise NotFoundError(f"there is no user {brief(user)}")
    published.remove(owner, name)


class CountErrors:
    """Middleware that counts error replies by status. A refused request has no user, and may never reach the engine."""

    def __init__(self, app: ASGIApp, counts: Counter[int]) -> None:
        self._app, self._counts = app, counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] >= 400:
                self._counts[message["status"]] += 1
            await send(message)

        try:
            await self._app(scope, receive, counting)
        except Exception:  # Starlette answers this further out
            self._counts[500] += 1
            raise


def _family(kind: Any, name: str, doc: str, labels: str, rows: Iterable[tuple[Any, ...]]) -> Metric:
    """Each row is the labels' values, and then the sample."""
    family = kind(f"tensorwire_{name}", doc, labels=labels.split())
    for *values, sample in rows:
        family.add_metric([str(value) for value in values], sample)
    return family  # type: ignore[no-any-return]


class _Metrics(Collector):
    """Reads the engine's own counts when it is scraped, so the op path pays nothing for it."""

    def __init__(self, engine: Engine, viewer: User, http_errors: dict[int, int]) -> None:
        self._engine, self._viewer, self._http_errors = engine, viewer, http_errors

    def collect(self) -> Iterator[Metric]:
        engine, users = self._engine, _visible(self._engine, self._viewer)
        gauge, counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)

        pools = engine.pools.items()
        yield gauge("memory_used_bytes", "Memory in use.", "place", ((p, pool.used) for p, pool in pools))
        yield gauge("memory_limit_bytes", "The memory limit.", "place", ((p, pool.limit) for p, pool in pools))
        accounts = [(place, user.name, account) for user in users for place, account in user.accounts.items()]
        used, limits = [(p, u, a.used) for p, u, a in accounts], [(p, u, a.limit) for p, u, a in accounts]
        yield gauge("user_memory_used_bytes", "A user's memory in use.", "place user", used)
        yield gauge("user_memory_limit_bytes", "A user's memory limit.", "place user", limits)

        sessions = {user.name: engine.sessions_of(user) for user in users}
        queued = ((name, sum(session.queued for session in own)) for name, own in sessions.items())
        yield gauge("sessions", "Open sessions.", "user", ((name, len(own)) for name, own in sessions.items()))
        yield gauge("queue_depth", "Instructions in the batches that are running.", "user", queued)

        yield counter("ops", "Ops run.", "user", ((u.name, engine.ops_of(u)) for u in users))
        yield counter("uploaded_bytes", "Tensor data received.", "user", ((u.name, u.bytes_in) for u in users))
        yield counter("downloaded_bytes", "Tensor data sent.", "user", ((u.name, u.bytes_out) for u in users))
        failures = ((u.name, code, n) for u in users for code, n in list(u.errors.items()))
        yield counter("errors", "Ops that failed.", "user code", failures)
        if self._viewer.admin:
            yield counter("http_errors", "Requests answered with an error.", "status", self._http_errors.items())


@router.get(
    "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}
)
async def metrics(request: Request) -> Response:
    """Memory, sessions, queues, ops, bytes moved and errors, for Prometheus."""
    registry = CollectorRegistry()
    registry.register(_Metrics(engine_of(request), user_of(request), dict(request.app.state.http_errors)))
    ProcessCollector(registry=registry)
    return Response(await run_in_threadpool(generate_latest, registry), media_type=CONTENT_TYPE_LATEST)
