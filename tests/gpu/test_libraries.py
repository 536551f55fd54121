"""What is handed to cuBLAS and to ATen, with real CuPy arrays over the null runtime's host memory.

NumPy does cuBLAS's arithmetic at the addresses that it is given, and ATen's CPU kernels stand for its CUDA ones. So
this checks pointers, strides and ownership, and says nothing of a GPU.
"""

import contextlib
import ctypes
import gc
import importlib.util
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import null_child
import numpy as np
import pytest
from null_child import on_null_cuda

from tensorwire_server.backends.cuda import bridge
from tensorwire_server.backends.cuda.backend import GpuBackend
from tensorwire_server.backends.reference.windows import Windows
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.places import Layout, Place
from tensorwire_shared.specs import spec_of

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def whole(x):
    return x


def swapped(x):
    return x.swapaxes(-1, -2)


def repeated(x):
    return sys.modules[type(x).__module__].broadcast_to(x, (3, *x.shape))


# The operands' shapes, a view of each, and how many calls of cuBLAS it takes.
PRODUCTS = {
    "matrices": ((4, 5), whole, (5, 6), whole, 1),
    "transposed": ((5, 4), swapped, (6, 5), swapped, 1),
    "sliced": ((4, 9), lambda x: x[:, 2:7], (10, 6), lambda x: x[::2], 1),
    "vector and matrices": ((10,), lambda x: x[::2], (2, 5, 6), whole, 1),
    "vector and stack": ((5,), whole, (2, 3, 5, 6), whole, 1),
    "stack and vector": ((2, 3, 4, 5), whole, (5, 2), lambda x: x[:, 1], 1),
    "stack and matrix": ((2, 3, 4, 5), whole, (6, 5), swapped, 1),
    "stacks": ((2, 3, 4, 5), whole, (2, 3, 6, 5), swapped, 1),
    "outer": ((2, 4, 1), whole, (2, 1, 6), whole, 1),
    "broadcast by shape": ((2, 7, 4, 5), whole, (2, 1, 5, 6), whole, 2),
    "both broadcast": ((7, 1, 4, 5), whole, (2, 5, 6), whole, 2),
    "broadcast view": ((4, 5), repeated, (3, 5, 6), whole, 1),
    "broadcast views": ((4, 5), repeated, (5, 6), repeated, 1),
}


def on_host(x):
    return at(x.data.ptr, x.dtype, x.shape, x.strides)


def at(address, dtype, shape, strides):
    bits = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), f"u{dtype.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, shape, strides).view(dtype)


def gemm(handle, flip_a, flip_b, m, n, k, alpha, *rest):
    """cublasGemmStridedBatchedEx as it is documented: C = alpha op(A) op(B) + beta C, each stored by columns."""
    a, b, beta, c, (count, compute_type, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    assert compute_type == sys.modules["cupy_backends.cuda.libs.cublas"].CUBLAS_COMPUTE_32F
    runtime = sys.modules["cupy"].cuda.runtime

    def matrices(address, kind, leading, stride, rows, columns, flip):
        dtype = {runtime.CUDA_R_16F: dtypes.float16, runtime.CUDA_R_16BF: dtypes.bfloat16}[kind]
        assert leading >= (columns if flip else rows) and stride >= 0
        return at(address, dtype, (count, rows, columns), (2 * stride, *(2, 2 * leading)[:: -1 if flip else 1]))

    alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))
    a, b, c = matrices(*a, m, k, flip_a), matrices(*b, k, n, flip_b), matrices(*c, m, n, 0)
    c[...] = alpha * (a.astype(np.float32) @ b.astype(np.float32)) + (beta * c.astype(np.float32) if beta else 0)


def operands_of(device, case, dtype):
    rng, (first, view_first, second, view_second, _) = np.random.default_rng(0), PRODUCTS[case]
    hosts = [rng.integers(-3, 4, shape).astype(dtype) for shape in (first, second)]
    arrays = view_first(device.xp.asarray(hosts[0])), view_second(device.xp.asarray(hosts[1]))
    return arrays, view_first(hosts[0]).astype(float) @ view_second(hosts[1]).astype(float)


def run(device, name, *operands):
    call, inputs = Call(name, {}), tuple(spec_of(x.shape, x.dtype, device.place, Layout.NCHW) for x in operands)
    return device.launch(device.lower(call, inputs, call.infer(inputs)).fn)(*operands)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", PRODUCTS)
@on_null_cuda
def test_16_bit_products_reach_cublas_as_they_are(case, dtype):
    device, cublas = GpuBackend(Place("gpu:0")), sys.modules["cupy_backends.cuda.libs.cublas"]
    arrays, expected = operands_of(device, case, dtypes.BY_NAME[dtype])
    events = null_child.events()
    with mock.patch.multiple(cublas, gemmStridedBatchedEx=mock.Mock(wraps=gemm), setMathMode=mock.Mock()):
        result = run(device, "matmul", *arrays)
        assert cublas.gemmStridedBatchedEx.call_count == PRODUCTS[case][-1]
        assert cublas.setMathMode.call_args.args[1] == 16  # partial sums stay in float32
    assert not events.read()["launch"]
    assert result.dtype == dtype
    np.testing.assert_array_equal(on_host(result).astype(float), expected, strict=True)


@on_null_cuda
def test_a_bias_is_added_before_the_product_is_rounded():
    device, cublas = GpuBackend(Place("gpu:0")), sys.modules["cupy_backends.cuda.libs.cublas"]
    x, weight, bias = (np.array(x, dtypes.bfloat16) for x in ([[256, 1]] * 2, [[1, 1], [2, 3]], [[-256, -512]] * 2))
    with mock.patch.object(cublas, "gemmStridedBatchedEx", gemm):  # the bias has the result's shape, so it is copied
        result = run(device, "linear", *map(device.xp.asarray, (x, weight, bias)))
    assert result.get().tolist() == [[1, 3]] * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("stride", "counts"), [((2, 1), (3, 5)), ((1 << 62, 3), (1, 2))])
@on_null_cuda
def test_one_view_holds_every_window(dtype, stride, counts):
    xp, host = GpuBackend(Place("gpu:0")).xp, np.arange(252).reshape(2, 7, 9, 2).astype(dtypes.BY_NAME[dtype])
    images, expected = (x.transpose(0, 3, 1, 2)[:, :, ::-1] for x in (xp.asarray(host), host))
    windows = Windows((7, 9), counts, (2, 3), stride, (0, 0), (1, 2))
    found = on_host(windows.view(xp, images)).reshape(2, 2, 6, *counts)
    np.testing.assert_array_equal(found, np.stack(list(windows.taps(expected)), axis=2), strict=True)


@contextlib.contextmanager
def with_aten_on_the_host(**changes):
    import cupy
    import torch

    cpu = torch.device("cpu")
    cuda = SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=0), empty_cache=mock.Mock())
    disguised = SimpleNamespace(**{**vars(torch), "device": lambda *_: cpu, "cuda": cuda, **changes})
    start = bridge.CudaBridge.start
    try:
        with (
            mock.patch.object(bridge, "mismatch", lambda _: None),
            mock.patch.object(bridge.CudaBridge, "start", lambda self, _: start(self, disguised)),
        ):
            yield GpuBackend(Place("gpu:1"), aten=True), disguised
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)


@needs_torch
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@on_null_cuda
def test_aten_borrows_every_view_without_a_copy(dtype):
    with with_aten_on_the_host() as (device, _):
        assert device.sources() == (["loops", "aten", "reference"], None)
        for case in PRODUCTS:
            arrays, expected = operands_of(device, case, dtypes.BY_NAME[dtype])
            events = null_child.events()
            result = run(device, "matmul", *arrays)
            assert not events.read(), case
            assert (result.dtype, result.device.id) == (dtype, 1)
            np.testing.assert_array_equal(on_host(result).astype(float), expected, strict=True)


@needs_torch
@on_null_cuda
def test_memory_is_shared_and_lives_as_long_as_either_holder():
    with with_aten_on_the_host() as (device, torch):
        lender = device._aten._bridge
        array = device.xp.asarray(np.arange(24, dtype=np.float32).reshape(4, 6))
        tensor, storage = lender.borrow(array[1:, ::2].T), weakref.ref(array.data.mem.storage)
        assert tensor.data_ptr() == array[1:].data.ptr
        del array
        back = lender.take(tensor[1:])
        del tensor
        gc.collect()
        assert on_host(back).tolist() == [[8, 14, 20], [10, 16, 22]]
        assert device.shares(back, back[0])

        events = null_child.events()
        assert lender.borrow(back[::-1]).is_contiguous()
        assert len(events.read()["launch"]) == 1  # the copy that a negative stride needs
        del back
        assert storage() is None
        device.trim()
        assert torch.cuda.empty_cache.called


@needs_torch
@on_null_cuda
def test_aten_is_set_to_full_precision_and_the_same_bits():
    with with_aten_on_the_host() as (_, torch):
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        assert "tf32" not in (matmul.fp32_precision, cudnn.conv.fp32_precision)
        assert not matmul.allow_bf16_reduced_precision_reduction and not matmul.allow_fp16_reduced_precision_reduction
        assert cudnn.deterministic and not cudnn.benchmark


@needs_torch
@on_null_cuda
def test_errors_of_pytorch_are_told_apart():
    with with_aten_on_the_host() as (device, torch):
        torch.UntypedStorage = mock.Mock(side_effect=torch.OutOfMemoryError)
        with pytest.raises(MemoryError, match="gpu:1 has no room for 400 bytes"):
            device.xp.empty(100, dtype=np.float32)

        error, vague = torch.AcceleratorError("CUDA error"), RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")
        for error.error_code, is_fatal in (710, True), (2, False):
            assert device.is_fatal(error) == is_fatal
        assert not device.is_fatal(vague)
        with mock.patch.object(null_child.runtime, "status", 700):
            assert device.is_fatal(vague)


@needs_torch
@on_null_cuda
def test_a_pytorch_that_cannot_run_on_the_card_is_left_out():
    with with_aten_on_the_host(ones=mock.Mock(side_effect=RuntimeError("no kernel image"))) as (device, _):
        sources, problem = device.sources()
        assert sources == ["loops", "reference"] and problem.endswith("cannot be used: no kernel image")
        assert not hasattr(device.xp.empty(1).data.mem, "storage")


@pytest.mark.parametrize(
    ("cuda", "problem"),
    [
        (None, "PyTorch 2.13 is not built for CUDA"),
        ("12.8", "PyTorch 2.13 is for CUDA 12.8, and CuPy for CUDA 13"),
        ("13.2", None),
    ],
)
def test_a_build_for_another_cuda_is_known_without_an_import(monkeypatch, tmp_path, cuda, problem):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise AssertionError")
    (tmp_path / "torch/version.py").write_text(f"__version__ = '2.13'\ncuda = {cuda!r}")
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert bridge.mismatch(13000) == problem
