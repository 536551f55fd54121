"""The HTTP transport's stand-in for a connection: requests write to, and read from, one end of a socket pair.

The worker serves the other end as it would a stream, so both transports share every rule. No request is held for
longer than `POLL_SECONDS` without progress, so neither a proxy nor the client times out on a long kernel.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from tensorwire_shared import wire
from tensorwire_shared.limits import MIB

POLL_SECONDS = 2


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
    return ends


class Pipe(asyncio.StreamReaderProtocol):
    def __init__(self, sock: socket.socket, number: int, heartbeat: float) -> None:
        self._reader = asyncio.StreamReader(MIB)
        super().__init__(self._reader)
        self.number, self.offset, self.ended = number, 0, False
        self._replied = 0  # the last batch whose reply has begun
        self._following = 0  # bytes of its data that are still to come
        self._reading = asyncio.Lock()
        self._poll = min(POLL_SECONDS, heartbeat / 2)  # a short lease makes clients less patient
        self._opened = asyncio.ensure_future(self._open(sock))

    @property
    def is_delivering(self) -> bool:
        return self._following > 0 and not self.ended

    def close(self) -> None:
        """Replies that nobody will fetch would keep this end from ever seeing the other close."""
        self._opened.add_done_callback(lambda _: self._writer.transport.abort())

    async def _open(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_accepted_socket(lambda: self, sock)
        self._writer = asyncio.StreamWriter(transport, self, self._reader, loop)

    def eof_received(self) -> bool:
        super().eof_received()
        return False  # close this end too

    async def has_room(self) -> bool:
        await self._opened
        try:
            async with asyncio.timeout(self._poll):
                with contextlib.suppress(ConnectionError):  # what the session said last can still be read
                    await self._writer.drain()
        except TimeoutError:
            return False
        return True

    def write(self, data: bytearray) -> None:
        self.offset += len(data)
        if not self._writer.is_closing():
            self._writer.write(data)

    async def replies(self, until: int) -> AsyncIterator[bytes]:
        """Whole frames, up to the end of the reply to batch `until`, or until none comes for a while."""
        async with self._reading:
            try:
                while self._replied < until or self._following:
                    async with asyncio.timeout(self._poll):
                        prefix = await self._reader.readexactly(wire.PREFIX.size)
                    tag, length = wire.PREFIX.unpack(prefix)
                    if self._following and tag == wire.BIN32:
                        while length:
                            data = await self._reader.readexactly(min(length, MIB))
                            yield prefix + data
                            self._following -= len(data)
                            prefix, length = b"", length - len(data)
                        continue
                    header = await self._reader.readexactly(length)
                    fields = wire.unpack(header) if tag == wire.BIN32 else None
                    if isinstance(fields, tuple):
                        self._replied, self._following, *_ = fields
                    yield prefix + header
                    if isinstance(fields, dict):  # the answer to a client that asks where to resume
                        return
            except TimeoutError:
                pass
            except (asyncio.IncompleteReadError, ConnectionError):
                self.ended = True
