"""A TCP relay on loopback that stands for a bad network: it cuts at a chosen byte, stalls, delays and throttles."""

import contextlib
import queue
import random
import socket
import struct
import threading
import time
from collections import deque

UP, DOWN = "up", "down"  # towards the server, and towards the client
_READ_BYTES = 1 << 20
_CATCH_UP_SECONDS = 0.05  # a thread that wakes this late does not cost the line any of its rate
_IN_FLIGHT_READS = 4096  # on a link with a delay; far more than its bandwidth-delay product


def _spawn(target, *arguments):
    threading.Thread(target=target, args=arguments, name="relay", daemon=True).start()


class _Link:
    def __init__(self, client, server, stalled):
        self.client, self.server = client, server
        self.flowing = threading.Event()
        if not stalled:
            self.flowing.set()
        self.directions_open = 2

    def sever(self):
        for sock in self.client, self.server:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self.flowing.set()


class Relay:
    """Forwards its own port to `port`. Use it as a context manager, and connect to `url`.

    `delay` is the seconds that each byte takes each way, which does not limit throughput. `rate` is the bytes a
    second that each connection carries each way; the relay buffers the rest, as a tunnel does. `window` bounds the
    bytes that the system takes from the server while the relay is not reading, which is otherwise up to many MiB.
    """

    def __init__(self, port, delay=0.0, rate=None, window=None):
        self._window = window
        self.target, self._rate = port, rate  # `target` may be changed, for new connections
        self.delay = delay  # if it is not 0, it may be changed at any time
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.connections = self.cuts = 0
        self.carried = {UP: 0, DOWN: 0}
        self._lock = threading.Lock()
        self._links = set()
        self._gaps, self._counted = deque(), (UP, DOWN)
        self._stall_in = None
        self._stalling = self._refusing = False
        _spawn(self._accept)

    def cut_after(self, *gaps, direction=None):
        """Pass exactly `gaps[0]` bytes, cut the connection that carries the next one, and so on for each gap."""
        with self._lock:
            self._gaps, self._counted = deque(gaps), (direction,) if direction else (UP, DOWN)

    def cut_randomly(self, seed, count, longest, direction=None):
        """Plan `count` cuts, each up to `longest` bytes after the one before."""
        generator = random.Random(seed)
        self.cut_after(*(generator.randint(0, longest) for _ in range(count)), direction=direction)

    def cut(self):
        """Cut every open connection now."""
        with self._lock:
            for link in self._links:
                link.sever()

    def stall(self, new_too=False):
        """Open connections go silent: what they are given, their end included, is held until `resume`."""
        with self._lock:
            self._stalling = new_too
            for link in self._links:
                link.flowing.clear()

    def stall_after(self, nbytes):
        """Stall the open connections once about this many more bytes have passed."""
        self._stall_in = nbytes

    @property
    def stalled(self):
        with self._lock:
            return any(not link.flowing.is_set() for link in self._links)

    def refuse(self):
        """The tunnel dies: every connection is cut, and so is each new one until `resume`."""
        self._refusing = True
        self.cut()

    def resume(self):
        with self._lock:
            self._stalling = self._refusing = False
            for link in self._links:
                link.flowing.set()

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.refuse()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.close()

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            try:
                server = socket.create_connection(("127.0.0.1", self.target))
            except OSError:
                client.close()
                continue
            if self._window:
                server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self._window)
            for sock in client, server:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                link = _Link(client, server, self._stalling)
                self._links.add(link)
                self.connections += 1
                if self._refusing:
                    link.sever()
            _spawn(self._forward, link, client, server, UP)
            _spawn(self._forward, link, server, client, DOWN)

    def _forward(self, link, source, target, direction):
        chunks = _chunks(source)
        if self.delay or self._rate:
            chunks = self._late(chunks)
        try:
            for data in chunks:
                link.flowing.wait()
                allowed = self._allowance(len(data), direction)
                target.sendall(memoryview(data)[:allowed])
                if allowed < len(data):
                    raise ConnectionAbortedError
            link.flowing.wait()
            target.shutdown(socket.SHUT_WR)
        except OSError:
            link.sever()
            for _ in chunks:
                pass
            for sock in source, target:  # closing then resets, which wakes a peer that is blocked in send
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with self._lock:
            link.directions_open -= 1
            if not link.directions_open:
                self._links.discard(link)
                source.close()
                target.close()

    def _late(self, chunks):
        """Reading goes on in another thread while earlier chunks are on their way."""
        flying = queue.Queue(_IN_FLIGHT_READS)

        def read():
            for data in chunks:
                flying.put((time.monotonic() + self.delay, data))
            flying.put((0, b""))

        _spawn(read)
        free = 0.0  # when the line will have carried what it has been given
        while True:
            due, data = flying.get()
            if not data:
                return
            step = max(1, int(self._rate / 200)) if self._rate else len(data)
            for start in range(0, len(data), step):
                part = data[start : start + step]
                free = max(free, due, time.monotonic() - _CATCH_UP_SECONDS)
                free += len(part) / self._rate if self._rate else 0
                if (wait := free - time.monotonic()) > 0:
                    time.sleep(wait)
                yield part

    def _allowance(self, nbytes, direction):
        with self._lock:
            if self._gaps and direction in self._counted:
                if self._gaps[0] < nbytes:
                    nbytes = self._gaps.popleft()
                    self.cuts += 1
                else:
                    self._gaps[0] -= nbytes
            self.carried[direction] += nbytes
            if self._stall_in is not None:
                self._stall_in -= nbytes
                if self._stall_in <= 0:
                    self._stall_in = None
                    for link in self._links:
                        link.flowing.clear()
            return nbytes


def _chunks(sock):
    with contextlib.suppress(OSError):
        while data := sock.recv(_READ_BYTES):
            yield data
