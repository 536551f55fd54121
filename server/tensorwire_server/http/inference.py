"""The Open Inference Protocol. Each stored program is a model with the one version "1"."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from pydantic import BaseModel

from tensorwire_server.http import calls
from tensorwire_server.http.context import service_of, user_of
from tensorwire_server.http.programs import Name
from tensorwire_server.service.records import Program
from tensorwire_server.worker.rest import bodies, inference
from tensorwire_server.worker.rest.inference import HEADER_LENGTH, VERSION
from tensorwire_shared import __version__
from tensorwire_shared.errors import InvalidArgumentError, NotFoundError, UnavailableError, brief
from tensorwire_shared.limits import MAX_BODY_BYTES, MAX_JSON_BYTES


class InferenceError(BaseModel):
    error: str


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelEntry(BaseModel):
    name: str
    version: str
    state: str
    reason: str


router = APIRouter(
    prefix="/v2",
    tags=["Open Inference Protocol"],
    responses={"4XX": {"model": InferenceError, "description": "The request is at fault."}},
)
Version = Annotated[str, Path(examples=[VERSION])]
_SCHEMA = {"schema": {"$ref": "#/components/schemas/InferRequest"}}
_INFER: dict[str, Any] = {
    "response_model": inference.InferResponse,
    "openapi_extra": {"requestBody": {"required": True, "content": {bodies.JSON: _SCHEMA}}},
}


def _model(request: Request, name: str, version: str = VERSION) -> Program:
    program = calls.program_of(request, name)
    if version != VERSION:
        raise NotFoundError(f"the model {brief(name)} has only the version {VERSION}, not {brief(version)}")
    return program


@router.get("/health/live")
async def server_live() -> dict[str, bool]:
    """Answers while the process does."""
    return {"live": True}


@router.get("/health/ready", responses={503: {"model": InferenceError}})
async def server_ready(request: Request) -> dict[str, bool]:
    """Fails when /readyz does."""
    if problem := service_of(request).problem:
        raise UnavailableError(problem)
    return {"ready": True}


@router.get("")
async def server_metadata() -> ServerMetadata:
    """The server's name and version, and the extensions of the protocol that it has."""
    return ServerMetadata(name="tensorwire", version=__version__, extensions=["binary_tensor_data", "model_repository"])


@router.post("/repository/index")
async def repository_index(request: Request) -> list[ModelEntry]:
    """The models that this user can run."""
    names = service_of(request).catalogue.names(user_of(request))
    return [ModelEntry(name=name, version=VERSION, state="READY", reason="") for name in names]


@router.get("/models/{name}", response_model=inference.ModelMetadata)
async def model_metadata(request: Request, name: Name) -> Response:
    """A model's inputs and outputs, with -1 for a size that may vary."""
    return await version_metadata(request, name, VERSION)


@router.get("/models/{name}/versions/{version}", response_model=inference.ModelMetadata)
async def version_metadata(request: Request, name: Name, version: Version) -> Response:
    """The same, for a version."""
    return await calls.forward(request, _model(request, name, version), "model_metadata")


@router.get("/models/{name}/ready")
async def model_ready(request: Request, name: Name) -> dict[str, str | bool]:
    """Whether there is such a model to run."""
    return await version_ready(request, name, VERSION)


@router.get("/models/{name}/versions/{version}/ready")
async def version_ready(request: Request, name: Name, version: Version) -> dict[str, str | bool]:
    """The same, for a version."""
    return {"name": _model(request, name, version).name, **await server_ready(request)}


@router.post("/models/{name}/infer", **_INFER)
async def infer(request: Request, name: Name) -> Response:
    """Run a model. With Inference-Header-Content-Length, raw tensors follow that many bytes of JSON."""
    return await version_infer(request, name, VERSION)


@router.post("/models/{name}/versions/{version}/infer", **_INFER)
async def version_infer(request: Request, name: Name, version: Version) -> Response:
    """The same, for a version."""
    program, length = _model(request, name, version), request.headers.get(HEADER_LENGTH)
    if length is not None and not (length.isascii() and length.isdigit() and int(length[:20]) <= MAX_JSON_BYTES):
        raise InvalidArgumentError(f"{HEADER_LENGTH} must be a count of up to {MAX_JSON_BYTES:,}, not {brief(length)}")
    limit, json_bytes = (MAX_JSON_BYTES, None) if length is None else (MAX_BODY_BYTES, int(length[:20]))
    encoding = request.headers.get("content-encoding", "").strip().lower()
    return await calls.run(request, program, "infer", limit, json_bytes=json_bytes, encoding=encoding)
