"""Matrix products of floats on a GPU without ATen.

CuPy computes stacked 16-bit matrices in float32 copies, or not at all, and lays a broadcast operand out in full.
"""

import ctypes
import importlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array, Kernel
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.specs import Spec

_CUDA_TYPES = {dtypes.float16: 2, dtypes.bfloat16: 14}
_COMPUTE_32F, _DEFAULT_ALGORITHM = 68, -1
_NO_16_BIT_PARTIAL_SUMS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
_INT_LIMIT = 1 << 31
_ZERO, _ONE = ctypes.c_float(0), ctypes.c_float(1)


def product_kernel(cupy: Any, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel | None:
    out = outputs[0]
    if call.name not in ("matmul", "linear") or out.kind not in "fc":
        return None
    if any(spec.weak or not spec.size for spec in inputs):
        return None
    is_half, is_stack = out.dtype in dtypes.HALVES, inputs[1].ndim > 2
    too_long = max(*inputs[0].shape, *inputs[1].shape, math.prod(out.shape[:-1])) >= _INT_LIMIT
    if too_long or not (is_half or is_stack):
        return None

    def fn(x1: Array, x2: Array, bias: Array | None = None) -> Array:
        x1, x2 = x1[None] if x1.ndim == 1 else x1, x2.T if call.name == "linear" else x2
        x2 = x2[:, None] if x2.ndim == 1 else x2
        batch = np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        x1, x2 = (_unbroadcast(x).astype(out.dtype, copy=False) for x in (x1, x2))
        shape = (*batch, x1.shape[-2], x2.shape[-1])
        if not is_half:
            result = cupy.matmul(x1, x2)
            return (result if result.shape == shape else cupy.broadcast_to(result, shape).copy()).reshape(out.shape)
        result = cupy.empty(out.shape, dtype=out.dtype)
        if bias is not None:
            result[...] = bias
        for operands in _stacks(cupy, x1, x2, result.reshape(shape)):
            _multiply(cupy, *operands, adds=bias is not None)
        return result

    # An operand is copied if it has another dtype, or strides that cuBLAS cannot take.
    workspace = sum(s.size * out.dtype.itemsize for s in inputs[:2] if s.ndim > 2 or s.dtype != out.dtype)
    return Kernel(call, inputs, outputs, fn, workspace)


def _unbroadcast(x: Array) -> Array:
    """`x` with one matrix along each axis that only repeats it."""
    return x[tuple(slice(None if stride else 1) for stride in x.strides[:-2])]


def _layout(x: Array) -> tuple[int, int] | None:
    """Whether the matrices are stored by columns, and the distance between rows or columns. None if BLAS cannot say."""
    (rows, columns), (down, across) = x.shape[-2:], (stride // x.itemsize for stride in x.strides[-2:])
    if (across == 1 or columns == 1) and (rows == 1 or columns <= down < _INT_LIMIT):
        return 0, columns if rows == 1 else down
    if (down == 1 or rows == 1) and (columns == 1 or rows <= across < _INT_LIMIT):
        return 1, rows if columns == 1 else across
    return None


def _merged(x: Array, start: int, stop: int) -> bool:
    """Whether these axes step through memory as one axis would."""
    axes = [(size, stride) for size, stride in zip(x.shape[start:stop], x.strides[start:stop]) if size > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))


def _stacks(cupy: Any, x1: Array, x2: Array, out: Array) -> Iterator[tuple[Array, Array, Array]]:
    """The product as few products of stacks, each with one leading axis. A broadcast becomes a stride of 0."""
    if math.prod(x2.shape[:-2]) == 1 and x1.shape[:-1] == out.shape[:-1]:  # one large product is the fastest
        x1, x2, out = x1.reshape(-1, x1.shape[-1]), x2.reshape(x2.shape[-2:]), out.reshape(-1, out.shape[-1])
    batch = out.shape[:-2]
    x1, x2 = (
        cupy.broadcast_to(
            x if _layout(x) and _merged(x, 0, -2) and min(x.strides) >= 0 else x.copy(order="C"), batch + x.shape[-2:]
        )
        for x in (x1, x2)
    )
    spans = itertools.combinations_with_replacement(range(len(batch) + 1), 2)
    whole = (span for span in spans if _merged(x1, *span) and _merged(x2, *span))
    start, stop = max(whole, key=lambda span: math.prod(batch[slice(*span)]))
    for before, after in itertools.product(np.ndindex(batch[:start]), np.ndindex(batch[stop:])):
        key = (*before, *[slice(None)] * (stop - start), *after)
        first, second, target = (x[key].reshape(-1, *x.shape[-2:]) for x in (x1, x2, out))
        yield first, second, target


def _multiply(cupy: Any, x1: Array, x2: Array, out: Array, adds: bool) -> None:
    """cuBLAS stores by columns, so it is asked for the transpose: x2.T @ x1.T."""
    cublas, handle = importlib.import_module("cupy_backends.cuda.libs.cublas"), cupy.cuda.get_cublas_handle()
    flips, operands = [], []
    for x in x2, x1, out:
        flip, distance = _layout(x)  # type: ignore[misc]
        flips.append(flip)
        operands.append((x.data.ptr, _CUDA_TYPES[x.dtype], distance, x.strides[0] // x.itemsize))
    (count, rows, columns), zero, one = out.shape, ctypes.addressof(_ZERO), ctypes.addressof(_ONE)
    cublas.setMathMode(handle, _NO_16_BIT_PARTIAL_SUMS)
    cublas.gemmStridedBatchedEx(
        *(handle, *flips[:2], columns, rows, x1.shape[-1], one, *operands[0], *operands[1]),
        *(one if adds else zero, *operands[2], count, _COMPUTE_32F, _DEFAULT_ALGORITHM),
    )
