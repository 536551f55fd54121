"""The backward passes of the commonest activations, whose decompositions keep the client too long."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch.emitting import emit, reshape
from tensorwire.torch.ops.reductions import lifted
from tensorwire.torch.promotion import working
from tensorwire.torch.storage import cast, read
from tensorwire.torch.table import translates

_CUBIC, _TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)  # of GELU's approximation


def _tanh(y: Value) -> Value:
    return emit("subtract", 1.0, emit("multiply", y, y))


def _sigmoid(y: Value) -> Value:
    return emit("multiply", emit("subtract", 1.0, y), y)


def _silu(x: Value) -> Value:
    gate = emit("sigmoid", x)
    return emit("multiply", gate, emit("add", emit("multiply", x, emit("subtract", 1.0, gate)), 1.0))


def _gelu(x: Value, approximate: str = "none") -> Value:
    square = emit("multiply", x, x)
    if approximate == "tanh":
        inner = emit("multiply", x, emit("add", emit("multiply", square, _TANH_SCALE * _CUBIC), _TANH_SCALE))
        rise = emit("tanh", inner)
        pace = emit("add", emit("multiply", square, 1.5 * _TANH_SCALE * _CUBIC), 0.5 * _TANH_SCALE)
        density = emit("multiply", _tanh(rise), pace)
    else:
        rise = emit("erf", emit("multiply", x, math.sqrt(0.5)))
        density = emit("multiply", emit("exp", emit("multiply", square, -0.5)), 0.5 * _TANH_SCALE)
    return emit("add", emit("multiply", emit("add", rise, 1.0), 0.5), emit("multiply", x, density))


def _chained(slope: Callable[..., Value], g: Tensor, kept: Tensor, **options: Any) -> Value:
    """What is kept is the activation's input or its result."""
    dtype = torch.promote_types(g.dtype, kept.dtype)
    factor = slope(cast(read(kept), working(dtype)), **options)
    factor = emit("conj", factor) if dtype.is_complex else factor
    return cast(emit("multiply", cast(read(g), working(dtype)), factor), dtype)


for _name, _slope in {"tanh": _tanh, "sigmoid": _sigmoid, "silu": _silu, "gelu": _gelu}.items():
    translates(f"{_name}_backward", hot=True)(functools.partial(_chained, _slope))


@translates("_softmax_backward_data", hot=True)
def _softmax_backward(g: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Value:
    gradient, shares = (cast(lifted(x), working(g.dtype)) for x in (g, y))
    mean = emit("sum", emit("multiply", gradient, shares), axis=(dim,), keepdims=True)
    return reshape(cast(emit("multiply", shares, emit("subtract", gradient, mean)), dtype), g.shape)


@translates("_log_softmax_backward_data", hot=True)
def _log_softmax_backward(g: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Value:
    gradient, logs = (cast(lifted(x), working(g.dtype)) for x in (g, y))
    spread = emit("multiply", emit("exp", logs), emit("sum", gradient, axis=(dim,), keepdims=True))
    return reshape(cast(emit("subtract", gradient, spread), dtype), g.shape)
