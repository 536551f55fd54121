"""Optimisers, in each of their forms."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import tensorwire as tw
from pytorch.beside import DEVICE, agree, same, trained
from pytorch.network import CLOSE, sgd


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adam", "RMSprop", "Adagrad", "NAdam", "RAdam", "Adamax", "Adadelta"])
def test_optimisers(name, foreach):
    def work(model, x):
        more = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}}.get(name, {})
        optimiser = getattr(torch.optim, name)(model.parameters(), 0.01, weight_decay=0.1, foreach=foreach, **more)
        return trained(model, lambda model: model(x).square().mean(), optimiser)

    agree(work, nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(7, 4), **CLOSE)


def test_a_grad_scaler_skips_a_step_that_overflows_and_grows_again():
    def work(weight):
        optimiser, scaler = (
            torch.optim.SGD([weight.requires_grad_()], 0.5),
            torch.amp.GradScaler(weight.device.type, 4.0, growth_interval=2),
        )
        history = []
        for factor in 1, torch.inf, 1, 1:
            optimiser.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimiser)
            scaler.update()
            history.append((scaler.get_scale(), weight.detach().clone()))
        return history

    agree(work, torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parameters_update_is_one_instruction_with_the_bits_of_the_plain_ops(session, dtype):
    results = []
    for foreach in True, False:
        weights = [torch.linspace(-1, 1, size, dtype=dtype, device=DEVICE).requires_grad_() for size in (5, 40_000)]
        optimiser, kept = torch.optim.AdamW(weights, 0.1, foreach=foreach), weights[1].detach().clone()
        for _ in range(3):
            sum(w.sin().sum() for w in weights).backward()
            with tw.profile() as profile:
                optimiser.step()
        results.append([*weights, kept])
        if foreach:
            assert profile.op_events[0].name.startswith("fused") and weights[0]._version > 0
    same(*results, rtol=0, atol=0)


def test_a_step_on_gradients_that_failed_leaves_the_parameters():
    table = nn.Embedding(3, 40_000).to(DEVICE)
    before, optimiser = table.weight.detach().cpu(), torch.optim.SGD(table.parameters(), 0.1)
    table(torch.tensor([7], device=DEVICE)).sum().backward()
    optimiser.step()
    with pytest.raises(IndexError):
        torch.accelerator.synchronize()
    same(table.weight.detach(), before)


def test_moving_a_model_keeps_its_ties_and_an_optimiser_that_was_made_before():
    def work(ids):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
        weight = model[1].weight = model[0].weight
        optimiser = sgd(model)
        model.to(ids.device)
        result = trained(model, lambda model: functional.cross_entropy(model(ids), ids), optimiser)
        assert model.cpu()[0].weight is model[1].weight is weight and weight.grad.is_cpu
        return result

    agree(work, torch.tensor([0, 3, 3]), **CLOSE)
    assert nn.Linear(2, 2, device="meta").to_empty(device=DEVICE).to("meta").weight.is_meta


def test_a_step_in_a_closed_session_does_not_fail_those_of_another(server):
    with tw.connect(server.url):
        lost = torch.ones(2, device=DEVICE, requires_grad=True)
        lost.grad = torch.ones_like(lost)
    torch.optim.SGD([lost], 0.5).step()
    with pytest.raises(tw.SessionLostError):
        lost.cpu()
    weight = torch.ones(2, device=DEVICE, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], 0.5).step()
    assert weight.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"betas": (0.3, 0.5), "eps": 0.1}),
        ("Adam", {}),
        ("Adam", {"amsgrad": True, "maximize": True}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ],
)
def test_fused_optimisers(name, options, scaled):
    def work(weight):
        optimiser = getattr(torch.optim, name)([weight.requires_grad_()], 0.1, weight_decay=0.1, fused=True, **options)
        scaler = torch.amp.GradScaler(weight.device.type, 4.0, enabled=scaled)
        for factor in 1, torch.inf if scaled else 2, 0.1, 1:
            optimiser.zero_grad()
            scaler.scale((weight.sin() * factor).sum()).backward()
            scaler.step(optimiser)
            scaler.update()
        return weight.detach(), weight.grad, optimiser.state[weight]

    agree(work, torch.randn(3, 4))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("options", [{}, {"fused": True}])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_each_form_of_a_step_agrees_and_outlives_a_failed_gradient(kind, options, layout):
    def work(weight):
        weight = weight.contiguous(memory_format=layout).requires_grad_()
        optimiser = kind([weight], 0.1, weight_decay=0.1, **options)
        for _ in range(3):
            optimiser.zero_grad()
            weight.sin().sum().backward()
            optimiser.step()
        if not weight.is_cpu:
            weight.grad = weight.grad * weight.detach().flatten()[torch.tensor([99], device=DEVICE)]
            optimiser.step()
            with pytest.raises(IndexError):
                torch.accelerator.synchronize()
        assert weight.is_contiguous(memory_format=layout)
        return weight.detach()

    agree(work, torch.randn(2, 3, 2, 2))
