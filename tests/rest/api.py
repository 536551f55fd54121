"""A plain HTTP client in either format, which shares no code with the server."""

import json
import math

import httpx
import msgpack
import numpy as np

from sample_arrays import DTYPES

JSON, MSGPACK, NPY = "application/json", "application/msgpack", "application/x-npy"
_DTYPES = {dtype.name: dtype for dtype in DTYPES}


def _strict(word):
    raise AssertionError(f"{word} is not JSON")


def decode(reply):
    if reply.headers["content-type"] == MSGPACK:
        return msgpack.unpackb(reply.content)
    assert reply.headers["content-type"] == JSON
    return json.loads(reply.text, parse_constant=_strict)


def _spelled(value):
    if isinstance(value, list):
        return list(map(_spelled, value))
    if isinstance(value, complex):
        return _spelled([value.real, value.imag])
    return value if math.isfinite(value) else json.dumps(value)


def array_of(tensor):
    """The array that a reply's tensor stands for."""
    dtype, data = _DTYPES[tensor["dtype"]], tensor["data"]
    if isinstance(data, bytes):
        return np.frombuffer(data, dtype).reshape(tensor["shape"])
    array = np.array(data, dtype) if dtype.kind in "biu" else np.array(data, object).astype(float)
    if dtype.kind == "c" and array.size:
        array = array.view(complex)[..., 0]
    assert array.size == 0 or list(array.shape) == tensor["shape"]
    return array.astype(dtype).reshape(tensor["shape"])


def assert_holds(tensor, expected):
    found, expected = array_of(tensor), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


class Api:
    """Arrays in a body are sent as inline tensors."""

    def __init__(self, client: httpx.Client, media_type, prefix="/v1"):
        self.client, self.media_type, self.prefix = client, media_type, prefix

    def inline(self, array):
        data = array.tobytes() if self.media_type == MSGPACK else _spelled(array.tolist())
        return {"dtype": array.dtype.name, "shape": array.shape, "data": data}

    def send(self, method, path, body=None):
        dumps = msgpack.packb if self.media_type == MSGPACK else json.dumps
        content = None if body is None else dumps(body, default=self.inline)
        reply = self.client.request(
            method, self.prefix + path, content=content, headers={"content-type": self.media_type}
        )
        assert reply.status_code == 204 or reply.headers["content-type"] == self.media_type, reply.text
        return reply

    def call(self, method, path, body=None):
        reply = self.send(method, path, body)
        assert reply.is_success, decode(reply)
        return decode(reply) if reply.content else None

    def op(self, name, *inputs, place=None, **attrs):
        """The one output of an op."""
        (output,) = self.call("POST", f"/ops/{name}", {"inputs": inputs, "attrs": attrs, "place": place})["outputs"]
        return output

    def open(self):
        return Api(self.client, self.media_type, f"/v1/sessions/{self.call('POST', '/sessions')['id']}")

    def upload(self, value):
        return self.call("POST", "/tensors", value)

    def download(self, described):
        return self.call("GET", f"/tensors/{described['id']}/data")

    def held(self):
        """The bytes that this session holds, by the server's own count."""
        sessions = self.client.get("/v1/status").json()["sessions"]
        (session,) = (session for session in sessions if self.prefix.endswith(session["id"]))
        return session["bytes"]


def refusal(reply):
    error = decode(reply)["error"]
    assert set(error) == {"code", "message"}
    return f"{reply.status_code} {error['code']}: {error['message']}"
