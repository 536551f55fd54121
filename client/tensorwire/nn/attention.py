"""Attention. It and its gradient are whole ops in linear memory; higher derivatives lay the weights out."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tensorwire.autograd.shaping import filled, unbroadcast
from tensorwire.functions import statistical
from tensorwire.functions.arguments import Operand, formula, integer
from tensorwire.functions.data_types import result_type
from tensorwire.functions.linear_algebra import matmul
from tensorwire.functions.manipulation import repeat
from tensorwire.functions.statistical import widened
from tensorwire.nn.activations import softmax_gradient
from tensorwire.nn.images import tensors
from tensorwire.nn.layers import dropout
from tensorwire.nn.naming import stands_for
from tensorwire.random import next_key
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.ops import strong
from tensorwire.tensor.rules import gradient, joint_gradient
from tensorwire.tensor.tape import is_recorded
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.shapes import check_rank


def _with_heads(x: Tensor, heads: int) -> Tensor:
    own = integer(x.shape[-3])
    if not own or heads % own:
        raise InvalidArgumentError(f"attention: {heads} query heads cannot share {own} key or value heads evenly")
    return x if own == heads else repeat(x, heads // own, axis=-3)


@stands_for("attention", "attention_weights", "dropout")
def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query @ key.mT * scale + mask) @ value, with arguments as in PyTorch.

    A bool mask is true where attention is allowed; a float one is added. `is_causal` lets query i see keys 0 to i.
    `scale` defaults to 1 / sqrt(query.shape[-1]). With `enable_gqa`, key and value may have fewer heads.
    """
    masks = [] if attn_mask is None else [attn_mask]
    query, key, value, *masks = map(strong, tensors(query, key, value, *masks))
    for x in query, key, value:
        check_rank(x._value.spec, 3 if enable_gqa else 2, what="attention: each of the query, key and value")
    is_complex = value.dtype.kind == "c"
    if enable_gqa and (key.shape[-3] != value.shape[-3] or is_complex):
        key, value = (_with_heads(x, integer(query.shape[-3])) for x in (key, value))
    if scale is None and formula(query.shape[-1]) is not None:
        query, scale = query / apply("sqrt", query.shape[-1]).astype(query.dtype), 1
    elif isinstance(scale, Tensor) and scale._value.spec.weak and scale._value.owner.floating:
        query, scale = query * scale, 1
    scale = 1 / math.sqrt(integer(query.shape[-1]) or 1) if scale is None else float(scale)
    attrs: dict[str, Any] = {"scale": scale, "is_causal": bool(is_causal)}
    if is_complex:  # which the whole op does not take
        weights = apply("attention_weights", widened(query), key, *masks, **attrs)
        return matmul(dropout(weights, dropout_p), value).astype(result_type(query, key, value), copy=False)
    attrs |= {"dropout_p": float(dropout_p), "enable_gqa": bool(enable_gqa)}
    inputs = [query, key, value, *masks, *(next_key(query) if attrs["dropout_p"] else ())]
    if is_recorded(*inputs):
        return dispatch("attention", inputs, {**attrs, "return_logsumexp": True})[0]
    return apply("attention", *inputs, **attrs)


gradient(
    "attention_weights",
    lambda g, y, out, scale: (softmax_gradient(g, out, -1) @ y) * scale,
    lambda g, x, out, scale: (softmax_gradient(g, out, -1).mT @ x) * scale,
    lambda g, out: softmax_gradient(g, out, -1),
)


def _total(terms: Iterable[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


class _LaidOut:
    """An attention op's operands, with a key and a value for every head, and its weights in full."""

    def __init__(self, inputs: Sequence[Any], attrs: dict[str, Any]) -> None:
        query, key, value, *rest = inputs
        masks = [x for x in rest[:1] if isinstance(x, Tensor) and not x._value.spec.weak]
        self._sharing = query.shape[-3] // key.shape[-3] if attrs["enable_gqa"] else 1
        self.query, self.key, self.value = widened(query), self.repeated(key), self.repeated(value)
        options = {"scale": attrs["scale"], "is_causal": attrs["is_causal"]}
        self.weights = apply("attention_weights", self.query, self.key, *masks, **options)
        self._kept = None
        if attrs["dropout_p"]:
            self._kept = apply("dropout", filled("ones", self.weights), *rest[len(masks) :], p=attrs["dropout_p"])

    def dropped(self, x: Tensor) -> Tensor:
        return x if self._kept is None else x * self._kept

    def repeated(self, x: Tensor) -> Tensor:
        return widened(x) if self._sharing == 1 else repeat(widened(x), self._sharing, axis=-3)

    def shared(self, g: Tensor | None) -> Tensor | None:
        """The reverse of `repeated`."""
        if g is None or self._sharing == 1:
            return g
        return _total(g[..., n :: self._sharing, :, :] for n in range(self._sharing))


def _gradients(
    gs: Sequence[Tensor | None],
    xs: Sequence[Any],
    outs: Sequence[Tensor],
    wanted: Sequence[bool],
    attrs: dict[str, Any],
) -> list[Tensor | None]:
    attrs, gradients = {name: attrs[name] for name in attrs if name != "return_logsumexp"}, (*wanted, False)[:4]
    results: list[Tensor | None] = [None] * 4
    if gs[0] is not None:
        outs = outs if len(outs) == 2 else dispatch("attention", xs, {**attrs, "return_logsumexp": True})
        inputs = [gs[0], *(out.detach() for out in outs), *xs]
        found = iter(dispatch("attention_backward", inputs, {**attrs, "gradients": gradients}))
        results = [next(found) if is_wanted else None for is_wanted in gradients]
    if len(gs) == 2 and gs[1] is not None:
        whole, scale = _LaidOut(xs, attrs), attrs["scale"]
        g_scores = whole.weights * gs[1][..., None]
        more = (g_scores @ whole.key) * scale, whole.shared((g_scores.mT @ whole.query) * scale), None, g_scores
        more_wanted = [unbroadcast(g, x) if w and g is not None else None for g, x, w in zip(more, xs, gradients)]
        results = [_total(terms) for terms in zip(results, more_wanted)]
    return results


def _second_gradients(gs: Sequence[Tensor | None], xs: Sequence[Any], attrs: dict[str, Any]) -> list[Tensor | None]:
    """The saved results are functions of the other inputs, which get the whole derivative. Each h is a cotangent."""
    arrived, scale = iter(gs), attrs["scale"]
    h_query, h_key, h_value, h_mask = (next(arrived) if is_given else None for is_given in attrs["gradients"])
    g, whole = widened(xs[0]), _LaidOut(xs[3:], attrs)
    query, key, value, weights = whole.query, whole.key, whole.value, whole.weights
    h_key, h_value = (None if h is None else whole.repeated(h) for h in (h_key, h_value))
    g_weights = whole.dropped(g @ value.mT)
    centred = g_weights - statistical.sum(g_weights * weights, -1, keepdims=True)
    g_scores, to_value = weights * centred, None
    to_g, to_query, to_key, to_weights = [], [], [], []
    h_scores = [None if h_mask is None else widened(h_mask)]
    if h_query is not None:
        h_scores.append((widened(h_query) @ key.mT) * scale)
        to_key.append(g_scores.mT @ h_query)
    if h_key is not None:
        h_scores.append((query @ h_key.mT) * scale)
        to_query.append(g_scores @ h_key)
    if (h := _total(h_scores)) is not None:
        mean = statistical.sum(h * weights, -1, keepdims=True)
        h_weights = whole.dropped(weights * (h - mean))
        to_g.append(h_weights @ value)
        to_weights.append(h * centred - mean * g_weights)
        to_value = h_weights.mT @ g
    if h_value is not None:
        to_g.append(whole.dropped(weights) @ h_value)
        to_weights.append(whole.dropped(g @ h_value.mT))
    to_scores = softmax_gradient(sum(to_weights[1:], to_weights[0]), weights, -1)
    by_query, by_key = sum(to_query, to_scores @ key) * scale, sum(to_key, to_scores.mT @ query) * scale
    return [_total(to_g), None, None, by_query, whole.shared(by_key), whole.shared(to_value), to_scores]


joint_gradient("attention", _gradients)
joint_gradient("attention_backward", _second_gradients)
