"""tensorwire.numpy against NumPy, and its transformations against JAX and torch.func."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy

import tensorwire as tw
import tensorwire.numpy
from measuring import Row, Setting, paired
from numpy_programs import PROGRAMS

REST = 0.2  # seconds, for one side's threads to stop spinning


def numpy_programs(setting: Setting) -> Iterator[Row]:
    """Their random numbers differ, so the answers agree only as estimates."""
    for job, program in PROGRAMS.items():
        ours, theirs = partial(program, tensorwire.numpy), partial(program, numpy)
        numpy.testing.assert_allclose(ours(), theirs(), rtol=0.03)
        yield paired(ours, theirs, 5, rest=REST).at_most(job, "NumPy", 0.7)


def numpy_kernels(setting: Setting) -> Iterator[Row]:
    x = numpy.random.default_rng(0).normal(size=10_000_000)
    calls: dict[str, Callable[[Any, Any], Any]] = {
        "`median` of 10M float64": lambda np, x: np.median(x),
        "`histogram` of them, in 100 bins": lambda np, x: np.histogram(x, 100)[0],
        "`lstsq` of them, as 1M rows of 10": lambda np, x: np.linalg.lstsq(x.reshape(-1, 10), x[:1_000_000])[0],
    }
    remote = tw.asarray(x)
    for job, call in calls.items():
        ours, theirs = (lambda call=call: call(tensorwire.numpy, remote).get()), partial(call, numpy, x)
        numpy.testing.assert_allclose(ours(), theirs())
        yield paired(ours, theirs, 7, rest=REST).at_most(job, "NumPy", 1.1)


def _laplacian(u: Any) -> Any:
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def _diffused(u: Any) -> Any:
    if not isinstance(u, tw.Tensor):
        return u.at[1:-1, 1:-1].add(0.2 * _laplacian(u))
    u = u.copy()
    u[1:-1, 1:-1] += 0.2 * _laplacian(u)
    return u


def _moved(np: Any, state: Any) -> Any:
    position, velocity, mass = state
    gaps = position[None, :, :] - position[:, None, :]
    squares = np.sum(gaps**2, axis=-1) + 0.01
    velocity = velocity + 1e-3 * np.sum(gaps * (mass / (squares * np.sqrt(squares)))[..., None], axis=1)
    return position + 1e-3 * velocity, velocity, mass


def _stepped(step: Callable[[Any], Any], state: Any, wait: Callable[[Any], Any], steps: int) -> Any:
    for _ in range(steps):
        state = step(state)
    wait(state)
    return state


def numpy_under_jit(setting: Setting) -> Iterator[Row]:
    import jax

    jax.config.update("jax_enable_x64", True)
    rng = numpy.random.default_rng(0)
    bodies = rng.normal(size=(2000, 3)), rng.normal(size=(2000, 3)), rng.random(2000) / 2000
    jobs = [
        ("A step of the stencil under `jit`", _diffused, _diffused, rng.random((1000, 1000)), 50),
        (
            "An N-body step under `jit`, 2,000 bodies",
            partial(_moved, tensorwire.numpy),
            partial(_moved, jax.numpy),
            bodies,
            5,
        ),
    ]
    for job, step, jax_step, start, steps in jobs:
        ours = partial(_stepped, tw.jit(step), jax.tree.map(tw.asarray, start), lambda _: tw.synchronize(), steps)
        theirs = partial(_stepped, jax.jit(jax_step), jax.device_put(start), jax.block_until_ready, steps)
        jax.tree.map(partial(numpy.testing.assert_allclose, atol=1e-9), tw.to_numpy(ours()), theirs())
        yield paired(ours, theirs, 9, steps, REST).at_most(job, "JAX", 1.1)


def per_example_gradients(setting: Setting) -> Iterator[Row]:
    import torch

    rng = numpy.random.default_rng(0)
    weights = [(rng.normal(size=shape) / 8).astype("float32") for shape in [(64, 128), (128,), (128, 10), (10,)]]
    batch = rng.normal(size=(256, 64)).astype("float32"), rng.integers(0, 10, 256)

    def loss(xp: Any, cross_entropy: Any, weights: Any, x: Any, label: Any) -> Any:
        return cross_entropy(xp.tanh(x @ weights[0] + weights[1]) @ weights[2] + weights[3], label)

    mapped = tw.vmap(tw.value_and_grad(partial(loss, tw, tw.nn.cross_entropy)), (None, 0, 0))
    torch_mapped = torch.func.vmap(
        torch.func.grad_and_value(partial(loss, torch, torch.nn.functional.cross_entropy)), (None, 0, 0)
    )
    given, torch_given = ((list(map(to, weights)), *map(to, batch)) for to in (tw.asarray, torch.asarray))
    for found, expected in zip(mapped(*given)[1], torch_mapped(*torch_given)[0], strict=True):
        numpy.testing.assert_allclose(found.numpy(), expected, atol=1e-5)
    jobs = {
        "Per-example gradients of a 64-128-10 network by `vmap`, batch 256": mapped,
        "The same under `jit`": tw.jit(mapped),
    }
    for job, fn in jobs.items():
        ours = partial(_stepped, lambda _, fn=fn: fn(*given), None, lambda _: tw.synchronize(), 20)
        theirs = partial(_stepped, lambda _: torch_mapped(*torch_given), None, lambda _: None, 20)
        yield paired(ours, theirs, 9, 20, REST).at_most(job, "`torch.func`", 1.5)
