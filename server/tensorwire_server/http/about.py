"""Routes that describe the server."""

from typing import Any

from fastapi import APIRouter, Request, Response

from tensorwire_server.http import codec
from tensorwire_server.http.context import engine_of, user_of
from tensorwire_server.worker.rest import models
from tensorwire_shared import __version__, limits, wire
from tensorwire_shared.attributes import Attribute, AttrKind
from tensorwire_shared.errors import UnavailableError
from tensorwire_shared.ops import OPS
from tensorwire_shared.registry import REQUIRED, Param

router = APIRouter(tags=["server"])
_LIMITS = {name.lower(): value for name, value in vars(limits).items() if name.startswith(("MAX_", "IDLE_"))}


def info_for(request: Request) -> dict[str, Any]:
    engine, user = engine_of(request), user_of(request)
    places = []
    for place, backend in engine.planner.backends.items():
        sources, aten_problem = backend.sources()
        places.append(
            {
                "place": str(place),
                "description": engine.descriptions[place],
                "kernels": sources,
                "aten_problem": aten_problem,
                "memory_limit": user.accounts[place].limit,
                "unsupported": [name for name in OPS if not backend.supports(name)],
            }
        )
    return {
        "version": __version__,
        "protocol": wire.PROTOCOL_VERSION,
        "user": user.name,
        "admin": user.admin,
        "places": places,
        "gpu_problem": engine.planner.gpu_problem,
        "lease": engine.lease,
        "heartbeat": engine.heartbeat,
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
    backends = engine_of(request).planner.backends
    ops = [
        {
            "name": name,
            "doc": op.doc,
            "min_inputs": op.min_inputs,
            "max_inputs": op.max_inputs,
            "attrs": {key: _schema(param) for key, param in op.params.items()},
            "places": [str(place) for place, backend in backends.items() if backend.supports(name)],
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
    engine = engine_of(request)
    if engine.fatal or engine.draining:
        raise UnavailableError("a device is unusable" if engine.fatal else "the server is shutting down")
    return codec.respond(request.headers, {"status": "ok"})
