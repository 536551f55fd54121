"""Every op under vmap, with each choice of operands mapped, gives what a Python loop does."""

import dataclasses
import itertools

import numpy as np
import pytest

import tensorwire as tw
from gradients.rule_samples import COMPOSED, OP_SAMPLES
from ops.cases import CASES
from ops.drawing import Array, Draw
from tensorwire.tensor.dispatch import dispatch
from tensorwire.tracing.batching import RULES
from tensorwire_shared.ops import OPS

LOOPED = {"bincount", "bitcast", "convolve", "histogram", "lstsq", "random_permutation", "repeat_positions"}
NO_OPERANDS = {"zeros", "ones", "arange", "linspace", "eye"}
DYNAMIC = {name for name, op in OPS.items() if op.dynamic}
pytestmark = pytest.mark.filterwarnings("ignore")


def test_each_op_has_a_rule_or_is_known_to_loop():
    assert sorted([*RULES, *LOOPED, *NO_OPERANDS, *DYNAMIC, "run"]) == sorted(OPS)


def examples(x, dtype):
    if isinstance(x, Array):
        return [dataclasses.replace(x, seed=x.seed + n).build(np.dtype(dtype)) for n in range(3)]
    return [x, np.flip(x), np.roll(x, 1)] if isinstance(x, np.ndarray) else [x] * 3


def choices(inputs):
    """Each tensor alone, and all of them."""
    tensors = [n for n, x in enumerate(inputs) if isinstance(x, Array | np.ndarray)]
    return sorted({*itertools.combinations(tensors, 1), tuple(tensors)} - {()})


def compare(name, inputs, attrs, dtype):
    given, compared = [examples(x, dtype) for x in inputs], 0

    def fn(*operands):
        return dispatch(name, operands, attrs)

    for mapped in choices(inputs):
        try:
            looped = tw.to_numpy([fn(*(x[i if n in mapped else 0] for n, x in enumerate(given))) for i in range(3)])
        except tw.TensorwireError:
            continue
        arguments = [np.stack(x) if n in mapped else x[0] for n, x in enumerate(given)]
        found = tw.to_numpy(tw.vmap(fn, [0 if n in mapped else None for n in range(len(given))])(*arguments))
        expected = [np.stack(results) for results in zip(*looped)]
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
        for one, other in zip(found, expected):
            np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-9, err_msg=f"{mapped} {attrs} {inputs}")
        compared += 1
    return compared


@pytest.mark.parametrize("name", sorted(set(CASES) - NO_OPERANDS - DYNAMIC - {"full"}))
def test_an_op_agrees_with_a_loop(name):
    count = 40 if name in ("getitem", "setitem", "scatter_add", "matmul") else 2 if OPS[name].elementwise else 6
    draws = [Draw(1, "lowest rank"), Draw(2, "empty"), *map(Draw, range(3, 3 + count))]
    calls = [CASES[name].draw(d) for d in draws]
    assert sum(compare(name, *call, "float64") or compare(name, *call, "int64") for call in calls)


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def as_loss(fn):
    return lambda *xs: sum(tw.sum(tw.real(tw.sin(out))) for out in listed(fn(*xs)))


def close(found, expected):
    for one, other in zip(*tw.to_numpy([found, expected]), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-7, atol=1e-7)


def samples_of(name):
    """Those that can be traced. Reading a mask or setting a seed cannot."""
    samples = OP_SAMPLES.get(name, []) + COMPOSED.get(name, [])
    for fn, arrays in samples[:: max(1, len(samples) // 4)]:
        try:
            tw.jit(tw.value_and_grad(as_loss(fn), range(len(arrays))))(*map(tw.asarray, arrays))
        except tw.ProgramError:
            continue
        yield as_loss(fn), arrays


@pytest.mark.parametrize("name", sorted({*OP_SAMPLES, *COMPOSED} - DYNAMIC))
def test_gradients_inside_and_outside_agree_with_a_loop(name):
    for loss, arrays in samples_of(name):
        everything = tuple(range(len(arrays)))
        for mapped in {everything, everything[:1], everything[-1:]}:
            axes = [0 if n in mapped else None for n in everything]
            stacks = [np.stack([x, x * 0.999]) if n in mapped else x for n, x in enumerate(arrays)]
            each = [[x[i] if n in mapped else x for n, x in enumerate(stacks)] for i in range(2)]
            looped = [tw.stack(g) for g in zip(*(tw.value_and_grad(loss, everything)(*xs)[1] for xs in each))]
            close(tw.vmap(tw.value_and_grad(loss, everything), axes)(*stacks)[1], looped)
            outside = tw.value_and_grad(lambda *xs, f=loss, a=axes: tw.vmap(f, a)(*xs).sum(), everything)(*stacks)[1]
            close(outside, [g if n in mapped else g.sum(0) for n, g in enumerate(looped)])


@pytest.mark.parametrize(
    "key",
    [
        lambda i: (i, slice(None), i),
        lambda i: (slice(None), i, None, i[::-1]),
        lambda i: (..., i[0]),
        lambda i: (0, slice(None), i),
        lambda i: (slice(1, None), i[:, None], i),
        lambda i: (None, i[0], ..., i[1]),
    ],
)
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_picked_axes_land_where_they_do_in_a_loop(key, axes):
    xs, positions = np.arange(180.0).reshape(3, 3, 4, 5), np.array([[0, 2], [2, 1], [1, 0]])

    def fn(x, i):
        y = x * 1
        y[key(i)] = -x[key(i)]
        y.T[1:][key(i)] = i[0]
        return x[key(i)], y, tw.value_and_grad(lambda x: (x[key(i)] ** 2).sum())(x)[1]

    arguments = [tw.asarray(x if axis == 0 else x[0]) for x, axis in zip((xs, positions), axes)]
    each = [[x[n] if axis == 0 else x for x, axis in zip(arguments, axes)] for n in range(3)]
    expected = [tw.stack(parts) for parts in zip(*itertools.starmap(fn, each))]
    close(tw.vmap(fn, axes)(*arguments), expected)
    _, total = tw.value_and_grad(lambda x: (tw.vmap(fn, axes)(x, arguments[1])[0] ** 2).sum())(arguments[0])
    close([total], [expected[2] if axes[0] == 0 else expected[2].sum(0)])
