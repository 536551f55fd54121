"""numpy.lib.stride_tricks. The server has no overlapping views, so windows are copies."""

from typing import Any

from tensorwire.functions import creation, manipulation
from tensorwire.functions.arguments import integers
from tensorwire.missing import missing_from
from tensorwire.numpy.conventions import ArrayLike, Axes, as_array, axis_of, public, refuse
from tensorwire.tensor.base import Tensor
from tensorwire_shared.errors import InvalidArgumentError

__all__ = ["sliding_window_view"]
__getattr__ = missing_from(__name__)


@public
def sliding_window_view(
    x: ArrayLike, window_shape: Any, axis: Axes = None, *, subok: bool = False, writeable: bool = False
) -> Tensor:
    """Every window of that shape, on new last axes. It is a read-only copy, which later writes to `x` do not reach."""
    refuse("sliding_window_view", writeable=writeable)
    array, widths = as_array(x), integers(window_shape)
    axes = range(array.ndim) if axis is None else [axis_of(array, n) for n in integers(axis)]
    if len(axes) != len(widths):
        raise InvalidArgumentError(f"the window {widths} must have one size for each of {len(axes)} axes")
    for n, width in zip(axes, widths):
        if not 0 <= width <= array.shape[n]:
            raise InvalidArgumentError(f"a window of {width} does not fit an axis of size {array.shape[n]}")
        starts, steps = (creation.arange(count, device=array.place) for count in (array.shape[n] - width + 1, width))
        array = manipulation.moveaxis(array.take(starts[:, None] + steps, n), n + 1, -1)
    return manipulation.broadcast_to(array, array.shape)
