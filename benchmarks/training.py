"""A training step of a 784-512-512-10 network on a batch of 128, near and far."""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorwire as tw
from measuring import Paired, Row, Setting, child, paired

RATE, DELAY = 0.05, 0.05  # the delay is that of a whole round trip
rng = np.random.default_rng(0)
IMAGES, LABELS = rng.normal(size=(128, 784)).astype("float32"), rng.integers(0, 10, 128)
LAYERS = [
    part.astype("float32")
    for inputs, outputs in itertools.pairwise([784, 512, 512, 10])
    for part in (rng.normal(size=(inputs, outputs)) / inputs**0.5, np.zeros(outputs))
]


def local_step(xp: Any) -> Callable[[], Any]:
    """Written by hand, with updates in place."""
    params, images, labels = [xp.array(x) for x in LAYERS], xp.asarray(IMAGES), xp.asarray(LABELS)
    rows = xp.arange(len(labels))

    def step() -> Any:
        w1, b1, w2, b2, w3, b3 = params
        h1 = xp.maximum(images @ w1 + b1, 0)
        h2 = xp.maximum(h1 @ w2 + b2, 0)
        logits = h2 @ w3 + b3
        g3 = xp.exp(logits - logits.max(axis=1, keepdims=True))
        g3 /= g3.sum(axis=1, keepdims=True)
        loss = -xp.log(g3[rows, labels]).mean()
        g3[rows, labels] -= 1
        g3 /= len(labels)
        g2 = (g3 @ w3.T) * (h2 > 0)
        g1 = (g2 @ w2.T) * (h1 > 0)
        for param, grad in zip(params, [images.T @ g1, g1.sum(0), h1.T @ g2, g2.sum(0), h2.T @ g3, g3.sum(0)]):
            param -= RATE * grad
        return loss

    return step


def remote_step() -> Callable[[], Any]:
    params, images, labels = [tw.asarray(x) for x in LAYERS], tw.asarray(IMAGES), tw.asarray(LABELS)

    def loss_of(params: list[tw.Tensor]) -> tw.Tensor:
        w1, b1, w2, b2, w3, b3 = params
        return tw.nn.cross_entropy(tw.nn.relu(tw.nn.relu(images @ w1 + b1) @ w2 + b2) @ w3 + b3, labels)

    @tw.jit
    def step() -> tw.Tensor:
        loss, grads = tw.value_and_grad(loss_of)(params)
        for param, grad in zip(params, grads):
            param -= RATE * grad
        return loss

    return step


def _train(step: Callable[[], Any], reads: int) -> list[float]:
    losses = []
    for _ in range(reads):
        for _ in range(50):
            loss = step()
        losses.append(float(loss))
    return losses


def _products_alone(setting: Setting) -> Callable[[], None]:
    """The eight matrix products of 50 steps, which both sides leave to the same library."""
    x, w1, w2, w3 = map(setting.xp.asarray, [IMAGES, *LAYERS[::2]])

    def run() -> None:
        for _ in range(50):
            h1 = x @ w1
            h2 = h1 @ w2
            g3 = h2 @ w3
            g2 = g3 @ w3.T
            _ = x.T @ (g2 @ w2.T), h1.T @ g2, h2.T @ g3
        setting.wait_local()

    return run


def step_time(setting: Setting) -> Iterator[Row]:
    remote, local = remote_step(), local_step(setting.xp)
    np.testing.assert_allclose(_train(remote, 1), _train(local, 1), rtol=1e-3)
    times = paired(lambda: _train(remote, 1), lambda: _train(local, 1), each=50, rest=0.3)
    share = paired(_products_alone(setting), lambda: _train(local, 1)).ratio
    baseline = f"{setting.local} by hand, {share:.0%} of it in matrix products"
    yield times.faster("A training step under `jit`: 784-512-512-10, batch 128", baseline, 1)


def far_away(setting: Setting) -> Iterator[Row]:
    near = remote_step()
    with child("training.py", setting.server.port) as url, tw.connect(url):
        far = remote_step()
        np.testing.assert_allclose(_train(far, 1), _train(near, 1), rtol=1e-3)
        times = paired(lambda: _train(far, 4), lambda: _train(near, 4), pairs=9)
    beyond = Paired(times.ours - 4 * DELAY, times.baseline, times.ratio - 4 * DELAY / times.baseline)
    yield beyond.at_most("200 such steps with 50 ms of latency, less the 4 reads' waits", "no delay", 1.1)


if __name__ == "__main__":
    import threading
    from pathlib import Path

    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from relay import Relay

    print(Relay(int(sys.argv[1]), delay=DELAY / 2).url, flush=True)
    threading.Event().wait()
