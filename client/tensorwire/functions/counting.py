"""Counting into bins whose number is known beforehand."""

from tensorwire.functions.indexing import take
from tensorwire.functions.logic import where
from tensorwire.functions.manipulation import pad
from tensorwire.functions.searching import searchsorted
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient


def count_integers(x: Tensor, length: int, weights: Tensor | None = None) -> Tensor:
    """An element that is negative, or not below `length`, raises at the next wait."""
    return apply("bincount", x, *(() if weights is None else (weights,)), length=length)


gradient("bincount", None, lambda g, x: take(g, x))


def count_between(x: Tensor, edges: Tensor, weights: Tensor | None = None) -> Tensor:
    return apply("histogram", x, edges, *(() if weights is None else (weights,)))


def bins_of(x: Tensor, edges: Tensor) -> Tensor:
    """Each element's bin, counted from 1. It is 0 below the first, and the number of edges above the last."""
    found = searchsorted(edges, x, "right")
    return where(x == edges[-1], found - 1, found)


gradient("histogram", None, None, lambda g, x, y: take(pad(g, 1), bins_of(x, y)))
