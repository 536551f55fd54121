"""Ops of neural networks."""

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.shapes import (
    agree,
    check_broadcasts_to,
    check_kind,
    check_rank,
    normal_axis,
    promoted,
    shapes_agree,
)
from tensorwire_shared.registry import AXIS, FLAG, Param, Result, op
from tensorwire_shared.specs import Spec


@op("softmax", "exp(x), normalised along an axis.", {"axis": AXIS}, keeps_layout=True)
@op("log_softmax", "The logarithm of softmax.", {"axis": AXIS}, keeps_layout=True)
def _softmax(x: Spec, *, axis: int) -> Result:
    check_kind(x, "biuf")
    normal_axis(axis, x.ndim)
    return x.shape, dtypes.inexact(x.dtype)


@op(
    "layer_norm",
    "Normalise over the last axes (as many as the weight or bias has, or one), then scale and shift.",
    {"eps": Param(AttrKind.FLOAT64, 1e-5)},
    tensors=1,
    keeps_layout=True,
)
def _layer_norm(x: Spec, weight: Spec, bias: Spec, *, eps: float) -> Result:
    check_kind(x, "f")
    check_rank(x, 1)
    if not eps >= 0:
        raise InvalidArgumentError(f"eps cannot be negative or NaN: {eps}")
    for spec in weight, bias:
        check_kind(spec, "biuf", "the weight and bias")
        check_broadcasts_to(spec.shape, x.shape)
    return x.shape, promoted(x, weight, bias)


@op("embedding", "The second input's rows at the ids in the first.", {"sparse": FLAG}, moves_data=True)
def _embedding(ids: Spec, weight: Spec, *, sparse: bool) -> Result:
    check_kind(ids, "iu", "the ids")
    check_rank(weight, 1, what="the weight")
    return ids.shape + weight.shape[1:], weight.dtype


@op(
    "embedding_backward",
    "A table of `rows` rows of zeros, with the second input's rows added at the ids in the first.",
    {"rows": Param(AttrKind.INT64)},
)
def _embedding_backward(ids: Spec, g: Spec, *, rows: int) -> Result:
    check_kind(ids, "iu", "the ids")
    check_kind(g, "f", "the gradient")
    if not shapes_agree(g.shape[: ids.ndim], ids.shape):
        raise InvalidArgumentError(f"the gradient's shape {g.shape} must start with that of the ids, {ids.shape}")
    return (rows, *g.shape[ids.ndim :]), g.dtype


@op(
    "cross_entropy",
    "The negative log-probability of each label, with the classes on the logits' last axis.",
    {"ignore_index": Param(AttrKind.INT64, -100), "reduction": Param(AttrKind.STRING, "mean", ("mean", "sum", "none"))},
)
def _cross_entropy(logits: Spec, labels: Spec, *, ignore_index: int, reduction: str) -> Result:
    check_kind(logits, "f", "the logits")
    check_kind(labels, "iu", "the labels")
    check_rank(logits, 1, what="the logits")
    if logits.shape[-1] == 0:
        raise InvalidArgumentError(f"logits of shape {logits.shape} have no classes")
    if not shapes_agree(logits.shape[:-1], labels.shape):
        raise InvalidArgumentError(
            f"with the classes on the last axis, logits of shape {logits.shape} need labels of shape "
            f"{logits.shape[:-1]}, not {labels.shape}"
        )
    return labels.shape if reduction == "none" else (), logits.dtype


@op("linear", "x @ weight.T + bias.")
def _linear(x: Spec, weight: Spec, bias: Spec | None = None) -> Result:
    check_rank(x, 1)
    check_rank(weight, 2, 2, "the weight")
    if not agree(x.shape[-1], weight.shape[1]):
        raise InvalidArgumentError(f"the weight must be (outputs, {x.shape[-1]}), not {weight.shape}")
    shape = (*x.shape[:-1], weight.shape[0])
    check_broadcasts_to((bias or weight.shaped(())).shape, shape)
    return shape, promoted(x, weight, bias or x)
