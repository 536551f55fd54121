"""Matrix kernels."""

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.kernels.table import Context, cast_bytes, kernel


@kernel("matmul", extra=cast_bytes)
def matmul(k: Context, x1: Array, x2: Array) -> Array:
    x1, x2 = k.cast(x1), k.cast(x2)
    if x1.ndim > 2 and x2.ndim == 2 and x1.size and k.backend.has_views and x1.flags.c_contiguous:
        # One large product is much faster than a stack of small ones.
        return (x1.reshape(-1, x1.shape[-1]) @ x2).reshape(*x1.shape[:-1], x2.shape[1])
    return x1 @ x2
