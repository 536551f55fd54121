"""Routes for saved programs, which are served by name and with no session."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from tensorwire_server.http import calls, codec
from tensorwire_server.http.context import service_of, user_of
from tensorwire_server.http.forwarding import in_own_session
from tensorwire_server.worker.rest import models
from tensorwire_shared.limits import MAX_BODY_BYTES, MAX_NAME_LENGTH, check_program_name

router = APIRouter(prefix="/v1/programs", tags=["programs"])
Name = Annotated[
    str,
    Path(
        description="The name that it was stored under.",
        examples=["model"],
        openapi_examples={"model": {"value": "model"}},
    ),
]
Shared = Annotated[bool, Query(description="Let every user run it.")]
Batch = Annotated[
    str | None, Query(description="The named size along which waiting requests are joined.", max_length=MAX_NAME_LENGTH)
]


@router.get("", response_model=models.ProgramList)
async def list_programs(request: Request) -> Response:
    """The names of this user's programs, and of those that are shared."""
    return codec.respond(request.headers, {"programs": service_of(request).catalogue.names(user_of(request))})


@router.put("/{name}", response_model=models.ProgramReply, openapi_extra=models.takes(also="application/octet-stream"))
async def store_program(request: Request, name: Name, shared: Shared = False, batch: Batch = None) -> Response:
    """Store the file that Program.save wrote, replacing any of that name. With --data-dir it outlasts the server."""
    service, user = service_of(request), user_of(request)
    service.catalogue.check_may_store(user, check_program_name(name), shared)
    limit = service.limit(user, service.workers.facts.served[0]) + MAX_BODY_BYTES  # the weights, and all else
    return await in_own_session(request, "store_program", limit, name=name, shared=shared, batch=batch or None)


@router.get("/{name}", response_model=models.ProgramReply)
async def describe_program(request: Request, name: Name) -> Response:
    """A program's inputs and outputs."""
    return await calls.forward(request, calls.program_of(request, name), "describe_program")


@router.delete("/{name}", status_code=204)
async def remove_program(request: Request, name: Name) -> Response:
    """Remove a program, and free its weights."""
    program, user = calls.program_of(request, name), user_of(request)
    service_of(request).catalogue.check_may_change(user, name, shared=program.owner is not user)
    return await calls.forward(request, program, "remove_program")


@router.post("/{name}/run", response_model=models.RunReply, openapi_extra=models.takes(models.RunRequest))
async def run_program(request: Request, name: Name) -> Response:
    """Run a program once. The outputs come back with their data."""
    return await calls.run(request, calls.program_of(request, name), "run_program")
