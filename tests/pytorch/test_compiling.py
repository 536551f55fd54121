"""`torch.compile` with our back end."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tensorwire as tw
from pytorch.beside import DEVICE, agree, ops_of, same, trained
from pytorch.network import CLOSE, Network, sgd


@pytest.fixture
def compile_():
    torch._dynamo.reset()
    return lambda fn, **options: torch.compile(fn, backend="tensorwire", fullgraph=True, **options)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_compiled_network_trains_as_on_the_cpu(compile_):
    def work(model):
        forward = compile_(model) if model.batch.device.type == DEVICE else model
        return trained(model, lambda _: forward(), sgd(model))

    agree(work, Network(), **CLOSE)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_compiled_call_is_one_instruction_at_any_size_with_fresh_draws(compile_, session):
    def fn(x):
        return functional.dropout(x.T.sin() * x.new_tensor([1.0, 2.0]), 0.5).T.reshape(-1) + torch.rand(
            (), device=DEVICE
        )

    compiled = compile_(fn, dynamic=True)
    for columns in 30, 50:
        x = torch.randn(2, columns, device=DEVICE)
        torch.manual_seed(1)
        first, second = compiled(x), compiled(x)
        torch.manual_seed(1)
        same([first, second], [fn(x), fn(x)])
    before = next(session.ids)
    compiled(x)
    assert next(session.ids) == before + 2


def test_a_graph_that_cannot_be_a_program_warns_once(compile_):
    compiled, x = compile_(lambda x, y: x * y), torch.ones(2, device=DEVICE)
    with pytest.warns(RuntimeWarning, match="op by op, because it takes a tensor on the CPU") as caught:
        assert [compiled(x, torch.tensor(n)).tolist() for n in (2.0, 3.0)] == [[2, 2], [3, 3]]
    assert len(caught) == 1
    tw.synchronize()


def halves(x):
    return x[1:, x.shape[1] // 2 :], x[x.shape[0] - 1]


ALIASING = {
    "views of the input": halves,
    "views of a result": lambda x: halves(x.sin()),
    "a result and its view": lambda x: (y := x.T.sin(), y.T.reshape(-1)[x.shape[0] :]),
    "strides of the input": lambda x: [x.as_strided((2, 2), (1, 2), 7) + 1],
    "strides of a result": lambda x: [(x.T * 2).as_strided((2, 2), (1, 2)) + 1],
}


@pytest.mark.filterwarnings("ignore:a compiled graph runs op by op, because it depends on the strides")
@pytest.mark.parametrize("name", ALIASING)
@pytest.mark.parametrize(("dynamic", "gradients"), [(False, False), (True, False), (True, True)])
def test_a_compiled_graph_keeps_aliases_and_strides(compile_, name, dynamic, gradients):
    def work(x):
        fn = ALIASING[name] if x.is_cpu else compile_(ALIASING[name], dynamic=dynamic)
        found = []
        for is_view in False, True:
            given = x.clone().requires_grad_(gradients)
            results = fn(given[1:].T if is_view and not gradients else given)
            if gradients:
                sum(y.square().sum() for y in results).backward()
            else:
                results[-1].add_(1)
            found += [y.detach() for y in (*results, given.grad if gradients else given)]
        return found

    agree(work, torch.randn(5, 7))


def test_a_compiled_graph_draws_afresh_on_the_cpu(compile_):
    shuffled, x = compile_(lambda x: x[torch.randperm(20)]), torch.arange(20, device=DEVICE)
    with pytest.warns(RuntimeWarning, match="draws random numbers on the CPU"):
        assert shuffled(x).tolist() != shuffled(x).tolist()


@pytest.mark.filterwarnings("ignore:a compiled graph runs op by op")
def test_a_checkpoint_in_a_compiled_graph_draws_the_same_dropout_again(compile_):
    x = torch.ones(100, device=DEVICE, requires_grad=True)
    y = compile_(lambda x: checkpoint(functional.dropout, x, use_reentrant=False))(x)
    y.sum().backward()
    same(x.grad, y.detach())
    assert 0 < y.count_nonzero() < 100


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graphs_results_have_pytorchs_strides(compile_, dynamic):
    def attended(x):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads)
        return mixed.transpose(1, 2).view(x.shape), x.mT * 2

    def work(x):
        joined, turned = (attended if x.is_cpu else compile_(attended, dynamic=dynamic))(x.requires_grad_())
        total = joined.view(-1) + turned.mT.view(-1)
        return total, torch.autograd.grad(total.square().sum(), x)

    agree(work, torch.randn(3, 5, 8), **CLOSE)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 1, 3)])
def test_the_compiled_gradient_of_a_write_to_a_view_at_any_size(compile_, order):
    def written(x):
        y = x * 2
        y[:, 0] += 1
        y[:, :, 1:3] = 0
        return y

    def work(x):
        x = x.permute(order).requires_grad_()
        y = (written if x.is_cpu else compile_(written, dynamic=True))(x)
        return y, torch.autograd.grad(y.square().sum(), x)

    agree(work, torch.randn(4, 3, 6, 7))


@pytest.mark.filterwarnings("ignore:a compiled graph runs op by op, because it depends on the strides")
def test_a_compiled_chunk_is_a_view_of_the_input(compile_):
    def written(x):
        return x.chunk(2)[-1].add_(10)

    def work(x):
        compiled = (lambda fn, **options: fn) if x.is_cpu else compile_
        whole = x.clone().requires_grad_() * 1
        compiled(lambda x: x.chunk(2)[1])(whole).detach().add_(1)
        return whole, compiled(written, dynamic=True)(x[1:]), x

    agree(work, torch.arange(5.0))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_with_dropout_is_whole_and_draws_as_eagerly(compile_, dynamic):
    def twice(x):
        y = functional.scaled_dot_product_attention(x, x, functional.dropout(x), dropout_p=0.5)
        return functional.scaled_dot_product_attention(y, x, x, dropout_p=0.25, is_causal=True)

    def steps(fn):
        torch.manual_seed(1)
        results = [fn(x), fn(x)]  # so the first gradient is taken after other draws
        return results, [torch.autograd.grad(y.square().sum(), x) for y in results]

    x, compiled = torch.randn(2, 3, 10, 4, device=DEVICE, requires_grad=True), compile_(twice, dynamic=dynamic)
    same(steps(compiled), steps(twice), **CLOSE)
    with torch.autograd.graph.save_on_cpu():
        same(steps(compiled), steps(twice), **CLOSE)
    names = ops_of(lambda: steps(compiled))
    assert names >= {"attention", "attention_backward"} and "softmax" not in names


@pytest.mark.filterwarnings("ignore:a compiled graph runs op by op")
def test_a_checkpoint_in_a_compiled_graph_drops_the_same_attention_again(compile_):
    def attended(value):
        return functional.scaled_dot_product_attention(zeros, zeros, value, dropout_p=0.5)

    zeros, value = torch.zeros(1, 8, 8, device=DEVICE), torch.eye(8, device=DEVICE)[None].requires_grad_()
    weights = compile_(lambda value: checkpoint(attended, value, use_reentrant=False))(value)
    weights.backward(value.detach())
    same(value.grad, weights.detach().mT)
    assert 0 < weights.count_nonzero() < 64


@pytest.mark.filterwarnings("ignore:a compiled graph runs op by op")
@pytest.mark.parametrize("scale", [2.0, torch.tensor(2.0)], ids=["as a program", "op by op"])
def test_a_failed_call_leaves_the_buffers_that_it_would_have_updated(compile_, scale):
    def work(model):
        def forward(ids, scale):
            return model(ids) * scale

        device = model[0].weight.device
        forward = forward if device.type == "cpu" else compile_(forward)
        for ids in [1, 2, 3], [1, 2, 99], [3, 2, 0]:
            with contextlib.suppress(IndexError):
                forward(torch.tensor(ids, device=device), scale).cpu()
        assert model[1].num_batches_tracked.item() in (2, 3)  # op by op, the count does not depend on the failure
        return model[1].running_mean, model[1].running_var

    agree(work, nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4)))


def test_ops_between_graphs_run_untraced():
    def work(layer, x):
        def step(x):
            for _ in range(2):
                x = x.sin() + torch.zeros_like(x)
                x = x * 2 if x.sum() > 0 else x
            layer(x)[0].square().sum().backward()
            return layer.weight_hh_l0.grad

        return (step if x.is_cpu else torch.compile(step, backend="tensorwire"))(x)

    torch._dynamo.reset()
    agree(work, nn.LSTM(4, 4), torch.randn(3, 2, 4), **CLOSE)


@pytest.mark.filterwarnings("ignore:a compiled graph runs op by op")
@pytest.mark.parametrize("scale", [2.0, torch.tensor(2.0)], ids=["as a program", "op by op"])
def test_a_write_in_the_backward_pass_is_kept(compile_, scale):
    class Noted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, latest):
            ctx.save_for_backward(latest)
            return x * 3

        @staticmethod
        def backward(ctx, g):
            ctx.saved_tensors[0][1:].copy_(g[:2])
            return g * 3, None

    def work(w, total, latest):
        def note(g):
            total.add_(g)
            return g

        def loss_of(w, scale):
            y = Noted.apply(w * scale, latest)
            y.register_hook(note)
            return (y * scale).square().sum()

        w.requires_grad_()
        forward = loss_of if w.is_cpu else compile_(loss_of)
        for _ in range(2):
            forward(w, scale).backward()
        return w.grad, total, latest

    agree(work, torch.randn(3), torch.zeros(3), torch.zeros(3), **CLOSE)


@pytest.mark.filterwarnings("ignore:a compiled graph runs op by op")
@pytest.mark.parametrize("scale", [2.0, torch.tensor(2.0)], ids=["as a program", "op by op"])
def test_a_checkpoint_may_read_buffers_that_the_forward_pass_updates(compile_, scale):
    def work(model, x):
        def forward(x, scale):
            return checkpoint(model, x * scale, use_reentrant=False)

        (forward if x.is_cpu else compile_(forward))(x, scale).square().sum().backward()
        return model[0].weight.grad

    agree(work, nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), torch.randn(2, 3, 6, 6), **CLOSE)
