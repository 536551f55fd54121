"""Random programs give the same bits with every optimisation on and off, eagerly and under jit."""

import random

import numpy as np
import pytest

import tensorwire as tw
from servers import serve

UNARY = [tw.tanh, tw.abs, tw.negative, tw.sin, tw.square, tw.nn.relu, tw.nn.gelu, tw.nn.sigmoid, tw.round, tw.sign]
UNARY += [lambda x: tw.sqrt(abs(x)), lambda x: x * 0.3, lambda x: 2 - x, lambda x: x**3, lambda x: tw.clip(x, -1, 2)]
UNARY += [lambda x, name=name: x.astype(name) for name in ("float16", "bfloat16", "float32", "float64")]
UNARY += [
    lambda x: x[::-1],
    lambda x: x[:1],
    lambda x: x.T.copy().T,
    lambda x: x.T.sum(0)[:, None],
    lambda x: tw.mean(x, axis=-1, keepdims=True),
]
UNARY += [lambda x: (x > 0).astype("int8") * 3 + x, lambda x: x + tw.random.normal(x.shape, dtype="float32")]
UNARY += [lambda x: x.max(-1)[:, None], lambda x: tw.sum(x, 0, keepdims=True), lambda x: tw.std(x, keepdims=True)]
UNARY += [tw.nn.softmax, tw.nn.layer_norm, tw.nn.dropout, lambda x: tw.log(abs(x) + 1), lambda x: x.argmax(0)[None] / 9]
BINARY = [tw.add, tw.subtract, tw.multiply, tw.maximum]
BINARY += [lambda x, y: x / (1 + y * y), lambda x, y: tw.where(x > y, x, y)]


def program(seed):
    """A function with repeats, dead code, views, and writes to its arguments and its own values."""

    def run(*values):
        choose, values, steps = random.Random(seed), list(values), []
        for _ in range(choose.randint(5, 40)):
            kind, x, y = choose.random(), choose.choice(values[-3:]), choose.choice(values)
            if kind < 0.08 and x.shape == np.broadcast_shapes(x.shape, y.shape):
                x -= 0.5 * y
            elif kind < 0.14:
                x[0, 1::7] = tw.max(y)
            else:
                steps.append(steps[-1] if kind < 0.2 and steps else choose.choice(UNARY if kind < 0.55 else BINARY))
                operands = (x,) if steps[-1] in UNARY else (x, y)
                values += [steps[-1](*operands) for _ in range(1 + (kind < 0.2))]
            if len(values) > 4 and choose.random() < 0.8:
                del values[choose.randrange(2, len(values) - 1)]
        return values[-3:]

    return run


def results(url, seed, shape, wrap):
    rng = np.random.default_rng(seed)
    with tw.connect(url):
        tw.random.seed(seed)
        inputs = [tw.asarray(rng.normal(size=size).astype("float32")) for size in (shape, shape, (1, shape[1]))]
        run = wrap(program(seed))
        arrays = [x.numpy() for x in (*run(*inputs), *run(*inputs), *inputs)]
    # A NaN's sign and payload depend on which of a loop's instructions met it.
    return [(x.dtype, x.shape, np.where(x != x, 0, x).tobytes(), (x != x).tobytes()) for x in arrays]


@pytest.fixture(scope="module")
def plain(place):
    with serve("--no-optimise", places=str(place)) as running:
        yield running


@pytest.mark.parametrize(("shape", "count"), [((3, 16), 40), ((256, 256), 30), ((257, 301), 30), ((2, 600_001), 4)])
def test_optimisations_change_no_bit(server, plain, shape, count):
    for seed in range(count):
        expected = results(plain.url, seed, shape, lambda fn: fn)
        for url, wrap in (server.url, lambda fn: fn), (server.url, tw.jit), (plain.url, tw.jit):
            assert results(url, seed, shape, wrap) == expected, seed


def test_repeats_are_merged_and_dead_code_is_dropped(session):
    @tw.jit
    def twice(x):
        tw.linalg.inv(x * 0)  # it would fail
        return x @ x + x @ x

    x = tw.ones((300, 300))
    with tw.profile() as profile:
        assert twice(x)[0, 0].item() == 600
    assert [event.name for event in profile.op_events] == ["matmul", "add", "getitem"]


def test_an_eager_chain_is_fused_and_a_failure_in_it_is_its_own(session):
    x, names = tw.ones(1 << 17, dtype="float32"), []
    for _ in range(20):  # the queue may be sent in the middle of a chain
        with tw.profile() as profile:
            assert (tw.sqrt(x * 3 + 1) - x)[0].item() == 1
        names += [event.name for event in profile.op_events]
    assert "fused(multiply, add, sqrt, subtract)" in names
    whole = tw.ones(1 << 17, dtype="int32")
    doubled = whole * 2
    failed = doubled ** (whole - 2) + 1
    with pytest.raises(ValueError, match="pow: integers"):
        failed.numpy()
    assert doubled[-1].item() == 2


def test_a_chain_needs_no_memory_for_its_intermediates(place):
    def chain(x):
        return tw.tanh(x * 2 + 1) * (x - 3) + x * x

    with serve("--memory-limit", "20MiB", places=str(place)) as server, tw.connect(server.url):
        x = tw.ones(1 << 20)  # 8 MiB
        assert tw.jit(chain)(x)[-1].item() == pytest.approx(1 - 2 * np.tanh(3))


@pytest.mark.parametrize("side", [256, 300])  # one block, and several
@pytest.mark.parametrize("fn", [lambda x: 2 - x, tw.nn.gelu, lambda x: tw.nn.sigmoid(x * 2) + 1])
def test_a_sum_after_a_chain_on_a_transpose_adds_in_the_same_order(server, plain, side, fn):
    x, sums = np.random.default_rng(0).normal(size=(side, side)).astype("float32"), []
    for url in server.url, plain.url:
        with tw.connect(url):
            sums.append(tw.sum(fn(tw.asarray(x).T), axis=-1).numpy())
    np.testing.assert_array_equal(*sums)


@pytest.mark.parametrize("shape", [(257, 256), (65537, 1)])  # the last block is one row
def test_a_power_with_an_exponent_for_each_row_changes_no_bit(server, plain, shape):
    x, powers = np.random.default_rng(0).random(shape), []
    x[-1, -1] = -np.inf  # its square root is NaN, and its power of 0.5 is infinity
    for url in server.url, plain.url:
        with tw.connect(url):
            powers.append((tw.asarray(x) ** tw.full((shape[0], 1), 0.5)).numpy())
    np.testing.assert_array_equal(*powers)


def test_a_small_op_lays_its_result_out_alike_in_a_loop_and_alone(server, plain):
    x, c = np.random.default_rng(0).normal(size=(2, 100, 100))
    found = []
    for url in server.url, plain.url:
        with tw.connect(url):
            fn = tw.jit(lambda x, c: (c.T - x.mean(1, keepdims=True).astype("float32")) @ c[0])
            found.append(fn(tw.asarray(x), tw.asarray(c, "float32")).numpy())
    np.testing.assert_array_equal(*found)


AFTER_AN_AXIS_OF_ONE = {
    "linear": (lambda x, w: tw.nn.linear(tw.tanh(x).mean(-1)[:, None], w, w[:, 0]), (16, 300, 64), (500, 300)),
    "matmul": (lambda x, w: tw.tanh(x).mean(-1)[:, None] @ w, (16, 300, 64), (300, 500)),
    "small op": (lambda x, w: (tw.tanh(x).mean(-1)[:, None] * 2) @ w, (16, 300, 64), (300, 500)),
    "small cast": (lambda x, w: tw.tanh(x).mean(-1)[:, None].astype("float32") @ w, (16, 300, 64), (300, 500)),
    "conv2d": (
        lambda x, w: tw.nn.conv2d(tw.tanh(x).mean(-1)[..., None], w, layout="NHWC"),
        (8, 32, 32, 64),
        (16, 1, 3, 3),
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", AFTER_AN_AXIS_OF_ONE)
def test_a_library_sees_the_same_strides_after_a_loop_and_a_view(server, plain, name, dtype):
    (fn, *shapes), found = AFTER_AN_AXIS_OF_ONE[name], []
    operands = [np.random.default_rng(0).normal(size=shape).astype(dtype) for shape in shapes]
    for url in server.url, plain.url:
        with tw.connect(url):
            found.append(tw.jit(fn)(*map(tw.asarray, operands)).numpy())
    np.testing.assert_array_equal(*found)


def test_a_group_gives_the_same_bits_before_and_after_it_is_compiled(session):
    x = tw.asarray(np.random.default_rng(0).normal(size=(1024, 512)).astype("float32"))

    def chain():
        rows = tw.exp(x * 2).mean(-1)
        return rows, rows[:, None], tw.tanh(x / rows[:, None])

    first = tw.to_numpy(chain())
    for _ in range(60):
        rows, column, whole = chain()
        tw.synchronize()
        del column
        rows += 0
        assert tw.all(whole == first[2]) and tw.all(rows == first[0])


def test_a_product_whose_factors_cancel_does_not_overflow(session):
    assert tw.prod(tw.tile(tw.asarray([2, 0.5], "float32", device="cpu"), 4096)).item() == 1
