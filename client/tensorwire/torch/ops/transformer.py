"""What `torch.nn`'s transformer layers call for inference. A mask is true, or not 0, where attention is barred."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tensorwire.torch.table import translates

_BY_KEY = 1  # the kind of mask that is (batch, keys)


@translates("_native_multi_head_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_kind: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    query, key, value = (functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    if mask is not None:
        mask = mask[:, None, None] == 0 if mask_kind == _BY_KEY else mask == 0
    weights = None
    if need_weights:
        scores = query @ key.mT / math.sqrt(query.shape[-1])
        weights = (scores if mask is None else scores.masked_fill(~mask, -math.inf)).softmax(-1)
        mixed, weights = weights @ value, weights.mean(1) if average else weights
    else:
        mixed = functional.scaled_dot_product_attention(query, key, value, mask)
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@translates("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, *args: Any) -> Tensor:
    attention, (uses_gelu, norm_first, eps), norms, dense = args[:6], args[6:9], args[9:13], args[13:17]
    mask, mask_kind = (*args[17:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, *attention, mask=mask, need_weights=False, mask_kind=mask_kind)[0]  # type: ignore[misc]

    def feed(x: Tensor) -> Tensor:
        return functional.linear(
            (functional.gelu if uses_gelu else torch.relu)(functional.linear(x, *dense[:2])), *dense[2:]
        )

    for part, (weight, bias) in (attend, norms[:2]), (feed, norms[2:]):
        if norm_first:
            x = x + part(functional.layer_norm(x, x.shape[-1:], weight, bias, eps))
        else:
            x = functional.layer_norm(x + part(x), x.shape[-1:], weight, bias, eps)
    return x


@translates("_nested_tensor_from_mask_left_aligned")
def _suits_nested_tensors(x: Tensor, mask: Tensor) -> bool:
    """The device has none, so an encoder keeps its padding."""
    return False
