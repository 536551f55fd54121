"""REST routes for ops and tensors."""

import io
import itertools
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import RootModel
from starlette.responses import StreamingResponse

from tensorwire_server.http import codec
from tensorwire_server.http.context import SessionId, data_format, in_own_session, in_session, read_for_session
from tensorwire_server.worker.rest import models, values
from tensorwire_server.worker.rest.workspace import Held, Workspace, check_on
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError
from tensorwire_shared.limits import MAX_BODY_BYTES
from tensorwire_shared.structures import DENSE

router = APIRouter(prefix="/v1", tags=["ops and tensors"])
OpName = Annotated[str, Path(description="One of GET /v1/ops.", examples=["add"])]
TensorId = Annotated[str, Path(description="The id from an upload, an op or a copy.")]
_TENSOR = "/sessions/{session}/tensors/{tensor}"
_Upload = RootModel[models.Input]


@router.post("/ops/{name}", response_model=models.OpReply, openapi_extra=models.takes(models.OpRequest))
async def run_op(request: Request, name: OpName) -> Response:
    """Run one op with no session. The outputs come back with their data, and nothing is kept."""
    body = await codec.read_document(request)

    def work(workspace: Workspace) -> Response:
        outputs = workspace.run_op(name, codec.parse(request.headers, body, models.OpRequest))
        return codec.respond(request.headers, {"outputs": [workspace.render(o, data_format(request)) for o in outputs]})

    return await in_own_session(request, work)


@router.post(
    "/sessions/{session}/ops/{name}", response_model=models.OpReply, openapi_extra=models.takes(models.OpRequest)
)
async def run_op_in_session(request: Request, session: SessionId, name: OpName) -> Response:
    """Run one op. Its outputs stay on the server."""
    body = await read_for_session(request, session)

    def work(workspace: Workspace) -> Response:
        outputs = workspace.run_op(name, codec.parse(request.headers, body, models.OpRequest))
        return codec.respond(request.headers, {"outputs": list(map(workspace.render_kept, outputs))})

    return await in_session(request, session, work)


@router.post(
    "/sessions/{session}/tensors",
    response_model=models.ValueReply,
    openapi_extra=models.takes(models.Tensor, models.TensorArray, models.SelectedRows, also=codec.NPY),
)
async def upload(
    request: Request, session: SessionId, place: Annotated[str | None, Query(description="Where it goes.")] = None
) -> Response:
    """Upload a tensor, a structured value, or a .npy file."""
    binary = any(word in request.headers.get("content-type", "").lower() for word in ("npy", "octet-stream"))
    body = await read_for_session(request, session, MAX_BODY_BYTES if binary else None)

    def work(workspace: Workspace) -> Response:
        where = workspace.place(place or None)
        if binary or body.startswith(values.NPY_MAGIC):
            held = workspace.put_npy(body, where)
        else:
            given = codec.parse(request.headers, body, _Upload).root
            held = workspace.take(given, where)
            if place:
                check_on(where, [held])
            if not isinstance(given, models.Tensor):  # it may name tensors that are kept under ids of their own
                held = workspace.map("assign", held, {}, where)
        return codec.respond(request.headers, workspace.render_kept(held))

    return await in_session(request, session, work)


@router.get(_TENSOR, response_model=models.ValueReply)
async def describe(request: Request, session: SessionId, tensor: TensorId) -> Response:
    """A tensor's shape, dtype, place and layout."""
    described = await in_session(request, session, lambda workspace: workspace.render(workspace.find(tensor)))
    return codec.respond(request.headers, {"id": tensor, **described})


@router.delete(_TENSOR, status_code=204)
async def free(request: Request, session: SessionId, tensor: TensorId) -> None:
    """Free a tensor."""
    await in_session(request, session, lambda workspace: workspace.free(tensor))


@router.get(
    _TENSOR + "/data", response_model=models.ValueReply, responses={200: {"content": {codec.NPY: models.BINARY}}}
)
async def download(request: Request, session: SessionId, tensor: TensorId) -> Response:
    """A tensor with its data. With `Accept: application/x-npy` it is streamed as a .npy file, at any size."""

    def work(workspace: Workspace) -> Response:
        held = workspace.find(tensor)
        npy, *others = (codec.weight(request.headers, word) for word in ("npy", "json", "msgpack"))
        if npy and npy >= max(others):
            return _npy(workspace, held)
        return codec.respond(request.headers, {"id": tensor, **workspace.render(held, data_format(request))})

    return await in_session(request, session, work)


def _npy(workspace: Workspace, held: Held) -> Response:
    if held.kind != DENSE or held.specs[0].dtype == dtypes.bfloat16:
        raise InvalidTypeError("a .npy file holds neither a structured value nor bfloat16; ask for msgpack or JSON")
    spec, header = held.specs[0], io.BytesIO()
    fields: Any = {"descr": spec.dtype.str, "fortran_order": False, "shape": spec.shape}
    np.lib.format.write_array_header_1_0(header, fields)
    content = itertools.chain([header.getvalue()], map(bytes, workspace.pieces(held)))
    return StreamingResponse(
        content, media_type=codec.NPY, headers={"content-length": str(header.tell() + spec.nbytes)}
    )


@router.post(_TENSOR + "/copy_to", response_model=models.ValueReply, openapi_extra=models.takes(models.CopyRequest))
async def copy_to(request: Request, session: SessionId, tensor: TensorId) -> Response:
    """Copy a tensor to a place. Without `blocking`, the reply may come first; later ops still see the whole copy."""
    body = await codec.read_document(request)

    def work(workspace: Workspace) -> Response:
        wanted = codec.parse(request.headers, body, models.CopyRequest)
        place = workspace.place(wanted.place)
        copy = workspace.map("copy_to", workspace.find(tensor), {"blocking": wanted.blocking}, place)
        return codec.respond(request.headers, workspace.render_kept(copy))

    return await in_session(request, session, work)
