"""Views and writes alias exactly as they do on the CPU."""

import copy
import random

import pytest
import torch
from torch.nn import functional

from pytorch.beside import DEVICE, agree, ops_of, same


def layout_of(x):
    """The stride of an axis of size 1 leads nowhere."""
    return x.storage_offset(), [stride for stride, size in zip(x.stride(), x.shape) if size > 1]


def a_view(draw, x, computes):
    axis, other = (draw.randrange(x.ndim) if x.ndim else 0 for _ in range(2))
    size = x.shape[axis] if x.ndim else 1
    start, step, width = draw.randrange(size), draw.choice([1, 1, 2, 3]), draw.randint(1, size)
    order = draw.sample(range(x.ndim), x.ndim)
    factor = draw.choice([n for n in range(1, size + 1) if size % n == 0])
    results = torch.neg, lambda x: x.maximum(x.flip(axis)), lambda x: x.contiguous(), lambda x: x.reshape(-1)
    return draw.choice(
        [
            lambda x: x[(slice(None),) * axis + (slice(start, start + width * step, step),)],
            lambda x: x.select(axis, start),
            lambda x: x.permute(order),
            lambda x: x.unsqueeze(axis),
            lambda x: x.view(-1),
            lambda x: x.unflatten(axis, (factor, -1)),
            lambda x: x.diagonal(start - 1, axis, other),
            lambda x: x.unfold(axis, width, width + step - 1),
            lambda x: x.view(torch.int32 if x.is_floating_point() else torch.float32),
            lambda x: x.clone(),
            lambda x: x.detach(),
            *(results if computes else ()),
        ]
    )


def a_write(draw, x):
    data = torch.randint(1, 99, x.shape, generator=torch.Generator().manual_seed(draw.randrange(999))).to(x.dtype)
    positions = torch.tensor([draw.randrange(len(x))]) if x.ndim else ...
    return draw.choice(
        [
            lambda x: x.add_(2),
            lambda x: x.fill_(7),
            lambda x: x.copy_(data),
            lambda x: x.add_(data.to(x.device)),
            lambda x: x.masked_fill_(data.to(x.device) > 50, 3),
            lambda x: x.__setitem__(positions, 5),
            lambda x: torch.neg(data.to(x.device), out=x),
            lambda x: x.copy_(x.flip(-1)),
        ]
    )


@pytest.mark.parametrize("computes", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_a_random_sequence_of_views_and_writes(seed, computes):
    draw = random.Random(seed)
    root = torch.arange(draw.choice([60, 105, 120]), dtype=torch.float32).reshape(draw.choice([(3, -1), (5, -1, 3)]))
    pairs = [(root, root.to(DEVICE))]
    for _ in range(40):
        near, far = draw.choice(pairs)
        if draw.random() < 0.4:
            write = a_write(draw, near)
            write(near), write(far)
            continue
        view = a_view(draw, near, computes)
        try:
            made = view(near)
        except (RuntimeError, IndexError):
            continue
        if made.numel():
            pairs.append((made, view(far)))
    for near, far in pairs:
        if computes:
            assert layout_of(far) == layout_of(near)
        else:
            assert (far.stride(), far.storage_offset()) == (near.stride(), near.storage_offset())
        same(far, near, rtol=0, atol=0)


def test_overlapping_and_broadcast_views_are_read_but_not_written():
    agree(
        lambda x: [x.unfold(1, 3, 1) + 0, x.as_strided((3, 3), (1, 2), 1) + 0, x[:, :1].expand(4, 7) * 2],
        torch.randn(4, 5),
    )
    with pytest.raises(RuntimeError, match="more than one element"):
        torch.ones(3, 1, device=DEVICE).expand(3, 4).add_(1)


def test_complex_parts_and_conjugates_alias():
    def work(z):
        z.real.mul_(2)
        z.conj().imag[1:].add_(1)
        z.conj()[0] = 1j
        return z, z.conj() * z, z.conj() @ z.mH

    agree(work, torch.randn(3, 2, dtype=torch.complex64))


def test_resizing_keeps_elements_and_aliases():
    def work(x):
        first = x[:2]
        x.resize_(3, 4)[1:] = 0
        first += 1
        return x, torch.add(x, 1, out=x.new_empty(0))

    agree(work, torch.arange(6.0))


def test_channels_last_keeps_its_strides():
    x = torch.randn(2, 3, 4, 5)
    far = x.to(DEVICE, memory_format=torch.channels_last)
    assert far.is_contiguous(memory_format=torch.channels_last) and far.cpu().stride() == far.stride()
    same(far, x)


RESULTS = {
    "a product": lambda x: x * 2,
    "a broadcast": lambda x: x[0, 0].sum() + x[:, :1] + x,
    "two orders": lambda x: x.contiguous() - x,
    "a reversed difference": lambda x: torch.rsub(x.contiguous(), x),
    "a slice": lambda x: x[:, ::2].exp(),
    "a comparison": lambda x: x > 0,
    "a cast": lambda x: x.double(),
    "a decomposition": functional.softplus,
    "a power of a number": lambda x: 2**x,
    "a log-sigmoid": functional.logsigmoid,
    "dropout": lambda x: functional.dropout(x, 1e-12),
    "a choice": lambda x: torch.where(x > 0, x, 0),
    "a fill": lambda x: x.masked_fill(x > 0, 1),
    "a flip": lambda x: x.flip(1),
    "a sort": lambda x: x.sort(2).values,
    "a softmax": lambda x: x.softmax(1),
    "a join": lambda x: torch.cat([x, x], 1),
    "a convolution": lambda x: functional.conv2d(x, x.new_ones(2, x.shape[1], 2, 2)),
    "a batch norm": lambda x: functional.batch_norm(x, None, None, training=True),
    "a pool": lambda x: functional.max_pool2d(x, 2, 1),
    "a resizing": lambda x: functional.interpolate(x, scale_factor=2),
    "a padding": lambda x: functional.pad(x, (1, 1)),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x),
}


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_has_pytorchs_strides(name, order):
    x = torch.randn(2, 3, 4, 5)
    near, far = (RESULTS[name](each.permute(order)) for each in (x, x.to(DEVICE)))
    assert layout_of(far) == layout_of(near)
    same(far, near, rtol=1e-4, atol=1e-5)


def test_a_permuted_result_is_viewed_written_copied_and_resized():
    def work(x):
        y = x.T * 2
        flat, twin, again = y.T.view(-1), copy.deepcopy(y), y.clone()
        y.add_(1)
        flat[3] = 9
        again[0] = 0
        longer = (x.T + 1).resize_(20)[:12]
        return y, flat, twin, again, longer

    agree(work, torch.randn(3, 4))


def test_no_op_permutes_a_result_that_is_used_as_it_lies():
    x = torch.randn(3, 4, device=DEVICE).T * 2
    assert ops_of(lambda: (x + x).relu_().clone().sum().item()) & {"permute_dims", "assign", "sum"} == {"sum"}


def test_a_write_to_a_transpose_from_its_base_is_transposed():
    def work(x):
        mask = x > 0
        mask.T.masked_fill_(mask.clone(), False)
        x.T.lerp_(x.clone(), 0.9)
        return mask, x

    agree(work, torch.randn(4, 4))


DTYPES = torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64])
def test_promotion_is_pytorchs(dtype):
    def work(x):
        others = [x.new_ones(shape, dtype=other) * 3 for shape in ((), (3,)) for other in DTYPES[1:]]
        others += [True, 3, 2.5, torch.tensor(2.5, dtype=torch.float64)]
        others += [1j] * (dtype not in (torch.float16, torch.bfloat16))  # there is no complex32
        return [fn(x, y) for y in others for fn in (torch.add, torch.mul, torch.div, torch.eq)], x.sum(), x.exp()

    agree(work, torch.tensor([0, 1, 3]).to(dtype))


def test_a_write_that_would_change_the_shape_or_the_kind_is_refused():
    x = torch.ones(3, dtype=torch.int64, device=DEVICE)
    with pytest.raises(RuntimeError, match="can't be cast"):
        x += 0.5
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        x += x[:, None]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    assert x.tolist() == [1, 1, 1]


TARGETS = {
    "whole": lambda x: x,
    "a transpose": lambda x: x.mT,
    "a reshaping": lambda x: x.view(-1),
    "a permuted result": lambda x: x.mT * 1,
    "one permuted back": lambda x: (x.mT * 1).mT,
    "its only row": lambda x: (x.mT * 1)[0],
    "of 16 bits": lambda x: x.bfloat16(),
}
WRITES = {
    "add": lambda x, y: x.add_(y),
    "lerp": lambda x, y: x.lerp_(x * y, 0.9),
    "addcmul": lambda x, y: x.addcmul_(x * y, x),
    "clamp": lambda x, y: x.clamp_(-y, y),
    "a mask": lambda x, y: x.masked_fill_(y > 0, 3),
    "a decomposition": lambda x, y: x.xlogy_(y),
    "an index": lambda x, y: x.__setitem__(y.long() * 0, 5),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("target", TARGETS)
def test_a_write_whose_operand_failed_leaves_the_old_values(target, write):
    def work(x, factors):
        x, factors = TARGETS[target](x), factors.to(TARGETS[target](x).dtype)
        WRITES[write](x, factors[:1])
        if not x.is_cpu:
            WRITES[write](x, factors[torch.tensor([9], device=DEVICE)])
            with pytest.raises(IndexError):
                torch.accelerator.synchronize()
        return x

    agree(work, torch.randn(1, 2, 3), torch.tensor([0.5, 2]))
