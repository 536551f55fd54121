"""The reference kernels hold no more than they reserve."""

import tracemalloc

import numpy as np
import pytest

from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_server.backends.reference.lowering import lower
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.places import CPU
from tensorwire_shared.specs import WEAK, spec_of

SLACK = 200_000  # NumPy's own buffers, and Python's objects
IMAGES, POOLED, POOL = (4, 8, 64, 64), (4, 8, 32, 32), {"kernel_size": 3, "stride": 2, "padding": 1}
ROWS = (2, 3, 600, 16)
CALLS = [
    ("conv2d", [IMAGES, (16, 8, 3, 3), (16,)], {"padding": 1}),
    ("convolution", [IMAGES, (8, 16, 3, 3)], {"transposed": True, "stride": 2}),
    ("convolution_backward", [POOLED, IMAGES, (8, 8, 3, 3)], {"stride": 2, "padding": 1, "gradients": (True,) * 3}),
    ("convolution_backward", [(32, 128, 1, 1), (32, 64, 3, 3), (128, 64, 3, 3)], {"gradients": (False, True, False)}),
    ("avg_pool2d", [IMAGES], POOL),
    ("max_pool2d", [IMAGES], {**POOL, "return_indices": True}),
    ("avg_pool2d_backward", [POOLED, IMAGES], POOL),
    ("max_pool2d_backward", [POOLED, IMAGES, np.zeros(POOLED, int)], POOL),
    ("interpolate", [POOLED], {"size": (100, 90), "mode": "cubic"}),
    ("interpolate", [(1, 1, 50_000)], {"size": 70_000, "mode": "linear"}),
    ("interpolate_backward", [POOLED, IMAGES], {"size": (32, 32), "mode": "cubic", "antialias": True}),
    ("interpolate_backward", [IMAGES, (4, 8, 1, 3)], {"size": (64, 64), "mode": "cubic"}),
    ("attention", [ROWS, ROWS, ROWS, np.ones(600, bool)], {"scale": 1.0, "is_causal": True}),
    ("attention", [ROWS, ROWS, (5, *ROWS), 1, 2], {"scale": 1.0, "dropout_p": 0.5}),
    ("attention_backward", [ROWS, ROWS, ROWS[:-1], ROWS, ROWS, ROWS, (600,)], {"scale": 1.0, "gradients": (True,) * 4}),
    ("embedding_backward", [np.zeros(5000, "int32"), (5000, 64)], {"rows": 100}),
    ("embedding", [np.zeros(50_000, "int32"), np.ones((4, 50_000)).T], {}),
    ("svd", [(5000, 8, 8)], {}),
    ("inv", [np.tile(np.eye(8, dtype="float32"), (5000, 1, 1))], {}),
    ("einsum", [(300, 40, 7), (7, 40, 300), (300, 300)], {"equation": "abc,cbd,de->ae"}),
    ("fftn", [(300, 500)], {}),
    ("select_ranks", [(300, 1000)], {"ranks": (3, 500), "axis": 1}),
    ("bincount", [np.zeros(100_000, "int32"), (100_000,)], {"length": 1000}),
    ("histogram", [(100_000,), np.arange(9.0)], {}),
    ("histogram", [(100_000,), np.arange(9.0), (100_000,)], {}),
    ("convolve", [(100_000,), np.ones(5)], {}),
    ("nonzero", [(300, 500)], {}),
    ("unique_all", [np.arange(100_000)], {}),
    ("unique_values", [np.arange(100_000)], {}),
]


@pytest.mark.parametrize(("name", "operands", "attrs"), CALLS, ids=[call[0] for call in CALLS])
def test_a_kernel_stays_within_its_workspace(name, operands, attrs):
    arrays = [np.ones(x, "float32") if isinstance(x, tuple) else x for x in operands]
    specs = tuple(WEAK[int] if isinstance(x, int) else spec_of(x.shape, dtypes.as_dtype(x.dtype), CPU) for x in arrays)
    call = Call(name, attrs)
    kernel = lower(CpuBackend(CPU), call, specs, call.infer(specs))
    tracemalloc.start()
    try:
        kernel.fn(*arrays)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    reserved = kernel.workspace + sum(spec.nbytes for spec in kernel.outputs)
    assert reserved / 8 < peak <= reserved + SLACK


def test_a_transposed_reduction_does_not_hold_its_result_twice():
    x = np.random.default_rng(0).random((1001, 2, 1003)).T
    call, specs = Call("sum", {"axis": 1}), (spec_of(x.shape, dtypes.float64, CPU),)
    backend = CpuBackend(CPU)
    kernel = backend.lower(call, specs, call.infer(specs))
    np.testing.assert_array_equal(kernel.fn(x), x.sum(1))
    backend.trim()
    tracemalloc.start()
    try:
        kernel.fn(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= kernel.workspace + kernel.outputs[0].nbytes + (3 << 20)


@pytest.mark.parametrize(("length", "least", "most"), [(12_000_017, 1878, 2200), (12_000_000, 300, 450)])
def test_a_prime_length_reserves_for_its_convolution(length, least, most):
    call, specs = Call("rfftn", {}), (spec_of((length,), dtypes.float32, CPU),)
    kernel = lower(CpuBackend(CPU), call, specs, call.infer(specs))
    assert least <= (kernel.workspace + kernel.outputs[0].nbytes) >> 20 <= most
