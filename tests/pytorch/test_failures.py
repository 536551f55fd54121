"""Training goes on after an error or Ctrl-C."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointError, checkpoint

import tensorwire as tw
from pytorch.beside import DEVICE, agree
from surviving.harness import endless, interrupted, state_of


def test_an_error_in_a_hook_or_a_recomputation_is_raised():
    def refuse(g):
        raise ValueError("from the hook")

    x, sizes = torch.ones(3, device=DEVICE, requires_grad=True), iter([3, 2])
    (y := x * 2).register_hook(refuse)
    with pytest.raises(ValueError, match="from the hook"):
        y.sum().backward()
    with pytest.raises(CheckpointError):
        checkpoint(lambda x: x[: next(sizes)].sin(), x, use_reentrant=False).sum().backward()
    assert torch.autograd.grad(x.sum(), x)[0].tolist() == [1, 1, 1]


INTERRUPTED = """
import os, random, signal, sys, threading
import torch, tensorwire as tw, tensorwire.torch

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
tw.connect(sys.argv[1])
model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(10)]).to("tensorwire")
x, draw = torch.ones(4, device="tensorwire"), random.Random(0)
model(x).sum().backward()
caught = 0
while caught < 100:
    try:
        threading.Timer(0.002 + draw.random() / 200, os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(5000):  # Python drops an interrupt that finds a finalizer running
            model(x).sum().backward()
    except KeyboardInterrupt:
        caught += 1
print((x + x).sum().item())
"""


def test_ctrl_c_at_any_moment_of_training_is_an_exception(server):
    assert subprocess.check_output([sys.executable, "-c", INTERRUPTED, server.url], text=True, timeout=100) == "8.0\n"


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_fails_the_gradient_too(label):
    x = torch.zeros(2, 3, device=DEVICE, requires_grad=True)
    functional.cross_entropy(x, torch.tensor([0, label], device=DEVICE)).backward()
    for _ in range(2):
        with pytest.raises(IndexError):
            x.grad.cpu()


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}])
def test_an_optimiser_goes_on_after_its_first_step_has_failed(options, recwarn):
    def work(table):
        optimiser, losses = torch.optim.SGD(table.parameters(), 0.1, momentum=0.9, **options), []
        for id in 9, 1, 1, 1:
            optimiser.zero_grad()
            try:
                loss = table(torch.tensor([id], device=table.weight.device)).square().sum()
                loss.backward()
                optimiser.step()
                losses.append(loss.item())
            except IndexError:
                continue
        assert len(losses) == 3
        return losses

    agree(work, nn.Embedding(4, 3), rtol=1e-5, atol=0)
    assert "starts afresh" in str(recwarn.pop(RuntimeWarning).message)


def test_an_update_by_hand_that_an_old_failure_skips_is_warned_of():
    w = torch.ones(3, device=DEVICE)
    momentum = w[torch.tensor([0, 1, 7], device=DEVICE)].clone()
    with pytest.raises(IndexError):
        w.cpu()
    for update in w.sub_, w[:].add_, lambda x: torch._foreach_sub_([w], [x]):
        update(momentum.mul_(0.9))
        with pytest.warns(RuntimeWarning, match="test_failures.py.* changed nothing"):
            assert w.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RMSprop])
def test_an_optimiser_goes_on_after_its_first_step_was_cancelled(server, session, kind):
    def step():
        optimiser.zero_grad()
        w.sum().backward()
        optimiser.step()

    w = torch.ones(3, device=DEVICE, requires_grad=True)
    optimiser = kind([w], 0.1, momentum=0.9)
    tw.synchronize()
    never = endless()
    step()
    with interrupted(lambda: state_of(server, session.id) == "busy"):
        never.item()
    assert w.tolist() == [1, 1, 1]
    with pytest.warns(RuntimeWarning, match="starts afresh"):
        step()
    assert w.max().item() < 0.91


@pytest.mark.filterwarnings("ignore:(some gradients|an optimiser's state)")
@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("reads_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_training_after_a_bad_batch_is_as_if_some_batches_were_left_out(fused, reads_first, scales):
    """The exception may skip `zero_grad`, and then the next batch's gradients are lost too."""

    def weights(device, batches):
        torch.manual_seed(0)
        table = nn.Embedding(4, 3).to(device)
        optimiser = torch.optim.SGD(table.parameters(), 0.1, momentum=0.9, fused=fused or None)
        scaler = torch.amp.GradScaler(device, enabled=scales)
        for id in batches:
            with contextlib.suppress(IndexError):
                loss = table(torch.tensor([id], device=device)).square().sum()
                scaler.scale(loss).backward()
                if reads_first:
                    loss.item()
                scaler.step(optimiser)
                scaler.update()
                optimiser.zero_grad()
                loss.item()
        return table.weight.detach().cpu()

    found = weights(DEVICE, [9, 1, 1, 1, 1])
    assert any(torch.allclose(found, weights("cpu", [1] * count), atol=1e-5) for count in (3, 4))


@pytest.mark.parametrize("named", [lambda device: device.type, str, lambda device: device, lambda device: "cpu"])
def test_a_scaler_whose_step_raised_unscales_the_next_gradients(named):
    def work(table):
        device = table.weight.device
        optimiser, scaler = torch.optim.SGD(table.parameters(), 0.1), torch.amp.GradScaler(named(device))
        for id in 1, 9, 1, 1:
            with contextlib.suppress(IndexError):
                optimiser.zero_grad()
                scaler.scale(table(torch.tensor([id], device=device)).square().sum()).backward()
                scaler.step(optimiser)
                scaler.update()
        return table.weight

    agree(work, nn.Embedding(4, 3))


def test_a_gradient_that_an_error_left_behind_moves_nothing():
    """Adafactor waits inside its step, and computes in place on temporaries."""
    table = nn.Embedding(4, 3).to(DEVICE)
    optimiser, before = torch.optim.Adafactor(table.parameters()), table.weight.detach().cpu()

    def step(id):
        table(torch.tensor([id], device=DEVICE)).square().sum().backward()
        optimiser.step()
        optimiser.zero_grad()
        return (table.weight.cpu() != before).any(1).tolist()

    with pytest.raises(IndexError):
        step(9)
    with pytest.warns(RuntimeWarning, match="gradients hold an earlier failure"):
        assert step(1) == [False] * 4
    assert step(1) == [False, True, False, False]


def loss_at(table, id):
    return table(torch.tensor([id], device=table.weight.device)).square().sum()


def test_an_error_that_is_caught_within_a_scalers_step_changes_nothing():
    def work(*tables):
        first, second = (torch.optim.SGD(table.parameters(), 0.1) for table in tables)
        scaler = torch.amp.GradScaler(tables[0].weight.device.type)
        for _ in range(2):
            scaler.scale(loss_at(tables[0], 1)).backward()
            scaler.unscale_(first)
            with pytest.raises(IndexError):
                loss_at(tables[0], 9).item()
            scaler.scale(loss_at(tables[1], 1)).backward()
            for optimiser in first, second:
                scaler.step(optimiser)
                optimiser.zero_grad()
            scaler.update()
        return [table.weight for table in tables]

    agree(work, nn.Embedding(4, 3), nn.Embedding(4, 3))


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}])
@pytest.mark.parametrize("given", ["before", "as a closure", "by name"])
def test_one_failed_gradient_stops_the_whole_step(options, given):
    """It fails the norm too, so the other gradient has not been clipped."""

    def work(*tables):
        weights = [table.weight for table in tables]
        optimiser = torch.optim.SGD(weights, 0.1, **options)
        for id in 1, 9, 2:

            def gradients(id=id):
                optimiser.zero_grad()
                (loss := loss_at(tables[0], 1) * 1000 + loss_at(tables[1], id)).backward()
                nn.utils.clip_grad_norm_(weights, 1.0)
                return loss

            with pytest.raises(IndexError) if id == 9 else contextlib.nullcontext():
                if given == "before":
                    loss = gradients()
                    optimiser.step()
                else:
                    loss = optimiser.step(closure=gradients) if given == "by name" else optimiser.step(gradients)
                loss.item()
        return weights

    agree(work, nn.Embedding(4, 3), nn.Embedding(4, 3))


def test_a_closure_that_is_handed_on_ties_the_inner_optimisers_gradients():
    tables = [nn.Embedding(4, 3).to(DEVICE) for _ in range(2)]
    inner, before = torch.optim.SGD([table.weight for table in tables], 0.1), tables[0].weight.detach().cpu()

    class Outer(torch.optim.SGD):
        def step(self, closure):
            return inner.step(closure)

    def gradients():
        (loss := loss_at(tables[0], 1) + loss_at(tables[1], 9)).backward()
        return loss

    with pytest.raises(IndexError):
        Outer([torch.zeros(2, device=DEVICE)], 0.1).step(gradients).item()
    assert torch.equal(tables[0].weight.cpu(), before)
