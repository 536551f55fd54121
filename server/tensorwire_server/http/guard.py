"""The one gate in front of every route: origin, host and token. A route is private unless it is listed here."""

import contextlib
import hmac
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorwire_server.http.codec import error_response
from tensorwire_server.service.records import User
from tensorwire_server.service.service import Service
from tensorwire_shared.addresses import is_loopback
from tensorwire_shared.errors import AuthenticationError, ForbiddenError, ProtocolError, TensorwireError, brief
from tensorwire_shared.wire import PROTOCOL_VERSION

PUBLIC_PATHS = frozenset(("/", "/healthz", "/readyz", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready"))
PUBLIC_PREFIX = "/static/"
DEFAULT_USER = "default"

Authenticator = Callable[[str], User | None]  # from a token


def default_user(service: Service) -> User:
    user = service.user(DEFAULT_USER)
    user.admin = True
    return user


def single_token(service: Service, token: str) -> Authenticator:
    user = default_user(service)
    return lambda given: user if hmac.compare_digest(given.encode(), token.encode()) else None


def _address(text: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(text)
        return parts.hostname or "", None if parts.port in (80, 443) else parts.port
    except ValueError:
        return "", None


class Guard:
    def __init__(self, app: ASGIApp, service: Service, authenticate: Authenticator | None, origins: list[str]) -> None:
        self._app, self._authenticate, self._origins = app, authenticate, origins
        self._for_web_apps = CORSMiddleware(
            self._guarded,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", "Inference-Header-Content-Length"],
        )
        self._anyone = None if authenticate else default_user(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif self._origins and Headers(scope=scope).get("origin") in self._origins:
            await self._for_web_apps(scope, receive, send)
        else:
            await self._guarded(scope, receive, send)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_browser(headers)
            if scope["path"] not in PUBLIC_PATHS and not scope["path"].startswith(PUBLIC_PREFIX):
                scope["state"]["user"] = self._user(headers)
                _check_version(headers)
        except TensorwireError as error:
            await error_response(error, scope)(scope, receive, send)
            return
        with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as scope["state"]["cleanup"]:
            await self._app(scope, receive, send)

    def _check_browser(self, headers: Headers) -> None:
        """Any web page can send requests to loopback, and DNS rebinding lets it read the answers."""
        host = _address("//" + headers.get("host", "localhost"))
        if self._anyone is not None and not is_loopback(host[0]):
            raise ForbiddenError(f"a server without a token answers only to localhost, not {brief(headers['host'])}")
        origin = headers.get("origin")
        if origin is not None and origin not in self._origins and (not host[0] or _address(origin) != host):
            raise ForbiddenError(
                f"requests from the origin {brief(origin)} are refused, since the host is "
                f"{brief(headers.get('host'))}. To let a web app call, start the server with --allow-origin and its "
                "URL; a proxy must pass the Host header on, with its port"
            )

    def _user(self, headers: Headers) -> User:
        if self._authenticate is None:
            assert self._anyone is not None
            return self._anyone
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            raise AuthenticationError(
                "this server needs a token: set TENSORWIRE_TOKEN, send Authorization: Bearer, "
                "or press Authorize in /docs"
            )
        user = self._authenticate(token.strip())
        if user is None:
            raise AuthenticationError("the token is wrong, or has been revoked; in /docs, press Authorize to change it")
        return user


def _check_version(headers: Headers) -> None:
    check_protocol(headers.get("tensorwire-protocol", PROTOCOL_VERSION))


def check_protocol(version: object) -> None:
    if str(version) != str(PROTOCOL_VERSION):
        raise ProtocolError(
            f"the client speaks protocol version {brief(version)} and the server version {PROTOCOL_VERSION}; "
            "upgrade the older one"
        )
