"""Local JAX on the CPU: everything under `jax.jit`, with channels last and with its state donated."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from libraries.base import DECAY, MOMENTUM, RATE, Arrays, Library, Loss

BETAS, EPS = (0.9, 0.999), 1e-8


class Layers:
    """The part of torch.nn.functional that the workloads use, in JAX's layouts."""

    relu, softmax = staticmethod(jax.nn.relu), staticmethod(jax.nn.softmax)
    gelu = staticmethod(functools.partial(jax.nn.gelu, approximate=False))
    scaled_dot_product_attention = staticmethod(jax.nn.dot_product_attention)

    @staticmethod
    def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
        return x @ weight if bias is None else x @ weight + bias

    @staticmethod
    def embedding(ids: Array, weight: Array) -> Array:
        return weight[ids]

    @staticmethod
    def conv2d(x: Array, weight: Array, padding: int) -> Array:
        numbers = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, weight, (1, 1), [(padding, padding)] * 2, dimension_numbers=numbers)

    @staticmethod
    def max_pool2d(x: Array, size: int) -> Array:
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, size, size, 1), (1, size, size, 1), "VALID")

    @staticmethod
    def cross_entropy(logits: Array, labels: Array) -> Array:
        return jnp.mean(jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0])


def adamw(w: Array, g: Array, m: Array, v: Array, count: Array) -> tuple[Array, Array, Array]:
    m, v = BETAS[0] * m + (1 - BETAS[0]) * g, BETAS[1] * v + (1 - BETAS[1]) * g * g
    direction = m / (1 - BETAS[0] ** count) / (jnp.sqrt(v / (1 - BETAS[1] ** count)) + EPS)
    return w - RATE * (direction + DECAY * w), m, v


class Jax(Library):
    xp, nn = jnp, Layers
    layouts: ClassVar[Mapping[str, Sequence[int]]] = {
        "images": (0, 2, 3, 1),
        "filters": (2, 3, 1, 0),
        "dense": (1, 0),
        "heads": (0, 2, 1, 3),
    }

    def upload(self, values: np.ndarray) -> Array:
        return jnp.array(values)

    def download(self, array: Array) -> np.ndarray:
        return np.array(array, np.float32)  # a copy, since a buffer that NumPy shares cannot be donated

    def wait(self, results: Sequence[Array]) -> None:
        jax.block_until_ready(results)

    def prepare(self, fn: Callable[..., Any], jit: bool = False, donate: Sequence[int] = ()) -> Callable[..., Any]:
        return jax.jit(fn, donate_argnums=donate)

    def bfloat16(self, array: Array) -> Array:
        return array.astype(jnp.bfloat16)

    def heads(self, x: Array) -> Array:
        return x

    def normal(self, like: Array) -> Callable[[], Array]:
        return self._drawing(lambda key, x: jax.random.normal(key, x.shape, x.dtype), like)

    def dropout(self, x: Array, p: float) -> Callable[[], Array]:
        return self._drawing(lambda key, x: jnp.where(jax.random.bernoulli(key, 1 - p, x.shape), x / (1 - p), 0), x)

    def _drawing(self, draw: Callable[[Array, Array], Array], x: Array) -> Callable[[], Array]:
        key = jax.random.key(0)

        @jax.jit
        def advance(key: Array, x: Array) -> tuple[Array, Array]:
            key, spent = jax.random.split(key)
            return key, draw(spent, x)

        def call() -> Array:
            nonlocal key
            key, result = advance(key, x)
            return result

        return call

    def layer_norm(self, x: Array, weight: Array, bias: Array) -> Array:
        return jax.nn.standardize(x, epsilon=1e-5) * weight + bias

    def batch_norm(self, x: Array, params: Arrays, stats: Arrays, name: str) -> Array:
        mean, count = x.mean((0, 1, 2)), x.size // x.shape[-1]
        variance = (x * x).mean((0, 1, 2)) - mean * mean
        for key, value in (f"{name}.mean", mean), (f"{name}.var", variance * count / (count - 1)):
            stats[key] = (1 - MOMENTUM) * stats[key] + MOMENTUM * value
        return (x - mean) * (jax.lax.rsqrt(variance + 1e-5) * params[f"{name}.scale"]) + params[f"{name}.shift"]

    def spatial_mean(self, images: Array) -> Array:
        return images.mean((1, 2))

    def trainer(self, loss_of: Loss, params: Arrays, stats: Arrays, *batch: Array) -> Callable[[], Array]:
        def forward(params: Arrays, stats: Arrays, *batch: Array) -> tuple[Array, Arrays]:
            stats = dict(stats)
            return loss_of(params, stats, *batch), stats

        @functools.partial(jax.jit, donate_argnums=0)
        def update(state: Any, *batch: Array) -> tuple[Any, Array]:
            params, means, squares, stats, count = state
            (loss, stats), grads = jax.value_and_grad(forward, has_aux=True)(params, stats, *batch)
            moved = {name: adamw(params[name], grads[name], means[name], squares[name], count + 1) for name in params}
            return (*({name: parts[n] for name, parts in moved.items()} for n in range(3)), stats, count + 1), loss

        state = params, *(jax.tree.map(jnp.zeros_like, params) for _ in range(2)), stats, jnp.zeros(())

        def step() -> Array:
            nonlocal state
            state, loss = update(state, *batch)
            return loss

        return step
