"""The two transports. Each is one numbered connection that moves bytes, and raises LinkDown when it cannot."""

import socket
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from tensorwire.connection.endpoint import SILENCE_SECONDS, Endpoint, LinkDown
from tensorwire_shared.limits import MIB
from tensorwire_shared.wire import UPGRADE_TOKEN


class Link(Protocol):
    until: int  # the batch whose reply is being waited for

    def send(self, data: bytes | memoryview) -> None: ...
    def flush(self) -> None: ...
    def receive(self, target: memoryview) -> int: ...
    def close(self) -> None: ...


class StreamLink:
    """A socket, after an HTTP upgrade. `is_busy` asks the server by another way whether silence is its own."""

    def __init__(self, endpoint: Endpoint, path: str, query: str, is_busy: Callable[[], bool]) -> None:
        import http.client

        self.until, self._is_busy = 0, is_busy
        headers = {**endpoint.headers, "Host": endpoint.netloc, "Connection": "Upgrade", "Upgrade": UPGRADE_TOKEN}
        lines = [f"GET {endpoint.prefix}{path}/stream?{query} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
        sock = None
        try:
            sock = socket.create_connection((endpoint.host, endpoint.port), SILENCE_SECONDS)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if endpoint.secure:
                sock = endpoint.tls.wrap_socket(sock, server_hostname=endpoint.host)
            sock.sendall("\r\n".join([*lines, "", ""]).encode())
            with http.client.HTTPResponse(sock) as response:  # nothing follows a 101 until a batch is sent
                response.begin()
                if response.status != 101:
                    raise endpoint.refusal(response.status, response.read())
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
                count = self._socket.recv_into(target)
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

    def close(self) -> None:
        self._socket.close()


class HttpLink:
    """POSTs of at most 1 MiB, which is what nginx allows by default. Replies come back in their responses."""

    def __init__(self, endpoint: Endpoint, path: str, query: str) -> None:
        self.until = 0
        self._endpoint, self._url = endpoint, f"{endpoint.url}{path}/batches?{query}"
        self._unsent = bytearray()
        self._offset = 0
        self._response: Any = None
        self._chunks: Iterator[bytes] = iter(())
        self._chunk = memoryview(b"")

    def send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while len(self._unsent) + len(rest) > MIB:
            room = MIB - len(self._unsent)
            self._unsent += rest[:room]
            rest = rest[room:]
            self.flush()
        self._unsent += rest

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
        import httpx

        while rest := self._next_chunk():  # reading a response to its end frees its connection
            self._chunk = memoryview(bytes(self._chunk) + rest)
        client, body = self._endpoint.http, bytes(self._unsent)
        try:
            while True:
                request = client.build_request("POST", f"{self._url}&offset={self._offset}&until={until}", content=body)
                response = self._response = client.send(request, stream=True)
                if response.is_success:
                    break
                content = response.read()
                if response.status_code != 429:
                    raise self._endpoint.refusal(response.status_code, content)
        except httpx.HTTPError as error:
            raise LinkDown(str(error) or type(error).__name__) from None
        self._chunks = response.iter_bytes()
        self._offset += len(body)
        self._unsent.clear()

    def close(self) -> None:
        if self._response is not None:
            self._response.close()
