"""Opening sessions, and which one is the current one."""

import atexit
import contextlib
import os
import threading
from contextvars import ContextVar

from tensorwire.connection.endpoint import Endpoint
from tensorwire.connection.private import PrivateServer
from tensorwire.core.session import Session, opened
from tensorwire_shared.errors import InvalidArgumentError, brief

_connecting = threading.RLock()
home: ContextVar[Session | None] = ContextVar("home", default=None)  # overrides the current session


def connect(
    url: str | None = None,
    token: str | None = None,
    transport: str = "auto",
    *,
    ca_file: str | os.PathLike[str] | None = None,
) -> Session:
    """Open a session and make it the current one, where new tensors are made.

    The defaults are TENSORWIRE_URL, TENSORWIRE_TOKEN and TENSORWIRE_CA_FILE. With no URL, a private server is
    started. `transport` is "stream", "http", or "auto": the stream, unless a proxy is in its way.
    """
    if transport not in ("auto", "stream", "http"):
        raise InvalidArgumentError(f'the transport must be "auto", "stream" or "http", not {brief(transport)}')
    url = url or os.environ.get("TENSORWIRE_URL", "").strip()
    server = None if url else PrivateServer()
    try:
        token = server.token if server else token or os.environ.get("TENSORWIRE_TOKEN")
        endpoint = Endpoint(
            server.url if server else url, token, ca_file or os.environ.get("TENSORWIRE_CA_FILE") or None
        )
        try:
            session = Session(endpoint, transport, server)
        except Exception:
            endpoint.close()
            raise
    except BaseException:
        if server is not None:
            server.stop()
        raise
    opened.append(session)
    return session


def current_session() -> Session:
    """The session where new tensors are made. One is opened if there is none, or if it was lost."""
    session = home.get() or (opened[-1] if opened else None)
    if session is not None and (session.channel.dead is None or home.get()):
        return session
    with _connecting:
        if not opened:
            return connect()
        last = opened[-1]
        if not last.closed:
            return last
        old = last.endpoint
        session = connect(None if last.server else old.url, old.token, last.wanted_transport, ca_file=old.ca_file)
        last.end()
        with contextlib.suppress(ValueError):
            opened.remove(last)
        return session


def synchronize() -> None:
    """Wait until everything issued in the current session has run."""
    (home.get() or (opened[-1] if opened else current_session())).synchronize()


@atexit.register
def _close_all() -> None:
    for session in opened[:]:
        session.end()


def _after_fork() -> None:
    global _connecting
    _connecting = threading.RLock()
    for session in opened:
        session.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
