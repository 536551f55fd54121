"""Arguments at the edges: those that PyTorch refuses, and those that it treats in its own way."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytorch.beside import DEVICE, agree, same

MISTAKES = {
    "a fill that overflows": lambda x, i: x.byte().fill_(300),
    "a mask's fill that overflows": lambda x, i: x.half().masked_fill(x > 0, -1e9),
    "a mask's fill with axes": lambda x, i: x.masked_fill(x > 0, x[0]),
    "a bound that overflows": lambda x, i: x.byte().clamp(0, 300),
    "draws that overflow": lambda x, i: x.byte().random_(0, 1000),
    "slices to add that only broadcast": lambda x, i: x.index_add(0, i, x[:2, :1]),
    "slices to copy that only broadcast": lambda x, i: x.index_copy(0, i, x[:2, :1]),
    "a scatter's mask of numbers": lambda x, i: x.masked_scatter(x.byte(), x),
    "a table of three axes": lambda x, i: functional.embedding(i, x[..., None]),
    "edges of two axes": lambda x, i: torch.bucketize(x, x),
    "an unknown approximation": lambda x, i: functional.gelu(x, approximate="Tanh"),
    "a softmax of integers": lambda x, i: i.softmax(0),
    "parts of two dtypes": lambda x, i: torch.complex(x, x.double()),
    "more shifts than axes": lambda x, i: x.roll((1, 1), 0),
    "a rate of 0": lambda x, i: x.exponential_(0),
    "a width of 0": lambda x, i: x.cauchy_(0, 0),
    "a negative chance": lambda x, i: x.geometric_(-1),
    "a chance above 1": lambda x, i: (x + 1).bernoulli(),
    "a window that does not fit": lambda x, i: functional.max_pool3d(x[None, None], 2),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_pytorch_refuses_is_refused(name):
    for device in "cpu", DEVICE:
        with pytest.raises((RuntimeError, IndexError)):
            MISTAKES[name](torch.ones(3, 2, device=device), torch.arange(2, device=device)).cpu()


def test_an_integer_is_wrapped_to_the_dtype_that_it_is_compared_with():
    agree(
        lambda x: (x == -1, x == 257, x.char() < 200, x.bool() == 2, x.clone().fill_(-1)), torch.tensor([1, 255]).byte()
    )


def test_labels_may_be_bytes():
    def work(x, labels):
        return torch.autograd.grad(functional.cross_entropy(x.requires_grad_(), labels), x)

    agree(work, torch.randn(2, 3), torch.tensor([1, 2]).byte())


def test_scaling_an_embeddings_gradient_by_frequency_does_not_wait(session):
    def work(table, ids):
        before = session.round_trips
        table(ids).square().sum().backward()
        assert session.round_trips == before
        return table.weight.grad

    agree(work, nn.Embedding(4, 2, scale_grad_by_freq=True), torch.tensor([[1, 1], [3, 1]]))


@pytest.mark.parametrize("dim", [0, 2])
def test_the_gradients_of_a_weight_norm(dim):
    def work(layer, x):
        return torch.autograd.grad(layer(x).square().sum(), list(layer.parameters()))

    agree(work, nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2), dim=dim), torch.randn(2, 2, 4))


def test_a_random_slope_is_the_same_for_the_gradient():
    x = torch.linspace(-2, 2, 40, device=DEVICE, requires_grad=True)
    y = functional.rrelu(x, 0.1, 0.3, training=True)
    (slopes,) = torch.autograd.grad(y.sum(), x)
    same(y, x * slopes)
    assert 0.1 <= slopes[:20].min() < slopes[:20].max() <= 0.3 and (slopes[20:] == 1).all()
    agree(lambda x: functional.rrelu(x, inplace=True), x.detach().cpu())
