"""Every op that the cluster lists gives what it gives on `cpu`, on tensors of several chunks."""

import httpx
import numpy as np
import pytest

import tensorwire as tw
from tensorwire.tensor.dispatch import apply
from tensorwire_shared.errors import UnsupportedError
from tensorwire_shared.registry import OPS

rng = np.random.default_rng(0)
TALL, CUBE, LINE = rng.normal(size=(70, 6)), rng.normal(size=(3, 5, 40)), rng.normal(size=300)
WIDE, WHOLE = rng.normal(size=(2, 300)), rng.integers(1, 6, (70, 6))
WITH_NAN = np.where(rng.random((70, 6)) < 0.02, np.nan, TALL)
ELEMENTWISE = [name for name, op in OPS.items() if op.elementwise and not op.params]


def written(x, key, value, view=lambda x: x):
    x = x.copy()
    view(x)[key] = value
    return x


def gradient(fn):
    return lambda *operands: tw.value_and_grad(lambda xs: tw.sum(tw.sin(fn(*xs))))(list(operands))[1]


def seeded(draw):
    return lambda x: (tw.random.seed(5), draw(x))[1]


def elementwise(name):
    def run(x, whole):
        first = whole if name.startswith("bitwise") else x
        return apply(name, *[first, whole[0], 2.5][: OPS[name].max_inputs])

    return run, TALL, WHOLE


def reduction(name):
    function = getattr(tw, name, None) or getattr(tw.linalg, name)
    return lambda x, y: [function(x), function(x, axis=0), function(y, axis=-1, keepdims=True)], WITH_NAN, CUBE.round()


def signless(factors):
    return [tw.abs(factor) for factor in factors]


REDUCTIONS = "sum prod min max mean var std any all count_nonzero argmin argmax vector_norm".split()  # noqa: SIM905
CASES = {
    **{name: elementwise(name) for name in ELEMENTWISE},
    **{name: reduction(name) for name in REDUCTIONS},
    "gelu": (lambda x: [tw.nn.gelu(x), 2 - x, x[:, :1] * x[:, 0]], TALL),
    "astype": (lambda x: [x.astype(name) for name in ("bfloat16", "int8", "bool", "complex64")], TALL),
    "increment": (lambda x: [tw.increment(x, 2, False), tw.increment(x, x[:1, :1], False)], WHOLE),
    "real imag": (lambda x: [tw.real(x), tw.imag(x)], TALL + 1j * WHOLE),
    "assign copy_to set_layout": (
        lambda x: [x.copy(), x.copy_to(x.place), tw.asarray(x[None], layout="NHWC"), x[None].to_layout("NHWC")],
        CUBE,
    ),
    "zeros ones full": (
        lambda x: [tw.zeros_like(x), tw.ones_like(x, dtype="bool"), tw.full_like(x, 7), tw.full_like(x, x[0, 0])],
        TALL,
    ),
    "arange linspace eye": (
        lambda x: [
            tw.arange(3, 900, 2, device=x.place),
            tw.linspace(0, 1, 333, device=x.place),
            tw.linspace(-5, 90, 200, endpoint=False, dtype="int32", device=x.place),
            tw.eye(20, 30, k=-2, device=x.place),
        ],
        LINE,
    ),
    "random_normal": (seeded(lambda x: tw.random.normal((30, 20), dtype="float32", device=x.place)), LINE),
    "random_uniform": (seeded(lambda x: tw.random.uniform((2, 300), dtype="bfloat16", device=x.place)), LINE),
    "random_integers": (seeded(lambda x: tw.random.integers(-4, 1 << 40, (500,), device=x.place)), LINE),
    "dropout": (seeded(lambda x: tw.nn.dropout(x.T, 0.3)), TALL),
    "cumulative_sum cumulative_prod": (lambda x: [tw.cumulative_sum(x, axis=0), tw.cumulative_prod(x, axis=1)], WHOLE),
    "softmax log_softmax": (lambda x: [tw.nn.softmax(x), tw.nn.log_softmax(x, axis=0)], WIDE * 500),
    "layer_norm": (lambda x, w: tw.nn.layer_norm(x, w, w), WIDE, LINE),
    "normalize": (lambda x, w: tw.nn.rms_norm(x, x.shape[-1:], w), WIDE, LINE),
    "normalize_gradient": (gradient(lambda x: tw.nn.layer_norm(x) ** 3), WIDE),
    "linear": (lambda x, w: tw.nn.linear(x, w, w[:, 0]), CUBE, CUBE[0]),
    "matmul": (
        lambda x, y, v: [x.T @ x, x @ x.T, y @ y[0].T, y.mT @ y, v @ v, x[:, 0] @ x, x @ x[0]],
        TALL,
        CUBE,
        LINE,
    ),
    "matmul of other dtypes": (lambda x: [x.T @ x, (x > 4).T @ (x > 4), x[:, :0] @ x[:0], x[:, :0] @ x.T[:0]], WHOLE),
    "sum of halves": (lambda x: [tw.sum(x), x.T @ x, tw.max(x, axis=0), x * 0.1], WHOLE.astype(tw.bfloat16)),
    "reshape": (lambda x: [x.reshape(shape) for shape in [(-1,), (6, 70), (1, 70, 1, 6), (7, 4, 15), (1, -1)]], TALL),
    "permute_dims": (lambda x: [tw.permute_dims(x, (2, 0, 1)), x.mT.reshape(-1)], CUBE),
    "broadcast_to": (lambda x: [tw.broadcast_to(x[:, :1], (3, 70, 9)), tw.broadcast_to(x[0, 0], (400,))], TALL),
    "concat stack": (
        lambda x, y: [tw.concat([x, y, x[:0]]), tw.concat([x, y], axis=1), tw.stack([x, y], -1)],
        TALL,
        WHOLE,
    ),
    "roll": (lambda x: [tw.roll(x, 7), tw.roll(x, (-3, 100), axis=(0, 2))], CUBE),
    "tril triu diagonal": (lambda x: [tw.tril(x, k=3), tw.triu(x.mT, k=-2), tw.linalg.diagonal(x, offset=1)], CUBE),
    "pad": (
        lambda x: [
            tw.pad(x, [(30, 1), (0, 2)], constant_values=7),
            tw.pad(x[:0], 40),
            tw.pad(x[0, 0], 3),
            tw.cumulative_sum(x, axis=0, include_initial=True),
        ],
        WHOLE,
    ),
    "gradients of products": (gradient(lambda x: tw.prod(x, axis=1)[:, None] + tw.cumulative_prod(x, axis=1)), TALL),
    "getitem": (
        lambda x: [x[key] for key in np.s_[5, -1:3:-7, ::-1, 500::-2, -500::-1, 3:3, (None, ..., 2), (8, 1), 1::9]],
        TALL,
    ),
    "setitem": (
        lambda x: [
            written(x, np.s_[3:60:2], 1.5),
            written(x, np.s_[::-1, None, 1], x[:, :1]),
            written(x, np.s_[5, 2], x[0, 0]),
            written(x, np.s_[10:], x[None, :1]),
            written(x, np.s_[1:3], x[:30, 0], lambda x: x[::-1][5:65:2].T),
            written(x, np.s_[100:300], 0, lambda x: x.reshape(-1)),
        ],
        TALL,
    ),
    "setitem backwards after an integer": (
        lambda x: [
            written(x, np.s_[1, ::-1], x[0]),
            written(x, np.s_[1, 2, 30::-3], x[0, 0, :11]),
            gradient(lambda x: x[2, ::-2] * x[0, 0])(x),
        ],
        CUBE,
    ),
    "scatter_add": (gradient(lambda x: x[60:2:-3, None, 1:] * x[0, 0]), TALL),
    "qr solve": (lambda x: [signless(tw.linalg.qr(x)), gradient(lambda x: tw.abs(tw.linalg.qr(x).Q))(x)], TALL),
    "svd": (
        lambda x, z: [signless(tw.linalg.svd(y, full_matrices=False)) for y in (x, x.T, z)],
        TALL,
        TALL + 1j * WHOLE,
    ),
    "svdvals": (lambda x: [tw.linalg.svdvals(x), gradient(tw.linalg.svdvals)(x)], TALL),
    "gradients": (
        gradient(lambda x, w: tw.concat([tw.tanh(x @ w), tw.std(x, axis=0)[None] - x.max()])),
        TALL,
        TALL[:6],
    ),
}


def on(place, fn, *arrays):
    def read(result):
        if isinstance(result, tw.Tensor):
            assert result.place == place
            return [result.numpy()]
        return [array for part in result for array in read(part)]

    return read(fn(*(tw.asarray(array, device=place) for array in arrays)))


@pytest.mark.parametrize("name", CASES)
def test_an_op_gives_what_it_gives_on_the_cpu(cluster, name):
    for actual, expected in zip(on("cluster", *CASES[name]), on("cpu", *CASES[name]), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), rtol=1e-9, atol=1e-11)


def test_every_listed_op_is_tested(cluster):
    listed = {op["name"] for op in httpx.get(f"{cluster.server.url}/v1/ops").json()["ops"] if "cluster" in op["places"]}
    in_programs = {"run", "cond", "while_loop", "reshape_like", "broadcast_like", "sum_like"}
    assert {"matmul", "qr"} <= listed <= {word for name in CASES for word in name.split()} | in_programs
    assert "sort" not in listed


def test_no_task_holds_a_whole_matrix_whose_factor_nearly_fills_a_chunk(cluster):
    matrix = np.random.default_rng(1).normal(size=(220, 11))
    q, r = tw.linalg.qr(tw.asarray(matrix))
    tw.synchronize()
    assert cluster.ask("max(task.nbytes for task in s.tasks.values())") < matrix.nbytes / 3
    np.testing.assert_allclose((q @ r).numpy(), matrix, atol=1e-12)


def test_the_factors_multiply_back(cluster):
    x = tw.asarray(TALL + 1j * WHOLE)
    (q, r), (u, s, vh) = tw.linalg.qr(x), tw.linalg.svd(x.T, full_matrices=False)
    np.testing.assert_allclose((q @ r).numpy(), TALL + 1j * WHOLE, atol=1e-12)
    np.testing.assert_allclose(((u * s) @ vh).T.numpy(), TALL + 1j * WHOLE, atol=1e-12)


@pytest.mark.parametrize(
    ("words", "fn"),
    [
        ("sort", tw.sort),
        ("eigh", lambda x: tw.linalg.eigh(x[:6])),
        ("getitem: indexing by tensors", lambda x: x[tw.asarray([1, 2])]),
        ("pad: the mode edge", lambda x: tw.pad(x, 1, "edge")),
        ("svd: a full square factor", tw.linalg.svd),
        ("qr: a matrix of more than 11 columns", lambda x: tw.linalg.qr(x.reshape(21, 20))[0]),
        ("qr: a stack of matrices", lambda x: tw.linalg.qr(x.reshape(10, 7, 6))[0]),
    ],
)
def test_what_would_gather_is_refused_by_name(cluster, words, fn):
    x = tw.asarray(TALL)
    with pytest.raises(UnsupportedError, match=rf'{words}.* does not run on cluster; .*copy_to\("cpu"\)'):
        fn(x)
        tw.synchronize()
    np.testing.assert_array_equal(tw.sort(x.copy_to("cpu")).numpy(), np.sort(TALL))


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (70, 6), (2, 300), (2, 3, 100)])
def test_tensors_move_whole_in_every_direction(cluster, shape):
    for dtype in tw.bool, tw.bfloat16, tw.uint64, tw.complex128:
        array = rng.integers(0, 9, shape).astype(dtype)
        moved = tw.asarray(array.T).T.copy_to("cpu").copy_to("cluster", blocking=False)
        np.testing.assert_array_equal(moved.numpy(), array, strict=True)


def test_a_program_with_an_open_size_a_branch_a_loop_and_gradients(cluster):
    program = tw.static.Program()
    with tw.static.program_guard(program):
        x, w = tw.static.data("x", [None, 6], "float64"), tw.static.data("w", [6], "float64")
        x.stop_gradient = w.stop_gradient = False
        y = tw.static.cond(tw.sum(w) > 0, lambda: tw.tanh(x * w), lambda: x - w)
        grads = tw.static.gradients(tw.sum(tw.sum(y, axis=1).reshape(-1, 1) ** 2), [x, w])
        _, halved = tw.static.while_loop(lambda n, z: n < 3, lambda n, z: (n + 1, z / 2), (tw.asarray(0), x.detach()))
    feed = {"x": TALL, "w": np.abs(TALL[0])}
    results = [tw.static.Executor(p).run(program, feed=feed, fetch_list=[*grads, halved]) for p in ("cluster", "cpu")]
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12)
    np.testing.assert_array_equal(results[0][2], TALL / 8)
