"""Activation functions."""

import math

from tensorwire.functions import statistical
from tensorwire.functions.arguments import Operand, integer
from tensorwire.functions.arithmetic import clip
from tensorwire.functions.logic import where
from tensorwire.functions.statistical import widened
from tensorwire.functions.transcendental import erf, exp, tanh
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient
from tensorwire_shared.errors import InvalidArgumentError, brief


def relu(x: Operand) -> Tensor:
    """max(x, 0). Its gradient at 0 is 0."""
    return apply("relu", x)


gradient("relu", lambda g, out: where(out > 0, g, 0))


def sigmoid(x: Operand) -> Tensor:
    """1 / (1 + exp(-x))."""
    return apply("sigmoid", x)


gradient("sigmoid", lambda g, out: g * out * (1 - out))


def silu(x: Operand) -> Tensor:
    """x * sigmoid(x)."""
    return apply("silu", x)


def _silu_gradient(g: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


gradient("silu", _silu_gradient)


def gelu(x: Operand, approximate: bool | str = False) -> Tensor:
    """x times the normal distribution function of x. With `approximate` (True or "tanh"), the usual tanh form."""
    if isinstance(approximate, str) and approximate not in ("none", "tanh"):
        raise InvalidArgumentError(f'gelu: approximate is a bool, "none" or "tanh", not {brief(approximate)}')
    return apply("gelu", x, approximate=bool(approximate) and approximate != "none")


def _gelu_gradient(g: Tensor, x: Tensor, approximate: bool) -> Tensor:
    x = clip(widened(x), -40, 40)  # the slope is exactly 0 or 1 beyond, and a larger cube could overflow
    if not approximate:
        return g * (0.5 * (1 + erf(x * math.sqrt(0.5))) + x * exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    t = tanh(scale * (x + cubic * x * x * x))
    return g * 0.5 * (1 + t + x * (1 - t * t) * scale * (1 + 3 * cubic * x * x))


gradient("gelu", _gelu_gradient)


def softmax(x: Operand, axis: int = -1) -> Tensor:
    """exp(x), normalised along an axis. Large inputs do not overflow."""
    return apply("softmax", x, axis=integer(axis))


def softmax_gradient(g: Tensor, out: Tensor, axis: int) -> Tensor:
    g = widened(g)
    return out * (g - statistical.sum(g * out, axis, keepdims=True))


gradient("softmax", softmax_gradient)


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return apply("log_softmax", x, axis=integer(axis))


gradient("log_softmax", lambda g, out, axis: g - exp(widened(out)) * statistical.sum(widened(g), axis, keepdims=True))
