"""Kernels that every back end shares. An op without one here runs the back end's function of the same name."""

from tensorwire_server.backends.reference import (  # noqa: F401
    attention,
    convolution,
    counting,
    creation,
    elementwise,
    indexing,
    interpolation,
    linalg,
    manipulation,
    nn,
    norms,
    pooling,
    random,
    reductions,
    searching,
    selection,
    windows,
)
from tensorwire_server.backends.reference.table import KERNELS, Context, Definition

__all__ = ["KERNELS", "Context", "Definition"]
