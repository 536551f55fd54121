"""The op registry: each op's name, attribute schema and inference, one module per family."""

from tensorwire_shared.ops import (  # noqa: F401
    attention,
    control,
    convolution,
    counting,
    creation,
    elementwise,
    fft,
    images,
    indexing,
    interpolation,
    linalg,
    manipulation,
    nn,
    norms,
    random,
    reductions,
    searching,
)
from tensorwire_shared.registry import OPS, Op

__all__ = ["OPS", "Op"]
