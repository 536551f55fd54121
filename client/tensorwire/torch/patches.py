"""The calls that PyTorch gives a device no way to answer from Python, so that they are replaced."""

from typing import Any

import torch

from tensorwire.torch import backend, device
from tensorwire.torch.table import ATEN

_ACCELERATOR = (
    "device_count empty_cache get_memory_info max_memory_allocated max_memory_reserved memory_allocated "
    "memory_reserved memory_stats reset_peak_memory_stats synchronize"
)
_clone, _to = torch.UntypedStorage.clone, torch.UntypedStorage.to


def _bytes_in(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _clone_storage(storage: Any) -> Any:
    """What `deepcopy` calls. A value never changes, so both may hold it."""
    if storage.device.type != backend.NAME:
        return _clone(storage)  # type: ignore[no-untyped-call]
    return backend.new_tensor((0,), torch.uint8, storage.nbytes(), storage.device.index, storage.value).untyped_storage()


def _move_storage(storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
    """What `torch.load` calls."""
    if backend.NAME not in (torch.device(device).type, storage.device.type):
        return _to(storage, device=device, non_blocking=non_blocking)
    return _bytes_in(storage).to(device).untyped_storage()


def _restore(storage: Any, location: str) -> Any:
    return _move_storage(storage, device=location) if location.startswith(backend.NAME) else None


def apply() -> None:
    for name in _ACCELERATOR.split():
        setattr(torch.accelerator, name, getattr(device, name))
    torch.UntypedStorage.clone, torch.UntypedStorage.to = _clone_storage, _move_storage  # type: ignore[method-assign, assignment]
    torch.serialization.register_package(15, lambda storage: None, _restore)
    # An upload is copied anyway, so pinning has nothing to gain.
    ATEN.impl("_pin_memory", lambda x, device=None: x.clone(), "CPU")
