"""The protocols by which other libraries meet a tensor."""

import dis
import enum
import sys
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from tensorwire.connection.sites import warn
from tensorwire.core.current import current_session
from tensorwire.core.session import session_of
from tensorwire.functions.creation import asarray
from tensorwire.tensor import dlpack
from tensorwire.tensor.base import STANDARD, Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.scope import grad_enabled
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


def implicit_download(x: Tensor) -> Any:
    """The value, for a library that asked for it without the user's saying so."""
    array = x.numpy()
    if profile := session_of(x._value).profile:
        profile.record_download(array.nbytes)
    _warn_of_cut(x)
    return array


def note_number_read(x: Tensor, caller: FrameType | None) -> None:
    """`float(x)` is a plain read if the user wrote it. It is implicit inside NumPy or SciPy, or in `array[i] = x`."""
    if caller is None or x._edge is None:
        return
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    if package in ("numpy", "scipy") or dis.opname[caller.f_code.co_code[caller.f_lasti]] == "STORE_SUBSCR":
        _warn_of_cut(x)


def _warn_of_cut(x: Tensor) -> None:
    if grad_enabled.get() and not x.stop_gradient:
        warn(
            "a tensor that needs a gradient was downloaded implicitly, so no gradient flows through what is computed "
            "from it here; use Tensorwire's functions, or pass x.detach() or x.numpy() if that is meant"
        )


def array_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`np.exp(x)` and `array + x` run on the server. Any other use of a ufunc gets the tensors downloaded."""
    if method == "__call__" and not options and ufunc in _OP_OF_UFUNC:
        return apply(_OP_OF_UFUNC[ufunc], *inputs)
    written = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(target, Tensor) for target in written):
        return NotImplemented  # it would write to the download

    def on_host(x: Any) -> Any:
        return implicit_download(x) if isinstance(x, Tensor) else x

    return getattr(ufunc, method)(*map(on_host, inputs), **{key: on_host(value) for key, value in options.items()})


def to_dlpack(x: Tensor, *, copy: bool | None, **options: Any) -> Any:
    if copy is False:
        raise BufferError("a tensor is on the server, so exporting it is always a copy")
    return dlpack.capsule_of(implicit_download(x), copy=copy, **options)


def unpickle(array: Any, place: str, layout: str, stop_gradient: bool, manner: int = STANDARD) -> Tensor:
    """Upload to the current session: on the same place if it has one, or else on its default."""
    x = asarray(array, device=place if place in current_session().places else None, layout=layout)
    x.stop_gradient, x._manner = stop_gradient, manner
    return x
