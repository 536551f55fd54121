"""Sliding windows over the spatial axes of (N, C, ...), which convolution and pooling are made of."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, kernel
from tensorwire_shared.ops.images import Sizes, per_axis
from tensorwire_shared.specs import Shape


class Windows(NamedTuple):
    """Each field has one number for each spatial axis."""

    size: Sizes  # of the images, without padding
    counts: Sizes  # of windows
    kernel_size: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes

    @classmethod
    def of(cls, size: Shape, counts: Shape, kernel_size: Sizes, attrs: Mapping[str, Any]) -> "Windows":
        given = kernel_size, attrs["stride"] or kernel_size, attrs["padding"], attrs.get("dilation", (1,))
        return cls(size, counts, *(per_axis(sizes, len(size)) for sizes in given))

    @property
    def padded_size(self) -> Sizes:
        return tuple(n + 2 * margin for n, margin in zip(self.size, self.padding))

    def inside(self, padded: Array) -> Array:
        return padded[(..., *(slice(margin, margin + n) for n, margin in zip(self.size, self.padding)))]

    def padded(self, k: Context, x: Array, fill: float = 0) -> Array:
        if not any(self.padding):
            return x
        out = k.xp.full((*x.shape[:2], *self.padded_size), x.dtype.type(fill), dtype=x.dtype)
        self.inside(out)[...] = x
        return out

    def taps(self, padded: Array) -> Iterator[Array]:
        """For each position in the window, a view of that position in every window."""
        lanes = [
            [slice(tap * gap, tap * gap + (count - 1) * step + 1, step) for tap in range(taps)]
            for taps, step, gap, count in zip(self.kernel_size, self.stride, self.dilation, self.counts)
        ]
        return (padded[(..., *key)] for key in itertools.product(*lanes))

    def unfold(self, k: Context, x: Array, fill: float = 0) -> Array:
        """(N, C, taps, *counts)."""
        out = k.xp.empty((*x.shape[:2], math.prod(self.kernel_size), *self.counts), dtype=x.dtype)
        if out.size and k.xp is np:
            for tap, view in enumerate(self.taps(self.padded(k, x, fill))):
                out[:, :, tap] = view
        elif out.size:  # one launch, however many taps there are
            windows = self.view(k.xp, self.padded(k, x, fill))
            out.reshape(windows.shape)[...] = windows
        return out

    def view(self, xp: Any, padded: Array) -> Array:
        """(N, C, *kernel_size, *counts), with no copy."""
        sizes = *self.kernel_size, *self.counts
        steps = zip(sizes, (*self.dilation, *self.stride), padded.strides[2:] * 2)
        strides = [step * nbytes if n > 1 else 0 for n, step, nbytes in steps]  # a step never taken may be huge
        return xp.lib.stride_tricks.as_strided(padded, (*padded.shape[:2], *sizes), (*padded.strides[:2], *strides))

    def fold(self, k: Context, unfolded: Array) -> Array:
        padded = k.xp.zeros((*unfolded.shape[:2], *self.padded_size), dtype=k.dtype)
        for tap, view in enumerate(self.taps(padded) if unfolded.size else ()):
            view += unfolded[:, :, tap]
        return self.inside(padded)


def as_nchw(images: Array, layout: str) -> Array:
    return images if layout == "NCHW" else images.transpose(0, 3, 1, 2)


def in_layout(images: Array, layout: str) -> Array:
    return images if layout == "NCHW" else images.transpose(0, 2, 3, 1)


def _padded_bytes(k: Context, attrs: dict[str, Any]) -> int:
    shape = (k.out if k.name == "fold" else k.inputs[0]).shape
    size = Windows.of(shape[2:], (), attrs["kernel_size"], attrs).padded_size
    return int(math.prod(shape[:2] + size) * k.dtype.itemsize)


@kernel("unfold", extra=_padded_bytes)
def _unfold(k: Context, x: Array, *, kernel_size: Sizes, fill: float, **attrs: Sizes) -> Array:
    return Windows.of(x.shape[2:], k.out.shape[3:], kernel_size, attrs).unfold(k, x, fill)


@kernel("fold", extra=_padded_bytes)
def _fold(k: Context, unfolded: Array, *, kernel_size: Sizes, **attrs: Sizes) -> Array:
    return Windows.of(k.out.shape[2:], unfolded.shape[3:], kernel_size, attrs).fold(k, unfolded)
