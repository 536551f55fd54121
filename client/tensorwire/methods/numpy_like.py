"""The methods that NumPy users type by habit. Each is the function of the same name."""

import math
from typing import Any

from tensorwire.functions import arithmetic, indexing, linear_algebra, manipulation, searching, statistical
from tensorwire.functions.arguments import sizes
from tensorwire.linalg import products
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.reshapes import reshapes_as_view
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief


def _sizes(given: tuple[Any, ...]) -> Any:
    """Both f(2, 3) and f((2, 3))."""
    return given[0] if len(given) == 1 else given


def _source(x: Any, out: Any, dtype: Any = None) -> Tensor:
    """`np.sum(x)` and its kin call these methods with `out=None`."""
    if out is not None:
        raise InvalidTypeError("out= is not supported; assign the result instead")
    return x if dtype is None else x.astype(dtype, copy=False)  # type: ignore[no-any-return]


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
        return manipulation.permute_dims(self, range(self.ndim)[::-1] if axes in ((), (None,)) else _sizes(axes))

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

    def take(self: Tensor, indices: Any, axis: int | None = None, out: None = None, mode: str = "raise") -> Tensor:
        if mode != "raise":  # np.take answers a TypeError by working on a download
            raise InvalidTypeError(f"take: mode={brief(mode)} is not supported; clip or wrap the indices first")
        return indexing.take(_source(self.ravel() if axis is None else self, out), indices, axis=axis)

    def fill(self: Tensor, value: Any) -> None:
        self[...] = value

    def conj(self: Tensor) -> Tensor:
        return arithmetic.conj(self)

    conjugate = conj

    def dot(self: Tensor, other: Any) -> Tensor:
        return linear_algebra.dot(self, other)

    def round(self: Tensor, decimals: int = 0, out: None = None) -> Tensor:
        return arithmetic.round(_source(self, out), decimals)

    def __round__(self: Tensor, ndigits: int | None = None) -> Any:
        return round(self._number()) if ndigits is None else arithmetic.round(self, ndigits)

    def __trunc__(self: Tensor) -> int:
        return int(self._number())

    # Without these, math.floor and math.ceil would go through a float, which cannot hold every int64.
    def __floor__(self: Tensor) -> int:
        return math.floor(self._number())  # type: ignore[no-any-return]

    def __ceil__(self: Tensor) -> int:
        return math.ceil(self._number())  # type: ignore[no-any-return]

    def clip(self: Tensor, min: Any = None, max: Any = None, out: None = None) -> Tensor:
        return arithmetic.clip(_source(self, out), min, max)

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

    def searchsorted(self: Tensor, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
        return searching.searchsorted(self, v, side, sorter)

    def sum(self: Tensor, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Tensor:
        return statistical.sum(_source(self, out), axis, dtype=dtype, keepdims=keepdims)

    def prod(self: Tensor, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Tensor:
        return statistical.prod(_source(self, out), axis, dtype=dtype, keepdims=keepdims)

    def mean(self: Tensor, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Tensor:
        mean = statistical.mean(_source(self, out, dtype), axis, keepdims=keepdims)
        return _source(mean, None, dtype)

    def var(
        self: Tensor, axis: Any = None, dtype: Any = None, out: None = None, ddof: float = 0, keepdims: bool = False
    ) -> Tensor:
        return statistical.var(_source(self, out, dtype), axis, correction=ddof, keepdims=keepdims)

    def std(
        self: Tensor, axis: Any = None, dtype: Any = None, out: None = None, ddof: float = 0, keepdims: bool = False
    ) -> Tensor:
        return statistical.std(_source(self, out, dtype), axis, correction=ddof, keepdims=keepdims)

    def max(self: Tensor, axis: Any = None, out: None = None, keepdims: bool = False) -> Tensor:
        return statistical.max(_source(self, out), axis, keepdims=keepdims)

    def min(self: Tensor, axis: Any = None, out: None = None, keepdims: bool = False) -> Tensor:
        return statistical.min(_source(self, out), axis, keepdims=keepdims)

    def argmax(self: Tensor, axis: int | None = None, out: None = None, keepdims: bool = False) -> Tensor:
        return searching.argmax(_source(self, out), axis, keepdims=keepdims)

    def argmin(self: Tensor, axis: int | None = None, out: None = None, keepdims: bool = False) -> Tensor:
        return searching.argmin(_source(self, out), axis, keepdims=keepdims)

    def all(self: Tensor, axis: Any = None, out: None = None, keepdims: bool = False) -> Tensor:
        return statistical.all(_source(self, out), axis, keepdims=keepdims)

    def any(self: Tensor, axis: Any = None, out: None = None, keepdims: bool = False) -> Tensor:
        return statistical.any(_source(self, out), axis, keepdims=keepdims)

    def cumsum(self: Tensor, axis: int | None = None, dtype: Any = None, out: None = None) -> Tensor:
        return statistical.cumulative_sum(_source(self.ravel() if axis is None else self, out), axis=axis, dtype=dtype)

    def cumprod(self: Tensor, axis: int | None = None, dtype: Any = None, out: None = None) -> Tensor:
        return statistical.cumulative_prod(_source(self.ravel() if axis is None else self, out), axis=axis, dtype=dtype)
