"""A tensor's elements. Its storage holds one value, in the order of memory, and a write rebinds the storage."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.session import Remote
from tensorwire.core.sink import Operand, Sink, Value
from tensorwire.tensor.steps import Step, block_of
from tensorwire.torch import backend
from tensorwire.torch.emitting import broadcast, emit, make, reshape, sink_for, torch_errors
from tensorwire.torch.promises import Promise, keep_all
from tensorwire.torch.strides import Route, Shape, contiguous_strides, route
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import ELLIPSIS, OPERAND
from tensorwire_shared.blocks import Block
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import Spec, spec_of

THEIRS: dict[dtypes.DType, torch.dtype] = {dtype: getattr(torch, name) for dtype, name in dtypes.NAME.items()}
_OURS = {theirs: dtype for dtype, theirs in THEIRS.items()}
_REAL = {dtype: theirs for dtype, theirs in THEIRS.items() if not theirs.is_complex}  # these have no lazy conjugate


class Blank(Value):
    """What `empty` holds. The server hears of it only if it is read, or written in part."""

    __slots__ = ()

    def __init__(self, spec: Spec, owner: Sink) -> None:
        self.spec, self.owner = spec, owner


class Turned(Value):
    """A value whose axes are in another order in memory. No op permutes it for a tensor that lies just so."""

    __slots__ = ("value", "order", "strides", "__weakref__")

    def __init__(self, value: Value, order: Shape) -> None:
        self.spec, self.order, self.strides = _turning(value.spec, order)
        self.value, self.owner = value, value.owner

    def is_all_of(self, x: Tensor) -> bool:
        return _is_like(x, self.value.spec) and x.stride() == self.strides


def _is_like(x: Tensor, spec: Spec) -> bool:
    """Whether it has that shape and dtype, and is not marked as negated or conjugated."""
    return x.shape == spec.shape and x.dtype is THEIRS[spec.dtype] and not x.is_neg() and not x.is_conj()


@functools.lru_cache(4096)
def _turning(spec: Spec, order: Shape) -> tuple[Spec, Shape, Shape]:
    """The spec in memory, the order with each axis of size 1 left in its place, and the strides."""
    pitches = contiguous_strides(tuple(spec.shape[n] for n in order))
    moving = iter(n for n in order if spec.shape[n] > 1)
    axes = tuple(next(moving) if size > 1 else n for n, size in enumerate(spec.shape))
    stored = spec_of(tuple(spec.shape[n] for n in axes), spec.dtype, spec.place)
    return stored, axes, tuple(pitches[order.index(n)] for n in range(len(order)))


def unturned(value: Value) -> Value:
    return value.value if type(value) is Turned else value


def in_memory(value: Value) -> Value:
    return emit("permute_dims", value.value, axes=value.order) if type(value) is Turned else value


def ours(dtype: torch.dtype) -> dtypes.DType:
    if dtype not in _OURS:
        raise NotImplementedError(f"the tensorwire device has no {dtype}")
    return _OURS[dtype]


def cast(x: Value, dtype: torch.dtype) -> Value:
    return x if THEIRS[x.spec.dtype] is dtype else emit("astype", x, dtype=ours(dtype))


def wrap(value: Value) -> Tensor:
    spec = value.spec
    index = value.owner.places.index(spec.place)  # type: ignore[attr-defined]
    return backend.new_tensor(spec.shape, THEIRS[spec.dtype], spec.nbytes, index, value)


def laid_out(value: Value, order: Shape | None) -> Tensor:
    """`wrap`, with its axes in this order in memory. In a graph that is being recorded, no user sees the strides."""
    if order is None or type(value) is Value or not value.spec.size or order == tuple(range(len(order))):
        return wrap(value)
    turned, x = Turned(value, order), wrap(value)
    storage: Any = x.untyped_storage()
    if turned.order != tuple(range(x.ndim)):
        storage.value = turned
    return backend.point(x, storage, 0, value.spec.shape, turned.strides)


def value_in(storage: Any) -> Value:
    if type(unturned(storage.value)) is Promise:
        with torch_errors():
            storage.value.owner.channel.check()
        keep_all()
    return storage.value  # type: ignore[no-any-return]


def held(x: Tensor) -> Value:
    """What its storage holds, which tells its session and place."""
    if not hasattr(storage := x.untyped_storage(), "value"):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, tensorwire and {x.device}!"
        )
    return value_in(storage)


def fills(x: Tensor, value: Value) -> bool:
    """Whether it is just the value that its storage holds."""
    spec = value.spec
    return x.shape == spec.shape and x.dtype is _REAL.get(spec.dtype) and x.is_contiguous() and not x.is_neg()


def whole(x: Any) -> Remote | None:
    """Its value, if it is a tensor that fills its storage with one that the server has."""
    value = getattr(x.untyped_storage(), "value", None) if isinstance(x, Tensor) else None
    return value if type(value) is Remote and fills(x, value) else None


def read(x: Tensor) -> Value:
    value = getattr(x.untyped_storage(), "value", None)
    return value if (type(value) is Remote or type(value) is Value) and fills(x, value) else _read_view(x)


def _read_view(x: Tensor) -> Value:
    if type(turned := held(x)) is Turned and turned.is_all_of(x):
        return turned.value
    if not x.numel():
        return make("zeros", held(x), shape=tuple(x.shape), dtype=ours(x.dtype))
    value = whole_storage(x)
    way = route(value.spec.shape, x.storage_offset(), tuple(x.shape), x.stride())
    if way is None:
        value = emit("take", reshape(value, [value.spec.size]), _positions(x))
    for name, attrs in way.steps if way else ():
        value = emit(name, value, **attrs)
    return _signed(x, value)


def _signed(x: Tensor, value: Value) -> Value:
    """PyTorch marks a view as conjugated or negated, and leaves the work to whoever uses it."""
    value = emit("conj", value) if x.is_conj() else value
    return emit("negative", value) if x.is_neg() else value


def whole_storage(x: Tensor) -> Value:
    """All of its storage, as elements of its dtype."""
    value = in_memory(held(x))
    if type(value) is Blank:
        value = make("zeros", value, shape=value.spec.shape, dtype=value.spec.dtype)
        x.untyped_storage().value = value  # type: ignore[attr-defined]
    if THEIRS[value.spec.dtype] is x.dtype:
        return value
    if spare := -value.spec.nbytes % x.itemsize:
        value = emit("pad", as_elements(value, torch.uint8), before=(0,), after=(spare,))
    return as_elements(value, x.dtype)


def as_elements(value: Value, dtype: torch.dtype) -> Value:
    """Its bytes, as a vector."""
    flat = reshape(value, [value.spec.size])
    return flat if THEIRS[value.spec.dtype] is dtype else emit("bitcast", flat, dtype=ours(dtype))


def _positions(x: Tensor) -> Value:
    near = held(x)
    positions = make("full", near, shape=(), fill_value=Scalar(x.storage_offset()))
    for n, (size, stride) in enumerate(zip(x.shape, x.stride())):
        along = emit("multiply", make("arange", near, stop=Scalar(size)), stride)
        positions = emit("add", positions, reshape(along, [size] + [1] * (x.ndim - n - 1)))
    return positions


def write(x: Tensor, value: Value, guarded: bool = False) -> None:
    """Set its elements to a value that broadcasts to them.

    If that has failed, a write to a part leaves the old ones. So does a `guarded` one to all, at the price of a copy.
    """
    if not x.numel():
        return
    value, old, shape = _signed(x, cast(value, x.dtype)), held(x).spec, tuple(x.shape)
    if value.spec.place != old.place:
        value = emit("copy_to", value, place=old.place, blocking=False)
    storage, guarded = x.untyped_storage(), guarded and type(held(x)) in (Remote, Turned)
    if guarded and (holder := holder_of(x)) is not None:
        replace(holder, "setitem", [holder.value, value], {"index": (ELLIPSIS,)})
        return
    if not guarded and x.is_contiguous() and x.nbytes == old.nbytes:
        same = THEIRS[old.dtype] is x.dtype
        storage.value = reshape(_filled(value, shape), old.shape if same else shape)  # type: ignore[attr-defined]
        return
    if 0 in x.stride() and any(size > 1 and not stride for size, stride in zip(shape, x.stride())):
        if value.spec.size > 1:
            raise RuntimeError(
                "unsupported operation: more than one element of the written-to tensor refers to a single memory "
                "location. Please clone() the tensor before performing the operation."
            )
        value = reshape(value, ())
    if THEIRS[old.dtype] is not x.dtype:
        storage.value = whole_storage(x)  # type: ignore[attr-defined]
    base_shape = held(x).spec.shape
    way = route(base_shape, x.storage_offset(), shape, x.stride())
    if way and way.is_whole and not guarded:
        storage.value = _all_stored(_filled(value, way.compact_shape), way, x.stride(), base_shape)  # type: ignore[attr-defined]
        return
    storage.value = in_memory(held(x))  # type: ignore[attr-defined]
    if way is None:
        flat = _view_block(held(x).spec, (("reshape", (("shape", (math.prod(base_shape),)),)),))
        replace(storage, "setitem", [whole_storage(x), value, _positions(x)], {"index": (OPERAND,), "view": flat})
    else:
        _write_part(x, value, way)


def _filled(value: Value, shape: Shape) -> Value:
    return reshape(value, shape) if value.spec.size == math.prod(shape) else emit("assign", broadcast(value, shape))


def _in_memory_order(value: Value, way: Route) -> Value:
    return value if way.order is None else emit("permute_dims", value, axes=way.order)


def _all_stored(value: Value, way: Route, strides: Shape, base_shape: Shape) -> Value:
    if way.order and type(value) is Remote and 0 not in strides:
        turned = Turned(value, way.order)
        if turned.spec.shape == base_shape:
            turned.strides = strides  # those of an axis of size 1 may be any
            return turned
    return reshape(_in_memory_order(value, way), base_shape)


def _write_part(x: Tensor, value: Value, way: Route) -> None:
    if value.spec.size > 1:
        value = reshape(_in_memory_order(broadcast(value, way.compact_shape), way), way.part_shape)
    else:
        value = reshape(value, ())
    *before, (_, selection) = way.into_part
    steps = tuple((name, tuple(attrs.items())) for name, attrs in before)
    view = _view_block(held(x).spec, steps)
    replace(x.untyped_storage(), "setitem", [whole_storage(x), value], {**selection, "view": view})


@functools.lru_cache(1024)
def _view_block(spec: Spec, steps: tuple[tuple[str, Any], ...]) -> Block | None:
    return block_of(spec, tuple(Step(name, (), dict(attrs)) for name, attrs in steps))


def replace(storage: Any, name: str, operands: list[Operand], attrs: dict[str, Any]) -> bool:
    """Rebind a storage to an op's result, if that has its spec. The op may reuse the old value's memory.

    If the op fails, the old value stays. This empties `operands`, which would count as another holder of it.
    """
    with torch_errors():
        draft = sink_for(operands).draft(name, operands, attrs)
        if draft.results[0].spec is not storage.value.spec:
            return False
        operands.clear()
        draft.replaces = (storage.value.id,)
        draft.sink.overwrite(draft, [storage.value], [(storage, "value", draft.results[0])])
    return True


def holder_of(x: Tensor) -> Any:
    """What has just its elements as `value`, promised or not, if anything has."""
    if (value := getattr(x.untyped_storage(), "value", None)) is None:
        return None
    if type(value) is Turned:
        return value if value.is_all_of(x) else None
    return x.untyped_storage() if _is_like(x, value.spec) and x.is_contiguous() else None


def update(x: Tensor, name: str, operands: list[Operand], attrs: dict[str, Any], guarded: bool) -> None:
    """Set its elements to an op's result, as an in-place op does."""
    holder = holder_of(x)
    if holder is not None and holder.value in operands and replace(holder, name, operands, attrs):
        return
    result = emit(name, *operands, **attrs)
    operands.clear()
    check_result(x, result.spec.shape, THEIRS[result.spec.dtype])
    write(x, result, guarded)


def check_result(x: Tensor, shape: Any, dtype: torch.dtype) -> None:
    if x.shape != shape:
        raise RuntimeError(f"output with shape {list(x.shape)} doesn't match the broadcast shape {list(shape)}")
    if not torch.can_cast(dtype, x.dtype):
        raise RuntimeError(f"result type {dtype} can't be cast to the desired output type {x.dtype}")
