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

from tensorwire_server.worker import channel
from tensorwire_server.worker.messages import ReplyHead, Rest
from tensorwire_server.worker.rest import bodies, models, values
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


def _reply(programs: Programs, session: Session, request: Rest, sock: socket.socket) -> Reply:
    """Past its first MiB, the body counts against the user's host memory until the reply is ready."""
    tab, body, charged = session.executor.tabs[CPU], bytearray(), 0
    try:
        while length := channel.LENGTH.unpack(channel.read_exactly(sock, channel.LENGTH.size))[0]:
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
        data, media_type = bodies.encode(content, self._request.wants_msgpack)
        return Reply(ReplyHead(media_type, len(data)), [data])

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

    def list_programs(self, others: list[str]) -> Reply:
        return self._document({"programs": sorted({*others, *self._programs.names()})})

    def store_program(self, name: str) -> Reply:
        return self._document(self._programs.store(self._workspace, name, self._body).describe())

    def describe_program(self, name: str) -> Reply:
        return self._document(self._programs.find(name).describe())

    def remove_program(self, name: str) -> Reply:
        self._programs.remove(name)
        return Reply(ReplyHead(None, 0))

    def run_program(self, name: str) -> Reply:
        outputs = self._programs.run(self._workspace, name, self._parsed(models.RunRequest))
        return self._document({"outputs": {key: self._with_data(held) for key, held in outputs.items()}})
