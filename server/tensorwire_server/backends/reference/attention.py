"""Kernels of attention."""

import math

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.table import Context, kernel


@kernel("attention_weights", workspace=2)
def _attention_weights(
    k: Context, query: Array, key: Array, mask: Array | None = None, *, scale: float, is_causal: bool
) -> Array:
    xp, number = k.xp, k.dtype.type
    scores = k.cast(query) @ k.cast(key).swapaxes(-1, -2)
    if not scores.size:
        return scores
    scores *= scale
    if mask is not None:
        scores = xp.where(mask, scores, number(-math.inf)) if k.inputs[2].kind == "b" else scores + k.cast(mask)
    if is_causal:
        rows, columns = scores.shape[-2:]
        scores = xp.where(xp.arange(columns) <= xp.arange(rows)[:, None], scores, number(-math.inf))
    largest = scores.max(axis=-1, keepdims=True)
    scores -= xp.where(largest == -math.inf, number(0), largest)
    weights = xp.exp(scores)
    weights /= xp.maximum(weights.sum(axis=-1, keepdims=True), number(1))  # only an empty row adds up to less
    return weights
