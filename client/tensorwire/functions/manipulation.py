"""Reshaping, joining and rearranging. What is a view in NumPy is a view here."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorwire.autograd.shaping import expand, reshape_as
from tensorwire.functions.arguments import (
    Integers,
    Operand,
    along,
    formula,
    integer,
    integers,
    optional_integers,
    scalar,
    size,
    sizes,
    tensor,
)
from tensorwire.functions.creation import arange, zeros_like
from tensorwire.functions.indexing import WHOLE, getitem, scatter_add
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.reshapes import reshapes_as_view
from tensorwire.tensor.rules import gradient, no_gradient
from tensorwire.tensor.scope import scope
from tensorwire.tensor.tape import Like
from tensorwire.tensor.views import take_view
from tensorwire_shared.errors import InvalidArgumentError, brief
from tensorwire_shared.ops import shapes
from tensorwire_shared.ops.shapes import known, normal_axes, normal_axis, stated
from tensorwire_shared.specs import Shape


def sliced(x: Tensor, axis: int, start: int | None, stop: int | None = None, step: int | None = None) -> Tensor:
    """A slice along one axis, as a tensor of its own."""
    return apply("getitem", x, index=(WHOLE,) * normal_axis(axis, x.ndim) + ((start, stop, step),))


def reshape(x: Operand, /, shape: Integers, *, copy: bool | None = None) -> Tensor:
    """The same elements, in C order, in another shape. One size may be -1."""
    x, wanted = tensor(x), sizes(shape)
    if copy:
        return apply("assign", apply("reshape", x, shape=wanted))
    if reshapes_as_view(x, wanted):
        return take_view("reshape", x, shape=wanted)
    out = apply("reshape", x, shape=wanted)
    if copy is False:
        raise InvalidArgumentError(f"reshape: this view cannot become {wanted} without a copy")
    return out


gradient("reshape", lambda g, x_like: reshape_as(g, x_like))
gradient("reshape_like", lambda g, x_like: reshape_as(g, x_like))


def permute_dims(x: Operand, /, axes: Integers) -> Tensor:
    """A view whose n-th axis is `axes[n]` of `x`."""
    return take_view("permute_dims", x, axes=integers(axes))


def _permute_gradient(g: Tensor, axes: tuple[int, ...]) -> Tensor:
    undone = sorted(range(g.ndim), key=lambda n: axes[n] % g.ndim)
    return apply("permute_dims", g, axes=tuple(undone))


gradient("permute_dims", _permute_gradient)


def moveaxis(x: Operand, source: Integers, destination: Integers, /) -> Tensor:
    """A view with the axes `source` at the positions `destination`, and the others in their order."""
    x = tensor(x)
    sources, targets = normal_axes(integers(source), x.ndim), normal_axes(integers(destination), x.ndim)
    if len(sources) != len(targets):
        raise InvalidArgumentError(f"moveaxis: {len(sources)} sources do not match {len(targets)} destinations")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources)):
        order.insert(target, axis)
    return permute_dims(x, order)


def swapaxes(x: Operand, axis1: int, axis2: int, /) -> Tensor:
    """A view with two axes exchanged."""
    x = tensor(x)
    first, second = normal_axis(integer(axis1), x.ndim), normal_axis(integer(axis2), x.ndim)
    return permute_dims(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def expand_dims(x: Operand, /, axis: Integers = 0) -> Tensor:
    """A view with new axes of size 1 at these positions of the result."""
    x, axes = tensor(x), integers(axis)
    ndim = x.ndim + len(axes)
    axes = normal_axes(axes, ndim)
    return getitem(x, (*(None if n in axes else slice(None) for n in range(ndim)), ...))


def squeeze(x: Operand, /, axis: Integers | None = None) -> Tensor:
    """A view without the given axes, which must have size 1. By default, without all such axes."""
    x = tensor(x)
    if axis is None:
        axis = [n for n, length in enumerate(known(x.shape, "squeeze without an axis")) if length == 1]
    axes = normal_axes(integers(axis), x.ndim)
    if any(x.shape[n] != 1 for n in axes):
        raise InvalidArgumentError(f"squeeze: the axes {axes} of the shape {x.shape} do not all have size 1")
    return getitem(x, (*(0 if n in axes else slice(None) for n in range(x.ndim)), ...))


def flip(x: Operand, /, axis: Integers | None = None) -> Tensor:
    """A view with the order of elements reversed along the axes, by default all."""
    x = tensor(x)
    axes = normal_axes(optional_integers(axis), x.ndim)
    return getitem(x, (*(slice(None, None, -1 if n in axes else None) for n in range(x.ndim)), ...))


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along an axis, as views."""
    return tuple(moveaxis(x, axis, 0))


def broadcast_shapes(*shapes_: Sequence[int | None]) -> Shape:
    """The shape that the given shapes broadcast to."""
    listed = [[shape] if formula(shape) is not None or not isinstance(shape, Iterable) else shape for shape in shapes_]
    found = shapes.broadcast(*(tuple(n if formula(n) is None else size(n) for n in shape) for shape in listed))
    region = scope.get().region
    return found if region is None else region.shown(found)


def broadcast_to(x: Operand, /, shape: Integers) -> Tensor:
    """A read-only view of `x`, repeated along new and size-1 axes."""
    return take_view("broadcast_to", x, shape=sizes(shape))


gradient("broadcast_to", lambda g: g)
gradient("broadcast_like", lambda g: g)
gradient("sum_like", lambda g, x_like: expand(g, x_like))


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """Views of the tensors in their common shape."""
    tensors = list(map(tensor, arrays))
    shape = shapes.broadcast(*(x.shape for x in tensors))
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in tensors)


def meshgrid(*arrays: Operand, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids of 1-D tensors. With "xy" the first two axes are swapped, with "ij" they are not."""
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f'meshgrid: indexing must be "xy" or "ij", not {brief(indexing)}')
    count = len(arrays)
    axes = [1, 0, *range(2, count)] if indexing == "xy" and count > 1 else range(count)
    lines = [reshape(x, [-1 if n == axis else 1 for n in range(count)]) for x, axis in zip(arrays, axes)]
    shape = stated(shapes.broadcast(*(line.shape for line in lines)), "meshgrid")
    return tuple(broadcast_to(line, shape).copy() for line in lines)


def concat(arrays: Iterable[Operand], /, axis: int | None = 0) -> Tensor:
    """Join tensors along an existing axis. With `axis=None` they are flattened first."""
    if axis is None:
        return apply("concat", *(apply("reshape", x, shape=(-1,)) for x in arrays), axis=0)
    return apply("concat", *arrays, axis=integer(axis))


def _concat_gradient(g: Tensor, likes: Sequence[Like], i: int, axis: int) -> Tensor:
    start = sum(stated(tuple(like.shape[axis] for like in likes[:i]), "the gradient of concat"))
    return sliced(g, axis, start, None if i == len(likes) - 1 else start + size(likes[i].shape[axis]))


gradient("concat", _concat_gradient, each=True)


def stack(arrays: Iterable[Operand], /, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return apply("stack", *arrays, axis=integer(axis))


gradient("stack", lambda g, i, axis: apply("getitem", g, i, index=(WHOLE,) * (axis % g.ndim) + ("operand",)), each=True)


def roll(x: Operand, /, shift: Integers, axis: Integers | None = None) -> Tensor:
    """Shift elements along axes, wrapping around. With no axis, along the flattened tensor."""
    return apply("roll", x, shift=sizes(shift), axis=optional_integers(axis))


gradient("roll", lambda g, shift, axis: roll(g, [-n for n in shift], axis))


def tile(x: Operand, repetitions: Integers, /) -> Tensor:
    """The whole tensor, repeated along each axis."""
    return apply("tile", x, repetitions=sizes(repetitions))


def _tile_gradient(g: Tensor, x_like: Like, repetitions: tuple[int, ...]) -> Tensor:
    counts, lengths = ((1,) * (g.ndim - len(given)) + given for given in (repetitions, x_like.shape))
    split = reshape(g, [n for pair in zip(counts, lengths) for n in pair])
    return reshape_as(apply("sum", split, axis=tuple(range(0, 2 * g.ndim, 2))), x_like)


gradient("tile", _tile_gradient)


def repeat(x: Operand, repeats: Operand, /, axis: int | None = None) -> Tensor:
    """Each element along an axis, repeated. Counts in a tensor make it wait, to learn the result's size."""
    x, axis = along(tensor(x), axis)
    if formula(repeats) is not None or (not isinstance(repeats, Tensor) and np.ndim(repeats) == 0):
        return apply("repeat", x, repeats=size(repeats), axis=axis)
    shape = known((x.shape[normal_axis(axis, x.ndim)],), "repeat with several counts")
    counts = broadcast_to(repeats, shape) if isinstance(repeats, Tensor) else np.broadcast_to(repeats, shape)
    total = max(0, int(counts.sum()))
    return apply("take", x, apply("repeat_positions", to_tensor(counts, near=x), total=total), axis=axis)


def _repeat_gradient(g: Tensor, x_like: Like, repeats: int, axis: int) -> Tensor:
    axis %= g.ndim
    return apply("sum", reshape(g, (*x_like.shape[: axis + 1], repeats, *x_like.shape[axis + 1 :])), axis=(axis + 1,))


gradient("repeat", _repeat_gradient)
no_gradient("repeat_positions")


def _with_formulas(given: Any) -> Any:
    """NumPy would try to read a named size, and takes a formula for an object."""
    if isinstance(given, list | tuple):
        return list(map(_with_formulas, given))
    return given if formula(given) is None else size(given)


def pad(x: Operand, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """Add elements around `x`. `pad_width` is one width, one (before, after), or one such pair for each axis.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap", as in NumPy. `constant_values` takes the same
    forms as `pad_width`.
    """
    x = tensor(x)
    pad_width, constant_values = _with_formulas(pad_width), _with_formulas(constant_values)
    shapes.check_broadcasts_to(np.shape(pad_width), (x.ndim, 2))
    before, after = map(sizes, np.broadcast_to(pad_width, (x.ndim, 2)).T.tolist())
    if mode != "constant" or not np.ndim(constant_values):
        value = scalar(constant_values if mode == "constant" else 0, x.dtype)
        return apply("pad", x, before=before, after=after, mode=mode, value=value)
    shapes.check_broadcasts_to(np.shape(constant_values), (x.ndim, 2))
    for axis, (first, last) in enumerate(np.broadcast_to(constant_values, (x.ndim, 2))):
        for widths, value in ((before[axis], 0), first), ((0, after[axis]), last):
            x = pad(x, [widths if n == axis else (0, 0) for n in range(x.ndim)], constant_values=value)
    return x  # type: ignore[no-any-return]


def _pad_gradient(g: Tensor, x_like: Like, before: tuple[int, ...], after: tuple[int, ...], mode: str) -> Tensor:
    for axis, (first, last) in enumerate(zip(before, after)):
        stop = g.shape[axis] - last if not shapes.is_fixed(last) and g.shape[axis] is not None else -last or None
        if mode == "constant":
            g = sliced(g, axis, first, stop)
        elif (first, last) != (0, 0):
            sources = pad(arange(x_like.shape[axis], device=g.place), (first, last), mode)
            g = scatter_add(zeros_like(sliced(g, axis, first, stop)), sources, g, axis=axis)
    return g


gradient("pad", _pad_gradient)
