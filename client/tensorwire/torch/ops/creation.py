"""New tensors."""

from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch import backend
from tensorwire.torch.device import place_of
from tensorwire.torch.emitting import current_sink, make, reshape
from tensorwire.torch.promotion import as_value, check_fits, is_number, number
from tensorwire.torch.storage import Blank, held, ours, wrap, write
from tensorwire.torch.strides import extent
from tensorwire.torch.table import translates
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import spec_of


def blank(shape: Any, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    sink, index = current_sink(), device.index or 0
    place = sink.places[index] if index < len(sink.places) else place_of(index)
    if min(shape, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension: {list(shape)}")
    return wrap(Blank(spec_of(tuple(shape), ours(dtype or torch.get_default_dtype()), place), sink))


@translates("empty.memory_format")
def _empty(shape: list[int], *, dtype: Any = None, device: Any, memory_format: Any = None, **ignored: Any) -> Tensor:
    if memory_format in (None, torch.contiguous_format):
        return blank(shape, dtype, device)
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    return _empty_strided(shape, strides, dtype=dtype, device=device)


@translates("empty_strided")
def _empty_strided(shape: list[int], strides: Any, *, dtype: Any = None, device: Any, **ignored: Any) -> Tensor:
    """The value that it will hold has its axes in the order of memory."""
    count = extent(0, shape, strides)
    moving = [n for n, size in enumerate(shape) if size != 1]
    stored = list(shape)
    for position, axis in zip(moving, sorted(moving, key=lambda n: -strides[n])):
        stored[position] = shape[axis]
    x = blank(stored, dtype, device)
    x = x if x.numel() == count else blank([count], dtype, device)
    if stored == shape and x.stride() == tuple(strides):
        return x
    return backend.point(x, x.untyped_storage(), 0, shape, strides)


@translates("_efficientzerotensor")
def _zeros(shape: list[int], *, dtype: Any = None, device: Any, **ignored: Any) -> Tensor:
    return blank(shape, dtype, device)


@translates("fill_.Scalar fill_.Tensor", hot=True)
def _fill(x: Tensor, value: Any) -> Tensor:
    check_fits(value, x.dtype)
    if is_number(value) and x.is_contiguous() and x.nbytes == held(x).spec.nbytes:
        filling = Scalar(number(value, x.dtype), ours(x.dtype))
        write(x, make("full", held(x), shape=tuple(x.shape), fill_value=filling))
    else:
        write(x, reshape(as_value(value, x.dtype, x), ()))
    return x


@translates("zero_", hot=True)
def _zero(x: Tensor) -> Tensor:
    return _fill(x, 0)


def _into(out: Tensor, value: Value) -> Tensor:
    if out.numel() != value.spec.size or out.ndim != value.spec.ndim:
        out.resize_(value.spec.shape)
    write(out, reshape(value, out.shape))
    return out


@translates("arange.start_out")
def _arange(start: Any, end: Any, step: Any = 1, *, out: Tensor) -> Tensor:
    """Floats are computed in float64, as PyTorch's are."""
    if step == 0 or (end - start) * step < 0:
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")
    kind = int if out.dtype is torch.int64 else float
    first, last, stride = (Scalar(kind(each)) for each in (start, end, step))
    return _into(out, make("arange", held(out), start=first, stop=last, step=stride))


@translates("linspace.out")
def _linspace(start: Any, end: Any, steps: int, *, out: Tensor) -> Tensor:
    return _into(out, make("linspace", held(out), start=Scalar(start), stop=Scalar(end), num=steps))


@translates("logspace.out")
def _logspace(start: Any, end: Any, steps: int, base: float = 10.0, *, out: Tensor) -> Tensor:
    exponents = wrap(make("linspace", held(out), start=Scalar(start), stop=Scalar(end), num=steps))
    return out.resize_(steps).copy_(base**exponents)


@translates("eye.out eye.m_out")
def _eye(rows: int, columns: int | None = None, *, out: Tensor) -> Tensor:
    value = make("eye", held(out), n_rows=rows, n_cols=columns, dtype=ours(out.dtype))
    return _into(out.resize_(value.spec.shape), value)
