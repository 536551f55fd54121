"""Functions that are known by samples: their differences, slopes, integrals, interpolation and convolution."""

from typing import Any

from tensorwire.functions import arithmetic, creation, linear_algebra, logic, manipulation, searching, statistical
from tensorwire.numpy.conventions import (
    ArrayLike,
    Axes,
    as_array,
    as_arrays,
    axes_of,
    axis_of,
    inexact,
    kind,
    lined_up,
    part,
    public,
)
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import is_weak
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief


@public
def diff(a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None) -> Tensor:
    """The differences between neighbours, taken `n` times."""
    x = as_array(a)
    if n == 0:
        return x
    if not x.ndim:
        raise InvalidArgumentError("diff requires input that is at least one dimensional")
    return statistical.diff(x, n, axis, prepend=prepend, append=append)


def _slopes(f: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the first axis, by the parabola through each three neighbours."""
    if len(f) <= edge_order:
        raise InvalidArgumentError(f"an axis of size {len(f)} is too small for a gradient of edge_order {edge_order}")
    if is_weak(spacing) or not spacing.ndim:
        first, last, inner = (f[1:2] - f[:1]) / spacing, (f[-1:] - f[-2:-1]) / spacing, (f[2:] - f[:-2]) / (2 * spacing)
        if edge_order == 2:
            first, last = 2 * first - inner[:1], 2 * last - inner[-1:]
        return manipulation.concat([first, inner, last])
    if spacing.shape != f.shape[:1]:
        raise InvalidArgumentError("distances must be scalars, or 1d and as long as the corresponding axis")
    gaps = lined_up(statistical.diff(inexact(spacing)), 0, f.ndim)
    secants = (f[1:] - f[:-1]) / gaps
    inner = (secants[:-1] * gaps[1:] + secants[1:] * gaps[:-1]) / (gaps[:-1] + gaps[1:])
    inner = logic.where((gaps == gaps[0]).all(), (f[2:] - f[:-2]) / (2 * gaps[0]), inner)  # which skips a NaN between
    first, last = secants[:1], secants[-1:]
    return manipulation.concat(
        [first, inner, last] if edge_order == 1 else [2 * first - inner[:1], inner, 2 * last - inner[-1:]]
    )


@public
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axes = None, edge_order: int = 1) -> Any:
    """The slope along each axis. The spacing is one number, or for each axis a number or the coordinates."""
    x = inexact(as_array(f))
    axes = axes_of(x, axis)
    spacings = [each if is_weak(each) else as_array(each, near=x) for each in varargs or (1.0,)]
    if len(spacings) == 1 and not getattr(spacings[0], "ndim", 0):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise InvalidTypeError(f"gradient takes one spacing, or one for each of the {len(axes)} axes")
    if edge_order not in (1, 2):
        raise InvalidArgumentError(f"edge_order is 1 or 2, not {brief(edge_order)}")
    found = [_slopes(manipulation.moveaxis(x, n, 0), spacing, edge_order) for n, spacing in zip(axes, spacings)]
    results = tuple(manipulation.moveaxis(each, 0, n).astype(x.dtype) for n, each in zip(axes, found))
    return results[0] if len(results) == 1 else results


@public
def trapezoid(y: ArrayLike, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Tensor:
    """The integral by the trapezoidal rule."""
    heights = as_array(y)
    n = axis_of(heights, axis)
    if x is not None:
        points = as_array(x, near=heights)
        dx = lined_up(diff(points), n, heights.ndim) if points.ndim == 1 else diff(points, axis=axis)
    return (dx * (part(heights, n, slice(1, None)) + part(heights, n, slice(-1))) / 2.0).sum(axis)  # type: ignore[no-any-return]


trapz = trapezoid


@public
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike = None,
    right: ArrayLike = None,
    period: float | None = None,
) -> Tensor:
    """The values at `x` of the broken line through the points, whose `xp` ascend."""
    x, xp, fp = as_arrays(x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise InvalidArgumentError(f"xp and fp must be vectors of one length, and not empty: {xp.shape} and {fp.shape}")
    if kind(fp) == "c":
        ends = [None if end is None else as_array(end, near=fp) for end in (left, right)]
        result = creation.zeros_like(x, dtypes.complex128)
        for name in "real", "imag":
            setattr(result, name, interp(x, xp, getattr(fp, name), *(getattr(end, name, None) for end in ends), period))  # type: ignore[call-arg]
        return result
    x, xp, fp = (each.astype(dtypes.float64, copy=False) for each in (x, xp, fp))
    if period is not None:
        if period == 0:
            raise InvalidArgumentError("period must be a non-zero value")
        x, xp, left, right = x % abs(period), xp % abs(period), None, None
        order = searching.argsort(xp)
        xp = manipulation.concat([xp[order[-1:]] - abs(period), xp[order], xp[order[:1]] + abs(period)])
        fp = manipulation.pad(fp[order], 1, "wrap")
    low = arithmetic.maximum(searching.searchsorted(xp, x, "right") - 1, 0)
    high = arithmetic.minimum(low + 1, len(xp) - 1)
    x0, x1, y0, y1 = (each.take(at) for each in (xp, fp) for at in (low, high))
    slope = (y1 - y0) / logic.where(low == high, 1, x1 - x0)
    found = slope * (x - x0) + y0
    other = slope * (x - x1) + y1  # beside an infinity, that end may do
    found = logic.where(logic.isnan(found), logic.where((y0 == y1) | (x == x0), y0, other), found)
    found = logic.where(x > xp[-1], fp[-1] if right is None else right, found)
    found = logic.where(x < xp[0], fp[0] if left is None else left, found)
    return logic.where(logic.isnan(x), x, found) if len(xp) > 1 else found


def _overlaps(x: Tensor, y: Tensor, mode: str, shift: int) -> Tensor:
    if mode not in ("full", "same", "valid"):
        raise InvalidArgumentError(f"mode must be 'full', 'same' or 'valid', not {brief(mode)}")
    if mode != "same":
        return linear_algebra.convolve(x, y, mode)
    start = (min(len(x), len(y)) - 1 + shift) // 2
    return linear_algebra.convolve(x, y, "full")[start : start + max(len(x), len(y))]


@public
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Tensor:
    """The convolution of two vectors."""
    x, y = (each if each.ndim else each[None] for each in as_arrays(a, v))
    return _overlaps(x, y, mode, 0)


@public
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Tensor:
    """The cross-correlation of two vectors."""
    x, y = as_arrays(a, v)
    return _overlaps(x, manipulation.flip(y).conj(), mode, int(x.size < y.size))
