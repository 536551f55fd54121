"""Attention, a block of queries at a time, so that its memory is linear in the length."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.reference.random import kept
from tensorwire_server.backends.reference.table import Context, cast_bytes, kernel
from tensorwire_shared.ops.attention import mask_among
from tensorwire_shared.ops.shapes import broadcast
from tensorwire_shared.specs import Shape, Spec

Key: TypeAlias = tuple[slice, ...]
Seed: TypeAlias = tuple[int, ...]
_ALL = slice(None)
_CPU_BLOCK, _GPU_BLOCK = 1 << 18, 1 << 24  # weights at a time: what stays in a cache, and what fills a card
_LEAST_ROWS = 64  # with fewer, a block's products would wait on memory


def _softmax(
    k: Context, query: Array, key: Array, mask: Array | None, scale: float, first_row: int | None
) -> tuple[Array, Array, Array]:
    """The weights, and what each row was shifted and then divided by. A causal block says which row is its first."""
    xp, number = k.xp, k.dtype.type
    scores = query @ key.swapaxes(-1, -2)
    scores *= scale
    if mask is not None and mask.dtype == bool:
        scores = xp.where(mask, scores, number(-math.inf))
    elif mask is not None:
        scores += k.cast(mask)
    if first_row is not None and first_row + 1 < scores.shape[-1]:
        later = scores[..., first_row:]
        xp.copyto(later, number(-math.inf), where=xp.arange(later.shape[-1]) > xp.arange(later.shape[-2])[:, None])
    largest = scores.max(axis=-1, keepdims=True)
    largest = xp.where(largest == -math.inf, number(0), largest)
    scores -= largest
    xp.exp(scores, out=scores)
    total = xp.maximum(scores.sum(axis=-1, keepdims=True), number(1))  # only an empty row adds up to less
    scores /= total
    return scores, largest, total


@kernel("attention_weights", workspace=2)
def _attention_weights(
    k: Context, query: Array, key: Array, mask: Array | None = None, *, scale: float, is_causal: bool
) -> Array:
    if not k.out.size:
        return k.xp.zeros(k.out.shape, dtype=k.dtype)
    return _softmax(k, k.cast(query), k.cast(key), mask, scale, 0 if is_causal else None)[0]


class _Blocks(NamedTuple):
    """The operands' shapes at one rank, with shared heads as broadcast ones, and how the weights are cut up."""

    query: Shape
    key: Shape
    value: Shape
    mask: Shape
    out: Shape
    weights: Shape
    steps: Shape  # a block's size along each axis of the weights but the last

    def __call__(self, is_causal: bool) -> Iterator[tuple[Key, Key, Key, int]]:
        """Each block as indices of the queries, the keys and the weights, and where it starts in C order."""
        sizes = self.weights[:-1]
        for starts in itertools.product(*(range(0, n, step) for n, step in zip(sizes, self.steps))):
            *batch, rows = (
                slice(at, at + step) if step < n else _ALL for at, step, n in zip(starts, self.steps, sizes)
            )
            seen = slice(min(starts[-1] + self.steps[-1], sizes[-1])) if is_causal else _ALL
            offset = sum(at * math.prod(self.weights[axis + 1 :]) for axis, at in enumerate(starts))
            yield (*batch, rows), (*batch, seen), (*batch, rows, seen), offset


@functools.lru_cache(maxsize=256)
def _blocks(query: Spec, key: Spec, value: Spec, mask: Spec | None, enable_gqa: bool, elements: int) -> _Blocks:
    rank = max(query.ndim, key.ndim, value.ndim)
    shapes = [(1,) * (rank - len(s)) + s for s in (query.shape, key.shape, value.shape, mask.shape if mask else ())]
    if enable_gqa:
        shared = key.shape[-3]
        shapes = [(*s[:-3], *((1, 1) if s[-3] == 1 else (shared, s[-3] // shared)), *s[-2:]) for s in shapes]
    q, k, v, m = shapes
    weights = (*broadcast(q[:-2], k[:-2]), q[-2], k[-2])
    out = (*broadcast(weights[:-2], v[:-2]), q[-2], v[-1])
    # A block is a run in C order, so that its dropout is a run of one draw's numbers.
    values_each = math.prod(out[:-2]) // max(1, math.prod(weights[:-2]))
    rows = max(_LEAST_ROWS, elements // max(1, weights[-1] * values_each))
    steps = []
    for n in reversed(weights[:-1]):
        steps.append(max(1, min(n, rows)))
        rows //= max(1, n)
    return _Blocks(q, k, v, m, out, weights, tuple(reversed(steps)))


def _blocks_of(k: Context, enable_gqa: bool) -> _Blocks:
    query, key, value, *rest = k.inputs[3 if k.name == "attention_backward" else 0 :]
    elements = _CPU_BLOCK if k.xp is np else _GPU_BLOCK
    return _blocks(query, key, value, mask_among(rest), enable_gqa, elements)


def _workspace(k: Context, attrs: dict[str, Any]) -> int:
    blocks = _blocks_of(k, attrs["enable_gqa"])
    (*batch, rows), length, depth = blocks.steps, blocks.weights[-1], max(blocks.key[-1], blocks.value[-1])
    matrices = math.prod(step if n == m else m for step, n, m in zip(batch, blocks.weights, blocks.out))
    weights, backward = matrices * rows * length, k.name == "attention_backward"
    # A GPU's product lays a broadcast operand out, and the gradient of a key is laid out before it is summed.
    keys = length if backward or k.xp is not np else 0
    elements = weights * (6 if backward else 4) + 2 * matrices * (rows + keys) * (depth + 2)
    return int(elements * k.dtype.itemsize + (32 * weights if attrs["dropout_p"] else 0) + cast_bytes(k, attrs))


def _mask_and_seed(rest: tuple[Any, ...], blocks: _Blocks) -> tuple[Array | None, Seed]:
    return (rest[0].reshape(blocks.mask), rest[1:]) if rest and not isinstance(rest[0], int) else (None, rest)


def _part(x: Array, key: Key) -> Array:
    return x[tuple([_ALL if n == 1 else part for n, part in zip(x.shape, key)])]


def _dropout(k: Context, weights: Array, length: int, offset: int, seed: Seed, p: float) -> Array:
    """What dropout multiplies a block by. A causal block's rows stop short of the `length` that is drawn."""
    shape = (*weights.shape[:-1], length)
    keep = kept(k.xp, seed, offset, offset + math.prod(shape), p).reshape(shape)
    return keep[..., : weights.shape[-1]] * k.dtype.type(1 / (1 - p) if p < 1 else 0)


@kernel("attention", extra=_workspace)
def _attention(
    k: Context,
    query: Array,
    key: Array,
    value: Array,
    *rest: Any,
    scale: float,
    is_causal: bool,
    dropout_p: float,
    enable_gqa: bool,
    return_logsumexp: bool,
) -> Any:
    xp, blocks = k.xp, _blocks_of(k, enable_gqa)
    query, key, value = (k.cast(x).reshape(shape) for x, shape in zip((query, key, value), blocks))
    mask, seed = _mask_and_seed(rest, blocks)
    if blocks.steps == blocks.weights[:-1] and blocks.weights[-1] and not (dropout_p or return_logsumexp):
        # One block, such as a new token against a cache, where each line of Python counts.
        return (_softmax(k, query, key, mask, scale, 0 if is_causal else None)[0] @ value).reshape(k.out.shape)
    out, logsumexp = xp.zeros(blocks.out, dtype=k.dtype), xp.zeros((*blocks.out[:-1], 1), dtype=k.dtype)
    for rows, columns, both, offset in blocks(is_causal) if blocks.weights[-1] else ():
        first_row = (rows[-1].start or 0) if is_causal else None
        some_mask = None if mask is None else _part(mask, both)
        weights, largest, total = _softmax(k, _part(query, rows), _part(key, columns), some_mask, scale, first_row)
        if dropout_p:
            weights *= _dropout(k, weights, blocks.weights[-1], offset, seed, dropout_p)
        out[rows] = weights @ _part(value, columns)
        if return_logsumexp:
            logsumexp[rows] = largest + xp.log(total)
    out = out.reshape(k.out.shape)
    return (out, logsumexp.reshape(k.out.shape[:-1])) if return_logsumexp else out


def _add(total: Array, key: Key, term: Array) -> None:
    """Add a block's share to a gradient, summed over the axes along which the operand was broadcast."""
    part = _part(total, key)
    axes = tuple(axis for axis, (n, m) in enumerate(zip(part.shape, term.shape)) if n != m)
    part += term.sum(axis=axes, keepdims=True) if axes else term


@kernel("attention_backward", extra=_workspace)
def _attention_backward(
    k: Context,
    g: Array,
    out: Array,
    logsumexp: Array,
    *inputs: Any,
    scale: float,
    is_causal: bool,
    dropout_p: float,
    enable_gqa: bool,
    gradients: tuple[bool, ...],
) -> Any:
    """A block has whole rows, so it normalises them again, which is more exact than the saved logsumexp."""
    blocks = _blocks_of(k, enable_gqa)
    query, key, value = (k.cast(x).reshape(shape) for x, shape in zip(inputs[:3], blocks))
    g, (mask, seed) = k.cast(g).reshape(blocks.out), _mask_and_seed(inputs[3:], blocks)
    totals = {n: k.xp.zeros(blocks[n], dtype=k.dtype) for n, is_wanted in enumerate(gradients) if is_wanted}
    for rows, columns, both, offset in blocks(is_causal) if blocks.weights[-1] and g.size else ():
        queries, keys, some_mask = _part(query, rows), _part(key, columns), None if mask is None else _part(mask, both)
        weights = _softmax(k, queries, keys, some_mask, scale, (rows[-1].start or 0) if is_causal else None)[0]
        dropped = weights * _dropout(k, weights, blocks.weights[-1], offset, seed, dropout_p) if dropout_p else weights
        if 2 in totals:
            _add(totals[2], columns, dropped.swapaxes(-1, -2) @ g[rows])
        if totals.keys() == {2}:
            continue
        g_scores = g[rows] @ _part(value, columns).swapaxes(-1, -2)
        g_scores *= dropped
        g_scores -= weights * g_scores.sum(axis=-1, keepdims=True)
        if 3 in totals:
            _add(totals[3], both, g_scores)
        if 0 in totals:
            _add(totals[0], rows, (g_scores @ keys) * scale)
        if 1 in totals:
            _add(totals[1], columns, g_scores.swapaxes(-1, -2) @ (queries * scale))
    results = [total.reshape(inputs[n].shape) for n, total in totals.items()]
    return results if len(results) > 1 else results[0]
