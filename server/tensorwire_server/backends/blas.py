"""OpenBLAS's work buffers. It maps 32 MiB for each call that runs beside another, and exits if that is refused."""

import ctypes
from typing import Any

from threadpoolctl import ThreadpoolController

MOST_BUFFERS = 64  # half of its table, of which its own threads take the rest


def libraries() -> list[Any]:
    """Those that are loaded: NumPy and SciPy each have their own."""
    found = (controller.dynlib for controller in ThreadpoolController().select(internal_api="openblas").lib_controllers)
    return [library for library in found if hasattr(library, "blas_memory_alloc")]


def map_buffers(library: Any, count: int) -> None:
    """They stay mapped, and take no memory until a call uses them."""
    library.blas_memory_alloc.restype, library.blas_memory_free.restype = ctypes.c_void_p, None
    for buffer in [library.blas_memory_alloc(0) for _ in range(count)]:
        library.blas_memory_free(ctypes.c_void_p(buffer))
