"""The limit: a blocking TCP socket between two Python processes. Run as a script, this is the far end."""

import contextlib
import socket
from collections.abc import Iterator
from typing import Any

import numpy as np

from measuring import MIB, child

BULK = 256 * MIB
_MESSAGE = b"e" * 64


def _receive(sock: socket.socket) -> Any:
    """Into a new array, as an upload or a download has to be."""
    array = np.empty(BULK, np.uint8)
    rest = array.data
    while len(rest):
        rest = rest[sock.recv_into(rest) :]
    return array


class Bare:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    def echo(self, count: int) -> None:
        send, receive = self._socket.sendall, self._socket.recv
        for _ in range(count):
            send(_MESSAGE)
            reply = receive(4096)
        assert reply == _MESSAGE

    def up(self, array: Any) -> None:
        self._socket.sendall(b"u")
        self._socket.sendall(array.data)
        self._socket.recv(1)

    def down(self) -> Any:
        self._socket.sendall(b"d")
        return _receive(self._socket)


@contextlib.contextmanager
def bare_socket() -> Iterator[Bare]:
    with child("bare.py") as port, socket.create_connection(("127.0.0.1", int(port))) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Bare(sock)


def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    sock, held = listener.accept()[0], np.empty(0)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while message := sock.recv(1):
        if message == b"u":
            arrived = _receive(sock)
            sock.sendall(b"k")
            held = arrived
        elif message == b"d":
            sock.sendall(held.data)
        else:  # from here on, echoes only
            message += sock.recv(4096)
            while message:
                sock.sendall(message)
                message = sock.recv(4096)


if __name__ == "__main__":
    main()
