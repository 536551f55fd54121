"""Passing a REST request to a worker, and its reply back. Only bytes go through here, a piece at a time."""

import asyncio
import contextlib
import pickle
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import Request, Response
from starlette.responses import StreamingResponse

from tensorwire_server.http import codec
from tensorwire_server.http.context import service_of, session_of, user_of
from tensorwire_server.service.records import Session, User
from tensorwire_server.service.service import lost
from tensorwire_server.service.worker import wait_for
from tensorwire_server.worker.channel import LENGTH
from tensorwire_server.worker.messages import ReplyHead, Rest
from tensorwire_shared.errors import TensorwireError, UnavailableError
from tensorwire_shared.limits import MIB


async def in_session(request: Request, id: str, action: str, limit: int | None = None, **arguments: Any) -> Response:
    """`action` names a method in worker/rest/requests.py. `limit` is the body's, if it is not a document."""
    return await _forward(request, session_of(request, id, "rest"), action, arguments, limit)


async def in_own_session(
    request: Request, action: str, limit: int | None = None, owner: User | None = None, **arguments: Any
) -> Response:
    """In a session that ends with the request, or as soon as the caller hangs up."""
    service = service_of(request)
    codec.check_length(request, limit or codec.document_limit(request.headers))  # before a worker is started for it
    session = await service.open_session(user_of(request), "request", owner=owner)
    request.state.cleanup.callback(service.close_session, session, "the request ended")
    response = await _forward(request, session, action, arguments, limit)
    if not isinstance(response, StreamingResponse):
        service.close_session(session, "the request ended")
    return response


async def _forward(request: Request, session: Session, action: str, arguments: Any, limit: int | None) -> Response:
    headers = request.headers
    near, far = socket.socketpair()
    request.state.cleanup.enter_context(near).setblocking(False)
    wants_msgpack = codec.wants_msgpack(headers) and not codec.is_inference(request.scope)
    message = Rest(session.id, action, arguments, codec.sends_msgpack(headers), wants_msgpack)
    service_of(request).send(session, message, far)
    exchange = asyncio.ensure_future(_exchange(request, session, near, limit or codec.document_limit(headers)))
    try:
        await asyncio.wait([exchange, session.closed], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if not exchange.done():
            raise lost(session.id, session.closed.result())
        head, data = exchange.result()
    finally:
        exchange.cancel()
        await asyncio.wait([exchange])  # the loop must have let go of the socket before it is closed
        if not exchange.cancelled():
            exchange.exception()  # it may have failed meanwhile, which asyncio would log as never retrieved
    if head.media_type is None:
        return Response(status_code=204)
    request.state.batch = head.batch
    if data is not None:
        return Response(data, headers=dict(head.headers), media_type=head.media_type)
    pieces = _pieces(session, near, head.length)
    fields = {"content-length": str(head.length), **dict(head.headers)}
    return StreamingResponse(pieces, media_type=head.media_type, headers=fields)


async def _exchange(request: Request, session: Session, sock: socket.socket, limit: int) -> tuple[ReplyHead, Any]:
    """The reply's head, and its bytes if they are few."""
    loop = asyncio.get_running_loop()
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the worker has refused it already, or has died
        async for chunk in codec.chunks(request, limit):
            with _waiting(session):
                await loop.sock_sendall(sock, LENGTH.pack(len(chunk)) + chunk)
        await loop.sock_sendall(sock, LENGTH.pack(0))
    watcher = asyncio.ensure_future(_close_on_hang_up(request, session)) if session.mode == "request" else None
    try:
        with _waiting(session):
            (length,) = LENGTH.unpack(await _read(session, sock, LENGTH.size))
            head = pickle.loads(await _read(session, sock, length))
    finally:
        if watcher is not None:
            watcher.cancel()
    if isinstance(head, TensorwireError):
        raise head
    return head, await _read(session, sock, head.length) if head.length <= MIB else None


@contextlib.contextmanager
def _waiting(session: Session) -> Iterator[None]:
    """The time that the worker takes does not count against the lease."""
    session.requests += 1
    try:
        yield
    finally:
        session.requests -= 1
        session.idle = 0.0


async def _close_on_hang_up(request: Request, session: Session) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    service_of(request).close_session(session, "the caller hung up")


async def _read(session: Session, sock: socket.socket, count: int) -> bytes:
    return b"".join([piece async for piece in _pieces(session, sock, count)])


async def _pieces(session: Session, sock: socket.socket, count: int) -> AsyncIterator[bytes]:
    while count:
        piece = b""
        with contextlib.suppress(ConnectionResetError):
            piece = await asyncio.get_running_loop().sock_recv(sock, min(count, MIB))
        if not piece:
            await wait_for(session.freed, 5)  # the service is about to learn why
            raise (
                lost(session.id, session.closed.result())
                if session.closed.done()
                else UnavailableError("the reply broke off")
            )
        session.idle = 0.0  # a slow download may outlast the lease
        count -= len(piece)
        yield piece
        await asyncio.sleep(0)  # `sock_recv` does not give way while there is data
