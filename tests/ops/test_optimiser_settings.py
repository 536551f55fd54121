"""Groups, settings that change, skipped steps and checkpoints, against torch.optim."""

import gc
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorwire as tw
from tensorwire.optim import SGD, AdamW, Optimizer

pytestmark = pytest.mark.usefixtures("session")
THEIRS = {SGD: torch.optim.SGD, AdamW: torch.optim.AdamW}
FIRST = {SGD: {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}, AdamW: {"lr": 0.1}}
CHOICES = {
    SGD: {"lr": [0.0, 0.05, 0.2], "momentum": [0.0, 0.3, 0.9], "weight_decay": [0.0, 0.2]},
    AdamW: {"lr": [0.0, 0.2], "betas": [(0.0, 0.0), (0.5, 0.9)], "eps": [1e-8, 0.1], "weight_decay": [0.0, 0.3]},
}
SHAPES = [(4, 2), (3,), (), (2, 2)]
each_kind = pytest.mark.parametrize("kind", [SGD, AdamW])
each_mode = pytest.mark.parametrize("mode", ["eager", "jit", "program"])


def stepper(optimiser, mode, **options):
    """Steps on a list of arrays and Nones. A program is built once for each pattern of Nones."""
    programs = {}

    def step(grads):
        if len(optimiser.param_groups) > 1:
            grads = [grads[:2], grads[2:]]
        return optimiser.step(grads, **options)

    def run(grads):
        feed = {f"g{n}": g for n, g in enumerate(grads) if g is not None}
        if tuple(feed) not in programs:
            program = programs[tuple(feed)] = tw.static.Program()
            with tw.static.program_guard(program):
                step([None if g is None else tw.static.data(f"g{n}", g.shape, g.dtype) for n, g in enumerate(grads)])
        tw.static.Executor().run(programs[tuple(feed)], feed=feed)

    return {"eager": step, "jit": tw.jit(step), "program": run}[mode]


def grouped(params):
    return [{"params": params[:2]}, {"params": iter(params[2:]), "lr": 0.03, "weight_decay": 0.05}]


def their_step(optimiser, params, grads):
    for param, grad in zip(params, grads):
        param.grad = None if grad is None else torch.tensor(grad)
    optimiser.step()


def assert_same(ours, theirs, rtol=1e-10):
    for x, y in zip(tw.to_numpy(ours), theirs, strict=True):
        np.testing.assert_allclose(x, y.numpy(), rtol=rtol, atol=1e-12)


@each_kind
@each_mode
@pytest.mark.parametrize("skip", [False, True], ids=["always", "skipping"])
@pytest.mark.parametrize("seed", range(2))
def test_a_random_training_run_follows_pytorch(session, other, tmp_path, kind, mode, skip, seed):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    start = [rng.normal(size=shape) for shape in SHAPES]
    ours = [tw.asarray(x, device=other if n == 1 and mode != "program" else None) for n, x in enumerate(start)]
    theirs = [torch.tensor(x) for x in start]
    optimiser, reference = kind(grouped(ours), **FIRST[kind]), THEIRS[kind](grouped(theirs), **FIRST[kind])
    for _ in range(2):
        step, waits = stepper(optimiser, mode, skip_nonfinite=skip), session.stats().round_trips
        for _ in range(15):
            name = draw.choice(list(CHOICES[kind]))
            value, group = draw.choice(CHOICES[kind][name]), draw.choice([0, 1, None])
            if group is None:
                setattr(optimiser, name, value)
            else:
                optimiser.param_groups[group][name] = value
            for n in (0, 1) if group is None else (group,):
                reference.param_groups[n][name] = value
            resting = draw.choice([(), (), (1,), (2, 3)])
            grads = [None if n in resting else rng.normal(size=shape) for n, shape in enumerate(SHAPES)]
            if skip and draw.random() < 0.3:
                draw.choice([g for g in grads if g is not None]).flat[0] = draw.choice([np.nan, np.inf, -np.inf])
            else:
                their_step(reference, theirs, grads)
            step(grads)
        assert mode == "program" or session.stats().round_trips == waits
        assert_same(ours, theirs)
        tw.save(tmp_path / "state.safetensors", optimiser.state_dict())
        optimiser = kind([{"params": ours[:2]}, {"params": ours[2:]}])
        optimiser.load_state_dict(tw.load(tmp_path / "state.safetensors"))
        optimiser.weight_decay, saved = 1, [group["weight_decay"] for group in optimiser.param_groups]
        if kind is SGD:  # a term that is 0 now is about to be set in a traced step
            momenta = [group["momentum"] for group in optimiser.param_groups]
            optimiser.momentum = 1
            for group, momentum in zip(optimiser.param_groups, momenta):
                group["momentum"] = momentum
        for group, value in zip(optimiser.param_groups, saved):
            group["weight_decay"] = value


@pytest.mark.parametrize("size", [1, 1 << 15], ids=["small", "fused"])
@pytest.mark.parametrize("grads", [[1e20, 1, 1], [1e30, 1, -1], [5e20, -5e20, 1], [1e-30, 0, 1e-20]], ids=str)
def test_extreme_gradients_move_adamw_as_they_do_pytorchs(grads, size):
    ours, theirs = tw.ones(size, "float32"), torch.ones(size)
    optimiser, reference = AdamW(ours, lr=0.1), torch.optim.AdamW([theirs], lr=0.1)
    for grad in grads:
        optimiser.step(np.full(size, grad, "float32"))
        their_step(reference, [theirs], [np.full(size, grad, "float32")])
    assert_same([ours], [theirs], rtol=1e-5)


@each_mode
@pytest.mark.parametrize(
    ("name", "first", "value"),
    [("momentum", {}, 0.9), ("weight_decay", {}, 0.5), ("nesterov", {"momentum": 0.9}, True)],
)
def test_a_setting_that_needs_other_ops_takes_effect_or_raises(mode, name, first, value):
    ours, theirs, grads = [tw.ones(2)], [torch.ones(2, dtype=torch.float64)], [np.array([1.0, 2.0])]
    optimiser, reference = SGD(ours, lr=0.1, **first), torch.optim.SGD(theirs, lr=0.1, **first)
    step = stepper(optimiser, mode)
    for n in range(3):
        if n == 1 and mode == "eager":
            setattr(optimiser, name, value)
            reference.param_groups[0][name] = value
        elif n == 1:
            with pytest.raises(tw.ProgramError, match=name):
                optimiser.param_groups[0].update({"lr": 9, name: value})
        step(grads)
        their_step(reference, theirs, grads)
    assert_same(ours, theirs)


def test_lazy_cannot_change_under_a_traced_sparse_step():
    optimiser = AdamW(tw.ones((3, 1)))
    tw.jit(optimiser.step)(tw.SelectedRows([1], [[1.0]], 3))
    with pytest.raises(tw.ProgramError, match="lazy"):
        optimiser.lazy = True


def test_settings_may_be_set_from_a_traces_arguments():
    ours, theirs = [tw.ones(2, "float32")], [torch.ones(2)]
    optimiser, reference = AdamW(ours, lr=0.1), torch.optim.AdamW(theirs, lr=0.1)

    @tw.jit
    def step(grads, beta, decay):
        optimiser.betas, optimiser.weight_decay = (beta, 0.999), decay
        assert optimiser.lr.dtype == tw.float32
        optimiser.step(grads)

    for beta, decay in (0.1, 0.5), (0.7, 0.0), (0.3, 0.25):
        grads = [np.array([beta, -1], "float32")]
        step(grads, beta, decay)
        reference.param_groups[0].update(betas=(beta, 0.999), weight_decay=decay)
        their_step(reference, theirs, grads)
    assert (optimiser.betas, optimiser.weight_decay) == ((0.3, 0.999), 0.25)
    assert_same(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize("kind", [SGD, AdamW])
def test_an_optimiser_may_be_made_inside_a_trace(kind):
    def moved(w):
        w = w * 1
        kind(w, **FIRST[kind]).step(w * 2)
        return w

    assert tw.jit(moved)(tw.ones(2)).tolist() == moved(tw.ones(2)).tolist()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: setattr(AdamW(w), "weight_deacy", 0.1), "no setting 'weight_deacy'"),
        (lambda w: setattr(AdamW(w), "momentum", 0.1), "no setting"),
        (lambda w: setattr(SGD(w), "betas", (0.1, 0.2)), "no setting"),
        (lambda w: setattr(AdamW(w), "betas", 0.9), "two numbers"),
        (lambda w: setattr(AdamW(w), "eps", w), "one real number"),
        (lambda w: setattr(SGD(w).param_groups[0], "lr", 0.1), "like a dict"),
        (lambda w: SGD(w).param_groups[0].update(learning_rate=0.1), "no setting"),
        (lambda w: SGD(w).param_groups[0].update(params=[w]), "no setting"),
        (lambda w: SGD([{"params": w, "eps": 0.1}]), "no setting"),
        (lambda w: SGD([{"params": w, "lr": -1}]), "lr"),
        (lambda w: SGD([{"params": w, "lr": tw.asarray(0.1)}]), "a setting or a parameter"),
        (lambda w: SGD([{"params": w}, {"params": [w], "lr": 1}]), "twice"),
        (lambda w: SGD([{"params": w}, {"params": w + 1, "lr": 1}]).lr, "its own lr"),
        (lambda w: SGD(w, momentum=0.9, nesterov="no"), "True or False"),
        (lambda w: tw.jit(lambda optimiser: setattr(optimiser, "momentum", 0.5))(SGD(w)), "outside the trace"),
        (lambda w: SGD(w).load_state_dict({"param_groups": [{}, {}], "state": {}}), "has 1"),
        (lambda w: SGD(w).load_state_dict(AdamW(w).state_dict()), "one structure"),
        (lambda w: SGD([w]).load_state_dict({"lr": 1, "state": [{}, {}]}), "one structure"),
        (lambda w: type("Mine", (AdamW,), {"_update": print}), "never be called"),
    ],
)
def test_a_setting_is_never_accepted_and_ignored(mistake, message):
    with pytest.raises((tw.TensorwireError, AttributeError), match=message):
        mistake(tw.ones(2))


@pytest.mark.parametrize(
    "nest",
    [
        lambda a, b: {"params": [a, b]},
        lambda a, b: [{"params": a, "bias": b}],
        lambda a, b: [{"params": a}, {"params": {"params": b}}],
        lambda a, b: [{"params": [a, b]}, {"params": []}],
    ],
)
def test_containers_with_a_key_called_params_are_still_containers(nest):
    a, b = tw.ones(1), tw.ones(1)
    SGD(nest(a, b), lr=0.5).step(nest(tw.ones(1), tw.full(1, 4.0)))
    assert (a.item(), b.item()) == (0.5, -1)


class Signs(Optimizer):
    def __init__(self, params, lr):
        self.scale = 2
        super().__init__(params, lr)

    def _initial_state(self, param):
        return {"total": tw.zeros_like(param)}

    def _update(self, param, grad, state, lr):
        state["total"] += grad
        param -= self.scale * lr * tw.sign(state["total"])


def test_a_subclass_gets_groups_checkpoints_and_skipping():
    a, b = tw.zeros(1), tw.zeros(1)
    first, second = (Signs([{"params": a}, {"params": b, "lr": lr}], 1) for lr in (2, 9))
    first.step([np.array([5.0]), np.array([5.0])])
    second.load_state_dict(first.state_dict())
    step = tw.jit(lambda g: second.step([g, g], skip_nonfinite=True))
    assert [step(np.array([g])).item() for g in (-np.inf, -1.0)] == [False, True]
    assert (a.item(), b.item()) == (-4, -8)


@pytest.mark.parametrize("wrap", [lambda fn: fn, tw.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(SGD, {}), (SGD, {"momentum": 0.9, "nesterov": True}), (AdamW, {"eps": 0}), (AdamW, {"lazy": True})],
)
def test_a_skipped_sparse_step_changes_no_bit(kind, options, dtype, wrap):
    table = tw.asarray([[1.0], [-2.0], [np.inf], [3.0]], dtype)
    optimiser = kind(table, lr=0.1, **options)
    step = wrap(lambda grad: optimiser.step(grad, skip_nonfinite=True))
    for values in [np.nan, 1], [3e38, 3e38], [1, 2], [1, -np.inf]:
        before = str(tw.to_numpy([table, optimiser.state_dict()]))
        stepped = step(tw.SelectedRows([1, 1], np.array(values, "float32")[:, None], 4)).item()
        assert stepped == (values == [1, 2]) == (str(tw.to_numpy([table, optimiser.state_dict()])) != before)


@each_kind
def test_a_checkpoint_with_only_the_rate_keeps_the_other_settings(kind):
    """The file was written by version 798bcf6, after the two steps that PyTorch takes first here."""
    saved = tw.load(Path(__file__).parent / "checkpoints" / "rate_only.safetensors")[kind.__name__.lower()]
    options = {"momentum": 0.9} if kind is SGD else {"weight_decay": 0.3}
    theirs = [torch.tensor(x, dtype=torch.float64) for x in ([1, -2, 3], [0.5, 4])]
    reference, optimiser = THEIRS[kind](theirs, lr=0.1, **options), kind(saved["params"], **options)
    optimiser.load_state_dict(saved["optimiser"])
    first, last = [np.array([1.0, 2, 3]), np.array([1.0, -1])], [np.array([2.0, 1, 0]), np.array([3.0, 1])]
    for grads in first, [np.array([-1, 0.5, 2]), None], last:
        their_step(reference, theirs, grads)
    optimiser.step({"w": last[0], "rest": [last[1]]})
    assert_same(optimiser.params, theirs)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SGD, {"lr": 0.3, "momentum": 0.5, "weight_decay": 0.1, "nesterov": True}),
        (AdamW, {"lr": 0.3, "betas": (0.1, 0.2), "eps": 0.5, "weight_decay": 0.0, "lazy": True}),
    ],
)
@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_a_checkpoint_carries_every_setting(tmp_path, kind, options, suffix):
    w = tw.ones(1)
    changed, plain = kind(w, **options), kind(w)
    defaults = plain.state_dict()
    tw.save(tmp_path / f"state.{suffix}", changed.state_dict())
    plain.load_state_dict(tw.load(tmp_path / f"state.{suffix}"))
    assert {name: getattr(plain, name) for name in options} == options
    changed.load_state_dict(defaults)
    assert changed.param_groups[0].settings() == kind(w).param_groups[0].settings()


def test_an_optimiser_is_freed_without_a_collection(session):
    w = tw.ones(2)
    before = session.stats().tensors
    gc.disable()
    try:
        AdamW(w).step(w * 2)
        assert session.stats().tensors == before
    finally:
        gc.enable()


def ops_of(count, size, wrap, **options):
    params = [tw.ones(size, "float32") for _ in range(count)]
    grads, step = [param * 2 for param in params], wrap(AdamW(params).step)
    step(grads, **options)
    with tw.profile() as profile:
        step(grads, **options)
    return [event.name for event in profile.op_events]


def test_a_traced_adamw_step_is_one_loop_for_each_parameter():
    few, many = ([name for name in ops_of(count, 1 << 15, tw.jit) if name != "getitem"] for count in (2, 6))
    assert len(many) - len(few) == 4


def test_parameters_share_their_bias_corrections():
    few, many = (ops_of(count, 2, lambda fn: fn) for count in (2, 6))
    assert "".join(few).count("pow") == "".join(many).count("pow")
    assert len(many) - len(few) <= 4 * 16


@pytest.mark.parametrize(
    "mistake",
    [
        lambda w: SGD(w, nesterov=True),
        lambda w: setattr(SGD(w), "nesterov", True),
        lambda w: setattr(SGD(w, momentum=0.9, nesterov=True), "momentum", 0),
    ],
)
def test_nesterov_without_momentum_warns(mistake):
    with pytest.warns(RuntimeWarning, match="without a momentum"):
        mistake(tw.ones(2))
