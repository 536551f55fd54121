"""numpy.fft."""

from typing import Any

from tensorwire import fft as transforms
from tensorwire.missing import missing_from
from tensorwire.numpy.conventions import ArrayLike, Axes, as_array, into, public
from tensorwire.tensor.base import Tensor

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip
__getattr__ = missing_from(__name__)


@public
def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    """The discrete Fourier transform."""
    return into(out, transforms.fft(as_array(a), n, axis, norm or "backward"))


@public
def fftn(a: ArrayLike, s: Any = None, axes: Axes = None, norm: str | None = None, out: Any = None) -> Tensor:
    """The discrete Fourier transform, over several axes."""
    return into(out, transforms.fftn(as_array(a), s, axes, norm or "backward"))


def fft2(a: ArrayLike, s: Any = None, axes: Axes = (-2, -1), norm: str | None = None, out: Any = None) -> Tensor:
    """The discrete Fourier transform, over the last two axes."""
    return fftn(a, s, axes, norm, out)


@public
def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    """The inverse of `fft`."""
    return into(out, transforms.ifft(as_array(a), n, axis, norm or "backward"))


@public
def ifftn(a: ArrayLike, s: Any = None, axes: Axes = None, norm: str | None = None, out: Any = None) -> Tensor:
    """The inverse of `fft`, over several axes."""
    return into(out, transforms.ifftn(as_array(a), s, axes, norm or "backward"))


def ifft2(a: ArrayLike, s: Any = None, axes: Axes = (-2, -1), norm: str | None = None, out: Any = None) -> Tensor:
    """The inverse of `fft`, over the last two axes."""
    return ifftn(a, s, axes, norm, out)


@public
def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    """The transform of real input."""
    return into(out, transforms.rfft(as_array(a), n, axis, norm or "backward"))


@public
def rfftn(a: ArrayLike, s: Any = None, axes: Axes = None, norm: str | None = None, out: Any = None) -> Tensor:
    """The transform of real input, over several axes."""
    return into(out, transforms.rfftn(as_array(a), s, axes, norm or "backward"))


def rfft2(a: ArrayLike, s: Any = None, axes: Axes = (-2, -1), norm: str | None = None, out: Any = None) -> Tensor:
    """The transform of real input, over the last two axes."""
    return rfftn(a, s, axes, norm, out)


@public
def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    """The inverse of `rfft`."""
    return into(out, transforms.irfft(as_array(a), n, axis, norm or "backward"))


@public
def irfftn(a: ArrayLike, s: Any = None, axes: Axes = None, norm: str | None = None, out: Any = None) -> Tensor:
    """The inverse of `rfft`, over several axes."""
    return into(out, transforms.irfftn(as_array(a), s, axes, norm or "backward"))


def irfft2(a: ArrayLike, s: Any = None, axes: Axes = (-2, -1), norm: str | None = None, out: Any = None) -> Tensor:
    """The inverse of `rfft`, over the last two axes."""
    return irfftn(a, s, axes, norm, out)


@public
def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    """The real transform of the first half of a Hermitian signal."""
    return into(out, transforms.hfft(as_array(a), n, axis, norm or "backward"))


@public
def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    """The inverse of `hfft`."""
    return into(out, transforms.ihfft(as_array(a), n, axis, norm or "backward"))


@public
def fftfreq(n: int, d: float = 1.0, device: Any = None) -> Tensor:
    """The frequencies of `fft` for `n` samples that are `d` apart."""
    return transforms.fftfreq(n, device=device) / d


@public
def rfftfreq(n: int, d: float = 1.0, device: Any = None) -> Tensor:
    """The frequencies of `rfft` for `n` samples that are `d` apart."""
    return transforms.rfftfreq(n, device=device) / d


@public
def fftshift(x: ArrayLike, axes: Axes = None) -> Tensor:
    """With the zero frequency in the middle."""
    return transforms.fftshift(as_array(x), axes)


@public
def ifftshift(x: ArrayLike, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return transforms.ifftshift(as_array(x), axes)
