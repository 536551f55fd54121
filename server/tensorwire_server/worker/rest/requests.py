"""One REST request, from the body that the front process passes on to the reply that it passes back.

The body comes in pieces, each after its length, and an empty one ends it. The reply is a message, which is a
`ReplyHead` or an error, and then its bytes.
"""

import contextlib
import io
import itertools
import logging
import socket
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, RootModel, ValidationError

from tensorwire_server.store.programs import Options
from tensorwire_server.worker import channel
from tensorwire_server.worker.messages import ReplyHead, Rest
from tensorwire_server.worker.rest import bodies, inference, models, values
from tensorwire_server.worker.rest.programs import Programs
from tensorwire_server.worker.rest.workspace import Held, Workspace, check_on
from tensorwire_server.worker.session import Session
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError, OutOfMemoryError, TensorwireError
from tensorwire_shared.limits import MIB, format_size
from tensorwire_shared.places import CPU
from tensorwire_shared.structures import DENSE

log = logging.getLogger("tensorwire")
_Upload = RootModel[models.Input]
_M = TypeVar("_M", bound=BaseModel)


class Reply(NamedTuple):
    head: ReplyHead
    pieces: Iterable[bytes | memoryview] = ()


def serve(programs: Programs, session: Session, request: Rest, sock: socket.socket) -> None:
    with sock, contextlib.suppress(ConnectionError):  # the caller has gone
        try:
            reply = _reply(programs, session, request, sock)
        except (EOFError, BrokenPipeError, ConnectionResetError):
            return
        except Exception as error:
            sock.shutdown(socket.SHUT_RD)  # so that the front process stops sending
            sock.sendall(channel.packed(_for_caller(session, error)))
            return
        sock.sendall(channel.packed(reply.head))
        for piece in reply.pieces:
            sock.sendall(piece)


def _for_caller(session: Session, error: Exception) -> TensorwireError:
    if isinstance(error, TensorwireError):
        return error
    if isinstance(error, ValidationError):
        return bodies.invalid(error.errors())
    if not isinstance(error, MemoryError):
        log.error("a request failed", exc_info=error)
    return session.executor.translate(error, "the request")


def _next_length(sock: socket.socket) -> int:
    return channel.LENGTH.unpack(channel.read_exactly(sock, channel.LENGTH.size))[0]  # type: ignore[no-any-return]


class _Stream:
    """A body of any size, as a file."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._left, self._has_ended = sock, 0, False

    def read(self, size: int) -> bytes:
        if not self._left and not self._has_ended:
            self._left = _next_length(self._socket)
            self._has_ended = not self._left
        data = channel.read_exactly(self._socket, min(size, self._left))
        self._left -= len(data)
        return data


def _document(request: Rest, content: Any, batch: int = 0) -> Reply:
    data, media_type = bodies.encode(content, request.wants_msgpack)
    return Reply(ReplyHead(media_type, len(data), batch), [data])


def _store_program(programs: Programs, session: Session, request: Rest, body: _Stream) -> Reply:
    name, shared, batch = (request.arguments[key] for key in ("name", "shared", "batch"))
    with Workspace.of(session).request() as workspace:
        return _document(request, programs.store_file(workspace, name, body, Options(shared, batch)).describe())


def _reply(programs: Programs, session: Session, request: Rest, sock: socket.socket) -> Reply:
    """Past its first MiB, the body counts against the user's host memory until the reply is ready."""
    tab, body, charged = session.executor.tabs[CPU], bytearray(), 0
    try:
        if request.action == "store_program":
            return _store_program(programs, session, request, _Stream(sock))
        while length := _next_length(sock):
            if len(body) > MIB:
                if not tab.reserve(length):
                    limit = format_size(tab.account.limit)
                    raise OutOfMemoryError(f"out of memory on cpu: the request does not fit your {limit}")
                charged += length
            body += channel.read_exactly(sock, length)
        with Workspace.of(session).request() as workspace:
            action: Callable[..., Reply] = getattr(_Actions(workspace, programs, request, body), request.action)
            return action(**request.arguments)
    finally:
        tab.charge(-charged)


class _Actions:
    """Each public method is the work of the route with its name."""

    def __init__(self, workspace: Workspace, programs: Programs, request: Rest, body: bytearray) -> None:
        self._workspace, self._programs, self._request, self._body = workspace, programs, request, body

    def _parsed(self, model: type[_M]) -> _M:
        return bodies.parse(self._body, self._request.sends_msgpack, model)

    def _document(self, content: Any) -> Reply:
        return _document(self._request, content)

    def _with_data(self, held: Held) -> dict[str, Any]:
        return self._workspace.render(held, "bytes" if self._request.wants_msgpack else "list")

    def run_op(self, name: str) -> Reply:
        outputs = self._workspace.run_op(name, self._parsed(models.OpRequest))
        return self._document({"outputs": list(map(self._with_data, outputs))})

    def run_op_in_session(self, name: str) -> Reply:
        outputs = self._workspace.run_op(name, self._parsed(models.OpRequest))
        return self._document({"outputs": list(map(self._workspace.render_kept, outputs))})

    def upload(self, place: str | None, is_binary: bool) -> Reply:
        workspace = self._workspace
        where = workspace.place(place or None)
        if is_binary or self._body.startswith(values.NPY_MAGIC):
            held = workspace.put_npy(self._body, where)
        else:
            given = self._parsed(_Upload).root
            held = workspace.take(given, where)
            if place:
                check_on(where, [held])
            if not isinstance(given, models.Tensor):  # it may name tensors that are kept under ids of their own
                held = workspace.map("assign", held, {}, where)
        return self._document(workspace.render_kept(held))

    def describe(self, tensor: str) -> Reply:
        return self._document({"id": tensor, **self._workspace.render(self._workspace.find(tensor))})

    def free(self, tensor: str) -> Reply:
        self._workspace.free(tensor)
        return Reply(ReplyHead(None, 0))

    def download(self, tensor: str, as_npy: bool) -> Reply:
        held = self._workspace.find(tensor)
        if not as_npy:
            return self._document({"id": tensor, **self._with_data(held)})
        if held.kind != DENSE or held.specs[0].dtype == dtypes.bfloat16:
            raise InvalidTypeError("a .npy file holds neither a structured value nor bfloat16; ask for msgpack or JSON")
        spec, header = held.specs[0], io.BytesIO()
        fields: Any = {"descr": spec.dtype.str, "fortran_order": False, "shape": spec.shape}
        np.lib.format.write_array_header_1_0(header, fields)
        pieces = itertools.chain([header.getbuffer()], self._workspace.pieces(held))
        return Reply(ReplyHead(bodies.NPY, header.tell() + spec.nbytes), pieces)

    def copy_to(self, tensor: str) -> Reply:
        workspace, wanted = self._workspace, self._parsed(models.CopyRequest)
        place = workspace.place(wanted.place)
        copy = workspace.map("copy_to", workspace.find(tensor), {"blocking": wanted.blocking}, place)
        return self._document(workspace.render_kept(copy))

    def describe_program(self, name: str, is_guest: bool) -> Reply:
        return self._document(self._programs.find(name, is_guest).served.describe())

    def remove_program(self, name: str, is_guest: bool) -> Reply:
        self._programs.remove(name, only_if_shared=is_guest)
        return Reply(ReplyHead(None, 0))

    def run_program(self, name: str, is_guest: bool) -> Reply:
        workspace, wanted = self._workspace, self._parsed(models.RunRequest)
        place = workspace.place(wanted.place)
        lease = self._programs.lease(workspace, name, place, is_guest)
        outputs, batch = lease.run(workspace, lease.served.order(wanted.feed, wanted.fetch, place))
        return _document(self._request, {"outputs": {key: self._with_data(x) for key, x in outputs.items()}}, batch)

    def model_metadata(self, name: str, is_guest: bool) -> Reply:
        return self._document(inference.metadata(self._programs.find(name, is_guest).served.describe()))

    def infer(self, name: str, is_guest: bool, json_bytes: int | None, encoding: str) -> Reply:
        workspace, place = self._workspace, self._workspace.place(None)
        lease = self._programs.lease(workspace, name, place, is_guest)
        inputs = lease.served.describe()["inputs"] if json_bytes == 0 else {}
        asked = inference.parse(inference.decompressed(self._body, encoding), json_bytes, inputs)
        outputs, batch = lease.run(workspace, lease.served.order(asked.feed, asked.fetch, place))
        rendered = {key: workspace.render(x, "bytes" if asked.is_binary(key) else "flat") for key, x in outputs.items()}
        document, raw = inference.response(name, asked, rendered)
        if raw is None:
            return Reply(ReplyHead(bodies.JSON, len(document), batch), [document])
        headers = ((inference.HEADER_LENGTH, str(len(document))),)
        length = len(document) + sum(map(len, raw))
        return Reply(ReplyHead("application/octet-stream", length, batch, headers), [document, *raw])
