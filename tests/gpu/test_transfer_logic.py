"""GpuBackend's staging, stream and event logic, on the NumPy stand-in for CuPy.

This checks our own logic against a model of CUDA's ordering rules. It is not a test of the GPU path, which only
`pytest --place gpu:0` on hardware is.
"""

import sys
from concurrent.futures import Future, ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import stand_in

import tensorwire as tw
from servers import serve
from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_server.backends.cuda import backend as gpu
from tensorwire_server.backends.cuda import staging
from tensorwire_shared import dtypes, wire
from tensorwire_shared.errors import UnavailableError
from tensorwire_shared.places import CPU, Layout, Place
from tensorwire_shared.specs import spec_of

STAGING = 256
HOST = CpuBackend(CPU)
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.transpose((2, 0, 1)),
    "strided": lambda x: x[::2, 1:, ::3],
    "reversed": lambda x: x[::-1, :, ::-1],
    "column": lambda x: x[:, 2, 5],
    "empty": lambda x: x[:0],
}


@pytest.fixture(params=["late", "early"])
def machine(request, monkeypatch):
    machine = stand_in.Machine(eager=request.param == "early")
    for name, module in machine.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    for name, value in {"cupy": None, "cupyx": None, "STAGING_BYTES": STAGING}.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(staging, "MAX_BYTES", 4 * STAGING)
    return machine


@pytest.fixture
def devices(machine):
    return [gpu.GpuBackend(Place(name)) for name in ("gpu:1", "gpu:0")]


@pytest.fixture
def device(devices):
    """gpu:1, which is not the current device of any thread to begin with."""
    return devices[0]


def spec(x):
    return spec_of(x.shape, x.dtype, CPU, Layout.NCHW)


def values(shape=(5, 4, 50), dtype=dtypes.int32):
    return np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(dtype)


def upload(device, x):
    return device.receive(spec(x), wire.filler([memoryview(x.tobytes())]))


def download(device, data):
    return b"".join(map(bytes, device.pieces(data, spec(data))))


def queued(device, x):
    """`x` on the device, as the result of a kernel that has not run yet."""
    return device.launch(device.xp.negative)(upload(device, -x))


@pytest.mark.parametrize("dtype", dtypes.KIND, ids=str)
def test_every_size_goes_up_and_comes_down_through_bounded_buffers(machine, device, dtype):
    piece = STAGING // dtype.itemsize
    for shape in (), (0, 3), (1,), (piece,), (piece + 1,), (2 * piece,), (3, 2 * piece + 1):
        x = values(shape, dtype)
        data = upload(device, x)
        assert (data.shape, data.dtype, data.data.mem.device) == (x.shape, dtype, 1)
        assert download(device, data) == x.tobytes()
        assert machine.most_pinned <= staging.MAX_BYTES + 2 * STAGING
        assert device.to_bytes(device.from_bytes(spec(x), x.tobytes()), spec(x)) == x.tobytes()


def test_a_lone_negative_zero_keeps_its_sign(device):
    zero = np.array(-0.0)
    for data in device.from_bytes(spec(zero), zero.tobytes()), device.xp.asarray(-0.0):
        assert device.to_bytes(data, spec(zero)) == zero.tobytes()


@pytest.mark.parametrize("view", VIEWS)
def test_a_download_waits_for_the_kernel_and_is_in_c_order(device, view):
    x = values()
    assert download(device, VIEWS[view](queued(device, x))) == VIEWS[view](x).tobytes()


def test_a_download_can_be_read_on_another_thread_or_abandoned(device):
    x = values()
    pieces = device.pieces(queued(device, x), spec(x))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: b"".join(map(bytes, pieces))).result() == x.tobytes()
    pieces = device.pieces(queued(device, x)[::-1], spec(x))
    next(pieces)
    pieces.close()
    assert not device._stream.queue


def test_an_upload_that_breaks_off_harms_no_later_one(device):
    x, calls = values(), iter(range(3))

    def fill(target):
        if next(calls) == 2:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        device.receive(spec(x), fill)
    assert download(device, upload(device, x)) == x.tobytes()


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("view", VIEWS)
def test_copies_in_each_direction(devices, view, blocking):
    (first, second), x = devices, values()
    expected = VIEWS[view](x)

    def copy(driver, source, target, data):
        result = driver.copy(source, target, VIEWS[view](data), spec(expected), blocking)
        assert isinstance(result, Future) != blocking
        return result if blocking else result.result()

    assert download(first, copy(first, HOST, first, x)) == expected.tobytes()
    assert copy(first, first, HOST, queued(first, x)).tobytes() == expected.tobytes()
    across = copy(second, first, second, queued(first, x))
    assert across.data.mem.device == 0
    second.synchronize()
    assert download(second, across) == expected.tobytes()


def test_a_kernel_sees_an_upload_and_earlier_kernels_do_not_overwrite_it(device):
    x = values()
    doubled = device.launch(lambda data: data + data)(upload(device, x))
    assert download(device, doubled) == (x + x).tobytes()


def test_an_upload_returns_while_the_device_is_busy(machine, device):
    x = values((STAGING // 2,))
    earlier = queued(device, x)
    machine.open.clear()
    data = upload(device, x)
    machine.open.set()
    assert download(device, device.launch(device.xp.add)(earlier, data)) == (x + x).tobytes()


def test_a_copy_that_does_not_block_returns_while_the_device_is_busy(machine, devices):
    (first, second), x = devices, values()
    data = queued(first, x)
    machine.open.clear()
    copies = [
        first.copy(HOST, first, x, spec(x), False),
        first.copy(first, HOST, data, spec(x), False),
        second.copy(first, second, data, spec(x), False),
    ]
    assert not any(copy.done() for copy in copies[1:])  # an upload is over once it is queued
    machine.open.set()
    up, down, across = (copy.result() for copy in copies)
    assert download(first, up) == down.tobytes() == download(second, across) == x.tobytes()


def test_a_device_that_is_not_there_is_named(machine):
    with pytest.raises(UnavailableError, match="cannot use gpu:2: this machine has 2 GPUs"):
        gpu.GpuBackend(Place("gpu:2"))


def test_only_sticky_errors_are_fatal(device):
    assert device.is_fatal(stand_in.CUDARuntimeError(700))
    assert not device.is_fatal(stand_in.CUDARuntimeError(2))  # out of memory
    assert not device.is_fatal(MemoryError())


def test_copies_that_do_not_block_stay_in_order_with_later_ops():
    x = values((3, wire.PIECE_BYTES // 4 + 5))
    with serve(places="cpu,gpu:0,gpu:1", in_workers=stand_in.PRELUDE) as server, tw.connect(server.url):
        source = tw.asarray(x)
        first = source.copy_to("gpu:0", blocking=False)
        source[...] = -1
        second = (first + first).T.copy_to("gpu:1", blocking=False)
        del first
        back = (second + 1).copy_to("cpu", blocking=False)
        np.testing.assert_array_equal((back + 1).numpy(), 2 * x.T + 2)
        np.testing.assert_array_equal(second.numpy(), 2 * x.T)
        assert (source.numpy() == -1).all()


@pytest.mark.parametrize(
    ("size", "wait"),
    [(4, tw.Tensor.numpy), (1 << 18, tw.Tensor.numpy), (4, lambda x: x.copy_to("cpu", blocking=False).numpy())],
    ids=["small read", "large read", "copy"],
)
def test_a_sticky_error_is_reported_and_ends_only_its_worker(size, wait):
    with serve(places="gpu:0,cpu", in_workers=stand_in.PRELUDE) as server, tw.connect(server.url):
        broken = tw.tan(tw.asarray(np.ones(size)))  # the stand-in's tan makes an illegal access
        with pytest.raises(tw.SessionLostError, match=r"gpu:0 failed with .*CUDA status 700"):
            wait(broken)
        fresh = tw.asarray([1.0, 2.0])
        with tw.current_session():
            assert (fresh + fresh).tolist() == [2, 4]
        assert httpx.get(f"{server.url}/readyz", trust_env=False).status_code == 200
