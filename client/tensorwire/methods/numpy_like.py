"""The methods that NumPy users type by habit. Each is the function of the same name."""

import functools
import importlib
import math
import sys
from collections.abc import Callable
from typing import Any

from tensorwire.functions import arithmetic, indexing, linear_algebra, manipulation, searching, statistical
from tensorwire.functions.arguments import sizes
from tensorwire.linalg import products
from tensorwire.tensor.base import STANDARD, Tensor
from tensorwire.tensor.reshapes import reshapes_as_view
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief


def _sizes(given: tuple[Any, ...]) -> Any:
    """Both f(2, 3) and f((2, 3))."""
    return given[0] if len(given) == 1 else given


def _source(x: Any, dtype: Any) -> Tensor:
    return x if dtype is None else x.astype(dtype, copy=False)  # type: ignore[no-any-return]


def functions() -> Any:
    """tensorwire.numpy. A program that does not use it should not wait for its import."""
    return importlib.import_module("tensorwire.numpy")


def _into(out: Any, result: Tensor, casting: str = "same_kind") -> Tensor:
    return result if out is None else functions().conventions.into(out, result, casting)


def _as(x: Tensor, function: Callable[..., Any], *args: Any, **options: Any) -> Tensor:
    """A function of tensorwire.numpy as a method, whose result keeps the manner of `x`."""
    result = function(x, *args, **options)
    if isinstance(result, Tensor) and not x._manner and not any(result is given for given in (x, *args)):
        result._manner = STANDARD
    return result  # type: ignore[no-any-return]


def _leave_to_numpy() -> None:
    """Called from `numpy.take(x)` and the like, this makes them download `x`, as they do unless dispatching."""
    if sys._getframe(2).f_globals.get("__name__", "").startswith("numpy."):
        raise InvalidTypeError("NumPy's function does not write to a tensor; call tensorwire.numpy's")


def _is_fortran(order: Any) -> bool:
    if order not in ("C", "F", None):
        raise InvalidArgumentError(f'a tensor has no memory order, so order must be "C" or "F", not {brief(order)}')
    return bool(order == "F")


class NumpyMethods:
    @property
    def T(self: Tensor) -> Tensor:
        """The axes reversed."""
        return manipulation.permute_dims(self, range(self.ndim)[::-1])

    @property
    def mT(self: Tensor) -> Tensor:
        """Each matrix transposed."""
        return linear_algebra.matrix_transpose(self)

    @property
    def real(self: Tensor) -> Tensor:
        return arithmetic.real(self)

    @real.setter
    def real(self: Tensor, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self: Tensor) -> Tensor:
        return arithmetic.imag(self)

    @imag.setter
    def imag(self: Tensor, value: Any) -> None:
        if self.dtype.kind != "c":
            raise InvalidTypeError(f"a {self.dtype} tensor has no imaginary part to set")
        self.imag[...] = value

    @property
    def itemsize(self: Tensor) -> int:
        return int(self.dtype.itemsize)

    def reshape(self: Tensor, *shape: Any, order: str = "C", copy: bool | None = None) -> Tensor:
        if _is_fortran(order):
            return manipulation.reshape(self.T, sizes(_sizes(shape))[::-1], copy=copy).T
        return manipulation.reshape(self, _sizes(shape), copy=copy)

    def transpose(self: Tensor, *axes: Any) -> Tensor:
        return self.T if not axes or axes[0] is None else manipulation.permute_dims(self, _sizes(axes))

    def swapaxes(self: Tensor, axis1: int, axis2: int) -> Tensor:
        return manipulation.swapaxes(self, axis1, axis2)

    def ravel(self: Tensor, order: str = "C") -> Tensor:
        x = self.T if _is_fortran(order) else self
        return manipulation.reshape(x, -1, copy=not reshapes_as_view(x, (-1,), contiguous=True) or None)

    def flatten(self: Tensor, order: str = "C") -> Tensor:
        return manipulation.reshape(self.T if _is_fortran(order) else self, -1, copy=True)

    def tobytes(self: Tensor, order: str = "C") -> bytes:
        return bytes(self.numpy().tobytes(order))

    def diagonal(self: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        return products.diagonal(manipulation.moveaxis(self, (axis1, axis2), (-2, -1)), offset=offset)

    def trace(self: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
        return statistical.sum(self.diagonal(offset, axis1, axis2), -1, dtype=dtype)

    def squeeze(self: Tensor, axis: Any = None) -> Tensor:
        return manipulation.squeeze(self, axis)

    def repeat(self: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
        return manipulation.repeat(self, repeats, axis=axis)

    def take(self: Tensor, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Tensor:
        if mode != "raise" or out is not None:
            _leave_to_numpy()
        elif not self._manner:
            return indexing.take(self.ravel() if axis is None else self, indices, axis=axis)
        return _as(self, functions().take, indices, axis, out, mode)

    def put(self: Tensor, indices: Any, values: Any, mode: str = "raise") -> None:
        _leave_to_numpy()
        functions().put(self, indices, values, mode)

    def choose(self: Tensor, choices: Any, out: Any = None, mode: str = "raise") -> Tensor:
        _leave_to_numpy()
        return _as(self, functions().choose, choices, out, mode)

    def compress(self: Tensor, condition: Any, axis: int | None = None, out: Any = None) -> Tensor:
        _leave_to_numpy()
        return _as(self, functools.partial(functions().compress, condition), axis, out)

    @property
    def flat(self: Tensor) -> Any:
        return functions().flatiter(self)

    @flat.setter
    def flat(self: Tensor, values: Any) -> None:
        self.flat[:] = values

    def get(self: Tensor) -> Any:
        """`numpy()`, by CuPy's name."""
        return self.numpy()

    def fill(self: Tensor, value: Any) -> None:
        self[...] = value

    def conj(self: Tensor) -> Tensor:
        return arithmetic.conj(self)

    conjugate = conj

    def dot(self: Tensor, other: Any, out: Any = None) -> Tensor:
        return _into(out, linear_algebra.dot(self, other), "no")

    def round(self: Tensor, decimals: int = 0, out: Any = None) -> Tensor:
        return _into(out, arithmetic.round(self, decimals))

    def __round__(self: Tensor, ndigits: int | None = None) -> Any:
        return round(self._number()) if ndigits is None else arithmetic.round(self, ndigits)

    def __trunc__(self: Tensor) -> int:
        return int(self._number())

    # Without these, math.floor and math.ceil would go through a float, which cannot hold every int64.
    def __floor__(self: Tensor) -> int:
        return math.floor(self._number())  # type: ignore[no-any-return]

    def __ceil__(self: Tensor) -> int:
        return math.ceil(self._number())  # type: ignore[no-any-return]

    def clip(self: Tensor, min: Any = None, max: Any = None, out: Any = None) -> Tensor:
        if self._manner:
            return _as(self, functions().clip, min, max, out)
        return _into(out, arithmetic.clip(self, min, max))

    def nonzero(self: Tensor) -> tuple[Tensor, ...]:
        return searching.nonzero(self)

    def argsort(
        self: Tensor, axis: int | None = -1, kind: Any = None, order: None = None, stable: Any = None
    ) -> Tensor:
        """Every kind of sort is the stable one."""
        return searching.argsort(self, axis=axis)

    def sort(self: Tensor, axis: int = -1, kind: Any = None, order: None = None, stable: Any = None) -> None:
        """Sort in place."""
        self[...] = searching.sort(self, axis=axis)

    def argpartition(
        self: Tensor, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None
    ) -> Tensor:
        _leave_to_numpy()
        return _as(self, functions().argpartition, kth, axis, kind, order)

    def partition(self: Tensor, kth: Any, axis: int = -1, kind: str = "introselect", order: None = None) -> None:
        """Partition in place."""
        self[...] = functions().partition(self, kth, axis, kind, order)

    def searchsorted(self: Tensor, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
        return searching.searchsorted(self, v, side, sorter)

    def sum(
        self: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Tensor:
        """`more` may be `initial` and `where`, here and in the other reductions."""
        if more or out is not None:
            return _as(self, functions().sum, axis, dtype, out, keepdims, **more)
        return statistical.sum(self, axis, dtype=dtype, keepdims=keepdims)

    def prod(
        self: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Tensor:
        return _as(self, functions().prod, axis, dtype, out, keepdims, **more)

    def mean(
        self: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Tensor:
        if more or out is not None:
            return _as(self, functions().mean, axis, dtype, out, keepdims, **more)
        return _source(statistical.mean(_source(self, dtype), axis, keepdims=keepdims), dtype)

    def var(
        self: Tensor,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        **more: Any,
    ) -> Tensor:
        if more or out is not None:
            return _as(self, functions().var, axis, dtype, out, ddof, keepdims, **more)
        return statistical.var(_source(self, dtype), axis, correction=ddof, keepdims=keepdims)

    def std(
        self: Tensor,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        **more: Any,
    ) -> Tensor:
        if more or out is not None:
            return _as(self, functions().std, axis, dtype, out, ddof, keepdims, **more)
        return statistical.std(_source(self, dtype), axis, correction=ddof, keepdims=keepdims)

    def max(self: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False, **more: Any) -> Tensor:
        if more or out is not None:
            return _as(self, functions().max, axis, out, keepdims, **more)
        return statistical.max(self, axis, keepdims=keepdims)

    def min(self: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False, **more: Any) -> Tensor:
        if more or out is not None:
            return _as(self, functions().min, axis, out, keepdims, **more)
        return statistical.min(self, axis, keepdims=keepdims)

    def argmax(self: Tensor, axis: int | None = None, out: Any = None, keepdims: bool = False) -> Tensor:
        return _into(out, searching.argmax(self, axis, keepdims=keepdims))

    def argmin(self: Tensor, axis: int | None = None, out: Any = None, keepdims: bool = False) -> Tensor:
        return _into(out, searching.argmin(self, axis, keepdims=keepdims))

    def all(self: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False, **more: Any) -> Tensor:
        if more or out is not None:
            return _as(self, functions().all, axis, out, keepdims, **more)
        return statistical.all(self, axis, keepdims=keepdims)

    def any(self: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False, **more: Any) -> Tensor:
        if more or out is not None:
            return _as(self, functions().any, axis, out, keepdims, **more)
        return statistical.any(self, axis, keepdims=keepdims)

    def cumsum(self: Tensor, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
        return _as(self, functions().cumsum, axis, dtype, out)

    def cumprod(self: Tensor, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
        return _as(self, functions().cumprod, axis, dtype, out)
