"""Routes that describe the server."""

from typing import Any

from fastapi import APIRouter, Request, Response

from tensorwire_server.http import codec
from tensorwire_server.http.context import service_of, user_of
from tensorwire_server.worker.rest import models
from tensorwire_shared import __version__, limits, wire
from tensorwire_shared.attributes import Attribute, AttrKind
from tensorwire_shared.errors import UnavailableError
from tensorwire_shared.ops import OPS
from tensorwire_shared.registry import REQUIRED, Param

router = APIRouter(tags=["server"])
_LIMITS = {name.lower(): value for name, value in vars(limits).items() if name.startswith(("MAX_", "IDLE_"))}


def info_for(request: Request) -> dict[str, Any]:
    service, user = service_of(request), user_of(request)
    facts, worker = service.workers.facts, service.workers.of(user)
    # A worker finds out only on first need whether PyTorch can be loaded.
    found = worker.facts.places if worker is not None and worker.facts is not None else facts.places
    places = [
        {
            "place": str(place),
            "description": found[place].description,
            "kernels": found[place].kernels,
            "aten_problem": found[place].aten_problem,
            "memory_limit": service.limit(user, place),
            "unsupported": found[place].unsupported,
        }
        for place in facts.served
    ]
    return {
        "version": __version__,
        "protocol": wire.PROTOCOL_VERSION,
        "user": user.name,
        "admin": user.admin,
        "places": places,
        "gpu_problem": facts.gpu_problem,
        "lease": service.lease,
        "max_lease": service.max_lease,
        "features": [
            "resume",
            "serve",
            "told",
            *["files"] * bool(user.home),
            *["cache"] * bool(user.home and user.home.cache_limit),
        ],
        "heartbeat": service.heartbeat,
        "limits": _LIMITS,
    }


@router.get("/v1/info", response_model=models.Info)
async def info(request: Request) -> Response:
    """Versions, places and limits."""
    return codec.respond(request.headers, info_for(request))


def _schema(param: Param) -> dict[str, Any]:
    default = None if param.default is REQUIRED else param.default
    if default is not None:
        default = default.item() if param.kind is AttrKind.SCALAR else Attribute(default, param.kind).to_wire()[1]
    return {
        "kind": param.kind.name,
        "required": param.default is REQUIRED,
        "default": default,
        "choices": param.choices,
        "variable": param.variable,
    }


@router.get("/v1/ops", response_model=models.OpList)
async def list_ops(request: Request) -> Response:
    """Every op, with its attributes and the places that run it."""
    facts = service_of(request).workers.facts
    ops = [
        {
            "name": name,
            "doc": op.doc,
            "min_inputs": op.min_inputs,
            "max_inputs": op.max_inputs,
            "attrs": {key: _schema(param) for key, param in op.params.items()},
            "places": [str(place) for place in facts.served if name not in facts.places[place].unsupported],
        }
        for name, op in sorted(OPS.items())
    ]
    return codec.respond(request.headers, {"ops": ops})


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", response_model=models.Probe)
async def alive(request: Request) -> Response:
    """Answers while the process does."""
    return codec.respond(request.headers, {"status": "ok"})


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz", response_model=models.Probe, responses={503: {"model": models.Error}})
async def ready(request: Request) -> Response:
    """Fails once the server is shutting down, or a device has become unusable."""
    if problem := service_of(request).problem:
        raise UnavailableError(problem)
    return codec.respond(request.headers, {"status": "ok"})
