"""Views and in-place writes behave as NumPy's."""

import math
import operator
import random

import numpy as np
import pytest

import tensorwire as tw
from sample_arrays import assert_same


def basic_key(rng, shape):
    key = []
    for size in shape[: rng.randint(0, len(shape))]:
        if size and rng.random() < 0.25:
            key.append(rng.randrange(-size, size))
        else:
            start, stop = rng.choice([(None, None), (None, None), (1, None), (None, -1), (-2, None)])
            key.append(slice(start, stop, rng.choice([None, None, 2, -1])))
    if rng.random() < 0.15:
        key.insert(rng.randint(0, len(key)), None)
    return (*key, ...)


def computed_key(rng, shape):
    """Source text for a basic key whose integers are computed: scalars in NumPy, and 0-d tensors here."""
    return ", ".join(f"xp.asarray([{part}])[0]" if type(part) is int else repr(part) for part in basic_key(rng, shape))


def any_key(rng, array):
    """Source text for a key. Positions are distinct, since the winner among repeats is not defined on a GPU."""
    kind = rng.choice(["basic", "basic", "element", "mask", "row mask", "positions"]) if array.size else "basic"
    if kind == "basic" or not array.ndim:
        return repr(basic_key(rng, array.shape))
    if kind == "element":
        return repr(tuple(map(rng.randrange, array.shape)))
    if kind == "mask":
        return f"x % 3 == {rng.randrange(3)}"
    if kind == "row mask":
        return f"xp.asarray({[rng.random() < 0.5 for _ in array]})"
    axis = rng.randrange(array.ndim)
    positions = rng.sample(range(array.shape[axis]), rng.randint(1, array.shape[axis]))
    return ":, " * axis + rng.choice(["{}", "xp.asarray({})"]).format(positions)


def other_shape(rng, size):
    first = rng.choice([n for n in range(1, size + 1) if size % n == 0] or [0])
    return rng.choice([(size,), (first, size // (first or 1)), (size // (first or 1), 1, first)])


def statement(rng, x, y):
    """A line that may write to `x`, read `y`, and bind `new`."""
    key, number, sign = any_key(rng, x), rng.randint(1, 9), rng.choice("+-*^")
    lines = [
        f"new = x[{basic_key(rng, x.shape)}]",
        f"new = x[{basic_key(rng, x.shape)}]",
        f"new = xp.permute_dims(x, {rng.sample(range(x.ndim), x.ndim)})",
        f"new = xp.reshape(x, {other_shape(rng, x.size)})",
        f"new = xp.reshape(x.T, {other_shape(rng, x.size)})",
        f"new = own(x[{key}])" if "asarray" in key or ":," in key or "[" in key else f"new = x[{key}]",
        f"new = x[{computed_key(rng, x.shape)}]",
        f"x[{computed_key(rng, x.shape)}] {sign}= {number}",
        "new = own(x.T + 1)",
        "new = x.copy()",
        f"x {sign}= {number}",
        f"x[{key}] = {number}",
        f"x[{key}] {sign}= {number}",
        f"x[{key}] = x[{key}] * 2 + 1",
        f"x[{key}] = y.sum()",
        "x += xp.flip(x)",
        f"x.T[{basic_key(rng, x.T.shape)}] -= {number}",
    ]
    if x.ndim:
        lines += ["x[1:] = x[:-1]", "x[:-1] += x[1:]", "x[...] = x[::-1]"]
    if x.size == y.size:
        lines += [f"x[...] = xp.reshape(y, {x.shape})", f"x {sign}= xp.reshape(y, {x.shape})"] * 2
    return rng.choice(lines)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("seed", range(60))
def test_random_sequences_of_views_and_writes(session, seed):
    rng = random.Random(seed)
    shape = rng.choice([(12,), (4, 4), (3, 4), (2, 3, 4), (2, 1, 6)])
    arrays = [np.arange(math.prod(shape)).reshape(shape).copy()]
    tensors, history = [tw.asarray(arrays[0])], []
    for _ in range(60):
        i, j = rng.randrange(len(arrays)), rng.randrange(len(arrays))
        line = statement(rng, arrays[i], arrays[j])
        history.append(f"x, y = pool[{i}], pool[{j}]; {line}")
        # Whether a reshape copies depends on memory order, and a tensor of its own counts as C order.
        for xp, pool, own in (np, arrays, lambda a: np.array(a, order="C")), (tw, tensors, lambda t: t):
            names = {"xp": xp, "x": pool[i], "y": pool[j], "own": own}
            exec(line, names)
            if "new" in names:
                pool.append(xp.asarray(names["new"]))
            names.clear()
        if len(arrays) > 6:
            dropped = rng.randrange(len(arrays))
            del arrays[dropped], tensors[dropped]
        if rng.random() < 0.2:  # not every time, so that stale views are written to as well
            assert [x.tolist() for x in tw.to_numpy(tensors)] == [x.tolist() for x in arrays], "\n".join(history)
    assert [x.tolist() for x in tw.to_numpy(tensors)] == [x.tolist() for x in arrays], "\n".join(history)
    tensors.clear()
    assert session.stats()[:2] == (0, 0)


def test_views_write_through_and_see_writes(any_session):
    x = tw.zeros((2, 3))
    row, column = x[0], x.T[1]
    row += 1
    x[1][1] = 5
    tw.reshape(x, (-1,))[-1] = 7
    assert (x.tolist(), column.tolist()) == ([[1, 1, 1], [0, 5, 7]], [1, 5])


@pytest.mark.parametrize(
    "compute", [lambda x: x + 0, lambda x: x.astype("float32"), lambda x: x[:, [0, 1]], tw.assign, tw.Tensor.detach]
)
def test_a_write_through_a_reshape_lands_whatever_order_the_server_keeps(session, compute):
    x = compute(tw.reshape(tw.arange(6.0), (2, 3)).T)
    x.reshape(-1)[1] = 9
    assert x.tolist() == [[0, 9], [1, 4], [2, 5]]


def test_ravel_copies_what_is_not_contiguous(session):
    for take in (lambda a: a[::2]), (lambda a: a[::-1]), (lambda a: a[1:4]), (lambda a: a.reshape(2, 3)[:, :1]):
        array, x = np.arange(6), tw.arange(6)
        for target in array, x:
            take(target).ravel()[0] = 9
        assert_same(x, array)


def test_a_swap_of_elements_and_of_rows(session):
    array = np.arange(6).reshape(3, 2)
    x = tw.asarray(array)
    for a in array, x:
        a[0, 0], a[0, 1] = a[0, 1], a[0, 0]
        a[[0, 2]] = a[[2, 0]]
        a[0], a[1] = a[1], a[0]
    assert_same(x, array)


def test_real_and_imaginary_parts_are_views(session):
    z = tw.asarray([1 + 2j, 3 + 4j])
    z.real[0] = 9
    z.imag[1:] *= 2
    assert z.tolist() == [9 + 2j, 3 + 8j]
    z.real += 1
    z.imag = [5, 6]
    assert z.tolist() == [10 + 5j, 4 + 6j]
    with pytest.raises(TypeError, match="no imaginary part"):
        tw.ones(2).imag = 1


def test_a_broadcast_sees_writes_and_refuses_them(session):
    x = tw.zeros(2)
    wide = tw.broadcast_to(x, (2, 2))
    x += 1
    with pytest.raises(ValueError, match="read-only"):
        operator.iadd(wide, 1)
    assert wide.tolist() == [[1, 1], [1, 1]]
