"""REST routes for ops and tensors."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from tensorwire_server.http import codec
from tensorwire_server.http.context import SessionId
from tensorwire_server.http.forwarding import in_own_session, in_session
from tensorwire_server.worker.rest import models
from tensorwire_server.worker.rest.bodies import NPY
from tensorwire_shared.limits import MAX_BODY_BYTES

router = APIRouter(prefix="/v1", tags=["ops and tensors"])
OpName = Annotated[
    str, Path(description="One of GET /v1/ops.", examples=["add"], openapi_examples={"add": {"value": "add"}})
]
TensorId = Annotated[str, Path(description="The id from an upload, an op or a copy.")]
_TENSOR = "/sessions/{session}/tensors/{tensor}"


@router.post("/ops/{name}", response_model=models.OpReply, openapi_extra=models.takes(models.OpRequest))
async def run_op(request: Request, name: OpName) -> Response:
    """Run one op with no session. The outputs come back with their data, and nothing is kept."""
    return await in_own_session(request, "run_op", name=name)


@router.post(
    "/sessions/{session}/ops/{name}", response_model=models.OpReply, openapi_extra=models.takes(models.OpRequest)
)
async def run_op_in_session(request: Request, session: SessionId, name: OpName) -> Response:
    """Run one op. Its outputs stay on the server."""
    return await in_session(request, session, "run_op_in_session", name=name)


@router.post(
    "/sessions/{session}/tensors",
    response_model=models.ValueReply,
    openapi_extra=models.takes(models.Tensor, models.TensorArray, models.SelectedRows, also=NPY),
)
async def upload(
    request: Request, session: SessionId, place: Annotated[str | None, Query(description="Where it goes.")] = None
) -> Response:
    """Upload a tensor, a structured value, or a .npy file."""
    is_binary = any(word in request.headers.get("content-type", "").lower() for word in ("npy", "octet-stream"))
    limit = MAX_BODY_BYTES if is_binary else None
    return await in_session(request, session, "upload", limit, place=place, is_binary=is_binary)


@router.get(_TENSOR, response_model=models.ValueReply)
async def describe(request: Request, session: SessionId, tensor: TensorId) -> Response:
    """A tensor's shape, dtype, place and layout."""
    return await in_session(request, session, "describe", tensor=tensor)


@router.delete(_TENSOR, status_code=204)
async def free(request: Request, session: SessionId, tensor: TensorId) -> Response:
    """Free a tensor."""
    return await in_session(request, session, "free", tensor=tensor)


@router.get(_TENSOR + "/data", response_model=models.ValueReply, responses={200: {"content": {NPY: models.BINARY}}})
async def download(request: Request, session: SessionId, tensor: TensorId) -> Response:
    """A tensor with its data. With `Accept: application/x-npy` it is streamed as a .npy file, at any size."""
    npy, *others = (codec.weight(request.headers, word) for word in ("npy", "json", "msgpack"))
    return await in_session(request, session, "download", tensor=tensor, as_npy=npy > 0 and npy >= max(others))


@router.post(_TENSOR + "/copy_to", response_model=models.ValueReply, openapi_extra=models.takes(models.CopyRequest))
async def copy_to(request: Request, session: SessionId, tensor: TensorId) -> Response:
    """Copy a tensor to a place. Without `blocking`, the reply may come first; later ops still see the whole copy."""
    return await in_session(request, session, "copy_to", tensor=tensor)
