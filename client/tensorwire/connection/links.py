"""The two transports. Each is one numbered connection that moves bytes, and raises LinkDown when it cannot."""

import _thread
import contextlib
import copy
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from tensorwire.connection.endpoint import Endpoint, Headers
from tensorwire.connection.outage import LinkDown, patiently
from tensorwire_shared.errors import LimitError, ProtocolError
from tensorwire_shared.limits import KIB, MIB
from tensorwire_shared.polling import polling
from tensorwire_shared.wire import UPGRADE_TOKEN

_SMALLEST_BODY = 32 * KIB
_RESTART_SECONDS = 0.5  # no server is back sooner


def separate(endpoint: Endpoint) -> Endpoint:
    """The same endpoint with a connection pool of its own.

    A pool's lock is not safe against Ctrl-C, finalizers or forks, and its connections may have gone silent.
    """
    own = copy.copy(endpoint)
    vars(own).pop("http", None)
    return own


def in_background(work: Callable[[], None]) -> _thread.LockType:
    """A lock that is held until `work` is done. `Thread.start` would wait for the thread, and so for its finalizers."""
    running = _thread.allocate_lock()
    running.acquire()

    def run() -> None:
        try:
            work()
        finally:
            running.release()

    with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter exits
        _thread.start_new_thread(run, ())
    return running


def _refusal(endpoint: Endpoint, status: int, headers: Headers, body: bytes) -> Exception:
    """A tunnel whose far end is down answers with a page of its own."""
    error = endpoint.refusal(status, headers, body)
    passing = isinstance(error, ProtocolError) and (status in (404, 408) or status >= 500)
    return LinkDown(str(error)) if passing else error


class Link(Protocol):
    until: int  # the batch whose reply is being waited for
    reached: float | None  # when the server first answered on it

    def send(self, data: bytes | memoryview) -> None: ...
    def flush(self) -> None: ...
    def receive(self, target: memoryview) -> int: ...
    def close(self) -> None: ...

    def has_news(self) -> bool:
        """Whether bytes have arrived, or the link's end."""

    def is_watched(self) -> bool:
        """Whether a server that had gone would have been noticed."""


class StreamLink:
    """A socket, after an HTTP upgrade. `is_busy` asks the server by another way whether silence is its own."""

    def __init__(self, endpoint: Endpoint, path: str, query: str, silence: float, is_busy: Callable[[], bool]) -> None:
        import http.client

        self.until, self._is_busy = 0, is_busy
        headers = {**endpoint.headers, "Host": endpoint.netloc, "Connection": "Upgrade", "Upgrade": UPGRADE_TOKEN}
        lines = [f"GET {endpoint.prefix}{path}/stream?{query} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
        sock = None
        try:
            sock = socket.create_connection((endpoint.host, endpoint.port), silence)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if endpoint.secure:
                sock = endpoint.tls.wrap_socket(sock, server_hostname=endpoint.host)
            sock.sendall("\r\n".join([*lines, "", ""]).encode())
            with http.client.HTTPResponse(sock) as response:  # nothing follows a 101 until a batch is sent
                response.begin()
                if response.status != 101:
                    raise _refusal(endpoint, response.status, response.headers, response.read())
            self.reached: float | None = time.monotonic()
            # TLS may hold bytes that the socket no longer shows.
            self._receive = sock.recv_into if endpoint.secure else polling(sock.fileno(), sock.recv_into)
            self._socket, sock = sock, None
        except (OSError, http.client.HTTPException) as error:
            if hasattr(error, "code"):  # ours, and also a PermissionError
                raise
            raise LinkDown(str(error) or type(error).__name__) from None
        finally:
            if sock is not None:
                sock.close()

    def send(self, data: bytes | memoryview) -> None:
        while True:
            try:
                sent = self._socket.send(data)
            except OSError as error:
                self._bear(error)
                continue
            if sent == len(data):
                return
            data = memoryview(data)[sent:]

    def flush(self) -> None:
        pass

    def receive(self, target: memoryview) -> int:
        while True:
            try:
                count = self._receive(target)
            except OSError as error:
                self._bear(error)
                continue
            if not count:
                raise LinkDown("the connection was closed")
            return count

    def _bear(self, error: OSError) -> None:
        if not isinstance(error, TimeoutError) or error.errno is not None:
            raise LinkDown(str(error)) from None
        if not self._is_busy():
            raise LinkDown("the connection went silent") from None

    def has_news(self) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            return bool(selector.select(0))

    def is_watched(self) -> bool:
        return True

    def close(self) -> None:
        self._socket.close()


class HttpLink:
    """POSTs of at most 1 MiB, which is what nginx allows by default. Replies come back in their responses.

    A tunnel buffers a body and is silent until it has passed it on, so bodies grow only while they are answered soon.
    """

    def __init__(
        self, endpoint: Endpoint, path: str, query: str, silence: float, patience: Callable[[], float]
    ) -> None:
        self.until = 0
        self.reached: float | None = None
        self._endpoint, self._url = separate(endpoint), f"{endpoint.url}{path}/batches?{query}"
        self._silence, self._body_bytes = silence, _SMALLEST_BODY
        self._patience = patience
        self._asked = 0.0  # when the last request began that no proxy throttled
        self._heard = float("-inf")  # when one was last accepted
        self._unsent = bytearray()
        self._offset = 0
        self._response: Any = None
        self._chunks: Iterator[bytes] = iter(())
        self._chunk = memoryview(b"")

    def send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while len(rest) > (room := self._body_bytes - len(self._unsent)):
            self._unsent += rest[:room]
            rest = rest[room:]
            self.flush()
            quick = time.monotonic() - self._asked < self._silence / 5
            self._body_bytes = min(2 * self._body_bytes, MIB) if quick else max(self._body_bytes // 2, _SMALLEST_BODY)
        self._unsent += rest

    def greet(self) -> None:
        """An empty request, which tells a link that keeps breaking from a server that is out of reach."""
        self._post(0)

    def flush(self) -> None:
        if self._unsent:
            self._post(0)

    def receive(self, target: memoryview) -> int:
        while not self._chunk:
            self._chunk = memoryview(self._next_chunk())
            if not self._chunk:
                self._post(self.until)
        count = min(len(target), len(self._chunk))
        target[:count] = self._chunk[:count]
        self._chunk = self._chunk[count:]
        return count

    def _next_chunk(self) -> bytes:
        import httpx

        try:
            return next(self._chunks, b"")
        except httpx.HTTPError as error:
            raise LinkDown(str(error) or type(error).__name__) from None

    def _post(self, until: int) -> None:
        while rest := self._next_chunk():  # reading a response to its end frees its connection
            self._chunk = memoryview(bytes(self._chunk) + rest)
        url, body = f"{self._url}&offset={self._offset}&until={until}", bytes(self._unsent)
        # A throttled request is repeated on this link. A new one would start its batch again, and might never end it.
        self._chunks = patiently(lambda: self._deliver(url, body), self._patience)
        self._offset += len(body)
        self._unsent.clear()

    def _deliver(self, url: str, body: bytes) -> Iterator[bytes]:
        """A busy server holds a request for a while before its own 429, so that one needs no pause."""
        import httpx

        client, self._asked = self._endpoint.http, time.monotonic()
        try:
            while True:
                request = client.build_request("POST", url, content=body, timeout=self._silence)
                response = self._response = client.send(request, stream=True)
                if not response.is_success:
                    refusal = _refusal(self._endpoint, response.status_code, response.headers, response.read())
                    if response.status_code != 429 or not isinstance(refusal, LimitError):
                        raise refusal
                self.reached = self.reached or time.monotonic()
                if response.is_success:
                    self._heard = time.monotonic()
                    return response.iter_bytes()
        except httpx.HTTPError as error:
            raise LinkDown(str(error) or type(error).__name__) from None

    def has_news(self) -> bool:
        return False

    def is_watched(self) -> bool:
        return time.monotonic() - self._heard < _RESTART_SECONDS

    def close(self) -> None:
        # Ctrl-C may have left the pool's lock held, and closing takes it, so nobody who matters may wait for that.
        in_background(self._close)

    def _close(self) -> None:
        if self._response is not None:
            self._response.close()
        self._endpoint.close()
