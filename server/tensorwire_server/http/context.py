"""What routes need from a request, and the way from the event loop to a thread."""

import asyncio
from collections.abc import Callable
from typing import Annotated, TypeVar

from fastapi import Path
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from tensorwire_server.http import codec
from tensorwire_server.runtime.users import User
from tensorwire_server.worker.engine import Engine
from tensorwire_server.worker.rest.workspace import Workspace
from tensorwire_server.worker.session import Session
from tensorwire_shared.errors import InvalidArgumentError

SessionId = Annotated[str, Path(description="The id from POST /v1/sessions.")]
_T = TypeVar("_T")


def engine_of(request: Request) -> Engine:
    return request.app.state.engine  # type: ignore[no-any-return]


def user_of(request: Request) -> User:
    return request.state.user  # type: ignore[no-any-return]


def session_of(request: Request, id: str, mode: str | None = None) -> Session:
    session = engine_of(request).session(user_of(request), id)
    if mode not in (None, session.mode):
        raise InvalidArgumentError(f'this route needs a session opened with the mode "{mode}", not "{session.mode}"')
    return session


async def read_for_session(request: Request, id: str, limit: int | None = None) -> bytearray:
    """The body. Each chunk renews the lease, which a slow upload could outlast."""
    limit = limit or codec.document_limit(request.headers)
    return await codec.read_body(request, limit, lambda: session_of(request, id))


def data_format(request: Request) -> str:
    return "bytes" if codec.wants_msgpack(request.headers) else "list"


async def _in_thread(workspace: Workspace, work: Callable[[Workspace], _T]) -> _T:
    def locked() -> _T:
        with workspace.request():
            try:
                return work(workspace)
            except ValidationError as error:
                raise codec.invalid(error.errors()) from None

    return await run_in_threadpool(locked)


async def in_session(request: Request, id: str, work: Callable[[Workspace], _T]) -> _T:
    return await _in_thread(session_of(request, id, "rest").attachment, work)


async def in_own_session(request: Request, work: Callable[[Workspace], _T]) -> _T:
    """Run `work` in a session that ends with the request, or as soon as the caller hangs up."""
    engine = engine_of(request)
    session = engine.open_session(user_of(request), "request")

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        engine.close_session(session, "the caller hung up")

    watcher = asyncio.create_task(watch())
    try:
        return await _in_thread(Workspace(session), work)
    finally:
        watcher.cancel()
        engine.close_session(session, "the request ended")
