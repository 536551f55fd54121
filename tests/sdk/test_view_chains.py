"""A view of a view of a view is the same view as NumPy's, and a write to it costs no more than to the first."""

import random

import numpy as np
import pytest

import tensorwire as tw


def next_view(rng, array):
    """Source text for a view that keeps most of the elements."""
    kind = rng.choice(["transpose", "reshape", "reshape", "flip", "trim", "new axis", "stride"])
    if kind == "transpose":
        return f"x.transpose({rng.sample(range(array.ndim), array.ndim)})"
    if kind == "reshape":
        shape, rest = [], array.size
        for _ in range(rng.randrange(3)):
            shape.append(rng.choice([n for n in range(1, rest + 1) if rest % n == 0] or [0]))
            rest //= shape[-1] or 1
        try:
            array.reshape((*shape, rest), copy=False)
        except ValueError:
            return "x[...]"
        return f"x.reshape({(*shape, rest)})"
    if kind == "new axis":
        return "x[None]" if array.ndim < 4 else "x[-1]" if array.size else "x[...]"
    axis = rng.randrange(array.ndim)
    parts = {"flip": ["::-1"], "trim": ["1:", ":-1"], "stride": ["::2", "1::3", "::-2"]}[kind]
    shrinks = kind != "flip" and (array.shape[axis] < 4 or rng.random() < 0.6)
    return f"x[{':, ' * axis}{':' if shrinks else rng.choice(parts)}]"


ROOTS = {
    "plain": lambda xp, data: xp.asarray(data),
    "real part": lambda xp, data: xp.asarray(data * (1 + 1j)),
    "computed row": lambda xp, data: xp.asarray(np.stack([data, -data])),
    "tagged": lambda xp, data: data if xp is np else tw.asarray(data, layout="NHWC"),
}


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("seed", range(12))
def test_long_random_chains(session, root, seed):
    rng = random.Random(seed)
    shape = rng.choice([(6, 5, 4, 3), (11, 2, 3, 7), (4, 4, 4, 4)])
    data = np.arange(float(np.prod(shape))).reshape(shape)
    array, tensor = ROOTS[root](np, data.copy()), ROOTS[root](tw, data)
    expected, x = {"real part": (array.real, tensor.real), "computed row": (array[1], tensor[tw.asarray(1)])}.get(
        root, (array, tensor)
    )
    history = []
    for step in range(80):
        history.append(next_view(rng, expected))
        expected, x = eval(history[-1], {"x": expected}), eval(history[-1], {"x": x})
        layout, change = x.layout, np.arange(expected.size).reshape(expected.shape) + step
        expected += change
        x += change
        assert (x.shape, x.layout) == (expected.shape, layout), history
        if step % 8 == 7:
            assert (x.tolist(), tensor.tolist()) == (expected.tolist(), array.tolist()), history


LOOPS = {
    "transposes": lambda x: x.T,
    "a shrinking slice": lambda x: x[1:],
    "slices and reshapes": lambda x: x.reshape(-1)[4:].reshape(-1, 4),
    "flips": lambda x: x[::-1, None][:, 0],
}


@pytest.mark.parametrize("start", [lambda x: x, lambda x: x[None][tw.asarray(0)]], ids=["root", "computed"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_write_takes_a_bounded_number_of_instructions(session, loop, start):
    def ids_for(steps):
        x, before = start(tw.zeros((500, 4))), next(session.ids)
        for _ in range(steps):
            x = LOOPS[loop](x)
            x += 1
        assert x.min().item() == x.max().item() == steps
        return next(session.ids) - before

    assert ids_for(400) < 13 * ids_for(40)


def test_slices_of_a_tagged_tensor_stay_short(session):
    x = tw.asarray(np.zeros((300, 2, 2, 2)), layout="NHWC")
    for _ in range(200):
        x = x[1:, ..., ::-1]
    before = next(session.ids)
    x += 1
    assert (x.sum().item(), x.layout) == (800, tw.Layout.NHWC)
    assert next(session.ids) - before < 20


def test_gradients_pass_through_a_shortened_chain(session):
    w = tw.ones((5, 4))
    w.stop_gradient = False
    root = x = w * 1
    for _ in range(11):
        x = x.T[::-1]
    x = x[1:]
    x *= 3
    root.sum().backward()
    assert w.grad.tolist() == root.tolist()
    assert w.grad.sum().item() == 50
