"""A server's URL and token, as people type them."""

import ipaddress
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from tensorwire_shared.errors import InvalidArgumentError

DEFAULT_PORT = 7470


class Address(NamedTuple):
    secure: bool
    host: str
    port: int
    netloc: str
    prefix: str

    @property
    def url(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.netloc}{self.prefix}"

    @property
    def is_local(self) -> bool:
        """Whether it is this machine, which no proxy should be asked for."""
        return is_loopback(self.host) or self.host in ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def parse_address(url: object) -> Address:
    """Without a scheme, it is HTTP and the port defaults to Tensorwire's."""
    text = str(url).strip()
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        scheme, host, port = parts.scheme or "http", parts.hostname, parts.port
        name, colon, rest = parts.netloc.rstrip(":").partition(":")
        netloc = name.encode("idna").decode() + colon + rest  # a Host header is ASCII
        usable = text.isprintable() and " " not in text and "@" not in netloc and not parts.query and port != 0
    except ValueError:
        usable = False
    if not usable or not host or scheme not in ("http", "https"):
        # The text is not repeated, since what is wrong with it may be a token.
        raise InvalidArgumentError("the URL must look like http://host:7470, with the token given apart from it")
    netloc = netloc if port or parts.scheme else f"{netloc}:{DEFAULT_PORT}"
    port = port or (443 if scheme == "https" else 80 if parts.scheme else DEFAULT_PORT)
    return Address(scheme == "https", host, port, netloc, quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;="))


def check_token(token: str | None) -> str:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError("the token must be printable ASCII")
    return token
