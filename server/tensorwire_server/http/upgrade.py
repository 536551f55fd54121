"""Everything that leans on uvicorn's internals: handing a socket over after a 101, and limits on connections."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tensorwire_server.http import outlets
from tensorwire_server.http.codec import error_response
from tensorwire_shared.errors import LimitError, TensorwireError, UnavailableError
from tensorwire_shared.limits import KIB, MAX_CONNECTIONS
from tensorwire_shared.wire import UPGRADE_TOKEN

EXTENSION = "tensorwire.upgrade"
MAX_HEAD_BYTES = 64 * KIB
_SWITCHING = f"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {UPGRADE_TOKEN}\r\n\r\n".encode()

Handler = Callable[[socket.socket], None]


class UpgradeResponse(Response):
    """Answers 101, and gives `handler` a socket that carries the rest of the connection."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(status_code=101)
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await scope["extensions"][EXTENSION](self._handler)


class UpgradingProtocol(HttpToolsProtocol):
    _head_bytes: int | None = 0  # of the request so far; None once its body has begun
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._outlet = outlets.Outlet(transport)
        if len(self.connections) > MAX_CONNECTIONS:
            self._refuse(UnavailableError(f"the server already has {MAX_CONNECTIONS} HTTP connections"))
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._outlet.close()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        in_head = self._head_bytes is not None
        super().data_received(data)
        if self._head_timer is None and self.cycle is not None and self.cycle.response_complete:
            # The rest of a request that was answered early, which has cancelled uvicorn's own timer.
            self._head_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)
        if in_head and self._head_bytes is not None and self._head_timer is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(LimitError("a request's line and headers may take 64 KiB"))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["extensions"] = {EXTENSION: self._hand_over, outlets.EXTENSION: self._outlet}  # type: ignore[dict-item]
        self._outlet.session = None
        self._expect_head()

    def on_headers_complete(self) -> None:
        self._stop_timer()
        self._head_bytes = None
        super().on_headers_complete()

    def _unsupported_upgrade_warning(self) -> None:
        """The route decides."""

    def _expect_head(self) -> None:
        # uvicorn times out only a connection that has been answered once.
        self._stop_timer()
        self._head_bytes = 0
        self._head_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

    def _refuse(self, error: TensorwireError) -> None:
        body = bytes(error_response(error).body)
        head = f"HTTP/1.1 {error.status} Refused\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n"
        self.transport.write(f"{head}connection: close\r\n\r\n".encode() + body)
        self.transport.close()

    async def _hand_over(self, handler: Handler) -> None:
        transport = self.transport
        self.cycle.response_started = self.cycle.response_complete = True
        if transport.is_closing():
            return
        transport.pause_reading()
        if transport.get_extra_info("sslcontext") is None:
            sock = transport.get_extra_info("socket").dup()
            self._outlet.forget()  # the worker watches it from here on
            transport.write(_SWITCHING)
            transport.abort()  # closes uvicorn's descriptor; ours keeps the connection open
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:  # the TLS state cannot leave the event loop, so the loop relays to a socket pair
            sock, near = socket.socketpair()
            inner, _ = await self.loop.connect_accepted_socket(lambda: _Relay(transport), near)
            self.connections.discard(self)
            if transport.is_closing():
                inner.close()
            transport.set_protocol(_Relay(inner, self._outlet))
            transport.write(_SWITCHING)
            transport.resume_reading()
        handler(sock)


class _Relay(asyncio.Protocol):
    """Passes what arrives on to another transport, at the pace that the slower side sets."""

    def __init__(self, other: Any, outlet: outlets.Outlet | None = None) -> None:
        self._other, self._outlet = other, outlet

    def data_received(self, data: bytes) -> None:
        self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._outlet is not None:
            self._outlet.close()
        self._other.close()
