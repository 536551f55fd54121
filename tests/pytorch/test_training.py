"""Autograd and mixed precision."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tensorwire as tw
from pytorch.beside import DEVICE, agree, ops_of, same, trained
from pytorch.network import CLOSE, Network, sgd
from servers import serve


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


def test_backward_on_another_thread():
    x = torch.ones(3, device=DEVICE, requires_grad=True)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):  # the second takes the fast path
            pool.submit((x * x).sum().backward).result()
    assert x.grad.tolist() == [4, 4, 4]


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


def test_autocast_widens_what_goes_into_an_fft():
    x = torch.randn(4, 4, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        product = x @ x
        same(torch.fft.fftn(product), torch.fft.fftn(product.cpu().float()))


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


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("rows", [1, 5])
def test_attention_without_gradients(mode, rows):
    def work(query, key, mask):
        with mode():
            attend = torch.nn.functional.scaled_dot_product_attention
            return [attend(query.transpose(1, 2), key, key, each, enable_gqa=True) for each in (None, mask, mask > 0)]

    agree(work, torch.randn(2, rows, 4, 8), torch.randn(2, 2, 7, 8), torch.randn(rows, 7))


def test_an_optimiser_whose_gradients_vary_does_not_pile_up_programs(place):
    with serve("--memory-limit", "2MiB", places=str(place)) as server, tw.connect(server.url):
        weights = [torch.zeros(2, device=DEVICE) for _ in range(150)]
        optimiser, ones = torch.optim.SGD(weights, 1.0), torch.ones(2, device=DEVICE)
        for left_out in range(40):
            for n, weight in enumerate(weights):
                weight.grad = None if n < left_out else ones.clone()
            optimiser.step()
            assert weights[-1].tolist() == [-1 - left_out] * 2


def test_optimisers_of_the_same_shapes_share_their_programs(place):
    with serve("--memory-limit", "2MiB", places=str(place)) as server, tw.connect(server.url):
        weights = [torch.zeros(2, device=DEVICE) for _ in range(150)]
        for weight in weights:
            weight.grad = torch.ones(2, device=DEVICE)
        optimisers = [torch.optim.SGD(weights, 1.0) for _ in range(20)]
        for count, optimiser in enumerate(optimisers, 1):
            optimiser.step()
            assert weights[-1].tolist() == [-count] * 2


@pytest.mark.parametrize("derive", [copy.copy, copy.deepcopy, torch.enable_grad()])
def test_an_optimiser_may_copy_or_decorate_its_closure(derive):
    class Deriving(torch.optim.SGD):
        def step(self, closure):
            del closure.stale
            derived = derive(closure)
            return derived(derived.given), list(inspect.signature(derived).parameters)

    def closure(x):
        return x + 1

    closure.given = closure.stale = 2
    assert Deriving([torch.zeros(2, device=DEVICE)], 0.1).step(closure) == (3, ["x"])
    assert vars(closure) == {"given": 2}


def test_an_optimiser_shares_its_closures_attributes():
    class Counting(torch.optim.SGD):
        def step(self, closure):
            closure.calls = 10
            closure()
            return closure.calls

    def closure():
        closure.calls += 1

    closure.calls = 0
    assert Counting([torch.zeros(2, device=DEVICE)], 0.1).step(closure) == closure.calls == 11
