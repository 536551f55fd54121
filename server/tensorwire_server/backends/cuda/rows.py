"""Softmax and layer norm over the last axes, each as one CUDA kernel from rows.cu."""

import functools
import importlib
import math
from importlib import resources
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference import nn
from tensorwire_server.backends.reference.table import Context, Definition, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType

ROW_KERNELS: dict[str, Definition] = {}
_MAX_BLOCKS = 1 << 16


def source(dtype: DType) -> str:
    text = resources.files(__package__).joinpath("rows.cu").read_text("utf-8")
    return f"typedef {'float' if dtype == dtypes.float32 else 'double'} T;\n{text}"


@functools.cache
def compiled(name: str, dtype: DType) -> Any:
    cupy = importlib.import_module("cupy")
    return cupy.RawKernel(source(dtype), name)


def _launch(k: Context, name: str, x: Array, columns: int, *arguments: Any) -> Array:
    x, out, rows = k.xp.ascontiguousarray(k.cast(x)), k.xp.empty(x.shape, dtype=k.dtype), x.size // columns
    threads = min(1024, max(32, 1 << (columns // 8).bit_length()))  # so that each has four to eight elements
    compiled(name, k.dtype)(
        (min(rows, _MAX_BLOCKS),), (threads,), (x, out, np.int64(rows), np.int64(columns), *arguments)
    )
    return out


@kernel("softmax", "log_softmax", table=ROW_KERNELS, workspace=1)
def _softmax(k: Context, x: Array, *, axis: int) -> Array:
    if not x.size or not x.ndim or axis % x.ndim != x.ndim - 1:  # a block's reads would be far apart
        return nn.softmax(k, x, axis=axis)
    return _launch(k, "softmax", x, x.shape[-1], np.int32(k.name == "log_softmax"))


@kernel("layer_norm", table=ROW_KERNELS, workspace=2)
def _layer_norm(k: Context, x: Array, weight: Any, bias: Any, *, eps: float) -> Array:
    if not x.size:
        return k.xp.zeros(x.shape, dtype=k.dtype)
    shape = x.shape[-max(1, k.inputs[1].ndim, k.inputs[2].ndim) :]
    arguments = [k.dtype.type(eps)]
    for operand, spec in zip((weight, bias), k.inputs[1:]):
        if spec.weak:  # the pointer is not read
            arguments += [np.int32(0), x, k.dtype.type(operand)]
        else:
            arguments += [
                np.int32(1),
                k.xp.ascontiguousarray(k.xp.broadcast_to(k.cast(operand), shape)),
                k.dtype.type(0),
            ]
    return _launch(k, "layer_norm", x, math.prod(shape), *arguments)
