"""Linear layers, embeddings, softmax and cross-entropy, each as one of our whole ops."""

import functools
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch import backend
from tensorwire.torch.emitting import emit, emit_large, make, reshape
from tensorwire.torch.ops.indexing import from_the_start
from tensorwire.torch.ops.linalg import check_dtypes
from tensorwire.torch.ops.reductions import lifted
from tensorwire.torch.promotion import working
from tensorwire.torch.storage import cast, held, ours, read, wrap
from tensorwire.torch.table import ATEN, OWN, decomposed, gradients_through, is_transformed, translates
from tensorwire_shared.scalar import Scalar

aten = torch.ops.aten
_REDUCTIONS = "none", "mean", "sum"


@translates("linear", hot=True)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Value | Tensor:
    if x.dtype is not weight.dtype or (bias is not None and bias.dtype is not x.dtype):
        check_dtypes(x, weight, bias)
    if weight.ndim == 1:
        return x @ weight if bias is None else x @ weight + bias
    return emit_large("linear", read(x), read(weight), *(() if bias is None else (read(bias),)))


@translates("linear_backward", hot=True)
def _linear_backward(x: Tensor, g: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    outputs, inputs, rows = weight.shape[:-1].numel(), x.shape[-1], x.shape[:-1].numel()
    value, for_x, for_weight = reshape(read(g), [*x.shape[:-1], outputs]), None, None
    if x.is_complex():
        x, weight = x.conj(), weight.conj()
    if wanted[0]:
        for_x = emit_large("matmul", value, reshape(read(weight), [outputs, inputs]))
    if wanted[1]:
        turned = emit("permute_dims", reshape(value, [rows, outputs]), axes=(1, 0))
        for_weight = reshape(emit("matmul", turned, reshape(read(x), [rows, inputs])), weight.shape)
    return for_x, for_weight, reshape(value, g.shape) if wanted[2] else None  # autograd sums that to the bias's shape


@translates("embedding", hot=True)
def _embedding(
    weight: Tensor, ids: Tensor, padding_idx: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Value:
    if weight.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    return emit("embedding", read(ids), read(weight))


@translates("embedding_dense_backward", hot=True)
def _embedding_backward(g: Tensor, ids: Tensor, rows: int, padding_idx: int, by_frequency: bool) -> Tensor:
    if padding_idx >= 0:
        g = g.masked_fill((ids == padding_idx).unsqueeze(-1), 0)
    total = wrap(emit("embedding_backward", read(ids), read(g), rows=rows))
    if not by_frequency:
        return total
    counts = ids.new_zeros(rows).index_add(0, ids.flatten(), ids.new_ones(ids.numel()))
    return total / counts.clamp(min=1).unsqueeze(1)


@translates("embedding_renorm_")
def _renorm(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = weight[ids.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    return weight.index_put_((ids.flatten(),), torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


def _embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    scales: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Composed above autograd. Padding goes to a spare bag, and only the first result is ever used."""
    count = len(offsets) - include_last_offset
    bags = torch.searchsorted(offsets, torch.arange(len(ids), device=ids.device), right=True) - 1
    bags = bags if padding_idx is None else bags.masked_fill(ids == padding_idx % len(weight), count)
    rows = torch.embedding(weight, ids, -1, by_frequency, sparse)
    rows = rows if scales is None else rows * scales.unsqueeze(1)
    reduce, spread = ("sum", "mean", "amax")[mode], bags.unsqueeze(1).expand_as(rows)
    start = weight.new_full((count + 1, weight.shape[1]), -torch.inf if mode == 2 else 0)
    result = start.scatter_reduce(0, spread, rows, reduce, include_self=False)[:count]
    return (result.masked_fill(result == -torch.inf, 0) if mode == 2 else result), bags, bags, bags


for _name in "embedding_bag", "embedding_bag.padding_idx":
    for _key in backend.KEY, f"Autograd{backend.KEY}":
        ATEN.impl(_name, _embedding_bag, _key)


def _softmax(name: str, x: Tensor, dim: int, to_float: bool) -> Value:
    if not x.is_floating_point():
        raise RuntimeError(f"{name} needs a floating point input, not {x.dtype}")
    return reshape(emit(name, cast(lifted(x), torch.float32 if to_float else x.dtype), axis=dim), x.shape)


translates("_softmax", hot=True)(functools.partial(_softmax, "softmax"))
translates("_log_softmax", hot=True)(functools.partial(_softmax, "log_softmax"))

OWN.define("cross_entropy(Tensor logits, Tensor labels, int reduction, int ignored) -> Tensor")
OWN.define("cross_entropy_backward(Tensor g, Tensor logits, Tensor labels, int reduction, int ignored) -> Tensor")


def _cross_entropy(logits: Tensor, labels: Tensor, reduction: int, ignored: int) -> Tensor:
    return wrap(
        emit("cross_entropy", read(logits), read(labels), reduction=_REDUCTIONS[reduction], ignore_index=ignored)
    )


def _cross_entropy_backward(g: Tensor, logits: Tensor, labels: Tensor, reduction: int, ignored: int) -> Tensor:
    """As one loop. An ignored row may be all -inf, or NaN. A label that fails the loss fails this too."""
    wide, column = working(logits.dtype), reshape(read(labels), [*labels.shape, 1])
    counted, share = emit("not_equal", column, ignored), reshape(cast(read(g), wide), [*g.shape, 1])
    if _REDUCTIONS[reduction] == "mean":
        share = emit("divide", share, emit("sum", counted, dtype=ours(wide)))
    weights = emit("where", counted, share, 0)
    classes = make("arange", held(logits), stop=Scalar(logits.shape[-1]))
    positions = reshape(from_the_start(labels, logits, -1), column.spec.shape)
    chosen = emit("equal", emit("take", classes, emit("where", counted, positions, 0)), classes)
    likelihoods = emit("softmax", emit("where", counted, cast(read(logits), wide), 0))
    return wrap(cast(emit("multiply", emit("subtract", likelihoods, chosen), weights), logits.dtype))


def _keep_operands(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _loss_gradient(ctx: Any, g: Tensor) -> Any:
    (logits, labels), (reduction, ignored) = ctx.saved_tensors, ctx.options
    if not torch.is_grad_enabled():
        return torch.ops.tensorwire.cross_entropy_backward(g, logits, labels, reduction, ignored), None, None, None
    loss = torch.nn.functional.nll_loss(
        logits.log_softmax(-1).movedim(-1, 1), labels, ignore_index=ignored, reduction=_REDUCTIONS[reduction]
    )
    return torch.autograd.grad(loss, logits, g, create_graph=True)[0], None, None, None


OWN.impl("cross_entropy", _cross_entropy, backend.KEY)
OWN.impl("cross_entropy", lambda x, labels, reduction, _: x.new_empty(() if reduction else labels.shape), "Meta")
OWN.impl("cross_entropy_backward", _cross_entropy_backward, backend.KEY)
OWN.impl("cross_entropy_backward", lambda g, x, *rest: x.new_empty(x.shape), "Meta")
torch.library.register_autograd("tensorwire::cross_entropy", _loss_gradient, setup_context=_keep_operands, lib=OWN)


def _cross_entropy_loss(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignored: int = -100, smoothing: float = 0.0
) -> Any:
    target = target.long() if target.dtype is torch.uint8 else target
    is_plain = weight is None and not smoothing and target.dtype is torch.int64 and x.ndim > 1 and x.numel()
    if not is_plain or is_transformed():
        return backend.composite(aten.cross_entropy_loss.default, x, target, weight, reduction, ignored, smoothing)
    return torch.ops.tensorwire.cross_entropy(x.movedim(1, -1), target, reduction, ignored)


for _key in backend.KEY, f"Autograd{backend.KEY}":
    ATEN.impl("cross_entropy_loss", _cross_entropy_loss, _key)


def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    """PyTorch's decomposition reads class 0 for an ignored label, which may be -inf."""
    axis, counted = int(x.ndim > 1), target != ignored
    labels = torch.where(counted, target, 0).long()
    picked = -x.gather(axis, labels.unsqueeze(axis) if target.ndim < x.ndim else labels).reshape(target.shape)
    shares = counted.to(x.dtype) if weight is None else weight[labels] * counted
    losses, total = torch.where(counted, picked * shares, 0), shares.sum()
    return (losses, losses.sum() / total, losses.sum())[reduction], total


translates("nll_loss_forward nll_loss2d_forward")(_nll_loss)


@translates("multi_margin_loss_backward")
def _margin_backward(g: Tensor, x: Tensor, *rest: Any) -> Tensor:
    loss: Any = decomposed(aten.multi_margin_loss.default)
    return gradients_through(lambda x: loss(x, *rest).reshape(g.shape), g, x)[0]


@translates("multilabel_margin_loss_backward")
def _multilabel_backward(g: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor) -> Tensor:
    loss: Any = decomposed(aten.multilabel_margin_loss_forward.default)
    return gradients_through(lambda x: loss(x, target, reduction)[0].reshape(g.shape), g, x)[0]
