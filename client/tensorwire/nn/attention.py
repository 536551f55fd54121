"""Attention."""

import math

import tensorwire as tw
from tensorwire.autograd.tape import gradient
from tensorwire.dispatch import apply
from tensorwire.functions.arguments import Operand, integer, tensor
from tensorwire.functions.statistical import widened
from tensorwire.nn.activations import softmax_gradient
from tensorwire.nn.layers import dropout
from tensorwire.tensor import Tensor
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.shapes import check_rank


def _with_heads(x: Tensor, heads: int) -> Tensor:
    own = integer(x.shape[-3])
    if not own or heads % own:
        raise InvalidArgumentError(f"attention: {heads} query heads cannot share {own} key or value heads evenly")
    return x if own == heads else tw.repeat(x, heads // own, axis=-3)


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
    query, key, value = tensor(query), tensor(key), tensor(value)
    for x in query, key, value:
        check_rank(x._value.spec, 3 if enable_gqa else 2, what="each of the query, key and value")
    if enable_gqa:
        key, value = (_with_heads(x, integer(query.shape[-3])) for x in (key, value))
    scale = 1 / math.sqrt(integer(query.shape[-1]) or 1) if scale is None else float(scale)
    final = tw.result_type(query, key, value)
    query = widened(query)  # so that 16-bit floats are rounded only at the end
    masks = [] if attn_mask is None else [attn_mask]
    weights = apply("attention_weights", query, key, *masks, scale=scale, is_causal=bool(is_causal))
    return tw.matmul(dropout(weights, dropout_p), value).astype(final, copy=False)


gradient(
    "attention_weights",
    lambda g, y, out, scale: (softmax_gradient(g, out, -1) @ y) * scale,
    lambda g, x, out, scale: (softmax_gradient(g, out, -1).mT @ x) * scale,
    lambda g, out: softmax_gradient(g, out, -1),
)
