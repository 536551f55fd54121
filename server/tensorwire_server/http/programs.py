"""Routes for saved programs, which are served by name and with no session."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from tensorwire_server.http import codec
from tensorwire_server.http.context import service_of, user_of
from tensorwire_server.http.forwarding import in_own_session
from tensorwire_server.store import programs as on_disk
from tensorwire_server.worker.rest import models
from tensorwire_shared.errors import ForbiddenError, brief
from tensorwire_shared.limits import MAX_BODY_BYTES, check_name

router = APIRouter(prefix="/v1/programs", tags=["programs"])
Name = Annotated[
    str,
    Path(
        description="The name that it was stored under.",
        examples=["model"],
        openapi_examples={"model": {"value": "model"}},
    ),
]


def _has_own(request: Request) -> bool:
    worker = service_of(request).workers.of(user_of(request))
    return worker is not None and worker.holding.programs > 0


def _check_not_everyones(request: Request, name: str) -> None:
    if name in service_of(request).programs.files:
        raise ForbiddenError(f"the program {brief(name)} was given by --program, and only a restart changes it")


async def _with_program(request: Request, action: str, name: str) -> Response:
    common = name in service_of(request).programs.files
    if not (common or _has_own(request) or on_disk.has(user_of(request).home, name)):
        raise models.missing_program(name, user_of(request).loss)
    return await in_own_session(request, action, common=common, name=name)


@router.get("", response_model=models.ProgramList)
async def list_programs(request: Request) -> Response:
    """The names of this user's programs, and of those that are everyone's."""
    common = sorted(service_of(request).programs.files)
    if _has_own(request):
        return await in_own_session(request, "list_programs", others=common)
    stored = await asyncio.to_thread(on_disk.names, user_of(request).home)
    return codec.respond(request.headers, {"programs": sorted({*common, *stored})})


@router.put("/{name}", response_model=models.ProgramReply, openapi_extra=models.takes(also="application/octet-stream"))
async def store_program(request: Request, name: Name) -> Response:
    """Store the file that Program.save wrote, replacing any of that name. With --data-dir it outlasts the server."""
    _check_not_everyones(request, check_name(name, "a program's name"))
    return await in_own_session(request, "store_program", MAX_BODY_BYTES, name=name)


@router.get("/{name}", response_model=models.ProgramReply)
async def describe_program(request: Request, name: Name) -> Response:
    """A program's inputs and outputs."""
    return await _with_program(request, "describe_program", name)


@router.delete("/{name}", status_code=204)
async def remove_program(request: Request, name: Name) -> Response:
    """Remove a program, and free its weights."""
    _check_not_everyones(request, name)
    return await _with_program(request, "remove_program", name)


@router.post("/{name}/run", response_model=models.RunReply, openapi_extra=models.takes(models.RunRequest))
async def run_program(request: Request, name: Name) -> Response:
    """Run a program once. The outputs come back with their data."""
    return await _with_program(request, "run_program", name)
