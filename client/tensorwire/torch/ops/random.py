"""Random draws. The numbers are the server's own, and not those of any of PyTorch's generators."""

import math
from typing import Any

import torch
from torch import Tensor

from tensorwire.torch.emitting import emit, make
from tensorwire.torch.keys import next_key
from tensorwire.torch.promotion import check_fits, working
from tensorwire.torch.storage import held, ours, read, wrap, write
from tensorwire.torch.table import translates
from tensorwire_shared.scalar import Scalar


def _draw(name: str, x: Tensor, generator: Any, dtype: torch.dtype | None = None, **attrs: Any) -> Any:
    return make(name, held(x), *next_key(generator), shape=tuple(x.shape), dtype=ours(dtype or x.dtype), **attrs)


def _unit(x: Tensor, generator: Any) -> Tensor:
    """From 0 up to but without 1."""
    return wrap(_draw("random_uniform", x, generator, working(x.dtype) if x.is_floating_point() else torch.float32))


def _check_positive(name: str, parameter: float) -> None:
    if not parameter > 0:
        raise RuntimeError(f"expected {name} > 0.0, but found {name}={parameter}")


@translates("uniform_")
def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Any = None) -> Tensor:
    parts = torch.view_as_real(x) if x.is_complex() else x
    write(parts, _draw("random_uniform", parts, generator, low=low, high=high))
    return x


@translates("normal_")
def _normal(x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Any = None) -> Tensor:
    parts, std = (torch.view_as_real(x), std / math.sqrt(2)) if x.is_complex() else (x, std)
    write(parts, _draw("random_normal", parts, generator, mean=mean, std=std))
    return x


@translates("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal_about(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    return torch.empty_like(mean + std).normal_(generator=generator) * std + mean  # type: ignore[no-any-return]


@translates("random_.from")
def _integers(x: Tensor, low: int, high: int | None, *, generator: Any = None) -> Tensor:
    if high is None and x.is_floating_point():
        high = int(2 / torch.finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype is torch.bool else torch.iinfo(x.dtype).max + 1
    check_fits(high - 1, x.dtype)
    write(x, _draw("random_integers", x, generator, torch.int64, low=Scalar(low), high=Scalar(high)))
    return x


translates("random_ random_.to")(lambda x, high=None, **options: _integers(x, 0, high, **options))


@translates("randperm.generator_out")
def _permutation(n: int, *, generator: Any, out: Tensor) -> Tensor:
    write(out.resize_(n), make("random_permutation", held(out), *next_key(generator), n=n))
    return out


@translates("bernoulli_.float bernoulli_.Tensor")
def _bernoulli(x: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    if isinstance(p, Tensor):
        torch._assert_async(((p >= 0) & (p <= 1)).all())
    elif not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    return x.copy_(_unit(x, generator) < p)


@translates("exponential_")
def _exponential(x: Tensor, rate: float = 1.0, *, generator: Any = None) -> Tensor:
    """Never 0, since sampling divides by it."""
    _check_positive("lambda", rate)
    return x.copy_((-torch.log1p(-_unit(x, generator)) / rate).clamp(min=torch.finfo(x.dtype).tiny))


@translates("cauchy_")
def _cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Any = None) -> Tensor:
    _check_positive("sigma", sigma)
    return x.copy_(median + sigma * torch.tan(math.pi * (_unit(x, generator) - 0.5)))


@translates("log_normal_")
def _log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Any = None) -> Tensor:
    _check_positive("std", std)
    return x.normal_(mean, std, generator=generator).exp_()


@translates("geometric_")
def _geometric(x: Tensor, p: float, *, generator: Any = None) -> Tensor:
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_ expects p to be in (0, 1), but got p={p}")
    return x.copy_((torch.log1p(-_unit(x, generator)) / math.log1p(-p)).floor() + 1)


@translates("multinomial")
def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    if weights.ndim not in (1, 2) or count < 1 or (count > weights.shape[-1] and not replacement):
        raise RuntimeError(f"cannot draw {count} samples from probabilities of shape {list(weights.shape)}")
    weights = weights.to(working(weights.dtype))
    torch._assert_async(((weights >= 0) & (weights < math.inf)).all() & (weights.sum(-1) > 0).all())
    if count == 1 or not replacement:  # a race of exponential clocks
        return (weights / torch.empty_like(weights).exponential_(generator=generator)).topk(count).indices
    edges = weights.double().cumsum(-1).reshape(-1, weights.shape[-1])
    draws = _unit(edges.new_empty(len(edges), count), generator) * edges[:, -1:]
    found = [torch.searchsorted(row, own, right=True) for row, own in zip(edges, draws)]
    return torch.stack(found).reshape(*weights.shape[:-1], count)


@translates("rrelu_with_noise")
def _rrelu(
    x: Tensor, slopes: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return x * slopes.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)


translates("rrelu_with_noise_")(lambda x, *args: x.copy_(_rrelu(x, *args)))


@translates("native_dropout", hot=True)
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return read(x), torch.ones_like(x, dtype=torch.bool)
    ones = emit("broadcast_to", make("ones", held(x), shape=(), dtype=ours(x.dtype)), shape=tuple(x.shape))
    key = next_key()
    return emit("dropout", read(x), *key, p=p), emit("not_equal", emit("dropout", ones, *key, p=p), 0)


@translates("native_dropout_backward", hot=True)
def _dropout_backward(g: Tensor, mask: Tensor, scale: float) -> Any:
    return emit("where", read(mask), emit("multiply", read(g), scale), 0)
