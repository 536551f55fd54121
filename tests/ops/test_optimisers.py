"""SGD and AdamW against their published formulas in plain NumPy."""

import itertools

import numpy as np
import pytest

import tensorwire as tw
from servers import serve
from tensorwire.optim import SGD, AdamW

pytestmark = pytest.mark.usefixtures("session")
rng = np.random.default_rng(0)
START, GRADS = rng.normal(size=(6, 3)), rng.normal(size=(5, 6, 3))
ROWS = np.array([[0, 2, 2, 5], [1, 1, 1, 1], [5, 0, 5, 2], [2, 3, 0, 2], [0, 0, 3, 3]])  # row 4 is never touched
SETTINGS = [
    (SGD, {}),
    (SGD, {"weight_decay": 0.1}),
    (SGD, {"momentum": 0.9}),
    (SGD, {"momentum": 0.8, "weight_decay": 0.1, "nesterov": True}),
    (AdamW, {}),
    (AdamW, {"betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.3}),
    (AdamW, {"lazy": True, "weight_decay": 0.3}),
]
each_optimiser = pytest.mark.parametrize(("kind", "options"), SETTINGS, ids=lambda x: getattr(x, "__name__", str(x)))


def plain_sgd(w, grads, rates, momentum=0, weight_decay=0, nesterov=False):
    velocity = 0
    for g, lr in zip(grads, rates):
        g = g + weight_decay * w
        velocity = momentum * velocity + g
        w = w - lr * (g + momentum * velocity if nesterov else velocity)
    return w


def plain_adamw(w, grads, rates, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, lazy=False):
    w, m, v = w.copy(), np.zeros_like(w), np.zeros_like(w)
    for t, (g, lr) in enumerate(zip(grads, rates), 1):
        at = g.any(axis=1) if lazy else ...
        w[at] *= 1 - lr * weight_decay
        m[at] = betas[0] * m[at] + (1 - betas[0]) * g[at]
        v[at] = betas[1] * v[at] + (1 - betas[1]) * g[at] ** 2
        w[at] -= lr * m[at] / (1 - betas[0] ** t) / (np.sqrt(v[at] / (1 - betas[1] ** t)) + eps)
    return w


def plain(kind, options, grads=GRADS, rates=None, start=START):
    return {SGD: plain_sgd, AdamW: plain_adamw}[kind](start, grads, rates or itertools.repeat(0.1), **options)


def parameter(array=START, **options):
    w = tw.asarray(array, **options)
    w.stop_gradient = False
    return w


def train_step(optimiser, loss):
    def step(*batch):
        optimiser.zero_grad()
        loss(*batch).backward()
        optimiser.step()

    return step


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-11, atol=1e-12, strict=True)


@each_optimiser
@pytest.mark.parametrize("wrap", [lambda fn: fn, tw.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_steps_follow_the_formulas_and_a_schedule_without_waiting(session, kind, options, wrap, sparse):
    w, rates, dense = parameter(), [0.1, 0.1, 0.05, 0.2, 0], np.zeros_like(GRADS)
    optimiser = kind([w], lr=1, **options)
    step = wrap(train_step(optimiser, lambda ids, g: tw.sum(tw.nn.embedding(ids, w, sparse) * g)))
    before = session.stats().round_trips
    for ids, g, total, lr in zip(ROWS, GRADS[:, :4], dense, rates):
        optimiser.lr = lr
        step(ids, g)
        np.add.at(total, ids, g)
        assert optimiser.lr == lr
    assert session.stats().round_trips == before
    assert w.is_leaf and not w.stop_gradient and isinstance(w.grad, tw.SelectedRows) == sparse
    assert_close(w, plain(kind, options if sparse else {k: v for k, v in options.items() if k != "lazy"}, dense, rates))


@each_optimiser
def test_a_step_in_a_program_keeps_its_state_between_runs(kind, options):
    w, program = parameter(), tw.static.Program()
    optimiser = kind(w, lr=0.1, **options)
    with tw.static.program_guard(program):
        loss = tw.sum(w * tw.static.data("g", (6, 3), "float64"))
        optimiser.step(tw.grad(loss, w)[0])
    for g in GRADS:
        tw.static.Executor().run(program, feed={"g": g}, fetch_list=[loss])
    assert_close(w, plain(kind, options))


@pytest.mark.parametrize("how", ["argument", "decay"])
def test_a_rate_that_changes_inside_jit_changes_at_every_call(how):
    w, rates = parameter(), [0.5, 0.25, 0.125, 0.0625, 0.03125]
    optimiser = SGD(w, lr=1)

    @tw.jit
    def step(g, lr):
        optimiser.lr = lr if how == "argument" else optimiser.lr / 2
        optimiser.step(g)

    for g, lr in zip(GRADS, rates):
        step(g, lr)
        assert optimiser.lr == optimiser.state_dict()["lr"] == lr
    assert_close(w, plain(SGD, {}, rates=rates))


@each_optimiser
@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_training_resumes_from_a_file_in_another_session_and_place(server, other, tmp_path, kind, options, suffix):
    params, path = {"a": parameter(), "b": [parameter(-START)]}, tmp_path / f"checkpoint.{suffix}"
    optimiser = kind(params, lr=0.1, **options)
    for g in GRADS[:2]:
        optimiser.step({"a": g, "b": [2 * g]})
    checkpoint = {"params": {"a": params["a"].detach(), "b": [params["b"][0].detach()]}, **optimiser.state_dict()}
    optimiser.step({"a": GRADS[0], "b": [GRADS[0]]})  # does not reach the checkpoint
    tw.save(path, checkpoint)
    with tw.connect(server.url):
        params = dict(reversed(tw.load(path, device=other)["params"].items()))  # state goes by name, not by order
        optimiser = kind(params, lr=9, **options)
        optimiser.load_state_dict(tw.load(path))
        for g in GRADS[2:]:
            optimiser.step({"a": g, "b": [2 * g]})
        assert_close(params["a"], plain(kind, options))
        assert_close(params["b"][0], plain(kind, options, 2 * GRADS, start=-START))


def test_loaded_state_reaches_a_step_that_was_traced_before():
    w = parameter()
    optimiser = AdamW(w, lr=0.1)
    fresh, step = tw.to_numpy(optimiser.state_dict()), tw.jit(optimiser.step)
    step(GRADS[0])
    optimiser.load_state_dict(fresh)
    with tw.no_grad():
        w[...] = START
    for g in GRADS:
        step(g)
    assert_close(w, plain(AdamW, {}))


def test_parameters_may_differ_in_place_and_dtype_and_one_without_a_gradient_rests(other):
    near, far, unused = parameter(), parameter(dtype="float32", device=other), parameter()
    optimiser = AdamW((p for p in (far, near, unused)), lr=0.1)
    step = train_step(optimiser, lambda g: tw.sum((near + far.copy_to(near.place)) * g))
    for g in GRADS:
        step(g)
    assert (far.place, far.dtype) == (other, tw.float32)
    assert_close(near, plain(AdamW, {}))
    assert_close(unused, START)
    np.testing.assert_allclose(far.numpy(), near.numpy(), atol=1e-5)


@each_optimiser
@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16], ids=str)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_a_16_bit_parameter_steps_in_float32_and_rounds_once(kind, options, dtype, sparse):
    start, value = START.astype(dtype), (GRADS[0, :4] * [1e-5, 1, 300]).astype(dtype)  # squares that float16 lacks
    results = []
    for each in dtype, tw.float32:
        w, grad = parameter(start, dtype=each), tw.SelectedRows(ROWS[0], value, 6)
        grad = grad if sparse else grad.to_dense()
        kind(w, lr=0.1, **options).step(grad)
        results.append(w.numpy())
    assert results[0].dtype == dtype
    np.testing.assert_array_equal(results[0].astype(float), results[1].astype(dtype).astype(float))


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "height"), [(SGD, {}, "float16", 96_000), (AdamW, {"lazy": True}, "float32", 18_000)]
)
def test_a_sparse_step_needs_no_room_for_another_table(place, kind, options, dtype, height):
    with serve("--memory-limit", "64MiB", places=str(place)) as small, tw.connect(small.url):
        w = tw.zeros((height, 256), dtype=dtype)
        optimiser = kind(w, lr=0.5, **options)
        optimiser.step(tw.SelectedRows([7, 9, 7], np.full((3, 256), 0.5, dtype), height))
        np.testing.assert_allclose(w[6:9, 0].numpy(), [0, -0.5, 0], atol=1e-6)


@each_optimiser
def test_training_leaves_nothing_behind_on_the_server(session, kind, options):
    w = parameter()
    step = train_step(kind(w, **options), lambda: tw.sum(tw.nn.embedding(ROWS, w, sparse=True) ** 2))
    counts = []
    for _ in range(4):
        step()
        counts.append(session.stats().tensors)
    assert counts[1] == counts[3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: SGD([]), "needs parameters"),
        (lambda w: SGD([START]), "must be tensors"),
        (lambda w: SGD(tw.arange(3)), "floating"),
        (lambda w: SGD([w, w]), "twice"),
        (lambda w: SGD(w, lr=-1), "lr"),
        (lambda w: SGD(w, lr=None), "lr"),
        (lambda w: setattr(SGD(w), "lr", np.nan), "lr"),
        (lambda w: SGD(w, momentum=-0.1), "momentum"),
        (lambda w: AdamW(w, betas=(0.9, 1)), "betas"),
        (lambda w: AdamW(w, betas=(0.9,)), "betas"),
        (lambda w: SGD(w).step(), "no parameter has a gradient"),
        (lambda w: SGD([w, w * 0.1]).step(), "computed from another"),
        (lambda w: SGD([w, parameter()]).step([START]), "one structure"),
        (lambda w: SGD([w, parameter()]).step([START, START[0]]), "does not fit"),
        (lambda w: SGD([w, parameter()]).step([START, START * 1j]), "complex128"),
        (lambda w: SGD([w, parameter(device="cpu:1")]).step([START, w.detach()]), "cpu:1"),
        (lambda w: AdamW(w).load_state_dict({"w": w}), "state_dict"),
        (lambda w: AdamW(w).load_state_dict(SGD(w, momentum=0.9).state_dict()), "one structure"),
        (lambda w: AdamW(w).load_state_dict(AdamW(parameter(START[0])).state_dict()), "does not fit"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(make, message):
    w = parameter()
    with pytest.raises(tw.TensorwireError, match=message):
        make(w)
    assert_close(w, START)
