"""What routes need from a request."""

from typing import Annotated

from fastapi import Path
from starlette.requests import Request

from tensorwire_server.http import outlets
from tensorwire_server.service.records import Session, User
from tensorwire_server.service.service import Service
from tensorwire_shared.errors import InvalidArgumentError

SessionId = Annotated[str, Path(description="The id from POST /v1/sessions.")]


def service_of(request: Request) -> Service:
    return request.app.state.service  # type: ignore[no-any-return]


def user_of(request: Request) -> User:
    return request.state.user  # type: ignore[no-any-return]


def session_of(request: Request, id: str, mode: str | None = None) -> Session:
    session = service_of(request).session(user_of(request), id)
    if mode not in (None, session.mode):
        raise InvalidArgumentError(f'this route needs a session opened with the mode "{mode}", not "{session.mode}"')
    request.scope["extensions"][outlets.EXTENSION].session = session
    return session
