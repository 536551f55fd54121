"""Views, storage, and copies within the server and to and from the client."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tensorwire.core import transfer
from tensorwire.core.sink import Value
from tensorwire.tensor import foreign
from tensorwire.torch import backend
from tensorwire.torch.emitting import Graph, emit, torch_errors
from tensorwire.torch.ops.creation import blank
from tensorwire.torch.storage import (
    THEIRS,
    Blank,
    as_elements,
    cast,
    held,
    in_memory,
    ours,
    read,
    unturned,
    value_in,
    write,
)
from tensorwire.torch.strides import contiguous_strides, extent
from tensorwire.torch.table import ATEN, overload, register, translates
from tensorwire_shared import dtypes
from tensorwire_shared.host_arrays import castable
from tensorwire_shared.specs import spec_of

for _name in "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex":
    register(_name, backend.metadata_kernel(overload(_name)))


def download(value: Value) -> Tensor:
    with torch_errors():
        (array,) = transfer.download([value])
    if value.spec.dtype == dtypes.bfloat16:
        return torch.from_numpy(array.view(dtypes.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def upload(x: Tensor, near: Value) -> Value:
    owner: Any = near.owner
    spec = spec_of(tuple(x.shape), ours(x.dtype), near.spec.place)
    array = castable(foreign.from_torch(x), spec.dtype)
    with torch_errors():
        return owner.constant(array, spec) if isinstance(owner, Graph) else transfer.upload_ahead(owner, array, spec)


@translates("_local_scalar_dense")
def _item(x: Tensor) -> Any:
    return download(read(x)).item()


@translates("_copy_from")
def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    if target.device.type != backend.NAME:
        return target.copy_(download(read(source)))
    if source.shape != target.shape:
        source.expand_as(target)  # for its error
    if source.device.type != backend.NAME:
        value = upload(source.to(target.dtype), held(target))
    elif (value := read(source)).owner is not held(target).owner and not isinstance(held(target).owner, Graph):
        value = upload(download(value), held(target))
    elif (
        value is not unturned(held(source))
        and source.dtype is target.dtype
        and target.nbytes == held(target).spec.nbytes
    ):
        value = emit("assign", value)  # or the copy would keep all of the source's storage
    write(target, value)
    return target


for _key in "Conjugate", "Negative":  # their own kernels would make a copy first, by this very op
    ATEN.impl("_copy_from", torch.library.fallthrough_kernel, _key)


@translates("_copy_from_and_resize")
def _copy_and_resize(source: Tensor, target: Tensor) -> Tensor:
    return _copy(source, target.resize_(source.shape))


@translates("_to_copy", hot=True)
def _to_copy(
    x: Tensor, *, dtype: Any = None, device: Any = None, layout: Any = None, memory_format: Any = None, **ignored: Any
) -> Tensor | Value:
    """PyTorch's own would ask for pinned memory."""
    x = x.data if is_lazy(x) else x  # a lazy module's parameter refuses to tell its shape
    dtype, device, memory_format = dtype or x.dtype, device or x.device, memory_format or torch.preserve_format
    if x.is_contiguous() and memory_format is torch.preserve_format and layout in (None, torch.strided):
        if device == x.device and dtype is not x.dtype:
            return cast(read(x), dtype)
        if device.type == "cpu":
            return download(read(x)).to(dtype)
    target = torch.empty_like(x, dtype=dtype, device=device, layout=layout or x.layout, memory_format=memory_format)
    return _copy(x, target)


def _can_take_data(x: Tensor, other: Tensor) -> bool:
    """Whether `x.data = other` is allowed. If not, `Module.to` makes new parameters, which unties shared ones."""
    return all(
        each.device.type in ("cpu", "cuda", backend.NAME)
        and each.layout is torch.strided
        and not (each.is_quantized or each.is_nested)
        for each in (x, other)
    )


for _key in backend.KEY, f"Autograd{backend.KEY}":
    ATEN.impl("_has_compatible_shallow_copy_type", _can_take_data, _key)


def _grown(storage: Any, dtype: torch.dtype, count: int) -> Any:
    """A storage cannot change its size, so a larger one shares its attributes, and with them its value."""
    old, nbytes = value_in(storage), count * dtype.itemsize
    if nbytes <= storage.nbytes():
        return storage
    if nbytes > old.spec.nbytes and (type(old) is Blank or not old.spec.size):
        storage.value = Blank(spec_of((count,), ours(dtype), old.spec.place), old.owner)
    elif nbytes > old.spec.nbytes:
        elements = as_elements(in_memory(old), dtype if THEIRS[old.spec.dtype] is dtype else torch.uint8)
        more = (nbytes - old.spec.nbytes) // elements.spec.dtype.itemsize
        storage.value = emit("pad", elements, before=(0,), after=(more,))
    return backend.storage_for(vars(storage), storage.value.spec.nbytes, storage.device.index)


@translates("set_.source_Storage_storage_offset")
def _set(x: Tensor, source: Any, offset: int, shape: list[int], strides: Any = ()) -> Tensor:
    storage, strides = getattr(source, "_untyped_storage", source), strides or contiguous_strides(tuple(shape))
    if storage.device != x.device:
        raise RuntimeError(f"Attempted to set the storage of a tensor on {x.device} to a storage on {storage.device}")
    storage = _grown(storage, x.dtype, extent(offset, shape, strides))
    backend.point(x, storage, offset, shape, strides)
    value = storage.value
    if value.spec.dtype == dtypes.uint8 and x.itemsize > 1 and x.is_contiguous() and x.nbytes == value.spec.nbytes:
        storage.value = read(x)  # `torch.load` gives bytes, which each use would have to convert
    return x


@translates("set_.source_Storage")
def _set_whole(x: Tensor, source: Any) -> Tensor:
    return _set(x, source, 0, [getattr(source, "_untyped_storage", source).nbytes() // x.itemsize])


@translates("set_.source_Tensor")
def _set_like(x: Tensor, source: Tensor) -> Tensor:
    return _set(x, source.untyped_storage(), int(source.storage_offset()), list(source.shape), source.stride())


@translates("set_")
def _unset(x: Tensor) -> Tensor:
    return _set_like(x, blank([0], x.dtype, x.device))


@translates("is_set_to")
def _is_set_to(x: Tensor, other: Tensor) -> bool:
    first, second = ((id(t.untyped_storage()), t.storage_offset(), t.shape, t.stride()) for t in (x, other))
    return first == second


@translates("resize_")
def _resize(x: Tensor, shape: list[int], *, memory_format: Any = None) -> Tensor:
    if list(x.shape) == shape and memory_format is None:
        return x
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    storage: Any = x.untyped_storage()
    if not value_in(storage).spec.size and not x.storage_offset():
        storage.value = Blank(spec_of(tuple(shape), ours(x.dtype), storage.value.spec.place), storage.value.owner)
    return _set(x, storage, int(x.storage_offset()), shape, strides)


@translates("record_stream")
def _record_stream(x: Tensor, stream: Any) -> None:
    """There is one queue."""
