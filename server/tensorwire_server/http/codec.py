"""Request and reply bodies, in JSON or msgpack."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from tensorwire_shared import wire
from tensorwire_shared.errors import InvalidArgumentError, LimitError, OutOfMemoryError, ProtocolError, TensorwireError
from tensorwire_shared.limits import IDLE_CONNECTION_SECONDS, MAX_BODY_BYTES, MAX_JSON_BYTES, MIB, format_size
from tensorwire_shared.places import CPU

JSON = "application/json"
NPY = "application/x-npy"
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
    if wants_msgpack(headers):
        return Response(wire.pack(content), status, media_type=wire.MSGPACK)
    return Response(json.dumps(content, allow_nan=False, separators=(",", ":")), status, media_type=JSON)


def error_response(error: TensorwireError, headers: Headers | None = None, status: int | None = None) -> Response:
    message = str(error).encode(errors="backslashreplace").decode()
    response = respond(
        headers or Headers(), {"error": {"code": error.code, "message": message}}, status or error.status
    )
    if response.status_code == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


async def read_body(request: Request, limit: int = MAX_BODY_BYTES, on_chunk: Callable[[], object] = bool) -> bytearray:
    """The whole body. Past its first MiB it counts against the user's host memory until the reply has been sent."""
    too_long = LimitError(f"this request's body may take {format_size(limit)}; the SDK uploads tensors of any size")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_long
    body, chunks = bytearray(), request.stream()
    while (chunk := await _next_chunk(chunks)) is not None:
        if len(body) + len(chunk) > limit:
            raise too_long
        if len(body) > MIB:
            request.state.cleanup.enter_context(charged(request, len(chunk)))
        body += chunk
        on_chunk()
    return body


async def _next_chunk(chunks: AsyncIterator[bytes]) -> bytes | None:
    try:
        async with asyncio.timeout(IDLE_CONNECTION_SECONDS):
            return await anext(chunks, None)
    except TimeoutError:
        raise ProtocolError(f"nothing of the body arrived for {IDLE_CONNECTION_SECONDS} seconds") from None


@contextlib.contextmanager
def charged(request: Request, nbytes: int) -> Iterator[None]:
    account = request.state.user.accounts[CPU]
    if not account.reserve(nbytes):
        raise OutOfMemoryError(f"out of memory on cpu: the request does not fit your {format_size(account.limit)}")
    try:
        yield
    finally:
        account.charge(-nbytes)


def document_limit(headers: Headers) -> int:
    return MAX_BODY_BYTES if sends_msgpack(headers) else MAX_JSON_BYTES


async def read_document(request: Request) -> bytearray:
    return await read_body(request, document_limit(request.headers))


def parse(headers: Headers, body: bytearray, model: type[_M]) -> _M:
    """Any body that is not declared as msgpack is read as JSON, so curl needs no header. An empty one is `{}`."""
    try:
        document = {} if not body else wire.unpack(body) if sends_msgpack(headers) else json.loads(body)
        return model.model_validate(document)
    except ValidationError as error:
        raise invalid(error.errors()) from None
    except TensorwireError:
        raise
    except RecursionError:
        raise LimitError("the body is nested too deeply") from None
    except ValueError as error:
        raise ProtocolError(f"the body is not valid JSON: {error}") from None


def invalid(problems: Any) -> InvalidArgumentError:
    first = problems[0]
    return InvalidArgumentError(f"{'.'.join(map(str, first['loc']))[:200] or 'the body'}: {first['msg'][:200]}")
