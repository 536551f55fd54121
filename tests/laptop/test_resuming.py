"""A transfer goes on from where it was cut."""

import socket

import numpy as np
import pytest
import safetensors.numpy

import tensorwire as tw
from laptop.homes import KIB, MIB, noise
from relay import DOWN, UP, Relay
from sharing.members import until
from tensorwire.core import transfer
from tensorwire_shared import wire
from tensorwire_shared.specs import spec_of


@pytest.fixture(params=[0, 0.002], ids=["near", "far"])
def relay(request, server, transport):
    with Relay(server.port, request.param, rate=60 * MIB) as opened, tw.connect(opened.url, transport=transport):
        yield opened


def cut_often(relay, direction, nbytes, work):
    """No connection lasts for a tenth of it."""
    before, cuts = relay.carried[direction], relay.cuts
    relay.cut_after(*[nbytes // 21] * 20, direction=direction)
    result = work()
    tw.synchronize()
    assert relay.cuts == cuts + 20 and relay.carried[direction] - before < 1.2 * nbytes
    return result


def test_one_tensor(relay):
    data = noise(20 * MIB)
    x = cut_often(relay, UP, data.nbytes, lambda: tw.asarray(data[::-1]))
    assert np.array_equal(cut_often(relay, DOWN, data.nbytes, x[::-1].numpy), data)


def test_many_tensors(relay, tmp_path):
    arrays = {str(n): noise(size * KIB, n) for n, size in enumerate([3000, 0, 1, 9000, 70, 500, 4000])}
    nbytes = sum(array.nbytes for array in arrays.values())
    safetensors.numpy.save_file(arrays, tmp_path / "x.safetensors")
    loaded = cut_often(relay, UP, nbytes, lambda: tw.load(tmp_path / "x.safetensors"))
    back = cut_often(relay, DOWN, nbytes, lambda: tw.to_numpy(loaded))
    assert all(np.array_equal(back[name], array) for name, array in arrays.items())


def test_uploads_that_nobody_waits_for(relay, place):
    session, arrays = tw.current_session(), [noise(2 * MIB, n) for n in range(10)]
    spec = spec_of((2 * MIB,), np.dtype("uint8"), place)
    values = cut_often(relay, UP, 20 * MIB, lambda: [transfer.upload_ahead(session, x, spec) for x in arrays])
    assert all(map(np.array_equal, transfer.download(values), arrays))


class Raw:
    """A session whose every byte the test chooses."""

    def __init__(self, user, port):
        self._user, self._port, self._connections, self.path = user, port, 0, user.open("batches")

    def connect(self):
        self._connections += 1
        self.socket = socket.create_connection(("127.0.0.1", self._port), 30)
        lines = f"GET {self.path}/stream?connection={self._connections} HTTP/1.1", "Host: localhost"
        lines += f"Authorization: Bearer {self._user.token}", "Connection: Upgrade", "Upgrade: tensorwire", "", ""
        self.socket.sendall("\r\n".join(lines).encode())
        assert self.socket.recv(1000).startswith(b"HTTP/1.1 101")
        self._reader = wire.FrameReader(lambda target: self.socket.recv_into(target) or 1 // 0)

    def send(self, header, data=b""):
        self.socket.sendall(wire.frame(wire.pack(header)) + (wire.frame(data) if data else b""))

    def ask(self, header, data=b""):
        self.send(header, data)
        return self._reader.header()


@pytest.mark.parametrize("ending", ["resumed", "overlapping", "restarted", "dropped", "cancelled", "closed"])
def test_what_becomes_of_half_an_upload(homes, ending):
    user, data = homes.add(), bytes(range(100))
    raw, batch = Raw(user, homes.server.port), (1, 0, [("get", 2, 1)], [(1, ("uint8", (100,), "cpu", "NCHW"))])
    raw.connect()
    raw.send((*batch, 0), data[:40])
    until(lambda: user.used("cpu") == 100)
    raw.socket.close()
    raw.connect()
    assert raw.ask({"resume": True}) == {"done": 0, "received": 40, "cached": None}
    if ending in ("resumed", "overlapping", "restarted"):
        skipped = {"resumed": 40, "overlapping": 25, "restarted": 0}[ending]
        assert raw.ask((*batch, skipped), data[skipped:])[3][0][1][1] == data
    elif ending == "dropped":
        assert raw.ask((1, 0, [], [])) == (1, 0, None, ())
    elif ending == "cancelled":
        user.http.post(f"{raw.path}/cancel", json={"through": 2}).raise_for_status()
    else:
        user.http.delete(raw.path).raise_for_status()
    raw.socket.close()
    until(lambda: user.used("cpu") == 100 * (ending in ("resumed", "overlapping", "restarted")))
