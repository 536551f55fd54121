"""Random kernels.

The generator is counter-based: element i's bits are SplitMix64's output for i, keyed twice. It is written in array
ops, so every back end, however it cuts the array up, draws the same numbers from the same key.
"""

import functools
import hashlib
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, kernel
from tensorwire_shared import dtypes
from tensorwire_shared.scalar import Scalar

_U = np.uint64
MULTIPLIERS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
FAIR_SPAN = 1 << 24  # up to this many integers, the bias of a plain remainder is under 2**-40


@functools.lru_cache(64)
def secrets_of(key: tuple[int, ...]) -> tuple[int, ...]:
    """What is added to the counter, and what the bits are whitened with."""
    return struct.unpack("<QQ", hashlib.blake2b(repr(key).encode(), digest_size=16).digest())


def highest_below(low: float, high: float, dtype: dtypes.DType) -> float:
    """Rounding could reach `high`, which a uniform draw leaves out."""
    return max(float(dtype.type(low)), float(np.nextafter(dtype.type(high), dtype.type(-np.inf))))


def _bits(xp: Any, key: tuple[int, ...], start: int, stop: int) -> Array:
    offset, whitening = map(_U, secrets_of(key))
    z = xp.arange(start, stop, dtype=_U)
    z *= _U(MULTIPLIERS[0])
    z += offset
    z ^= z >> _U(30)
    z *= _U(MULTIPLIERS[1])
    z ^= whitening
    z ^= z >> _U(27)
    z *= _U(MULTIPLIERS[2])
    z ^= z >> _U(31)
    return z


def _unit(bits: Array, dtype: dtypes.DType) -> Array:
    """Evenly spread over [0, 1), with as many bits as the dtype holds."""
    width = 53 if dtype == dtypes.float64 else 24
    return (bits >> _U(64 - width)).view(np.int64).astype(dtype) * 2.0**-width


def _draw(k: Context, dtype: dtypes.DType, values: Callable[[Any, int, int], Array]) -> Array:
    return k.backend.generate(k.out.shape, dtype, values)


@kernel("random_uniform")
def _uniform(k: Context, *key: int, low: float, high: float, **attrs: Any) -> Array:
    dtype, top = k.dtype, highest_below(low, high, k.out.dtype)
    return _draw(k, dtype, lambda xp, i, j: xp.minimum(_unit(_bits(xp, key, i, j), dtype) * (high - low) + low, top))


@kernel("random_normal")
def _normal(k: Context, *key: int, mean: float, std: float, **attrs: Any) -> Array:
    dtype = k.dtype

    def box_muller(xp: Any, start: int, stop: int) -> Array:
        bits = _bits(xp, key, start, stop)
        radius = xp.sqrt(-2 * xp.log(1 - _unit(bits, dtypes.float64))).astype(dtype)
        turn = _unit(bits << _U(40) if dtype == dtypes.float32 else _bits(xp, (*key, -1), start, stop), dtype)
        return radius * xp.cos(turn * (2 * math.pi)) * std + mean

    return _draw(k, dtype, box_muller)


@kernel("random_integers")
def _integers(k: Context, *key: int, low: Scalar, high: Scalar, **attrs: Any) -> Array:
    first: Any = low.item()
    span, dtype = high.item() - first, k.dtype
    last_fair = _U((1 << 64) - (1 << 64) % span - 1)

    def values(xp: Any, start: int, stop: int) -> Array:
        bits, attempt = _bits(xp, key, start, stop), 0
        while span > FAIR_SPAN and bool((bits > last_fair).any()):
            attempt -= 1
            bits = xp.where(bits > last_fair, _bits(xp, (*key, attempt), start, stop), bits)
        return ((bits % _U(span) if span < 1 << 64 else bits) + _U(first % (1 << 64))).astype(dtype)

    return _draw(k, dtype, values)


@kernel("random_permutation", extra=lambda k, attrs: 16 * k.out.size)
def _permutation(k: Context, *key: int, **attrs: Any) -> Array:
    return k.xp.argsort(_draw(k, dtypes.uint64, lambda xp, i, j: _bits(xp, key, i, j)))


def kept(xp: Any, key: tuple[int, ...], start: int, stop: int, p: float) -> Array:
    """Which of the elements from `start` to `stop` dropout keeps."""
    return _unit(_bits(xp, key, start, stop), dtypes.float32) >= p


@kernel("dropout", workspace=1.5)
def _dropout(k: Context, x: Array, *key: int, p: float) -> Array:
    keep = _draw(k, dtypes.bool_, lambda xp, i, j: kept(xp, key, i, j, p))
    return k.xp.where(keep, x * (1 / (1 - p) if p < 1 else 0), k.dtype.type(0))
