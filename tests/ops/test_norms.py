"""The norms against PyTorch: values, running statistics and two orders of gradient, small and large."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tensorwire as tw
from gradients.finite_differences import leaves
from tensorwire import nn

pytestmark = pytest.mark.usefixtures("connected")
NORMS = {
    "batch": lambda f, x, w, b: f.batch_norm(x, None, None, w, b, training=True),
    "batch, plain": lambda f, x, w, b: f.batch_norm(x, None, None, training=True, eps=0.1) * w[0] * b[0],
    "group": lambda f, x, w, b: f.group_norm(x, 2, w, b),
    "rms": lambda f, x, w, b: f.rms_norm(x.swapaxes(1, -1), [6], w) + b,
    "layer": lambda f, x, w, b: f.layer_norm(x.swapaxes(1, -1), *([[6]] if f is F else []), w, b),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(1, 2, shape)


def with_two_gradients(out, inputs, grad):
    first = grad((out**3).sum(), inputs, create_graph=True)
    return [out, *first, *grad(sum((g * g).sum() for g in first), inputs)]


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("shape", [(5, 6), (3, 6, 4), (8, 6, 20, 21), (3000, 6)])
def test_it_agrees_with_pytorch(name, shape):
    arrays = [normal(*shape), normal(6, seed=1), normal(6, seed=2)]
    ours, theirs = leaves(arrays), [torch.tensor(x, requires_grad=True) for x in arrays]
    found = with_two_gradients(NORMS[name](nn, *ours), ours, tw.grad)
    for one, other in zip(found, with_two_gradients(NORMS[name](F, *theirs), theirs, torch.autograd.grad), strict=True):
        expected = other.detach().numpy()
        np.testing.assert_allclose(one.numpy(), expected, rtol=1e-8, atol=1e-9 * np.abs(expected).max())


@pytest.mark.parametrize("value", [0.1, 1000.1, 1e8])
@pytest.mark.parametrize("shape", [(3, 14), (32, 4096), (5000, 6, 7)])
def test_constant_data_has_no_spread(shape, value):
    x = tw.asarray(np.full(shape, value, "float32"))
    norms = [nn.layer_norm(x), nn.group_norm(x, 2), nn.batch_norm(x, None, None, training=True)]
    for number, found in enumerate([*norms, x.std(), x.std(0), x.var(-1), x.T.var(0)]):
        assert not found.numpy().any(), number


@pytest.mark.parametrize("name", ["batch", "group", "layer"])
@pytest.mark.parametrize("shape", [(3, 6, 4), (8, 6, 20, 21)])
def test_a_large_offset_costs_no_digits(name, shape):
    arrays = [x.astype("float32") for x in (normal(*shape) + 1e6, normal(6, seed=1), normal(6, seed=2))]
    expected = NORMS[name](F, *[torch.tensor(x).double() for x in arrays])
    np.testing.assert_allclose(NORMS[name](nn, *map(tw.asarray, arrays)).numpy(), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda fn: fn, tw.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("size", [3, 40])
def test_running_statistics_follow_training_and_serve_evaluation(wrap, size):
    arrays = [np.zeros(6), np.ones(6), normal(6), normal(6, seed=1)]
    ours, theirs = [tw.asarray(x) for x in arrays], [torch.tensor(x) for x in arrays]
    step = wrap(lambda x, training: nn.batch_norm(x, *ours, training, 0.3))
    for seed, training in enumerate([True, True, False, True, False]):
        x = normal(4, 6, size, size, seed=seed)
        expected = F.batch_norm(torch.tensor(x), *theirs, training, 0.3)
        for one, other in zip([step(tw.asarray(x), training), *ours], [expected, *theirs]):
            np.testing.assert_allclose(one.numpy(), other.numpy(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", ["batch", "group"])
def test_channels_last(name):
    x, weight, bias = normal(4, 6, 15, 16), normal(6), normal(6, seed=1)
    found = NORMS[name](nn, tw.asarray(x.transpose(0, 2, 3, 1), layout="NHWC"), weight, bias)
    assert found.layout == "NHWC"
    np.testing.assert_allclose(
        found.numpy().transpose(0, 3, 1, 2), NORMS[name](nn, x, weight, bias).numpy(), atol=1e-12
    )


@pytest.mark.parametrize("name", ["batch", "group"])
def test_float32_parameters_leave_16_bit_activations_as_they_are(name):
    x, weight = tw.asarray(normal(4, 6, 300), dtype=tw.bfloat16), tw.asarray(normal(6), dtype="float32")
    found, wide = (NORMS[name](nn, each, weight, weight) for each in (x, x.astype("float32")))
    assert found.dtype == tw.bfloat16 and tw.all(found == wide.astype(tw.bfloat16))


def test_a_program_takes_any_batch_size():
    program, running = tw.static.Program(), [tw.zeros(6), tw.ones(6)]
    with tw.static.program_guard(program):
        x = tw.static.data("x", (None, 6, 3), "float64")
        x.stop_gradient = False
        (grad,) = tw.grad(nn.group_norm(nn.batch_norm(x, *running, training=True), 3) ** 3, x)
    theirs = [torch.zeros(6).double(), torch.ones(6).double()]
    for batch in 2, 5:
        given = torch.tensor(normal(batch, 6, 3), requires_grad=True)
        (F.group_norm(F.batch_norm(given, *theirs, training=True), 3) ** 3).sum().backward()
        (found,) = tw.static.Executor().run(program, feed={"x": normal(batch, 6, 3)}, fetch_list=[grad])
        np.testing.assert_allclose(found, given.grad.numpy(), atol=1e-10)
    np.testing.assert_allclose(running[1].numpy(), theirs[1].numpy())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: nn.batch_norm(x, None, None), "give both"),
        (lambda x: nn.batch_norm(x, np.zeros(6), np.ones(6), training=True), "floating tensors"),
        (lambda x: nn.batch_norm(x[:1], None, None, training=True), "more than one value"),
        (lambda x: nn.batch_norm(x, None, None, tw.ones(1), training=True), r"weight must have the shape \(6,\)"),
        (lambda x: nn.group_norm(x, 4), "6 channels cannot be cut into 4"),
        (lambda x: nn.rms_norm(x, [2]), "does not end in"),
        (lambda x: nn.rms_norm(x, 6, eps=-1), "eps"),
    ],
)
def test_a_mistake_is_named_at_once(mistake, message):
    with pytest.raises(tw.TensorwireError, match=message):
        mistake(tw.ones((2, 6)))
