"""Pooling with each of its options, which our kernels lack."""

import itertools
import random

import pytest
import torch
from torch.nn import functional

from pytorch.beside import DEVICE, agree, ops_of


def with_gradient(pool, **options):
    def work(x):
        results = pool(x.requires_grad_(), **options)
        y = results[0] if isinstance(results, tuple) else results
        return results, torch.autograd.grad(y, x, (torch.arange(y.numel()) % 8).reshape(y.shape).to(y))

    return work


def cases(rank):
    draw = random.Random(rank)
    for _ in range(40):
        size = [draw.randint(1, 4) for _ in range(rank)]
        shape = [*[draw.randint(0, 2)] * draw.randint(0, 1), 2, *(n + draw.randint(0, 5) for n in size)]
        stride, padding = [draw.randint(1, 4) for _ in size], [draw.randint(0, n // 2) for n in size]
        yield draw, shape, {"kernel_size": size, "stride": stride, "padding": padding, "ceil_mode": draw.random() < 0.6}


@pytest.mark.parametrize("rank", [2, 3])
def test_maxima_and_their_positions_among_ties_and_infinities(rank):
    pool = getattr(functional, f"max_pool{rank}d")
    for draw, shape, options in cases(rank):
        choices = torch.tensor(draw.choice([[0, 1, 2], [-torch.inf] * 5 + [1], [torch.nan, *range(8)]])).float()
        agree(with_gradient(pool, return_indices=True, **options), choices[torch.randint(len(choices), shape)])


@pytest.mark.parametrize("rank", [2, 3])
def test_means(rank):
    pool = getattr(functional, f"avg_pool{rank}d")
    for draw, shape, options in cases(rank):
        options |= {"count_include_pad": draw.random() < 0.5, "divisor_override": draw.choice([None, None, 5])}
        agree(with_gradient(pool, **options), torch.randn(shape))
        agree(lambda x, options=options: pool(x, **options), torch.randint(-50, 50, shape))


def test_adaptive_maxima():
    for size in itertools.chain(itertools.product([1, 3, 4], repeat=2), [(1, 2, 3), (2, 4, 3)]):
        pool = getattr(functional, f"adaptive_max_pool{len(size)}d")
        x = torch.randint(3, (2, 2, *[6] * len(size))).float()
        agree(with_gradient(pool, output_size=size, return_indices=True), x)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("max_pool2d", {"kernel_size": 3, "ceil_mode": True}, "max_pool2d"),
        ("max_pool3d", {"kernel_size": 2}, "max_pool2d"),
        ("adaptive_max_pool2d", {"output_size": 2}, "max_pool2d"),
        ("avg_pool2d", {"kernel_size": 3, "ceil_mode": True}, "avg_pool2d avg_pool2d_backward"),
        ("avg_pool2d", {"kernel_size": 3, "padding": 1, "count_include_pad": False}, "avg_pool2d avg_pool2d_backward"),
        ("avg_pool3d", {"kernel_size": 2}, "avg_pool2d avg_pool2d_backward"),
    ],
)
def test_the_whole_kernels_are_reached(name, options, expected):
    x = torch.randn(2, 4, 8, 8, device=DEVICE)
    assert ops_of(lambda: with_gradient(getattr(functional, name), **options)(x)) >= set(expected.split())


def test_the_last_nan_of_a_gathered_window_wins():
    x = torch.tensor([[[torch.nan, torch.nan, torch.nan, 2, 3]]])
    agree(with_gradient(functional.adaptive_max_pool1d, output_size=2, return_indices=True), x)
    agree(with_gradient(functional.max_pool1d, kernel_size=2, dilation=2, return_indices=True), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_dilated_window_that_misses_the_image_gives_the_lowest_value(dtype):
    agree(lambda x: functional.max_pool2d(x, (1, 2), 1, (0, 1), 2), torch.ones(1, 3, 1, dtype=dtype))
