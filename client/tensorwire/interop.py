"""The protocols by which other libraries meet a tensor."""

import enum
import sys
from types import ModuleType
from typing import Any

import numpy as np

from tensorwire.core.current import current_session
from tensorwire.functions.creation import asarray
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.elementwise import UFUNCS

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_OP_OF_UFUNC = {ufunc: name for name, ufunc in UFUNCS.items()} | {np.matmul: "matmul"}


class DLDeviceType(enum.IntEnum):
    CPU = 1


HOST_DEVICE = (DLDeviceType.CPU, 0)  # what is exported is a download, in this process's memory


def namespace(api_version: str | None) -> ModuleType:
    if api_version not in (None, *API_VERSIONS):
        raise InvalidArgumentError(f"the array API version must be one of {', '.join(API_VERSIONS)}")
    return sys.modules["tensorwire"]


def array_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`np.exp(x)` and `array + x` run on the server. Any other use of a ufunc gets the tensors downloaded."""
    if method == "__call__" and not options and ufunc in _OP_OF_UFUNC:
        return apply(_OP_OF_UFUNC[ufunc], *inputs)
    written = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(target, Tensor) for target in written):
        return NotImplemented  # it would write to the download

    def on_host(x: Any) -> Any:
        return x.numpy() if isinstance(x, Tensor) else x

    return getattr(ufunc, method)(*map(on_host, inputs), **{key: on_host(value) for key, value in options.items()})


def to_dlpack(x: Tensor, *, copy: bool | None, **options: Any) -> Any:
    if copy is False:
        raise BufferError("a tensor is on the server, so exporting it is always a copy")
    return x.numpy().__dlpack__(copy=copy, **options)


def unpickle(array: Any, place: str, layout: str, stop_gradient: bool) -> Tensor:
    """Upload to the current session: on the same place if it has one, or else on its default."""
    x = asarray(array, device=place if place in current_session().places else None, layout=layout)
    x.stop_gradient = stop_gradient
    return x
