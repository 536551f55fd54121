"""What the server is doing, and the routes that end part of it. Only an admin reaches other users' parts."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, Field

from tensorwire_server.http import codec
from tensorwire_server.http.context import service_of, user_of
from tensorwire_server.service.overview import Overview
from tensorwire_server.service.records import User
from tensorwire_server.worker.messages import Unpublish
from tensorwire_shared.errors import ForbiddenError, NotFoundError, UnavailableError, brief

router = APIRouter(tags=["server"])
Whose = Annotated[str | None, Query(description="Whose it is. Only an admin may name another user.")]
_UNPUBLISH_SECONDS = 10


class PlaceStatus(BaseModel):
    place: str
    description: str
    problem: str | None = Field(description="Why the device has become unusable.")
    limit: int
    used: int = Field(description="By everyone.")
    overhead: int = Field(description="What workers take of the limit by themselves.")
    free: int
    your_limit: int
    your_used: int


class Holder(BaseModel):
    user: str
    age: float = Field(description="In seconds.")
    bytes: int = Field(description="Storage that several rows share counts in each.")
    places: dict[str, int] = Field(description="Those bytes, by place.")
    stale: bool = Field(description="Its worker is unresponsive, so these figures are the last that it gave.")


class SessionStatus(Holder):
    """Its bytes include those of the work that it is running."""

    id: str
    label: str
    mode: str = Field(json_schema_extra={"enum": ["batches", "rest", "request"]})
    state: str = Field(
        description="One that is closing still has a kernel running.",
        json_schema_extra={"enum": ["busy", "idle", "disconnected", "closing"]},
    )
    op: str | None = Field(description="The op that is running, if it is not a very small one.")
    tensors: int
    ops: int


class NameStatus(Holder):
    name: str
    tensors: int


class ProgramStatus(NameStatus):
    shared: bool
    requests: int
    errors: int
    latency: float | None = Field(description="The mean seconds of the requests that succeeded.")
    batch_size: float | None = Field(description="The mean rows of a run.")


class WorkerStatus(Holder):
    """Its bytes are those that no other row has: if it is unresponsive, all that it may have taken since."""

    pid: int
    state: str = Field(json_schema_extra={"enum": ["starting", "running", "unresponsive"]})
    overhead: dict[str, int] = Field(description="What the process takes by itself, by place.")


class Status(BaseModel):
    version: str
    user: str
    admin: bool
    time: float = Field(description="The server's clock, in seconds.")
    started: float = Field(description="When the server started, by that clock.")
    state: str = Field(json_schema_extra={"enum": ["serving", "stopping", "failed"]})
    gpu_problem: str | None = Field(description="Why no GPU is among the places.")
    places: list[PlaceStatus]
    sessions: list[SessionStatus]
    published: list[NameStatus]
    programs: list[ProgramStatus]
    workers: list[WorkerStatus]
    ops: int = Field(description="Since the server started, as are the bytes.")
    bytes_in: int
    bytes_out: int


class Stopped(BaseModel):
    """How many of each ended with the worker."""

    user: str
    sessions: int
    published: int
    programs: int


def _owner(request: Request, name: str | None, deed: str) -> User:
    service, viewer = service_of(request), user_of(request)
    if name not in (None, viewer.name) and not viewer.admin:
        raise ForbiddenError(f"only an admin may {deed}")
    owner = viewer if name is None else {service.everyone.name: service.everyone, **service.users}.get(name)
    if owner is None:
        raise NotFoundError(f"there is no user {brief(name)}")
    return owner


@router.get("/v1/status", response_model=Status)
async def status(request: Request) -> Response:
    """Memory, and who holds it: sessions, published tensors, programs and workers."""
    return codec.respond(request.headers, (await Overview.take(service_of(request), user_of(request))).status())


@router.delete("/v1/published/{name:path}", status_code=204)
async def unpublish(
    request: Request, name: Annotated[str, Path(description="The name given to tw.publish.")], user: Whose = None
) -> None:
    """Remove a published name."""
    worker = service_of(request).workers.of(_owner(request, user, "remove what another user has published"))
    if worker is None:
        raise NotFoundError(f"nothing is published as {brief(name)}")
    pending = worker.put(Unpublish(name))
    await asyncio.wait([pending], timeout=_UNPUBLISH_SECONDS)
    if not pending.done():
        raise UnavailableError("the worker is not answering, and will remove the name when it does")
    if (answer := pending.result()) is not None and answer.error is not None:
        raise answer.error


@router.delete("/v1/worker", response_model=Stopped)
async def stop_worker(request: Request, user: Whose = None) -> Response:
    """End a user's worker, even in the middle of a kernel. Their sessions, published names and programs end with it."""
    service, owner = service_of(request), _owner(request, user, "stop another user's worker")
    worker = service.workers.of(owner)
    if worker is None:
        raise NotFoundError(f"{owner.name!r} has no worker")
    sessions = sum(not session.closed.done() for session in worker.sessions.values())
    await service.workers.stop([worker], f"it was stopped by {user_of(request).name!r}")
    return codec.respond(request.headers, {"user": owner.name, "sessions": sessions, **worker.holding._asdict()})
