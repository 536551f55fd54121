"""Reading, copying and indexing a tensor, and the protocols of Python and of other libraries."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tensorwire import interop
from tensorwire.core.session import Remote
from tensorwire.functions import creation, data_types, indexing, placement
from tensorwire.methods import printing
from tensorwire.methods.numpy_like import functions
from tensorwire.tensor import views
from tensorwire.tensor.base import Tensor, in_manner_of
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.ops import read
from tensorwire_shared.dtypes import as_dtype
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError
from tensorwire_shared.ops.shapes import known
from tensorwire_shared.places import Layout


class Basics:
    @property
    def initialized(self: Tensor) -> bool:
        """Whether it has a value, now or queued: false in a program, and once its session has ended."""
        value = views.root_of(self)._value
        return isinstance(value, Remote) and not value.owner.closed

    def numpy(self: Tensor) -> Any:
        """Wait for the value, and download it into a new array."""
        return read((self._value,))[0]

    def item(self: Tensor, *index: int) -> Any:
        if index:
            return (self.reshape(-1) if len(index) == 1 else self)[index].item()
        if self.size not in (1, None):
            raise InvalidArgumentError(f"only a tensor of one element is a number, and the shape is {self.shape}")
        return self.numpy().item()

    def tolist(self: Tensor) -> Any:
        return self.numpy().tolist()

    def copy(self: Tensor, order: str = "C") -> Tensor:
        return in_manner_of(self, apply("assign", self) if order == "C" else functions().copy(self, order))

    def copy_to(self: Tensor, place: object, blocking: bool = True) -> Tensor:
        return placement.copy_to(self, place, blocking)

    def to_device(self: Tensor, device: object, /, *, stream: None = None) -> Tensor:
        """This tensor if it is on `device` already, or else a copy there, without waiting."""
        if stream is not None:
            raise InvalidArgumentError("to_device: the server chooses the stream")
        return creation.asarray(self, device=device)

    def to_layout(self: Tensor, layout: Layout | str) -> Tensor:
        return placement.to_layout(self, layout)

    def astype(self: Tensor, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True) -> Tensor:
        if casting != "unsafe":
            functions().conventions.check_cast(self.dtype, as_dtype(dtype), casting)
        result = data_types.astype(self, dtype, copy=copy)
        return result if order == "K" else in_manner_of(self, functions().asarray(result, order=order))

    def __getitem__(self: Tensor, key: Any, /) -> Tensor:
        return indexing.getitem(self, key)

    def __setitem__(self: Tensor, key: Any, value: Any, /) -> None:
        indexing.setitem(self, key, value)

    def __len__(self: Tensor) -> int:
        if not self.ndim:
            raise InvalidTypeError("a 0-d tensor has no length, and cannot be iterated over")
        return known(self.shape[:1], "len, unlike .shape[0],")[0]

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self: Tensor, value: Any) -> bool:
        return bool(apply("any", apply("equal", self, value)))

    def __bool__(self: Tensor) -> bool:
        if self.size not in (1, None):
            raise InvalidArgumentError(f"the truth of a tensor of shape {self.shape} is ambiguous; use any() or all()")
        return bool(self.item())

    def _number(self: Tensor) -> Any:
        if self.size not in (1, None):
            raise InvalidTypeError(f"only a tensor of one element is a number, and the shape is {self.shape}")
        return self.item()

    def __int__(self: Tensor) -> int:
        return int(self._number())

    def __float__(self: Tensor) -> float:
        number = float(self._number())
        interop.note_number_read(self, sys._getframe().f_back)
        return number

    def __complex__(self: Tensor) -> complex:
        number = complex(self._number())
        interop.note_number_read(self, sys._getframe().f_back)
        return number

    def __index__(self: Tensor) -> int:
        if self.ndim or self._value.spec.kind not in "iu":
            raise InvalidTypeError(f"only a 0-d integer tensor is an index, not {self._value.spec}")
        return int(self.item())

    def __format__(self: Tensor, format_spec: str) -> str:
        if not format_spec and (self.ndim or not self.initialized):
            return str(self)
        return format(self._number(), format_spec)

    def __repr__(self: Tensor) -> str:
        return printing.describe(self)

    def __str__(self: Tensor) -> str:
        return printing.as_numpy_prints(self) if self._manner and self.initialized else repr(self)

    def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise InvalidArgumentError("a tensor is on the server, so an array of it is always a copy")
        return np.asarray(interop.implicit_download(self), dtype)

    def __array_ufunc__(self: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return interop.array_ufunc(ufunc, method, inputs, options)

    def __array_namespace__(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
        return interop.namespace(api_version)

    def __dlpack__(
        self: Tensor, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return interop.to_dlpack(self, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self: Tensor, /) -> tuple[Any, int]:
        return interop.HOST_DEVICE

    def __copy__(self: Tensor) -> Tensor:
        return self.copy()

    def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().copy()
        copy.stop_gradient = self.stop_gradient
        return copy

    def __reduce__(self: Tensor) -> Any:
        fields = self.numpy(), str(self.place), self.layout.value, self.stop_gradient
        return interop.unpickle, (*fields, self._manner) if self._manner else fields
