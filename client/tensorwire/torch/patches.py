"""The calls that PyTorch gives a device no way to answer from Python, so that they are replaced."""

from typing import Any

import torch

from tensorwire.torch import backend, device, guard
from tensorwire.torch.storage import in_memory, value_in
from tensorwire.torch.table import ATEN

_ACCELERATOR = (
    "device_count empty_cache get_memory_info max_memory_allocated max_memory_reserved memory_allocated "
    "memory_reserved memory_stats reset_peak_memory_stats synchronize"
)
_STORAGE: Any = torch.UntypedStorage
_clone, _to, _write_file, _set_from_file = _STORAGE.clone, _STORAGE.to, _STORAGE._write_file, _STORAGE._set_from_file


def _is_remote(storage: Any) -> bool:
    return bool(storage.device.type == backend.NAME)


def _clone_storage(storage: Any) -> Any:
    """For `deepcopy`. A value never changes, so both may hold it."""
    if not _is_remote(storage):
        return _clone(storage)
    return backend.storage_for({"value": in_memory(value_in(storage))}, storage.nbytes(), storage.device.index)


def _move_storage(storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
    """For `torch.load`."""
    if not _is_remote(storage) and torch.device(device).type != backend.NAME:
        return _to(storage, device=device, non_blocking=non_blocking)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).to(device).untyped_storage()


def _write_storage(storage: Any, *args: Any) -> Any:
    """For `pickle`, as is the next."""
    return _write_file(storage.cpu() if _is_remote(storage) else storage, *args)


def _fill_storage(storage: Any, *args: Any) -> Any:
    if not _is_remote(storage):
        return _set_from_file(storage, *args)
    return storage.copy_(_set_from_file(_STORAGE(storage.nbytes()), *args))


def _new_storage(kind: Any, *args: Any, **options: Any) -> Any:
    """PyTorch would call an allocator that the device does not have, and crash."""
    if options.get("device") is not None and str(options["device"]).startswith(backend.NAME):
        raise NotImplementedError("a bare storage cannot be made on the tensorwire device; make a tensor")
    return torch._C.StorageBase.__new__(kind, *args, **options)


def _refuse_remote(name: str) -> None:
    method = getattr(_STORAGE, name)

    def guarded(storage: Any, *args: Any) -> Any:
        if _is_remote(storage):
            raise NotImplementedError(f"a storage on the tensorwire device has no {name}()")
        return method(storage, *args)

    setattr(_STORAGE, name, guarded)


def _restore(storage: Any, location: str) -> Any:
    return _move_storage(storage, device=location) if location.startswith(backend.NAME) else None


def apply() -> None:
    for name in _ACCELERATOR.split():
        setattr(torch.accelerator, name, getattr(device, name))
    _STORAGE.clone, _STORAGE.to = _clone_storage, _move_storage
    _STORAGE._write_file, _STORAGE._set_from_file = _write_storage, _fill_storage
    _STORAGE.__new__ = _new_storage
    for name in "new", "byteswap":
        _refuse_remote(name)
    for module in torch.autograd, torch.autograd.graph:
        vars(module)["_engine_run_backward"] = guard.raising_what_was_taken(vars(module)["_engine_run_backward"])
    torch.serialization.register_package(15, lambda storage: None, _restore)
    # An upload is copied anyway, so pinning has nothing to gain.
    ATEN.impl("_pin_memory", lambda x, device=None: x.clone(), "CPU")
