"""The application: routers, error replies and the OpenAPI document."""

from collections import Counter
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from tensorwire_server.http import about, codec, files, inference, metrics, pages, programs, sessions, status, tensors
from tensorwire_server.http.guard import PUBLIC_PATHS, Authenticator, Guard
from tensorwire_server.service.service import Service
from tensorwire_server.worker.rest import bodies, models
from tensorwire_server.worker.rest.inference import InferRequest
from tensorwire_shared import __version__
from tensorwire_shared.errors import InvalidArgumentError, NotFoundError, TensorwireError, brief
from tensorwire_shared.wire import MSGPACK

_DESCRIPTION = "Tensors live, and kernels run, on this server. Bodies are JSON or msgpack, by Content-Type and Accept."


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        kind = NotFoundError if error.status_code == 404 else InvalidArgumentError
        message = f"{error.detail}: {request.method} {brief(request.scope['path'])}; see /docs"
        response = codec.error_response(kind(message), request.scope, error.status_code)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        error = bodies.invalid(error.errors())
    assert isinstance(error, TensorwireError)
    return codec.error_response(error, request.scope)


def create_app(service: Service, authenticate: Authenticator | None, origins: list[str]) -> FastAPI:
    app = FastAPI(
        title="Tensorwire",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,  # a redirect would lose a proxy's path prefix, and curl shows it as no answer at all
        responses={"4XX": {"model": models.Error, "description": "The request is at fault."}},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    for module in tensors, programs, inference, files, sessions, status, metrics, about, pages:
        app.include_router(module.router)
    for kind in TensorwireError, HTTPException, RequestValidationError:
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(Guard, service=service, authenticate=authenticate, origins=origins)
    app.state.http_errors = Counter()
    app.add_middleware(metrics.CountErrors, counts=app.state.http_errors)
    app.openapi = lambda: _openapi(app, authenticate is not None)  # type: ignore[method-assign]
    return app


def _openapi(app: FastAPI, needs_token: bool) -> dict[str, Any]:
    """FastAPI's document, plus what it cannot see: the bodies that routes decode themselves, msgpack, and the token."""
    if app.openapi_schema is None:
        document = get_openapi(title=app.title, version=app.version, description=_DESCRIPTION, routes=app.routes)
        document["servers"] = [{"url": "."}]  # relative, so that a proxy's path prefix is kept
        decoded: list[Any] = [*models.REQUEST_MODELS, InferRequest]
        _, requests = models_json_schema(
            [(model, "validation") for model in decoded],
            ref_template="#/components/schemas/{model}",
        )
        document["components"]["schemas"].update(requests["$defs"])
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                if needs_token and path not in PUBLIC_PATHS:
                    operation["security"] = [{"token": []}]
                for response in operation["responses"].values():
                    if bodies.JSON in response.get("content", {}) and not path.startswith("/v2"):
                        response["content"][MSGPACK] = response["content"][bodies.JSON]
        app.openapi_schema = document
    return app.openapi_schema
