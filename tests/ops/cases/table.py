"""How a case is declared, and the parts that most are made of."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    draw: Callable  # Draw -> (inputs, attributes)
    reference: Callable  # (*arrays, **attributes) -> results; it raises where the op must
    kinds: str = "biufc"  # other kinds are refused
    canonical: Callable = lambda *results: results  # removes the signs and orders that are arbitrary
    scale: float = 1  # of the values whose rounding reaches a result


CASES = {}


def case(names, draw, reference=None, module=np, **options):
    for name in names.split():
        CASES[name] = Case(draw, reference or getattr(module, name), **options)


def inexact(x):
    return x if x.dtype.kind in "fc" else x.astype(float)


def floating(fn):
    return lambda x, **attrs: fn(inexact(x), **attrs) if x.size else inexact(x)


def one(least=0, special=True, **attrs):
    """One input, and attributes that are each a function of the draw and the input's shape."""

    def draw(d):
        x = d.array(d.shape(least), special=special)
        return [x], {name: choose(d, x.shape) for name, choose in attrs.items()}

    return draw


def flag(d, shape):
    return d.flag()


def axis(d, shape):
    return d.axis(len(shape))


def axes(d, shape):
    return d.pick(None, d.axes(len(shape)), d.axes(len(shape)))


def among(*choices):
    return lambda d, shape: d.pick(*choices)
