"""PyTorch's rule for the dtype of an op's operands, which is not NumPy's."""

import math
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Operand, Value
from tensorwire.torch.emitting import make
from tensorwire.torch.storage import cast, held, ours, read
from tensorwire_shared import dtypes
from tensorwire_shared.scalar import Scalar


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def result_type(*args: Any) -> torch.dtype:
    """Tensors with axes decide, then those without, then numbers. Each counts only if it is of a higher category."""
    ranks: list[torch.dtype | None] = [None, None, None]
    for x in args:
        rank, dtype = (int(not x.ndim), x.dtype) if isinstance(x, Tensor) else (2, torch.result_type(x, x))
        ranks[rank] = torch.promote_types(ranks[rank] or dtype, dtype)
    result, *rest = (dtype for dtype in ranks if dtype is not None)
    for dtype in rest:
        if _category(dtype) > _category(result):
            result = torch.promote_types(result, torch.float32).to_complex() if result.is_floating_point else dtype
    return result


def inexact(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()


def working(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def number(x: Any, dtype: torch.dtype) -> Any:
    """A number, or a CPU tensor without axes, as one that leaves a tensor of this dtype as it is."""
    x = x.item() if isinstance(x, Tensor) else x
    if dtype.is_complex:
        return complex(x)
    if dtype is torch.bool or dtype.is_floating_point:
        return bool(x) if dtype is torch.bool else float(x)
    values = dtypes.INTEGER_RANGE[ours(dtype)]
    return (int(x) - values.start) % (values.stop - values.start) + values.start


def check_fits(x: Any, dtype: torch.dtype) -> None:
    """PyTorch refuses to fill with a number that overflows, though it wraps a negative one for an unsigned dtype."""
    if type(x) not in (int, float) or 0 <= x < 128 or dtype is torch.bool:
        return
    if dtype.is_floating_point or dtype.is_complex:
        fits = not torch.finfo(dtype).max < abs(x) < math.inf
    else:
        limits = torch.iinfo(dtype)
        fits = (limits.min or -limits.max) <= x <= limits.max
    if not fits:
        raise RuntimeError(f"value {x} cannot be converted to type {dtype} without overflow")


def is_number(x: Any) -> bool:
    return not isinstance(x, Tensor) or (x.is_cpu and not x.ndim)


def operand(x: Any, dtype: torch.dtype) -> Operand:
    return number(x, dtype) if is_number(x) else cast(read(x), dtype)


def as_value(x: Any, dtype: torch.dtype, near: Tensor) -> Value:
    if is_number(x):
        return make("full", held(near), shape=(), fill_value=Scalar(number(x, dtype), ours(dtype)))
    return cast(read(x), dtype)


def promoted(*args: Any, to_inexact: bool = False) -> list[Operand]:
    dtype = inexact(result_type(*args)) if to_inexact else result_type(*args)
    return [operand(x, dtype) for x in args]


def pair(x: Any, y: Any, to_inexact: bool = False) -> list[Operand]:
    """`promoted`, with a fast path for floats that need no cast."""
    if type(x) is Tensor and (dtype := x.dtype).is_floating_point and not x.is_cpu:
        if type(y) is float or type(y) is int:
            return [read(x), float(y)]
        if isinstance(y, Tensor) and y.dtype is dtype and not y.is_cpu:
            return [read(x), read(y)]
    return promoted(x, y, to_inexact=to_inexact)
