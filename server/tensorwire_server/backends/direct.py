"""CPU kernels that come down to one call into NumPy, once their specs are known.

Between two large matrix products the caches are cold, and each layer of Python around a kernel costs microseconds.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Backend, Kernel
from tensorwire_server.backends.kernels import Context
from tensorwire_server.backends.kernels.indexing import key_of
from tensorwire_server.backends.kernels.linalg import FEW
from tensorwire_shared import dtypes


def direct(backend: Backend, kernel: Kernel) -> Callable[..., Any] | None:
    """A function that does what `kernel.fn` does, if there is a shorter one."""
    name, attrs, inputs, out = kernel.call.name, kernel.call.attrs, kernel.inputs, kernel.outputs[0]
    if name == "matmul":
        alike = inputs[0].dtype == inputs[1].dtype and out.dtype not in dtypes.HALVES
        return np.matmul if alike and out.size > FEW and not inputs[0].ndim > inputs[1].ndim == 2 else None
    if kernel.view is None or kernel.call.variables:
        return None
    if name == "reshape":
        return operator.methodcaller("reshape", out.shape)
    if name == "permute_dims" and out.ndim:
        return operator.methodcaller("transpose", attrs["axes"])
    if name == "getitem":
        context = Context(backend, name, inputs, out, out.dtype)
        key = functools.lru_cache(8)(functools.partial(key_of, context, inputs[0].shape, attrs["index"]))
        return (lambda x, *positions: x[key(positions)]) if inputs[1:] else operator.itemgetter(key(()))
    return None
