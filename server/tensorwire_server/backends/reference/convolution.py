"""Convolution as matrix products with laid-out windows, a few images at a time.

A weight joins `images`, which are cut into windows, and `features`, which have one position for each window. A
convolution goes from images to features and a transposed one goes back, so each is the other's input gradient.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, cast_bytes, kernel
from tensorwire_server.backends.reference.windows import Windows, as_nchw
from tensorwire_shared.limits import MIB
from tensorwire_shared.ops.images import channels_first

_PART_BYTES = 64 * MIB  # how much to lay out at a time, if one image's windows fit


class _Convolution:
    def __init__(self, k: Context, attrs: Mapping[str, Any]) -> None:
        y, x, weight = k.inputs if k.name == "convolution_backward" else (k.out, *k.inputs[:2])
        self.k, self.layout, self.transposed = k, attrs["layout"] or x.layout, attrs.get("transposed", False)
        images, features = (channels_first(spec, self.layout) for spec in ((y, x) if self.transposed else (x, y)))
        self.windows = windows = Windows.of(images[2:], features[2:], weight.shape[2:], attrs)
        groups, self.positions = attrs["groups"], math.prod(windows.counts)
        self.filters = groups, weight.shape[0] // groups, math.prod(weight.shape[1:])
        laid_out = (groups * self.filters[2] + features[1]) * self.positions
        each = (laid_out + images[1] * math.prod(windows.padded_size)) * k.dtype.itemsize
        self.batch = images[0]
        self.at_once = max(1, min(self.batch, _PART_BYTES // max(1, each + weight.size * k.dtype.itemsize)))
        self.workspace = (self.at_once + 1) * weight.size * k.dtype.itemsize + self.at_once * each

    def _parts(self, *arrays: Array) -> Iterator[list[Array]]:
        for start in range(0, self.batch, self.at_once):
            yield [as_nchw(x[start : start + self.at_once], self.layout) for x in arrays]

    def _columns(self, images: Array) -> Array:
        groups, _, depth = self.filters
        return self.windows.unfold(self.k, images).reshape(len(images), groups, depth, self.positions)

    def _by_group(self, features: Array) -> Array:
        return features.reshape(len(features), *self.filters[:2], self.positions)

    def across(self, source: Array, weight: Array, shape: tuple[int, ...], to_images: bool) -> Array:
        k, filters = self.k, weight.reshape(self.filters)
        if not weight.size or 0 in shape:
            return k.xp.zeros(shape, dtype=k.dtype)
        result = k.xp.empty(shape, dtype=k.dtype)
        for part, out in self._parts(source, result):
            if to_images:
                unfolded = (*out.shape[:2], math.prod(self.windows.kernel_size), *self.windows.counts)
                out[...] = self.windows.fold(k, (filters.swapaxes(1, 2) @ self._by_group(part)).reshape(unfolded))
            else:
                out[...] = (filters @ self._columns(part)).reshape(out.shape)
        return result

    def weight_gradient(self, images: Array, features: Array) -> Array:
        total = self.k.xp.zeros(self.filters, dtype=self.k.dtype)
        for some_images, some_features in self._parts(images, features) if total.size else ():
            total += (self._by_group(some_features) @ self._columns(some_images).swapaxes(2, 3)).sum(axis=0)
        return total


def _workspace(k: Context, attrs: dict[str, Any]) -> int:
    return int(_Convolution(k, attrs).workspace + cast_bytes(k, attrs))


@kernel("convolution", "conv2d", extra=_workspace)
def _convolution(k: Context, x: Array, weight: Array, bias: Array | None = None, **attrs: Any) -> Array:
    plan = _Convolution(k, attrs)
    result = plan.across(k.cast(x), k.cast(weight), k.out.shape, to_images=plan.transposed)
    if bias is not None:
        result += k.cast(bias).reshape(bias.shape + (1,) * (x.ndim - 2 if plan.layout == "NCHW" else 0))
    return result


@kernel("convolution_backward", extra=_workspace)
def _convolution_backward(
    k: Context, g: Array, x: Array, weight: Array, *, gradients: tuple[bool, ...], **attrs: Any
) -> Any:
    plan, g, results = _Convolution(k, attrs), k.cast(g), []
    if gradients[0]:
        results.append(plan.across(g, k.cast(weight), x.shape, to_images=not plan.transposed))
    if gradients[1]:
        images, features = (g, k.cast(x)) if plan.transposed else (k.cast(x), g)
        results.append(plan.weight_gradient(images, features).reshape(weight.shape))
    if gradients[2]:
        results.append(as_nchw(g, plan.layout).sum(axis=(0, *range(2, g.ndim))))
    return results if len(results) > 1 else results[0]
