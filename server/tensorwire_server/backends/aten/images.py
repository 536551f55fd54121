"""What the kernels on images share. ATen takes NHWC images as NCHW ones with channels-last strides, with no copy."""

from collections.abc import Mapping
from typing import Any

from tensorwire_server.backends.aten.table import Tensor

_MOST = 1 << 14  # oneDNN and cuDNN multiply sizes, strides and padding as 32-bit integers


def as_nchw(images: Tensor, layout: str) -> Tensor:
    return images if layout == "NCHW" else images.permute(0, 3, 1, 2)


def in_layout(images: Tensor, layout: str) -> Tensor:
    return images if layout == "NCHW" else images.permute(0, 2, 3, 1)


def is_modest(attrs: Mapping[str, Any]) -> bool:
    return all(n <= _MOST for name in ("kernel_size", "stride", "padding", "dilation") for n in attrs.get(name) or ())
