"""Autograd, optimisers, mixed precision and compiling."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tensorwire as tw
from pytorch.beside import DEVICE, agree, ops_of, same, trained

CLOSE = {"rtol": 2e-3, "atol": 2e-4}


class Network(nn.Module):
    """It has one of each op that is kept whole."""

    def __init__(self, dropout=0.0):
        super().__init__()
        pools = nn.MaxPool2d(2), nn.AvgPool2d(2)
        self.images = nn.Sequential(
            nn.Conv2d(2, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), *pools, nn.GroupNorm(2, 8)
        )
        self.words, self.norm, self.head = nn.Embedding(4, 8), nn.RMSNorm(8), nn.Linear(8, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout, "gelu", batch_first=True)
        self.register_buffer("batch", torch.randn(6, 2, 10, 10))
        self.register_buffer("labels", torch.tensor([0, 1, 2, -100, 1, 0]))

    def forward(self):
        x = self.images(self.batch).flatten(2).mT + self.words(torch.arange(4, device=self.batch.device))
        return functional.cross_entropy(self.head(self.norm(self.block(x))).mean(1), self.labels)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adam", "RMSprop", "Adagrad", "NAdam", "RAdam", "Adamax", "Adadelta"])
def test_optimisers(name, foreach):
    def work(model, x):
        more = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}}.get(name, {})
        optimiser = getattr(torch.optim, name)(model.parameters(), 0.01, weight_decay=0.1, foreach=foreach, **more)
        return trained(model, lambda model: model(x).square().mean(), optimiser)

    agree(work, nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(7, 4), **CLOSE)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def test_a_network_trains_as_on_the_cpu_and_on_whole_kernels():
    agree(lambda model: trained(model, Network.forward, sgd(model)), Network(), **CLOSE)
    model = Network().to(DEVICE)
    whole = "convolution attention max_pool2d avg_pool2d embedding"
    expected = {"linear", "cross_entropy", "normalize", "normalize_gradient"}
    assert ops_of(lambda: model().backward()) >= expected | {
        n + end for n in whole.split() for end in ("", "_backward")
    }


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_on_packed_sequences(kind):
    def work(layer, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [3, 5, 1], enforce_sorted=False)
        return trained(layer, lambda layer: nn.utils.rnn.pad_packed_sequence(layer(packed)[0])[0].sum(), sgd(layer), 2)

    agree(work, kind(4, 3, 2, bidirectional=True), torch.randn(5, 3, 4), **CLOSE)


def test_second_derivatives():
    def work(model):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            first = torch.autograd.grad(model(), list(model.parameters()), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), list(model.parameters()))

    agree(work, Network().double())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(reentrant):
    block, x = Network(0.3).block.to(DEVICE), torch.randn(2, 5, 8, device=DEVICE, requires_grad=True)
    gradients = []
    for fn in block, lambda x: checkpoint(block, x, use_reentrant=reentrant):
        torch.manual_seed(1)
        x.grad = None
        fn(x).sin().sum().backward()
        gradients.append(x.grad)
    same(*gradients)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_inference_paths_of_torchs_transformer(norm_first):
    def work(encoder, x, padding, causal):
        attention = encoder.layers[0].self_attn
        padded = encoder(x, src_key_padding_mask=padding)[~padding]
        return padded, encoder(x, causal, padding), attention(x, x, x, padding), attention(x, x, x, attn_mask=causal)

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first).eval()
    masks = torch.arange(3) >= torch.tensor([[3], [2], [1]]), torch.ones(3, 3, dtype=torch.bool).triu(1)
    with torch.no_grad():
        agree(work, encoder, torch.randn(3, 3, 8), *masks, **CLOSE)


def test_inference_mode_and_hooks():
    model = Network().eval()
    with torch.inference_mode():
        agree(Network.forward, model, **CLOSE)
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    x.register_hook(lambda g: g * 3)
    (x * x).sum().backward()
    assert x.grad.tolist() == [6, 6]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_lowers_products_and_keeps_losses_wide(dtype):
    model = Network().to(DEVICE)
    exact = model()
    with torch.autocast(DEVICE, dtype):
        hidden, loss = model.head(model.words.weight), model()
        assert (hidden.dtype, hidden.softmax(-1).dtype, loss.dtype) == (dtype, torch.float32, torch.float32)
    loss.backward()
    assert {p.grad.dtype for p in model.parameters()} == {torch.float32}
    same(loss, exact, rtol=0.03, atol=0)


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


def test_backward_on_another_thread():
    x = torch.ones(3, device=DEVICE, requires_grad=True)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):  # the second takes the fast path
            pool.submit((x * x).sum().backward).result()
    assert x.grad.tolist() == [4, 4, 4]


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


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fn",
    [
        torch.tanh,
        torch.sigmoid,
        functional.silu,
        functional.gelu,
        nn.GELU("tanh"),
        nn.Softmax(0),
        nn.LogSoftmax(-1),
    ],
)
def test_the_gradients_of_activations(fn, dtype):
    x = torch.cat([torch.randn(5, 4) * 3, torch.tensor([[0, 100, -100, 1e4]])]).to(dtype)
    tolerance = {"rtol": 0.02, "atol": 0.02} if dtype is torch.bfloat16 else {}
    agree(lambda x, g: torch.autograd.grad(fn(x.requires_grad_()), x, g), x, torch.randn_like(x), **tolerance)


def tangent_of(fn, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "dual tensors": tangent_of,
    "jvp": lambda fn, x: torch.func.jvp(fn, (x,), (x.cos(),)),
    "per-sample gradients": lambda fn, x: torch.vmap(torch.func.grad(fn))(torch.stack([x, x * 2])),
    "hessian": lambda fn, x: torch.func.hessian(fn)(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_see_through_attention_and_cross_entropy(name):
    def work(x, labels):
        def loss(x):
            return functional.cross_entropy((x + functional.scaled_dot_product_attention(x, x, x)).flatten(1), labels)

        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return TRANSFORMS[name](loss, x)

    agree(work, torch.randn(2, 2, 3, 4), torch.tensor([5, 1]), **CLOSE)


@pytest.mark.parametrize(
    "attend",
    [
        lambda x: functional.scaled_dot_product_attention(x, x, x),
        lambda x: functional.scaled_dot_product_attention(x, x * 2, x.sin(), x @ x.mT),
    ],
)
def test_derivatives_of_attention_whose_operands_depend_on_each_other(attend):
    def work(x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            (first,) = torch.autograd.grad(attend(x.requires_grad_()).square().sum(), x, create_graph=True)
            jacobian = torch.autograd.functional.jacobian(attend, x, vectorize=True)
        return first, torch.autograd.grad(first.square().sum(), x), jacobian

    agree(work, torch.randn(1, 2, 3, 4, dtype=torch.float64))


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


def test_autocast_widens_what_goes_into_an_fft():
    x = torch.randn(4, 4, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        product = x @ x
        same(torch.fft.fftn(product), torch.fft.fftn(product.cpu().float()))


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


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: functional.scaled_dot_product_attention(x, x, x),
        lambda x: functional.conv_transpose2d(x, x, stride=2, output_padding=1),
    ],
)
def test_pytorchs_own_checks_of_gradients_pass(fn):
    x = torch.randn(2, 2, 2, 2, dtype=torch.float64).to(DEVICE).requires_grad_()
    assert torch.autograd.gradcheck(fn, [x]) and torch.autograd.gradgradcheck(fn, [x])
