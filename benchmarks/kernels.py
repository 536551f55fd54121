"""Large ops. Each function of `xp` is run unchanged by both sides."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorwire as tw
from measuring import MIB, Memory, Row, Setting, memory_row, paired


def gelu(xp: Any, x: Any) -> list[Any]:
    return [0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))]


def adam(xp: Any, w: Any, g: Any, m: Any, v: Any) -> list[Any]:
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return [w - 1e-3 * (m / 0.1) / (xp.sqrt(v / 0.001) + 1e-8), m, v]


def _compare(setting: Setting, ours: Callable[..., Any], fn: Callable[..., Any], arrays: Any, rest: float) -> Any:
    remote, local = [tw.asarray(x) for x in arrays], [setting.xp.asarray(x) for x in arrays]
    for actual, expected in zip(ours(*remote), fn(setting.xp, *local), strict=True):
        np.testing.assert_allclose(actual.numpy(), setting.host(expected), rtol=1e-5)
    return paired(
        lambda: (ours(*remote), tw.synchronize()), lambda: (fn(setting.xp, *local), setting.wait_local()), rest=rest
    )


def chains(setting: Setting) -> Iterator[Row]:
    arrays, factor = np.random.default_rng(0).random((4, 1 << 24), np.float32), 2.5 if setting.xp is np else 3
    for name, fn, operands in ("GELU", gelu, arrays[:1]), ("An Adam update", adam, arrays):

        def eager(*tensors: tw.Tensor, fn: Any = fn) -> Any:
            return fn(tw, *tensors)

        times = _compare(setting, eager, fn, operands, 0.05)
        yield times.faster(f"{name} in plain arithmetic, 2^24 float32", setting.local, factor)
        yield _compare(setting, tw.jit(eager), fn, operands, 0.05).faster("The same under `jit`", setting.local, factor)


def matmul(setting: Setting) -> Iterator[Row]:
    side = 2048 if setting.xp is np else 8192  # so that it is a large op on a GPU too
    arrays = np.random.default_rng(0).random((2, side, side), np.float32)
    times = _compare(setting, lambda a, b: [a @ b], lambda xp, a, b: [a @ b], arrays, 0.3)
    yield times.at_most(f"{side}x{side} float32 matmul", setting.local, 1.05)


def freeing(setting: Setting) -> Iterator[Row]:
    x = one = tw.ones(MIB, dtype="float32")
    tw.synchronize()
    memory = Memory(setting.server.process.pid)
    for _ in range(256):
        x = x + one
    assert x[-1].item() == 257
    yield memory_row("256 dependent adds on 4 MiB: the server's extra memory", memory.extra(), 32 * MIB)
