"""The methods that NumPy users type by habit. Each is the function of the same name."""

import math
from typing import TYPE_CHECKING, Any

import tensorwire as tw
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief

if TYPE_CHECKING:
    from tensorwire.tensor.base import Tensor


def _sizes(given: tuple[Any, ...]) -> Any:
    """Both f(2, 3) and f((2, 3))."""
    return given[0] if len(given) == 1 else given


def _source(x: Any, out: Any, dtype: Any = None) -> "Tensor":
    """`np.sum(x)` and its kin call these methods with `out=None`."""
    if out is not None:
        raise InvalidTypeError("out= is not supported; assign the result instead")
    return x if dtype is None else x.astype(dtype, copy=False)  # type: ignore[no-any-return]


def _is_fortran(order: Any) -> bool:
    if order not in ("C", "F", None):
        raise InvalidArgumentError(f'a tensor has no memory order, so order must be "C" or "F", not {brief(order)}')
    return bool(order == "F")


class NumpyMethods:
    __slots__ = ()

    @property
    def T(self: Any) -> "Tensor":
        """The axes reversed."""
        return tw.permute_dims(self, range(self.ndim)[::-1])

    @property
    def mT(self: Any) -> "Tensor":
        """Each matrix transposed."""
        return tw.matrix_transpose(self)

    @property
    def real(self: Any) -> "Tensor":
        return tw.real(self)

    @real.setter
    def real(self: Any, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self: Any) -> "Tensor":
        return tw.imag(self)

    @imag.setter
    def imag(self: Any, value: Any) -> None:
        if self.dtype.kind != "c":
            raise InvalidTypeError(f"a {self.dtype} tensor has no imaginary part to set")
        self.imag[...] = value

    @property
    def itemsize(self: Any) -> int:
        return int(self.dtype.itemsize)

    def reshape(self: Any, *shape: Any, order: str = "C", copy: bool | None = None) -> "Tensor":
        if _is_fortran(order):
            from tensorwire.functions.arguments import integers

            return tw.reshape(self.T, integers(_sizes(shape))[::-1], copy=copy).T
        return tw.reshape(self, _sizes(shape), copy=copy)

    def transpose(self: Any, *axes: Any) -> "Tensor":
        return tw.permute_dims(self, range(self.ndim)[::-1] if axes in ((), (None,)) else _sizes(axes))

    def swapaxes(self: Any, axis1: int, axis2: int) -> "Tensor":
        return tw.swapaxes(self, axis1, axis2)

    def ravel(self: Any, order: str = "C") -> "Tensor":
        from tensorwire.tensor.views import reshapes_as_view

        x = self.T if _is_fortran(order) else self
        return tw.reshape(x, -1, copy=not reshapes_as_view(x, (-1,), contiguous=True) or None)

    def flatten(self: Any, order: str = "C") -> "Tensor":
        return tw.reshape(self.T if _is_fortran(order) else self, -1, copy=True)

    def tobytes(self: Any, order: str = "C") -> bytes:
        return bytes(self.numpy().tobytes(order))

    def diagonal(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> "Tensor":
        return tw.linalg.diagonal(tw.moveaxis(self, (axis1, axis2), (-2, -1)), offset=offset)

    def trace(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> "Tensor":
        return tw.sum(self.diagonal(offset, axis1, axis2), -1, dtype=dtype)

    def squeeze(self: Any, axis: Any = None) -> "Tensor":
        return tw.squeeze(self, axis)

    def repeat(self: Any, repeats: Any, axis: int | None = None) -> "Tensor":
        return tw.repeat(self, repeats, axis=axis)

    def take(self: Any, indices: Any, axis: int | None = None, out: None = None, mode: str = "raise") -> "Tensor":
        if mode != "raise":  # np.take answers a TypeError by working on a download
            raise InvalidTypeError(f"take: mode={brief(mode)} is not supported; clip or wrap the indices first")
        return tw.take(_source(self.ravel() if axis is None else self, out), indices, axis=axis)

    def fill(self: Any, value: Any) -> None:
        self[...] = value

    def conj(self: Any) -> "Tensor":
        return tw.conj(self)

    conjugate = conj

    def dot(self: Any, other: Any) -> "Tensor":
        return tw.dot(self, other)

    def round(self: Any, decimals: int = 0, out: None = None) -> "Tensor":
        return tw.round(_source(self, out), decimals)

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        return round(self._number()) if ndigits is None else tw.round(self, ndigits)

    def __trunc__(self: Any) -> int:
        return int(self._number())

    # Without these, math.floor and math.ceil would go through a float, which cannot hold every int64.
    def __floor__(self: Any) -> int:
        return math.floor(self._number())  # type: ignore[no-any-return]

    def __ceil__(self: Any) -> int:
        return math.ceil(self._number())  # type: ignore[no-any-return]

    def clip(self: Any, min: Any = None, max: Any = None, out: None = None) -> "Tensor":
        return tw.clip(_source(self, out), min, max)

    def nonzero(self: Any) -> tuple["Tensor", ...]:
        return tw.nonzero(self)

    def argsort(self: Any, axis: int | None = -1, kind: Any = None, order: None = None, stable: Any = None) -> "Tensor":
        """Every kind of sort is the stable one."""
        return tw.argsort(self, axis=axis)

    def sort(self: Any, axis: int = -1, kind: Any = None, order: None = None, stable: Any = None) -> None:
        """Sort in place."""
        self[...] = tw.sort(self, axis=axis)

    def searchsorted(self: Any, v: Any, side: str = "left", sorter: Any = None) -> "Tensor":
        return tw.searchsorted(self, v, side, sorter)

    def sum(self: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return tw.sum(_source(self, out), axis, dtype=dtype, keepdims=keepdims)

    def prod(self: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return tw.prod(_source(self, out), axis, dtype=dtype, keepdims=keepdims)

    def mean(self: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> "Tensor":
        mean = tw.mean(_source(self, out, dtype), axis, keepdims=keepdims)
        return _source(mean, None, dtype)

    def var(
        self: Any, axis: Any = None, dtype: Any = None, out: None = None, ddof: float = 0, keepdims: bool = False
    ) -> "Tensor":
        return tw.var(_source(self, out, dtype), axis, correction=ddof, keepdims=keepdims)

    def std(
        self: Any, axis: Any = None, dtype: Any = None, out: None = None, ddof: float = 0, keepdims: bool = False
    ) -> "Tensor":
        return tw.std(_source(self, out, dtype), axis, correction=ddof, keepdims=keepdims)

    def max(self: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return tw.max(_source(self, out), axis, keepdims=keepdims)

    def min(self: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return tw.min(_source(self, out), axis, keepdims=keepdims)

    def argmax(self: Any, axis: int | None = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return tw.argmax(_source(self, out), axis, keepdims=keepdims)

    def argmin(self: Any, axis: int | None = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return tw.argmin(_source(self, out), axis, keepdims=keepdims)

    def all(self: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return tw.all(_source(self, out), axis, keepdims=keepdims)

    def any(self: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return tw.any(_source(self, out), axis, keepdims=keepdims)

    def cumsum(self: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> "Tensor":
        return tw.cumulative_sum(_source(self.ravel() if axis is None else self, out), axis=axis, dtype=dtype)

    def cumprod(self: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> "Tensor":
        return tw.cumulative_prod(_source(self.ravel() if axis is None else self, out), axis=axis, dtype=dtype)
