"""Max pooling as a generated loop, which takes a strided view of the images for each position in the window.

ATen's kernel for the CPU branches on every element, and takes several times as long.
"""

import functools
import math
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array, Backend, Kernel, Space
from tensorwire_server.backends.loops.graph import Expr, where
from tensorwire_server.backends.loops.kernels import Target, loop_kernel
from tensorwire_server.backends.loops.recipes import Case, Context, Recipe, shapes_of, space_of
from tensorwire_server.backends.reference import Context as ArrayContext
from tensorwire_server.backends.reference.windows import Windows, as_nchw, in_layout
from tensorwire_shared import dtypes
from tensorwire_shared.ops.images import channels_first
from tensorwire_shared.specs import spec_of

_MAX_TAPS = 16


def _space(case: Case) -> Space:
    return space_of(case.out.shape, (), shapes_of(case.inputs), [spec.shape for spec in case.outputs])


def _largest(offsets: list[int], k: Context, corner: Expr, first: Expr, *taps: Expr, **attrs: Any) -> list[Expr]:
    """The first of equal elements wins, but the last NaN. Padding never does, even in a window that is all -inf."""
    best, offset = taps[0].like(-math.inf), k.graph.constant(-1, dtypes.int32)
    for tap, own in zip(taps, offsets, strict=True):
        wins = (tap > best) | tap.is_nan()
        best, offset = where(wins, tap, best), where(wins, k.given(own, dtypes.int32), offset)
    return [best, where(offset < 0, first, corner + offset.cast(dtypes.int64))]


def max_pool_kernel(backend: Backend, target: Target, case: Case) -> Kernel | None:
    (x,), out, layout = case.inputs, case.out, case.out.layout.value
    (batch, channels, *size), counts = channels_first(x, layout), channels_first(out, layout)[2:]
    windows = Windows.of(tuple(size), counts, case.attrs["kernel_size"], case.attrs)
    padded_size = math.prod(windows.padded_size)
    if not x.size or math.prod(windows.kernel_size) > _MAX_TAPS or padded_size > min(1 << 28, 4 * math.prod(size)):
        return None
    offsets = [row * size[1] + column for row, column in np.ndindex(*windows.kernel_size)]
    plane = spec_of((1, 1, *counts) if layout == "NCHW" else (1, *counts, 1), dtypes.int64)
    recipe = Recipe(functools.partial(_largest, offsets), _space)
    loop = loop_kernel(
        target, Case(case.call, (plane, plane, *[out] * len(offsets)), case.outputs), {case.name: recipe}
    )
    if loop is None:
        return None
    context = ArrayContext(backend, case.name, case.inputs, out, out.dtype)

    def fn(images: Array) -> Any:
        rows, columns = (
            np.arange(count) * step - margin for count, step, margin in zip(counts, windows.stride, windows.padding)
        )
        corner, first = rows[:, None] * size[1] + columns, rows.clip(0)[:, None] * size[1] + columns.clip(0)
        taps = windows.taps(windows.padded(context, as_nchw(images, layout), -math.inf))
        return loop.fn(
            corner.reshape(plane.shape), first.reshape(plane.shape), *[in_layout(tap, layout) for tap in taps]
        )

    padded_bytes = batch * channels * padded_size * x.dtype.itemsize if any(windows.padding) else 0
    return Kernel(case.call, case.inputs, case.outputs, fn, padded_bytes + 2 * plane.nbytes)
