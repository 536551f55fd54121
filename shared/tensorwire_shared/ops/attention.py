"""Attention, whole, and its gradients."""

from collections.abc import Sequence
from typing import Any

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError
from tensorwire_shared.ops.shapes import (
    agree,
    broadcast,
    check_broadcasts_to,
    check_kind,
    check_rank,
    check_shape,
    chosen,
    promoted,
    resized,
    stated,
)
from tensorwire_shared.registry import FLAG, GRADIENTS, Param, Result, op
from tensorwire_shared.specs import WEAK, Spec, spec_of

_WEIGHTS = {"scale": Param(AttrKind.FLOAT64), "is_causal": FLAG}
_WHOLE = {**_WEIGHTS, "dropout_p": Param(AttrKind.FLOAT64, 0.0), "enable_gqa": FLAG}


def mask_among(rest: Sequence[Spec]) -> Spec | None:
    """After the value come a mask if there is one and then, with dropout, the bare integers that key the draw."""
    return rest[0] if rest and not rest[0].weak else None


@op(
    "attention_weights",
    "softmax(scale * query @ key.mT + mask). A bool mask keeps where it is true; a row with nothing kept is zeros.",
    _WEIGHTS,
)
def _attention_weights(query: Spec, key: Spec, mask: Spec | None = None, **attrs: Any) -> Result:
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


def _with_every_head(query: Spec, key: Spec, value: Spec) -> tuple[Spec, Spec]:
    for spec in query, key, value:
        check_rank(spec, 3, what="with enable_gqa, each of the query, key and value")
    heads, shared, values = stated((query.shape[-3], key.shape[-3], value.shape[-3]), "enable_gqa")
    if shared == 0 or not agree(heads % shared, 0) or not agree(values, shared):
        raise InvalidArgumentError(f"{heads} query heads cannot share {shared} key and {values} value heads evenly")
    return key.shaped(resized(key.shape, -3, heads)), value.shaped(resized(value.shape, -3, heads))


@op(
    "attention",
    "dropout(attention_weights(query, key, mask)) @ value, without laying the weights out. The inputs are the query, "
    "key and value, an optional mask and, with dropout, a seed and a counter. With return_logsumexp it also gives the "
    "logarithm of each row's softmax denominator, or 0 where nothing is kept.",
    {**_WHOLE, "return_logsumexp": FLAG},
    tensors=3,
)
def _attention(
    query: Spec,
    key: Spec,
    value: Spec,
    *rest: Spec,
    dropout_p: float,
    enable_gqa: bool,
    return_logsumexp: bool,
    **attrs: Any,
) -> list[Result]:
    mask = mask_among(rest)
    seed = rest[1:] if mask else rest
    if not 0 <= dropout_p <= 1:
        raise InvalidArgumentError(f"dropout_p must be between 0 and 1, not {dropout_p}")
    if bool(seed) != bool(dropout_p) or any(spec is not WEAK[int] for spec in seed):
        raise InvalidTypeError(
            "after the mask, which is a tensor, come plain integers with dropout and nothing without"
        )
    check_kind(value, "biuf", "the value")
    check_rank(value, 2, what="the value")
    if enable_gqa:
        key, value = _with_every_head(query, key, value)
    (*batch, rows, columns), _ = _attention_weights(query, key, mask)
    if not agree(columns, value.shape[-2]):
        raise InvalidArgumentError(f"the key {key.shape} and the value {value.shape} differ in their length")
    shape, dtype = (*broadcast(tuple(batch), value.shape[:-2]), rows), promoted(query, key, value)
    out = (*shape, value.shape[-1]), dtype
    return [out, (shape, dtypes.working(dtype))] if return_logsumexp else [out]


@op(
    "attention_backward",
    "The gradients of attention's query, key, value and mask. The inputs are its result's gradient, both its results, "
    "and then its own inputs.",
    {**_WHOLE, "gradients": GRADIENTS},
    tensors=6,
)
def _attention_backward(
    g: Spec,
    out: Spec,
    logsumexp: Spec,
    query: Spec,
    key: Spec,
    value: Spec,
    *rest: Spec,
    gradients: tuple[bool, ...],
    **attrs: Any,
) -> list[Spec]:
    (shape, dtype), _ = _attention(query, key, value, *rest, return_logsumexp=True, **attrs)
    for spec, expected, what in (
        (g, shape, "the gradient"),
        (out, shape, "the result"),
        (logsumexp, shape[:-1], "logsumexp"),
    ):
        check_kind(spec, "f", what)
        check_shape(spec, expected, what)
    mask = mask_among(rest)
    if any(gradients[3:]) and (mask is None or mask.kind != "f"):
        raise InvalidArgumentError("only a float mask has a gradient")
    return chosen([spec_of(x.shape, dtype, x.place, x.layout) for x in (query, key, value, mask or query)], gradients)
