"""Draws the shapes and attributes of a call. The dtype is left open, so that one draw serves all fifteen."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from sample_arrays import NUMPY_DTYPES


@dataclass
class Array:
    """An input in the dtype under test, or in `other` if that is given."""

    shape: tuple[int, ...]
    seed: int
    prepare: Callable = lambda x: x
    special: bool = False
    other: np.dtype | None = None

    def build(self, dtype):
        dtype = self.other if self.other is not None and dtype in NUMPY_DTYPES else dtype
        rng = np.random.default_rng(self.seed)
        real, imaginary = rng.integers(0 if dtype.kind in "bu" else -8, 9, (2, *self.shape))
        values = real % 2 if dtype.kind == "b" else real if dtype.kind in "iu" else real / 4
        if self.special and dtype.kind in "fV":
            rare = rng.choice([np.nan, np.inf, -np.inf, -0.0], self.shape)
            values = np.where(rng.random(self.shape) < 0.2, rare, values)
        return np.asarray(self.prepare(np.asarray(values + 0.25j * imaginary if dtype.kind == "c" else values))).astype(
            dtype
        )


class Draw:
    """Hypothesis picks the seed, and every choice follows from it. `edge` forces a 0-d or an empty input."""

    seeds = st.integers(0, 2**32)
    edges = st.sampled_from([None, None, None, None, "empty", "lowest rank"])

    def __init__(self, seed, edge=None):
        self.rng, self.edge = np.random.default_rng(seed), edge

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def integers(self, count, low, high):
        return tuple(self.integer(low, high) for _ in range(count))

    def pick(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def flag(self):
        return self.pick(False, True)

    def size(self):
        return 0 if self.edge == "empty" and self.flag() else self.integer(1, 4)

    def shape(self, least=0, most=3):
        rank = least if self.edge == "lowest rank" else self.integer(min(max(least, 1), most), most)
        shape = list(self.integers(rank, 1, 4))
        if self.edge == "empty" and shape:
            shape[self.integer(0, rank - 1)] = 0
        return tuple(shape)

    def broadcastable(self, shape):
        return tuple(self.pick(n, n, 1) for n in shape[self.pick(0, self.integer(0, len(shape))) :])

    def array(self, shape=None, mixed=False, **options):
        other = self.pick(*NUMPY_DTYPES) if mixed and self.flag() else None
        return Array(self.shape() if shape is None else shape, self.integer(0, 1 << 30), other=other, **options)

    def axis(self, ndim):
        return self.integer(-ndim, ndim - 1)

    def axes(self, ndim, least=0):
        chosen = self.rng.permutation(ndim)[: self.integer(least, ndim)]
        return tuple(int(axis) - self.pick(0, ndim) for axis in chosen)

    def positions(self, size, shape=None):
        shape = self.shape(0, 2) if shape is None else shape
        found = self.rng.integers(-size, size, shape) if size else np.zeros((0,) * max(1, len(shape)))
        return np.asarray(found).astype(self.pick("int8", "int32", "int64"))
