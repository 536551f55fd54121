"""Windows for tapering a signal."""

import math
from collections.abc import Callable

from tensorwire.numpy.creation import arange, ones
from tensorwire.numpy.elementwise import cos
from tensorwire.numpy.mathematical import i0
from tensorwire.tensor.base import Tensor


def _window(M: int, shape: Callable[[Tensor], Tensor]) -> Tensor:
    """`shape` takes positions from -1 to 1."""
    count = float(M)
    return shape(arange(1 - count, count, 2) / (count - 1)) if count > 1 else ones(int(count == 1))


def bartlett(M: int) -> Tensor:
    """A triangle."""
    return _window(M, lambda t: 1 - abs(t))


def hanning(M: int) -> Tensor:
    """A raised cosine that ends at zero."""
    return _window(M, lambda t: 0.5 + 0.5 * cos(math.pi * t))


def hamming(M: int) -> Tensor:
    """A raised cosine that ends above zero."""
    return _window(M, lambda t: 0.54 + 0.46 * cos(math.pi * t))


def blackman(M: int) -> Tensor:
    """A sum of three cosines."""
    return _window(M, lambda t: 0.42 + 0.5 * cos(math.pi * t) + 0.08 * cos(2 * math.pi * t))


def kaiser(M: int, beta: float) -> Tensor:
    """A Bessel function, which `beta` narrows."""
    return _window(M, lambda t: i0(beta * (1 - t * t) ** 0.5) / i0(float(beta)))
