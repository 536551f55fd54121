"""Batching rules for elementwise ops, reductions, rearrangements and random draws."""

import math

from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tracing.batching.table import EXAMPLE, Batch, reshaped, rule
from tensorwire_shared.ops import OPS
from tensorwire_shared.ops.fft import transform_sizes
from tensorwire_shared.ops.shapes import normal_axes, normal_axis


@rule(" ".join(name for name, op in OPS.items() if op.elementwise and name != "increment"))
@rule("special")
def _elementwise(b: Batch) -> list[Tensor]:
    return b.again(*(b.aligned(n, b.outs[0].ndim) for n in range(len(b.ins))))


@rule("real imag assign copy_to set_layout tril triu diagonal increment isin")
@rule("inv cofactor cholesky det slogdet eig eigh eigvals eigvalsh qr lu_factor svd svdvals")
def _on_the_last_axes(b: Batch) -> list[Tensor] | None:
    return None if b.varies(1) else b.again(*b.all_given())


@rule("searchsorted")
def _searchsorted(b: Batch) -> list[Tensor] | None:
    return None if b.varies(0) else b.again(*b.all_given())


@rule("refuse_if")
def _refuse_if(b: Batch) -> list[Tensor]:
    return b.again(b.stacked(), b.given(1))


@rule("sum prod max min mean var std vector_norm all any count_nonzero")
def _over_axes(b: Batch) -> list[Tensor]:
    return b.again(b.stacked(), axis=b.axes())


def _flat(b: Batch) -> Tensor:
    return reshaped(b.stacked(), (b.size, math.prod(b.ins[0].shape)))


@rule("argmax argmin cumulative_sum cumulative_prod sort argsort top_k select_ranks softmax log_softmax repeat")
def _along_an_axis(b: Batch) -> list[Tensor]:
    return b.again(_flat(b), axis=1) if b.attrs["axis"] is None else b.again(b.stacked(), axis=b.axis())


@rule("roll")
def _roll(b: Batch) -> list[Tensor]:
    if b.attrs["axis"] is None:
        return b.again(_flat(b), axis=(1,))
    return b.again(b.stacked(), axis=tuple(normal_axis(n, b.ins[0].ndim) + 1 for n in b.attrs["axis"]))


@rule("fftn ifftn rfftn irfftn")
def _transform(b: Batch) -> list[Tensor]:
    sizes, axes = transform_sizes(b.name, b.ins[0].shape, b.attrs["s"], b.attrs["axes"])
    return b.again(b.stacked(), s=sizes, axes=tuple(n + 1 for n in axes))


@rule("concat stack")
def _join(b: Batch) -> list[Tensor]:
    return b.again(*map(b.stacked, range(len(b.ins))), axis=b.axis(b.outs[0].ndim))


@rule("reshape reshape_like")
def _reshape(b: Batch) -> list[Tensor]:
    return [b.stacked()]


@rule("permute_dims")
def _permute_dims(b: Batch) -> list[Tensor]:
    return b.again(b.stacked(), axes=(0, *(n + 1 for n in normal_axes(b.attrs["axes"], b.ins[0].ndim))))


@rule("broadcast_to broadcast_like")
def _broadcast(b: Batch) -> list[Tensor]:
    return [apply("broadcast_to", b.stacked(0, b.outs[0].ndim), shape=b.shape)]


@rule("full")
def _full(b: Batch) -> list[Tensor]:
    values = reshaped(apply("astype", b.stacked(), dtype=b.outs[0].dtype), (b.size, *(1,) * b.outs[0].ndim))
    return [apply("broadcast_to", values, shape=b.shape)]


@rule("sum_like")
def _sum_like(b: Batch) -> list[Tensor]:
    return b.again(b.stacked(), b.stacked(1, b.ins[0].ndim))


@rule("tile")
def _tile(b: Batch) -> list[Tensor]:
    return b.again(b.stacked(0, b.outs[0].ndim))


@rule("pad")
def _pad(b: Batch) -> list[Tensor]:
    return b.again(b.stacked(), before=(0, *b.attrs["before"]), after=(0, *b.attrs["after"]))


@rule("random_normal random_uniform random_integers")
def _draw(b: Batch) -> list[Tensor]:
    return b.again(*b.all_given(), shape=b.shape)


def draws_apart(b: Batch) -> bool:
    """If not, as under `jacobian`, every example must get the same numbers."""
    return any(x is EXAMPLE for x in b.operands)


@rule("dropout")
def _dropout(b: Batch) -> list[Tensor] | None:
    return b.again(b.stacked(), *b.all_given(1)) if draws_apart(b) else None
