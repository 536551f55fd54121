"""All that rests on PyTorch's experimental interface for a device in Python: registering it, and making tensors.

A tensor here is a plain `torch.Tensor` whose storage has a size and an address, but no memory.
"""

import ctypes
import functools
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils import backend_registration

from tensorwire.torch.guard import Guard

NAME = "tensorwire"
KEY = "PrivateUse1"
_EXTERNAL_DEVICE = 12  # DLPack's number for it
_FIRST = torch.device("privateuseone", 0)  # by its name before it is registered
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # PyTorch 2.11 cannot
_create = torch._C._acc.create_empty_tensor
_storage_at = torch._C._construct_storage_from_data_pointer
_set = torch.ops.aten.set_.source_Storage_storage_offset
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def register(module: ModuleType) -> None:
    backend_registration._setup_privateuseone_for_python_backend(NAME, module, device_guard=Guard())
    # Its threads would hide the user's line from an error, and know of one device only.
    torch.autograd.set_multithreading_enabled(False)


@functools.cache
def device_at(index: int) -> torch.device:
    return torch.device(NAME, index)


def storage_for(attributes: dict[str, Any], nbytes: int, index: int) -> Any:
    """Libraries find tied tensors by their addresses, so each storage has its own. None of those can be mapped."""
    storage = _storage_at(id(attributes) << 16 if nbytes else 0, device_at(index), nbytes)
    storage.__dict__ = attributes
    return storage


def new_tensor(shape: tuple[int, ...], dtype: torch.dtype, nbytes: int, index: int, value: object) -> torch.Tensor:
    """A contiguous one, with `value` on its storage. The second way is the faster."""
    if index or not _CAN_SWAP:
        tensor = _template(index, dtype).data if index else _create((0,), dtype)
        return point(tensor, storage_for({"value": value}, nbytes, index), 0, shape, ())
    tensor = _create(shape, dtype)
    storage: Any = tensor.untyped_storage()
    if nbytes:
        storage._swap_data_ptr_(_storage_at(id(storage) << 16, _FIRST, nbytes))
    storage.value = value
    return tensor


@functools.cache
def _template(index: int, dtype: torch.dtype) -> torch.Tensor:
    """Only through DLPack can Python make a tensor on a device after the first."""
    capsule = np.zeros(16, np.uint8).__dlpack__()
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + ctypes.sizeof(ctypes.c_void_p))[:] = [_EXTERNAL_DEVICE, index]
    with torch.inference_mode(False):
        return torch.utils.dlpack.from_dlpack(capsule).view(dtype)


def point(tensor: torch.Tensor, storage: Any, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    """Make the tensor those elements of a storage, which must hold them. No strides stand for C order."""
    _set.redispatch(_ON_CPU, tensor, storage, offset, shape, strides)
    return tensor


def metadata_kernel(op: Any) -> Any:
    """PyTorch's own kernel for a view, which touches no element."""
    return functools.partial(op._handle.redispatch_boxed, _ON_CPU)


def composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the op as PyTorch composes it of others, although the device has a kernel for it."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def looped(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an op on lists by PyTorch's own loop over them, although the device has a kernel for it."""
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
