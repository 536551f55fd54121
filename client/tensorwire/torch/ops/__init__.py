"""ATen's ops as ours. Importing a family registers it."""

from tensorwire.torch.ops import (  # noqa: F401
    attention,
    copies,
    creation,
    elementwise,
    fft,
    foreach,
    fused,
    images,
    indexing,
    layers,
    linalg,
    norms,
    ordering,
    pooling,
    random,
    recurrent,
    reductions,
    scans,
    shapes,
    transformer,
)
