"""Messages between the front process and a worker, each of which may carry a socket or a file.

Both ends are the server's own processes, so a message is pickled. A client's bytes are never unpickled.
"""

import contextlib
import os
import pickle
import socket
import struct
from typing import Any

LENGTH = struct.Struct(">I")


def packed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def read_exactly(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := sock.recv(count - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data


def send(sock: socket.socket, message: Any, descriptor: int | None = None) -> None:
    """For one thread at a time. It closes `descriptor`, and does nothing more once the other end has gone."""
    data = packed(message)
    with contextlib.suppress(ConnectionError), contextlib.ExitStack() as cleanup:
        if descriptor is not None:
            cleanup.callback(os.close, descriptor)
            data = data[socket.send_fds(sock, [data[:1]], [descriptor]) :]
        sock.sendall(data)


def receive(sock: socket.socket) -> tuple[Any, int | None]:
    """Raises EOFError once the other end has gone."""
    try:
        first, descriptors, _, _ = socket.recv_fds(sock, 1, 1)
        (length,) = LENGTH.unpack(first + read_exactly(sock, LENGTH.size - 1))
        return pickle.loads(read_exactly(sock, length)), descriptors[0] if descriptors else None
    except ConnectionError:
        raise EOFError from None
