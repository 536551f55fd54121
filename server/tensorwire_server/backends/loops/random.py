"""Recipes of random draws. They give the numbers of the reference kernels, which describe the generator."""

import math
from collections.abc import Sequence
from typing import Any

from tensorwire_server.backends.base import Space
from tensorwire_server.backends.loops.elementwise import minimum
from tensorwire_server.backends.loops.graph import Expr, where
from tensorwire_server.backends.loops.recipes import Case, Context, Number, elementwise_space, recipe
from tensorwire_server.backends.reference.random import FAIR_SPAN, MULTIPLIERS, highest_below, secrets_of
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType
from tensorwire_shared.scalar import Scalar

_MAX_ATTEMPTS = 6
_NEVER = 100  # bits: an event that is this unlikely for each element does not happen


def _bits(k: Context, key: Sequence[Number], *suffix: int) -> Expr:
    slots = tuple(part.slot for part in key)

    def secret(which: int) -> Expr:
        def value(operands: Sequence[Any]) -> int:
            return secrets_of((*[operands[slot] for slot in slots], *suffix))[which]

        return k.computed(value, dtypes.uint64, name=(slots, suffix, which))

    z = k.position().cast(dtypes.uint64) * MULTIPLIERS[0] + secret(0)
    z = ((z ^ z >> 30) * MULTIPLIERS[1]) ^ secret(1)
    z = (z ^ z >> 27) * MULTIPLIERS[2]
    return z ^ z >> 31


def _unit(bits: Expr, dtype: DType) -> Expr:
    """Evenly spread over [0, 1). Many processors have no vector instruction that converts a 64-bit integer."""
    high = (bits >> 40).cast(dtypes.int32).cast(dtype) * 2.0**-24
    if dtype == dtypes.float32:
        return high
    return high + (bits >> 11 & (1 << 29) - 1).cast(dtypes.int32).cast(dtype) * 2.0**-53


@recipe("random_uniform")
def _uniform(k: Context, *key: Number, low: float, high: float, **attrs: Any) -> Expr:
    value = _unit(_bits(k, key), k.dtype) * k.given(high - low) + k.given(low)
    return minimum(value, k.given(highest_below(low, high, k.out.dtype)))


@recipe("random_normal")
def _normal(k: Context, *key: Number, mean: float, std: float, **attrs: Any) -> Expr:
    bits = _bits(k, key)
    radius = (-2 * (1 - _unit(bits, dtypes.float64)).apply("log")).apply("sqrt").cast(k.dtype)
    turn = _unit(bits << 40 if k.dtype == dtypes.float32 else _bits(k, key, -1), k.dtype)
    return radius * (turn * (2 * math.pi)).apply("cos") * k.given(std) + k.given(mean)


def _attempts(span: int) -> int:
    """How many draws it takes to be sure of one that is not rejected."""
    unfair = (1 << 64) % span if span > FAIR_SPAN else 0
    return math.ceil(_NEVER / (64 - math.log2(unfair))) if unfair else 1


def _span(case: Case) -> int:
    return int(case.attrs["high"].item() - case.attrs["low"].item())


def _integers_space(case: Case) -> Space | None:
    return elementwise_space(case) if _attempts(_span(case)) <= _MAX_ATTEMPTS else None


@recipe("random_integers", space=_integers_space)
def _integers(k: Context, *key: Number, low: Scalar, **attrs: Any) -> Expr:
    first: Any = low.item()
    bits, span = _bits(k, key), _span(k)
    for attempt in range(1, _attempts(span)):
        last_fair = k.given((1 << 64) - (1 << 64) % span - 1, dtypes.uint64)
        bits = where(bits > last_fair, _bits(k, key, -attempt), bits)
    if span < 1 << 64:
        bits = bits.apply("rem", k.given(span, dtypes.uint64))
    return bits + k.given(first % (1 << 64), dtypes.uint64)


@recipe("dropout")
def _dropout(k: Context, x: Expr, *key: Number, p: float) -> Expr:
    keep = _unit(_bits(k, key), dtypes.float32) >= k.given(p, dtypes.float32)
    return where(keep, x * k.given(1 / (1 - p) if p < 1 else 0), 0)
