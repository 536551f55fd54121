"""Discrete Fourier transforms, as the array API's `fft` extension.

`norm` says which direction is divided by the number of points: "backward", "forward", or "ortho" for both by its root.
"""

from typing import Any

from tensorwire.autograd.shaping import conjugate
from tensorwire.functions.arguments import Integers, Operand, optional_integers, optional_sizes, size, tensor
from tensorwire.functions.arithmetic import conj
from tensorwire.functions.creation import arange
from tensorwire.functions.logic import where
from tensorwire.functions.manipulation import pad, roll, sliced
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient
from tensorwire.tensor.tape import Like
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError
from tensorwire_shared.formulas import larger
from tensorwire_shared.ops.fft import Sizes, transform_sizes
from tensorwire_shared.ops.shapes import normal_axes

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft", "irfftn", "rfft",
    "rfftfreq", "rfftn",
]  # fmt: skip


def _opposite(norm: str | None) -> str:
    return {"backward": "forward", "forward": "backward", None: "forward"}.get(norm, str(norm))


def fftn(x: Operand, /, s: Integers | None = None, axes: Integers | None = None, norm: str = "backward") -> Tensor:
    """The transform over `axes`, after cropping or padding them to the sizes `s`."""
    return apply("fftn", x, s=optional_sizes(s), axes=optional_integers(axes), norm=norm)


def ifftn(x: Operand, /, s: Integers | None = None, axes: Integers | None = None, norm: str = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return apply("ifftn", x, s=optional_sizes(s), axes=optional_integers(axes), norm=norm)


def rfftn(x: Operand, /, s: Integers | None = None, axes: Integers | None = None, norm: str = "backward") -> Tensor:
    """The transform of real input, without the negative frequencies of the last axis."""
    return apply("rfftn", x, s=optional_sizes(s), axes=optional_integers(axes), norm=norm)


def irfftn(x: Operand, /, s: Integers | None = None, axes: Integers | None = None, norm: str = "backward") -> Tensor:
    """The inverse of `rfftn`. Give `s` if the last size was odd."""
    return apply("irfftn", x, s=optional_sizes(s), axes=optional_integers(axes), norm=norm)


def fft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The transform along one axis, after cropping or padding it to `n` points."""
    return fftn(x, n, axis, norm)


def ifft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `fft`."""
    return ifftn(x, n, axis, norm)


def rfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The transform of real input, without its negative frequencies."""
    return rfftn(x, n, axis, norm)


def irfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `rfft`. Give `n` if it was odd."""
    return irfftn(x, n, axis, norm)


def hfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The real transform of the first half of a Hermitian signal."""
    return irfftn(conjugate(tensor(x)), n, axis, _opposite(norm))


def ihfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return conj(rfftn(x, n, axis, _opposite(norm)))


def _resized(g: Tensor, axis: int, length: int) -> Tensor:
    missing = larger(length - g.shape[axis], 0)
    g = g if missing == 0 else pad(g, [(0, missing if n == axis else 0) for n in range(g.ndim)])
    return g if g.shape[axis] == length else sliced(g, axis, None, length)


def _register_gradient(name: str, adjoint: str) -> None:
    def rule(g: Tensor, x_like: Like, s: Sizes, axes: Sizes, norm: str) -> Tensor:
        s, axes = transform_sizes(name, x_like.shape, s, axes)
        g = apply(adjoint, g, s=s, axes=axes, norm=_opposite(norm))
        if name == "irfftn":  # every frequency but 0 and the Nyquist one also stands for its negative
            bins = arange(g.shape[axes[-1]], device=g.place)[(...,) + (None,) * (g.ndim - 1 - axes[-1])]
            g = where((bins == 0) | (2 * bins == s[-1]), g, 2 * g)
        for axis in axes:
            g = _resized(g, axis, x_like.shape[axis])
        return g

    gradient(name, rule)


for _pair in ("fftn", "ifftn"), ("ifftn", "fftn"), ("rfftn", "ifftn"), ("irfftn", "rfftn"):
    _register_gradient(*_pair)


def _frequencies(counts: Tensor, n: int, d: float, dtype: Any) -> Tensor:
    if size(n) < 1 or d == 0:
        raise InvalidArgumentError(f"frequencies need a positive n and a spacing that is not 0, not {n} and {d}")
    dtype = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if dtypes.KIND[dtype] not in "fc":
        raise InvalidTypeError(f"frequencies need a floating dtype, not {dtype}")
    return (counts * (1 / (n * d))).astype(dtype, copy=False)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: object = None) -> Tensor:
    """The frequencies of `fft` for `n` samples that are `d` apart."""
    return _frequencies(ifftshift(arange(-(n // 2), (n + 1) // 2, device=device)), n, d, dtype)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: object = None) -> Tensor:
    """The frequencies of `rfft` for `n` samples that are `d` apart."""
    return _frequencies(arange(n // 2 + 1, device=device), n, d, dtype)


def _shifted(x: Tensor, axes: Integers | None, direction: int) -> Tensor:
    chosen = normal_axes(optional_integers(axes), x.ndim)
    return roll(x, [direction * (size(x.shape[axis]) // 2) for axis in chosen], chosen)


def fftshift(x: Operand, /, axes: Integers | None = None) -> Tensor:
    """Move the zero frequency to the middle."""
    return _shifted(tensor(x), axes, 1)


def ifftshift(x: Operand, /, axes: Integers | None = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(tensor(x), axes, -1)
