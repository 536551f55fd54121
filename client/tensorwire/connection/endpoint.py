"""A server's address and credentials, and plain requests to it."""

import os
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from tensorwire.connection.outage import LinkDown, Throttled, patiently
from tensorwire_shared import wire
from tensorwire_shared.addresses import check_token, parse_address
from tensorwire_shared.errors import InvalidArgumentError, ProtocolError, TensorwireError, from_code

if TYPE_CHECKING:
    import ssl

    import httpx

__all__ = ["OPENING_PATIENCE", "SILENCE_SECONDS", "Endpoint", "Headers", "LinkDown"]

OPENING_PATIENCE = 10.0  # seconds for which to bear a proxy's 429 before there is a session
SILENCE_SECONDS = 5.0  # without a byte, after which a link is in doubt
_RETRY_STATUSES = (409, 502, 503, 504)
_MAX_LOCATION = 200  # characters


class Headers(Protocol):
    """A response's, from either HTTP library."""

    def get(self, name: str, default: str, /) -> Any: ...


def _http_date(text: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz  # on first use, like the HTTP libraries

    try:
        parts = parsedate_tz(text)
        return None if parts is None else float(mktime_tz(parts))
    except (ValueError, OverflowError):
        return None


def _retry_after(headers: Headers) -> float:
    """In seconds, or 0. A date counts from the response's own, since the two clocks may differ."""
    text = headers.get("retry-after", "").strip()
    if text.isascii() and text.replace(".", "", 1).isdigit():
        return float(text)
    due = _http_date(text)
    if due is None:
        return 0.0
    return max(due - (_http_date(headers.get("date", "")) or time.time()), 0.0)


def _check_not_redirect(url: str, status: int, headers: Headers) -> None:
    if 300 <= status < 400 and (location := _location(headers)):
        raise ProtocolError(
            f"{url} redirects to {location} (status {status}), and redirects are not followed; "
            "connect to the server's own address"
        )


def _location(headers: Headers) -> str:
    """Whoever answered wrote it, so it is escaped and short."""
    text = ascii(headers.get("location", ""))[1:-1]
    return text if len(text) <= _MAX_LOCATION else text[:_MAX_LOCATION] + "..."


def _opens_session(path: str) -> bool:
    return path.partition("?")[0] == "/v1/sessions"


class Endpoint:
    def __init__(self, url: str, token: str | None, ca_file: str | os.PathLike[str] | None = None) -> None:
        address = parse_address(url)
        self.secure, self.host, self.port, self.netloc, self.prefix = address
        self.url, self.is_local, self.ca_file = address.url, address.is_local, ca_file
        self.name = self.url  # as the user knows it
        self.is_tunnelled = False
        self.trouble: Callable[[], str] = str  # what a tunnel has to say for a link that is down
        self.token = token = check_token(token)
        self.headers = {"Tensorwire-Protocol": str(wire.PROTOCOL_VERSION), "Content-Type": wire.MSGPACK}
        if token:
            self.headers["Authorization"] = f"Bearer {token}"

    @property
    def needs_proxy(self) -> bool:
        from urllib.request import getproxies, proxy_bypass

        schemes = {"https" if self.secure else "http", "all"}
        if self.is_local or schemes.isdisjoint(getproxies()):
            return False
        return not (proxy_bypass(self.host) or proxy_bypass(self.netloc))

    @cached_property
    def tls(self) -> "ssl.SSLContext":
        import ssl

        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise InvalidArgumentError(f"cannot load the certificates in {self.ca_file}: {error}") from None

    @cached_property
    def http(self) -> "httpx.Client":
        import httpx  # on first use: it would double the time that importing Tensorwire takes

        verify, url = self.tls if self.secure else False, self.url
        # httpx parses a redirect's target even when it will not follow it, and fails on a malformed one.
        hooks = {"response": [lambda response: _check_not_redirect(url, response.status_code, response.headers)]}
        try:
            return httpx.Client(
                headers=self.headers,
                verify=verify,
                trust_env=self.needs_proxy,
                timeout=SILENCE_SECONDS,
                event_hooks=hooks,
            )
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            raise InvalidArgumentError(
                f"cannot use the proxy that the environment names for {self.url}: {error}"
            ) from None

    def request(self, method: str, path: str, body: Any = None, timeout: float = SILENCE_SECONDS) -> Any:
        if _opens_session(path):  # every later request has a session to decide when it is repeated
            return patiently(lambda: self._ask(method, path, body, timeout), lambda: OPENING_PATIENCE, last_try=False)
        return self._ask(method, path, body, timeout)

    def _ask(self, method: str, path: str, body: Any, timeout: float) -> Any:
        import httpx

        try:
            content = None if body is None else wire.pack(body)
            response = self.http.request(method, self.url + path, content=content, timeout=timeout)
        except httpx.InvalidURL as error:
            raise InvalidArgumentError(f"{self.url} is not a usable URL: {error}") from None
        except httpx.HTTPError as error:
            raise LinkDown(str(error) or type(error).__name__) from None
        if not response.is_success:
            raise self.refusal(response.status_code, response.headers, response.content)
        if response.status_code == 204 and not _opens_session(path):  # opening a session always has a reply
            return None
        if "msgpack" not in response.headers.get("content-type", ""):
            raise ProtocolError(f"{self.url} answers, but not as a Tensorwire server does")
        return wire.unpack(response.content)

    def refusal(self, status: int, headers: Headers, body: bytes) -> TensorwireError | LinkDown:
        _check_not_redirect(self.url, status, headers)
        error: TensorwireError
        try:
            detail = wire.unpack(body)["error"]
            error = from_code(detail["code"], f"{self.name}: {detail['message']}")
        except (TensorwireError, TypeError, KeyError):
            if status == 429:
                seconds = _retry_after(headers)
                asked = f", and asks for a pause of {seconds:.0f} s" if seconds else ""
                return Throttled(f"{self.url} answers 429 Too Many Requests{asked}", seconds)
            error = ProtocolError(f"{self.url} answers with the status {status}, and not as a Tensorwire server does")
        return LinkDown(str(error)) if status in _RETRY_STATUSES else error

    def explained(self, error: LinkDown) -> LinkDown:
        return LinkDown(trouble) if (trouble := self.trouble()) else error

    def close(self) -> None:
        if "http" in self.__dict__:
            self.http.close()
