"""Opening sessions, and which one is the current one."""

import atexit
import contextlib
import datetime
import math
import numbers
import os
import threading
from contextvars import ContextVar

from tensorwire.connection.route import route_to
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
    lease: float | datetime.timedelta | None = None,
) -> Session:
    """Open a session and make it the current one, where new tensors are made.

    The defaults are TENSORWIRE_URL, TENSORWIRE_TOKEN, TENSORWIRE_CA_FILE and TENSORWIRE_SESSION_LEASE. With no URL, a
    private server is started, and "ssh://host" reaches the one on that machine's loopback. `transport` is "stream",
    "http", or "auto": the stream, unless a proxy is in its way. `lease` is how many seconds the session outlasts a
    client that has gone silent.
    """
    if transport not in ("auto", "stream", "http"):
        raise InvalidArgumentError(f'the transport must be "auto", "stream" or "http", not {brief(transport)}')
    seconds = _lease_seconds(lease)
    route = route_to(url, token, ca_file)
    try:
        session = Session(route, transport, None if route.server else seconds)
    except BaseException as error:
        if isinstance(error, Exception):  # Ctrl-C may have left its pool's lock held
            route.endpoint.close()
        route.stop()
        raise
    opened.append(session)
    return session


def _lease_seconds(lease: object) -> float | None:
    if lease is None:
        if not (lease := os.environ.get("TENSORWIRE_SESSION_LEASE", "").strip()):
            return None
        with contextlib.suppress(ValueError):
            lease = float(lease)
    if isinstance(lease, datetime.timedelta):
        lease = lease.total_seconds()
    if not isinstance(lease, numbers.Real) or isinstance(lease, bool) or not 1 <= float(lease) < math.inf:
        raise InvalidArgumentError(f"a lease is a number of seconds, at least 1, such as 8 * 3600; not {brief(lease)}")
    return float(lease)


def current_session() -> Session:
    """The session where new tensors are made. One is opened if there is none, or if it was lost."""
    if (session := home.get()) is not None:
        return session
    if opened:
        session = opened[-1]
        if not session.threshold or session.has_rested or session.channel.is_down:  # the server may have restarted
            session.has_rested = False
            session.channel.prove()
        if session.channel.dead is None:
            return session
    with _connecting:
        if not opened:
            return connect()
        last = opened[-1]
        if not last.closed:
            return last
        old = last.endpoint
        url = None if last.server else old.name
        session = connect(url, old.token, last.wanted_transport, ca_file=old.ca_file, lease=last.wanted_lease)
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
