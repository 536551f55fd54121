"""Formats as headers name them, and the small bodies that the front process reads and writes itself."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from tensorwire_server.worker.rest import bodies
from tensorwire_shared.errors import BusyError, LimitError, ProtocolError, TensorwireError
from tensorwire_shared.limits import IDLE_CONNECTION_SECONDS, MAX_BODY_BYTES, MAX_JSON_BYTES, format_size

_WEIGHT = re.compile(r";\s*q=([01](?:\.[0-9]*)?)")
_M = TypeVar("_M", bound=BaseModel)


def sends_msgpack(headers: Headers) -> bool:
    return "msgpack" in headers.get("content-type", "").lower()


def wants_msgpack(headers: Headers) -> bool:
    for_msgpack, for_json = weight(headers, "msgpack"), weight(headers, "json")
    return for_msgpack > for_json or (for_msgpack == for_json and sends_msgpack(headers))


def weight(headers: Headers, word: str) -> float:
    """The `q` that Accept gives to the media types with `word` in their name; 0 if it names none."""
    entries = [entry for entry in headers.get("accept", "").lower().split(",") if word in entry]
    return max((float(q[1]) if (q := _WEIGHT.search(entry)) else 1.0 for entry in entries), default=0.0)


def respond(headers: Headers, content: Any, status: int = 200) -> Response:
    data, media_type = bodies.encode(content, wants_msgpack(headers))
    return Response(data, status, media_type=media_type)


def is_inference(scope: Scope) -> bool:
    """Whether the request is in the Open Inference Protocol."""
    return bool(scope["path"] == "/v2" or scope["path"].startswith("/v2/"))


def error_response(error: TensorwireError, scope: Scope | None = None, status: int | None = None) -> Response:
    message, status = str(error).encode(errors="backslashreplace").decode(), status or error.status
    if scope is not None and is_inference(scope):
        response = respond(Headers(), {"error": message}, status)
    else:
        headers = Headers() if scope is None else Headers(scope=scope)
        response = respond(headers, {"error": {"code": error.code, "message": message}}, status)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    if isinstance(error, BusyError):
        response.headers["retry-after"] = "1"
    return response


def document_limit(headers: Headers) -> int:
    return MAX_BODY_BYTES if sends_msgpack(headers) else MAX_JSON_BYTES


def check_length(request: Request, limit: int, received: int = 0) -> None:
    if max(received, int(request.headers.get("content-length", 0))) > limit:
        raise LimitError(f"this request's body may take {format_size(limit)}; the SDK uploads tensors of any size")


async def chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    """The body, in pieces of which none is empty."""
    check_length(request, limit)
    received, stream = 0, request.stream()
    while chunk := await _next_chunk(stream):
        received += len(chunk)
        check_length(request, limit, received)
        yield chunk


async def _next_chunk(stream: AsyncIterator[bytes]) -> bytes | None:
    try:
        async with asyncio.timeout(IDLE_CONNECTION_SECONDS):
            return await anext(stream, None)
    except TimeoutError:
        raise ProtocolError(f"nothing of the body arrived for {IDLE_CONNECTION_SECONDS} seconds") from None


async def read_body(request: Request, limit: int) -> bytes:
    return b"".join([chunk async for chunk in chunks(request, limit)])


async def read_model(request: Request, limit: int, model: type[_M]) -> _M:
    return bodies.parse(await read_body(request, limit), sends_msgpack(request.headers), model)
