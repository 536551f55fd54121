"""Routes for sessions, and for the two transports that carry the SDK's batches."""

import contextlib
import socket
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse

from tensorwire_server.http import codec
from tensorwire_server.http.about import info_for
from tensorwire_server.http.context import SessionId, service_of, session_of, user_of
from tensorwire_server.http.guard import check_protocol
from tensorwire_server.http.pipe import Pipe, socket_pair
from tensorwire_server.http.upgrade import UpgradeResponse
from tensorwire_server.worker.rest import models
from tensorwire_shared import wire
from tensorwire_shared.errors import CancelledError, LimitError, ProtocolError, TensorwireError
from tensorwire_shared.limits import KIB, MIB

router = APIRouter(prefix="/v1/sessions", tags=["sessions"])
ConnectionNumber = Annotated[int, Query(ge=1, description="Higher than that of any earlier connection.")]
Cancelled = Annotated[int, Query(description="As `through` in a cancel request.")]


@router.post("", response_model=models.SessionReply, openapi_extra=models.takes(models.SessionRequest, required=False))
async def open_session(
    request: Request,
    lease: Annotated[
        float | None, Query(ge=1, allow_inf_nan=False, description="In seconds, up to `max_lease`.")
    ] = None,
) -> Response:
    """Open a session. It holds tensors until it is closed, or gets no request for the length of the lease."""
    wanted = await codec.read_model(request, 4 * KIB, models.SessionRequest)
    if wanted.protocol is not None:
        check_protocol(wanted.protocol)
    label = "".join(c if c.isprintable() else " " for c in wanted.label)
    service = service_of(request)
    session = await service.open_session(user_of(request), wanted.mode, label, lease=lease)
    own = {"lease": session.lease, "heartbeat": min(service.heartbeat, session.lease / 4)} if lease else {}
    return codec.respond(request.headers, {"id": session.id, **info_for(request), **own})


@router.delete("/{session}", status_code=204)
async def close_session(request: Request, session: SessionId) -> None:
    """Close a session and free its tensors. An admin may close anyone's."""
    service, user = service_of(request), user_of(request)
    await service.close_and_free(service.session(user, session, or_admin=True), user)


@router.post("/{session}/heartbeat", response_model=models.HeartbeatReply)
async def heartbeat(request: Request, session: SessionId) -> Response:
    """Renew the lease, and learn whether a silent session is busy."""
    pulse = await service_of(request).pulse(session_of(request, session), is_heartbeat=True)
    found = session_of(request, session)  # its worker may have ended meanwhile
    return codec.respond(request.headers, {"busy": pulse.busy or found.requests > 0, "connected": pulse.connected})


@router.post("/{session}/cancel", status_code=204, openapi_extra=models.takes(models.CancelRequest))
async def cancel(request: Request, session: SessionId) -> None:
    """Cancel queued work. A kernel that is running finishes first."""
    wanted = await codec.read_model(request, KIB, models.CancelRequest)
    await service_of(request).cancel_and_wait(session_of(request, session, "batches"), wanted.through)


@router.get("/{session}/stream", status_code=101, response_class=Response)
async def stream(
    request: Request, session: SessionId, connection: ConnectionNumber, cancelled: Cancelled = -1
) -> Response:
    """With `Upgrade: tensorwire`, turn this connection into a stream of batches and replies."""
    found = session_of(request, session, "batches")
    upgrading = "upgrade" in request.headers.get("connection", "").lower()
    if not upgrading or request.headers.get("upgrade", "").lower() != wire.UPGRADE_TOKEN:
        refusal = ProtocolError(
            f"this route needs the header Upgrade: {wire.UPGRADE_TOKEN}, which a proxy may have removed"
        )
        return codec.error_response(refusal, request.scope, 426)
    service = service_of(request)
    service.check_connection(found, connection)
    service.cancel(found, cancelled)

    def attach(sock: socket.socket) -> None:
        with contextlib.suppress(TensorwireError):  # the socket is closed, and the client's next request says why
            service.attach(found, connection, sock)

    return UpgradeResponse(attach)


@router.post(
    "/{session}/batches",
    response_class=Response,
    openapi_extra=models.takes(required=False, also=wire.MSGPACK),
    responses={
        200: {"content": {wire.MSGPACK: models.BINARY}},
        204: {"description": "Accepted, with no replies asked for."},
    },
)
async def batches(
    request: Request,
    session: SessionId,
    connection: ConnectionNumber,
    offset: Annotated[int, Query(ge=0, description="The bytes sent on this connection before this request.")] = 0,
    until: Annotated[int, Query(ge=0, description="Return the replies up to that of this batch.")] = 0,
    cancelled: Cancelled = -1,
) -> Response:
    """Carry the next bytes of a stream of batches, where a proxy allows no upgrade."""
    found = session_of(request, session, "batches")
    body = bytearray()
    try:
        async for chunk in codec.chunks(request, MIB):
            body += chunk
    except ClientDisconnect:  # what did arrive need not be sent again
        if (pipe := found.pipe) is not None and (pipe.number, pipe.offset) == (connection, offset):
            pipe.write(body)
        raise
    service = service_of(request)
    await service.cancel_and_wait(found, cancelled)
    pipe = found.pipe
    if pipe is None or pipe.number != connection:
        service.check_connection(found, connection)
        near, far = socket_pair()
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(near)
            service.attach(found, connection, far)
            on_error.pop_all()
        pipe = found.pipe = Pipe(near, connection, service.heartbeat)
    if not await pipe.has_room():
        return codec.error_response(LimitError("the session is busy; send this again"), request.scope, 429)
    if pipe.ended or offset != pipe.offset:
        raise CancelledError(f"connection {connection} has ended, or is not at offset {offset}; open a new one")
    pipe.write(body)
    return StreamingResponse(pipe.replies(until), media_type=wire.MSGPACK) if until else Response(status_code=204)
