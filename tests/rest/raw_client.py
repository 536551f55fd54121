"""A client written from docs/protocol.md alone. It imports nothing of Tensorwire's."""

import http.client
import itertools
import json
import math
import socket
import struct
from typing import NamedTuple

import msgpack
from msgpack import packb as pack

MIB = 1 << 20
ITEM_BYTES = {"bool": 1, "int8": 1, "uint8": 1, "int32": 4, "float32": 4, "int64": 8, "float64": 8, "complex64": 8}


class Refused(Exception):
    """An HTTP error, as "status code message", or an error frame, as "code message"."""


class Reply(NamedTuple):
    number: int
    failed: list | None
    results: list  # [failure, value] for each query, with data that followed the header put in its place

    @property
    def values(self):
        assert self.failed is None and not any(failure for failure, _ in self.results), self
        return [value for _, value in self.results]


def frame(payload):
    return struct.pack(">BI", 0xC6, len(payload)) + payload


def call(name, **attributes):
    return pack([name, attributes])


class Stream:
    def __init__(self, client, connection):
        self.socket = socket.create_connection(client.address, 60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        head = [f"GET {client.path}/stream?connection={connection} HTTP/1.1", "Host: {}:{}".format(*client.address)]
        self.send("\r\n".join([*head, "Connection: Upgrade", "Upgrade: tensorwire", "", ""]).encode())
        status = int(self.file.readline().split()[1])
        http.client.parse_headers(self.file)
        if status != 101:
            self.close()
            raise Refused(str(status))

    def send(self, data):
        self.socket.sendall(data)

    def read(self, count, until):
        data = self.file.read(count)
        if len(data) < count:
            raise ConnectionError("the connection ended")
        return data

    def close(self):
        self.file.close()
        self.socket.close()


class Posts:
    def __init__(self, client, connection):
        self.client, self.connection, self.offset, self.received = client, connection, 0, b""

    def post(self, body, until):
        path = f"{self.client.path}/batches?connection={self.connection}&offset={self.offset}&until={until}"
        while (received := self.client.request("POST", path, body)) is None:
            pass
        self.offset, self.received = self.offset + len(body), self.received + received

    def send(self, data):
        for start in range(0, len(data), MIB):
            self.post(data[start : start + MIB], 0)

    def read(self, count, until):
        while len(self.received) < count:
            self.post(b"", until)
        data, self.received = self.received[:count], self.received[count:]
        return data

    def close(self):
        pass


class Client:
    def __init__(self, host, port, transport):
        self.address, self.transport = (host, port), transport
        self.info = json.loads(self.request("POST", "/v1/sessions", json.dumps({"mode": "batches", "protocol": 1})))
        self.path = f"/v1/sessions/{self.info['id']}"
        self.sent = self.acknowledged = 0
        self.connections = itertools.count(1)
        self.link = transport(self, next(self.connections))

    def request(self, method, path, body=b""):
        """The response's body, or None if the request has to be sent again."""
        connection = http.client.HTTPConnection(*self.address, timeout=60)
        try:
            connection.request(method, path, body, {"Tensorwire-Protocol": "1"})
            response = connection.getresponse()
            content = response.read()
        finally:
            connection.close()
        if response.status == 429:
            return None
        if response.status >= 400:
            raise Refused("{} {code} {message}".format(response.status, **json.loads(content)["error"]))
        return content

    def reconnect(self, transport=None):
        self.link.close()
        self.link = (transport or self.transport)(self, next(self.connections))

    def batch(self, instructions, uploads=(), pieces=()):
        """The bytes of the next batch."""
        self.sent += 1
        return b"".join(map(frame, [pack([self.sent, self.acknowledged, instructions, uploads]), *pieces]))

    def run(self, *instructions, uploads=(), pieces=()):
        self.link.send(self.batch(instructions, uploads, pieces))
        return self.reply()

    def frame(self):
        tag, length = struct.unpack(">BI", self.link.read(5, self.sent))
        payload = self.link.read(length, self.sent)
        if tag == 0xDB:
            raise Refused(payload.decode())
        assert tag == 0xC6
        return payload

    def reply(self):
        number, following, failed, results = msgpack.unpackb(self.frame())
        data = b""
        while len(data) < following:
            data += self.frame()
        for _, value in results:
            match value:
                case [[dtype, shape, _, _], None]:
                    count = ITEM_BYTES[dtype] * math.prod(shape)
                    value[1], data = data[:count], data[count:]
        assert not data
        self.acknowledged = number
        return Reply(number, failed, results)

    def close(self):
        self.link.close()
        self.request("DELETE", self.path)
