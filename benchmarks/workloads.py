"""Single kernels and chains of arithmetic, each written once for every library.

A workload takes a library, puts its inputs on the place, and gives the call to time, which returns a list of arrays.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Call = Callable[[], list[Any]]
ROWS, CHAIN, DROPPED = (4096, 1024), 1 << 24, 0.1
POINTS, CENTRES, FEATURES = 20_000, 64, 32


def gaussian(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _calling(lib: Any, fn: Callable[..., Any], *arrays: Any, jit: bool = False) -> Call:
    prepared = lib.prepare(fn, jit)
    return lambda: [prepared(*arrays)]


def softmax(lib: Any) -> Call:
    return _calling(lib, lambda x: lib.nn.softmax(x, -1), lib.array(gaussian(*ROWS)))


def layer_norm(lib: Any) -> Call:
    weight, bias = map(lib.array, gaussian(2, ROWS[1], seed=1))
    return _calling(lib, lib.layer_norm, lib.array(gaussian(*ROWS)), weight, bias)


def gelu(lib: Any) -> Call:
    return _calling(lib, lib.nn.gelu, lib.array(gaussian(*ROWS)))


def dropout(lib: Any) -> Call:
    draw = lib.dropout(lib.array(gaussian(*ROWS)), DROPPED)
    return lambda: [draw()]


def normal(lib: Any) -> Call:
    draw = lib.normal(lib.array(np.zeros(ROWS, np.float32)))
    return lambda: [draw()]


def gelu_chain(lib: Any, jit: bool = False) -> Call:
    def chain(x: Any) -> Any:
        return 0.5 * x * (1 + lib.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    return _calling(lib, chain, lib.array(gaussian(CHAIN)), jit=jit)


def adam_chain(lib: Any, jit: bool = False) -> Call:
    """Each call's results are the next one's inputs, so a library may write over the old ones."""

    def chain(g: Any, w: Any, m: Any, v: Any) -> list[Any]:
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * g * g
        return [w - 1e-3 * (m / 0.1) / (lib.xp.sqrt(v / 0.001) + 1e-8), m, v]

    g, *state = map(lib.array, np.random.default_rng(0).random((4, CHAIN), np.float32))
    prepared = lib.prepare(chain, jit, donate=(1, 2, 3))

    def call() -> list[Any]:
        state[:] = prepared(g, *state)
        return state

    return call


def squared_distances(points: Any, centres: Any) -> Any:
    return ((points[:, None, :] - centres[None, :, :]) ** 2).sum(-1)


def distances(lib: Any) -> Call:
    points, centres = gaussian(POINTS, FEATURES), gaussian(CENTRES, FEATURES, seed=1)
    return _calling(lib, squared_distances, lib.array(points), lib.array(centres))


def convolution(lib: Any) -> Call:
    images, filters = (
        lib.array(gaussian(16, 64, 56, 56), "images"),
        lib.array(gaussian(64, 64, 3, 3, seed=1), "filters"),
    )
    return _calling(lib, lambda x, w: lib.nn.conv2d(x, w, padding=1), images, filters)


def attention(lib: Any) -> Call:
    parts = [lib.array(part, "heads") for part in gaussian(3, 1, 12, 1024, 64)]
    return _calling(lib, lambda q, k, v: lib.nn.scaled_dot_product_attention(q, k, v, is_causal=True), *parts)


def _vector_and_matrix(lib: Any, kind: str = "") -> list[Any]:
    return [lib.bfloat16(lib.array(gaussian(4096, seed=1))), lib.bfloat16(lib.array(gaussian(4096, 4096), kind))]


def vector_matrix(lib: Any) -> Call:
    return _calling(lib, lambda v, w: v @ w, *_vector_and_matrix(lib))


def vector_linear(lib: Any) -> Call:
    return _calling(lib, lib.nn.linear, *_vector_and_matrix(lib, "dense"))
