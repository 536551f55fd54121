"""What the system still holds of a connection's output."""

import fcntl
import socket
import struct
import sys

_SIOCOUTQNSD = 0x894B  # from linux/sockios.h. SIOCOUTQ would also count a small reply whose acknowledgement is delayed


def has_unsent(sock: socket.socket) -> bool:
    """Such bytes outlive the process, but not its container or its machine. Only Linux's TCP sockets can tell."""
    if sys.platform != "linux":
        return False
    try:
        sock.getpeername()  # one that was reset goes on counting the bytes that it dropped
        return bool(struct.unpack("i", fcntl.ioctl(sock, _SIOCOUTQNSD, bytes(4)))[0])
    except (OSError, ValueError):  # it is of another kind, or has ended
        return False
