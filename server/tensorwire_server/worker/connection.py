"""The socket that carries a session's batches."""

import contextlib
import socket
import time

from tensorwire_server.sockets import has_unsent
from tensorwire_shared.polling import polling
from tensorwire_shared.wire import FrameReader


class Disconnected(BaseException):
    """The connection ended or was fenced off. Not an Exception, so that no op is blamed for it."""


class Connection:
    """One socket's worth of batches. A session serves only its connection with the highest number."""

    def __init__(self, number: int, sock: socket.socket) -> None:
        self.number, self._socket = number, sock
        self.waiting = False  # on the network, rather than at work
        self.transferring = False  # between a batch's header and the end of its reply
        self.heard = 0.0  # when bytes last arrived; 0 once they have been answered
        self.open = True
        self.is_deaf = False  # nothing more can be sent, though batches that have arrived can still be read
        self.reader = FrameReader(self.receive)
        # Otherwise it is one of a pair, fed by the front process, which needs the core that polling would take.
        is_direct = sock.family in (socket.AF_INET, socket.AF_INET6)
        self._receive = polling(sock.fileno(), sock.recv_into) if is_direct else sock.recv_into

    @property
    def is_delivering(self) -> bool:
        return has_unsent(self._socket)

    def receive(self, target: memoryview) -> int:
        self.waiting = True
        try:
            count = self._receive(target)
        except OSError:
            count = 0
        self.waiting = False
        if not count:
            raise Disconnected
        self.heard = time.monotonic()
        return count

    def send(self, data: bytes | memoryview) -> None:
        self.waiting = True
        try:
            self._socket.sendall(data)
        except OSError:
            self.is_deaf = True
        self.waiting = False

    def fence(self) -> None:
        self.open = False
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.open = False
        self._socket.close()
        del self.reader  # which refers back to this, and has a buffer
