"""Layers and losses."""

from tensorwire.autograd.shaping import conjugate, filled
from tensorwire.functions import statistical
from tensorwire.functions.arguments import Operand, integer, tensor
from tensorwire.functions.creation import arange
from tensorwire.functions.indexing import scatter_add
from tensorwire.functions.linear_algebra import right_gradient
from tensorwire.functions.logic import where
from tensorwire.functions.manipulation import moveaxis, reshape
from tensorwire.functions.statistical import widened
from tensorwire.nn.activations import softmax
from tensorwire.random import next_key
from tensorwire.structured import SelectedRows
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient
from tensorwire.tensor.tape import Like
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError


def linear(input: Operand, weight: Operand, bias: Operand = None) -> Tensor:
    """input @ weight.T + bias, for a weight of shape (outputs, inputs)."""
    return apply("linear", input, weight) if bias is None else apply("linear", input, weight, bias)


def _weight_gradient(g: Tensor, x: Tensor, y_like: Like) -> Tensor:
    return right_gradient(conjugate(x), conjugate(g), y_like)


gradient("linear", lambda g, y: g @ conjugate(y), _weight_gradient, lambda g: g)


def embedding(ids: Operand, weight: Operand, sparse: bool = False) -> Tensor:
    """The rows of `weight` at `ids`, which cannot be negative. With `sparse`, its gradient is a SelectedRows."""
    return apply("embedding", ids, weight, sparse=bool(sparse))


def _embedding_gradient(g: Tensor, x: Tensor, y_like: Like, sparse: bool) -> Tensor | SelectedRows:
    if not sparse and y_like.shape[0] is not None and dtypes.KIND[g.dtype] == "f":
        return apply("embedding_backward", x, g, rows=y_like.shape[0])
    if not sparse:
        return scatter_add(filled("zeros", y_like), x, g)
    rows = reshape(x.astype(dtypes.int64, copy=False), -1)
    count = -1 if rows.shape[0] is None else rows.shape[0]
    return SelectedRows.of_parts(rows, reshape(g, (count, *y_like.shape[1:])), integer(y_like.shape[0]))


gradient("embedding", None, _embedding_gradient)
gradient("embedding_backward", None, lambda g, x: apply("embedding", x, g))


def dropout(input: Operand, p: float = 0.5, training: bool = True) -> Tensor:
    """While training, zero each element with probability `p`, and divide the rest by 1 - p."""
    x, p = tensor(input), float(p)
    if not 0 <= p <= 1:
        raise InvalidArgumentError(f"dropout: p must be between 0 and 1, not {p}")
    return apply("dropout", x, *next_key(x), p=p) if training and p else x


gradient("dropout", lambda g, keys, p: apply("dropout", g, *keys, p=p))


def cross_entropy(
    logits: Operand, labels: Operand, ignore_index: int = -100, reduction: str = "mean", *, axis: int = -1
) -> Tensor:
    """The negative log-probability of integer labels, with the classes along `axis` (PyTorch has them on axis 1).

    A row whose label is `ignore_index` adds nothing, and is not counted in the mean. `reduction` is "mean", "sum" or
    "none".
    """
    logits = logits if integer(axis) == -1 else moveaxis(logits, axis, -1)
    return apply("cross_entropy", logits, labels, ignore_index=integer(ignore_index), reduction=reduction)


def _cross_entropy_gradient(g: Tensor, x: Tensor, y: Tensor, ignore_index: int, reduction: str) -> Tensor:
    counted, wide = y != ignore_index, dtypes.working(g.dtype)
    if reduction == "mean":
        g = g / statistical.sum(counted, dtype=wide)
    weights = where(counted, g, 0)
    chosen = y[..., None] == arange(x.shape[-1], device=g.place)
    x = where(counted[..., None], widened(x), 0)  # an ignored row may be all -inf, or NaN
    return (softmax(x) - chosen) * weights[..., None]


gradient("cross_entropy", _cross_entropy_gradient)
