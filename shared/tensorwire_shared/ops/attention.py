"""Attention."""

from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.registry import FLAG, Param, Result, op
from tensorwire_shared.ops.shapes import (
    agree,
    broadcast,
    check_broadcasts_to,
    check_kind,
    check_rank,
    promoted,
)
from tensorwire_shared.specs import Spec


@op(
    "attention_weights",
    "softmax(scale * query @ key.mT + mask). A bool mask keeps where it is true; a row with nothing kept is zeros.",
    {"scale": Param(AttrKind.FLOAT64), "is_causal": FLAG},
)
def _attention_weights(query: Spec, key: Spec, mask: Spec | None = None, *, scale: float, is_causal: bool) -> Result:
    for spec in query, key:
        check_kind(spec, "f", "the query and key")
        check_rank(spec, 2, what="the query and key")
    if not agree(query.shape[-1], key.shape[-1]):
        raise InvalidArgumentError(f"the query {query.shape} and the key {key.shape} differ in their last size")
    shape = (*broadcast(query.shape[:-2], key.shape[:-2]), query.shape[-2], key.shape[-2])
    if mask is not None:
        if mask.kind != "b":
            check_kind(mask, "f", "a mask that is not bool")
        check_broadcasts_to(mask.shape, shape)
    return shape, promoted(query, key)
