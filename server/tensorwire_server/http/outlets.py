"""Connections to clients, followed until their last bytes have left, so that a shutdown can wait for slow links."""

import asyncio
import contextlib
import socket
import time

from tensorwire_server.service.records import Session
from tensorwire_server.sockets import has_unsent
from tensorwire_shared.limits import IDLE_CONNECTION_SECONDS, MAX_CONNECTIONS

EXTENSION = "tensorwire.outlet"
_LOOK_SECONDS = 0.5
_outlets: set["Outlet"] = set()


def is_delivering() -> bool:
    """Whether a reply that has been written in full is still waiting for its link."""
    return any(outlet.is_delivering for outlet in _outlets)


class Outlet:
    def __init__(self, transport: asyncio.Transport) -> None:
        self.session: Session | None = None  # that its latest request named
        self._transport, self._socket = transport, transport.get_extra_info("socket")
        _outlets.add(self)

    @property
    def is_delivering(self) -> bool:
        if self.session is not None and self.session.closed.done():  # as when a laptop slept through its lease
            return False
        transport = self._transport
        return has_unsent(self._socket) or (not transport.is_closing() and transport.get_write_buffer_size() > 0)

    def forget(self) -> None:
        _outlets.discard(self)

    def close(self) -> None:
        """Call before the transport closes its socket. If the system has more to send, a copy keeps that in sight."""
        is_wanted = self in _outlets and self.is_delivering and len(_outlets) <= MAX_CONNECTIONS
        self.forget()
        if is_wanted:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                self._socket = self._socket.dup()
                _outlets.add(self)
                self._linger(time.monotonic() + IDLE_CONNECTION_SECONDS)

    def _linger(self, deadline: float) -> None:
        if self.is_delivering and time.monotonic() < deadline:
            asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._linger, deadline)
        else:
            self.forget()
            self._socket.close()
