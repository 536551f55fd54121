"""Gradient clipping against torch.nn.utils."""

import math

import numpy as np
import pytest
import torch

import tensorwire as tw
from tensorwire import optim

pytestmark = pytest.mark.usefixtures("session")
CLIPS = [("clip_grad_norm_", (limit, order)) for limit, order in [(1.0, 2), (99.0, 2), (0.5, 1), (0.5, 3)]]
CLIPS += [("clip_grad_norm_", (0.5, math.inf)), ("clip_grad_norm_", (math.inf,)), ("clip_grad_value_", (0.4,))]


def leaf(array, **options):
    x = tw.asarray(array, **options)
    x.stop_gradient = False
    return x


@pytest.mark.parametrize("wrap", [lambda fn: fn, tw.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "args"), CLIPS, ids=str)
def test_dense_and_sparse_gradients_are_clipped_as_in_pytorch(session, other, name, args, dtype, wrap):
    rng = np.random.default_rng(0)
    table, far, unused = leaf(np.ones((5, 2), dtype)), leaf(np.ones(3, dtype), device=other), leaf([1.0])

    @wrap
    def clipped(ids, rows, weights, *args):
        table.grad = far.grad = None
        (
            tw.sum(tw.nn.embedding(ids, table, True) * rows)
            + tw.sum(far.copy_to(table.place, blocking=False) * weights)
        ).backward()
        return getattr(optim, name)({"table": table, "tied": table, "rest": [far, unused]}, *args)

    for _ in range(3):
        ids, rows, weights = rng.integers(0, 5, 7), rng.normal(size=(7, 2)).astype(dtype), rng.normal(size=3)
        theirs = [torch.tensor(np.zeros(shape, dtype)) for shape in ((5, 2), 3)]
        theirs[0].grad = theirs[0].index_add(0, torch.tensor(ids), torch.tensor(rows))
        theirs[1].grad = torch.tensor(weights.astype(dtype))
        expected = getattr(torch.nn.utils, name)(theirs, *args)
        waits = session.stats().round_trips
        norm = clipped(ids, rows, weights.astype(dtype), *args)
        assert session.stats().round_trips == waits
        assert isinstance(table.grad, tw.SelectedRows) and unused.grad is None
        for ours, their in zip((table, far), theirs):
            np.testing.assert_allclose(ours.grad.numpy(), their.grad.numpy(), rtol=1e-5, atol=1e-6, strict=True)
        if expected is not None:
            np.testing.assert_allclose(norm.numpy(), expected.numpy(), rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 1e4), ("bfloat16", 1e30), ("float32", 1e30), ("float64", 1e200)]
)
def test_the_norm_does_not_overflow(dtype, size):
    grads = {"a": tw.asarray([3 * size], dtype), "b": [None, tw.asarray([-4 * size], dtype), tw.zeros(0, dtype)]}
    clipped, norm = optim.clip_by_norm(grads, 1)
    assert norm.item() == pytest.approx(5 * size, rel=0.01)
    assert [clipped["a"].item(), clipped["b"][1].item()] == pytest.approx([0.6, -0.8], rel=0.01)
    assert clipped["b"][0] is None and clipped["a"].dtype == dtype and grads["a"].item() > size


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_is_still_skipped_after_clipping_by_norm(bad):
    w = tw.ones(2)
    grad, norm = optim.clip_by_norm(tw.asarray([bad, 1.0]), 1)
    assert not optim.AdamW(w).step(grad, skip_nonfinite=True) and not np.isfinite(norm.item())
    assert w.tolist() == [1, 1]
    assert np.isnan(optim.clip_by_value(tw.asarray(np.nan), 1).item())


def test_clipping_in_a_program():
    table, program = leaf(np.zeros((3, 1))), tw.static.Program()
    optimiser = optim.SGD(table, lr=1)
    with tw.static.program_guard(program):
        tw.nn.embedding(tw.static.data("ids", (None,), "int64"), table, True).sum().backward()
        optim.clip_grad_value_(table, 4)
        optim.clip_grad_norm_(table, 1)
        optimiser.step(skip_nonfinite=True)
    tw.static.Executor().run(program, feed={"ids": [0, 0, 0, 2, 2, 2, 2, 2]})
    assert table.numpy()[:, 0] == pytest.approx([-0.6, 0, -0.8], rel=1e-5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.clip_by_norm(tw.ones(2), -1), "max_norm"),
        (lambda: optim.clip_by_norm(tw.ones(2), 1, 0), "norm_type"),
        (lambda: optim.clip_by_value(tw.ones(2), math.nan), "clip_value"),
        (lambda: optim.clip_by_value(tw.arange(2), 1), "floating"),
        (lambda: optim.clip_grad_norm_(leaf([1.0]), 1), "no parameter has a gradient"),
        (lambda: optim.clip_grad_value_([{"params": leaf([1.0]), "lr": 1}], 1), "must be tensors"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(tw.TensorwireError, match=message):
        mistake()
