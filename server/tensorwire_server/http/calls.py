"""A request for a stored program, in either API: whose it is, whether there is room to wait, and how it went."""

import asyncio
import time
from typing import Any

from fastapi import Request, Response

from tensorwire_server.http.context import service_of, user_of
from tensorwire_server.http.forwarding import in_own_session
from tensorwire_server.service.records import Program
from tensorwire_server.worker.rest import models
from tensorwire_shared.errors import BusyError, TensorwireError
from tensorwire_shared.limits import MAX_SESSIONS, MAX_WAITING


def program_of(request: Request, name: str) -> Program:
    program = service_of(request).catalogue.find(user_of(request), name)
    if program is None:
        raise models.missing_program(name, user_of(request).loss)
    return program


async def forward(request: Request, program: Program, action: str, limit: int | None = None, **more: Any) -> Response:
    is_guest = program.owner is not user_of(request) and not program.owner.is_everyone
    call = asyncio.get_running_loop().create_future()
    program.calls.add(call)
    try:
        return await in_own_session(request, action, limit, program.owner, name=program.name, is_guest=is_guest, **more)
    finally:
        program.calls.remove(call)
        if not call.done():
            call.set_result(None)


async def run(request: Request, program: Program, action: str, limit: int | None = None, **more: Any) -> Response:
    user, traffic, started = user_of(request), program.traffic, time.monotonic()
    batches = program.options.batch is not None
    traffic.requests += 1
    user.waiting += batches
    try:
        if (batches and user.waiting > MAX_WAITING) or len(service_of(request).sessions_of(user)) >= MAX_SESSIONS:
            raise BusyError("too many of your requests are waiting already; try again shortly")
        response = await forward(request, program, action, limit, **more)
    except TensorwireError as error:
        traffic.errors[error.code] += 1
        raise
    finally:
        user.waiting -= batches
    traffic.seconds.add(time.monotonic() - started)
    if request.state.batch:
        traffic.batches.add(request.state.batch)
    return response
