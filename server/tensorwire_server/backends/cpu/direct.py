"""CPU kernels without the wrappers that their specs make needless.

Between two large matrix products the caches are cold, and each layer of Python around a kernel costs microseconds.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array, Backend, Kernel
from tensorwire_server.backends.reference import KERNELS, Context
from tensorwire_server.backends.reference.footprints import FEW
from tensorwire_server.backends.reference.indexing import key_of
from tensorwire_shared import dtypes
from tensorwire_shared.ops.elementwise import whole_step
from tensorwire_shared.ops.shapes import normal_axes
from tensorwire_shared.specs import Spec

# Given operands of the result's dtype, these give a new array of exactly its spec, so nothing needs checking after.
_EXACT = frozenset(("gelu", "relu", "sigmoid", "silu", "softmax", "log_softmax", "attention_weights", "pow"))


def _concat(inputs: tuple[Spec, ...], axis: int) -> Callable[..., Array]:
    return lambda *arrays: np.concatenate(arrays, axis)


def _mean(inputs: tuple[Spec, ...], axis: tuple[int, ...] | None, keepdims: bool) -> Callable[..., Array] | None:
    count = float(math.prod(inputs[0].shape[n] for n in normal_axes(axis, inputs[0].ndim)))
    total: Any = np.add.reduce
    return None if axis == () else lambda x: total(x, axis, None, None, keepdims) / count


_SHORTER: dict[str, Callable[..., Callable[..., Array] | None]] = {"concat": _concat, "mean": _mean}


def direct(backend: Backend, kernel: Kernel) -> Callable[..., Any] | None:
    """A function that does what `kernel.fn` does, if there is a shorter one."""
    name, attrs, inputs, out = kernel.call.name, kernel.call.attrs, kernel.inputs, kernel.outputs[0]
    if name == "matmul":
        alike = inputs[0].dtype == inputs[1].dtype and out.dtype not in dtypes.HALVES
        return np.matmul if alike and out.size > FEW and not inputs[0].ndim > inputs[1].ndim == 2 else None
    if name == "astype" and {inputs[0].dtype, out.dtype} <= {dtypes.float32, dtypes.float64}:
        return operator.methodcaller("astype", out.dtype)
    if name == "increment" and out.kind in "iu" and not kernel.call.variables:
        step = whole_step(attrs["value"].item(), out.dtype)
        return lambda x: np.add(x, step, out=...)
    context = Context(backend, name, inputs, out, out.dtype)
    if name in _SHORTER and out.ndim and out.size and out.dtype in (dtypes.float32, dtypes.float64):
        alike = all(spec.weak or spec.dtype == out.dtype for spec in inputs)
        return _SHORTER[name](inputs, **attrs) if alike and not kernel.call.variables else None
    if name in _EXACT and out.ndim and out.size and inputs[0].dtype == out.dtype in (dtypes.float32, dtypes.float64):
        alike = all(spec.weak or spec.dtype in (out.dtype, dtypes.bool_) for spec in inputs)
        return functools.partial(KERNELS[name].fn, context, **attrs) if alike and not kernel.call.variables else None
    if kernel.view is None or kernel.call.variables:
        return None
    if name == "reshape":
        return operator.methodcaller("reshape", out.shape)
    if name == "permute_dims" and out.ndim:
        return operator.methodcaller("transpose", attrs["axes"])
    if name == "getitem":
        key = functools.lru_cache(8)(functools.partial(key_of, context, inputs[0].shape, attrs["index"]))
        return (lambda x, *positions: x[key(positions)]) if inputs[1:] else operator.itemgetter(key(()))
    return None
