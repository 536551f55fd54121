"""Ops that move, copy and rearrange elements."""

import math
from typing import Any

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.formulas import exact_quotient, larger, smaller
from tensorwire_shared.ops.shapes import (
    agree,
    check_broadcasts_to,
    check_kind,
    check_rank,
    is_fixed,
    normal_axes,
    normal_axis,
    product,
    promoted,
    resized,
    shapes_agree,
    total,
)
from tensorwire_shared.places import Layout, Place
from tensorwire_shared.registry import AXES, PLACE, SHAPE, Param, Result, op
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import Shape, Spec, spec_of

_COPY: dict[str, Any] = {"moves_data": True, "keeps_layout": True}
_FIRST_AXIS = Param(AttrKind.INT32, 0)
_OFFSET = Param(AttrKind.INT64, 0)


@op("assign", "An independent copy.", **_COPY)
def _assign(x: Spec) -> Result:
    return x.shape, x.dtype


@op(
    "copy_to",
    "A copy on another place.",
    {"place": PLACE, "blocking": Param(AttrKind.BOOL, True)},
    any_place=True,
    **_COPY,
)
def _copy_to(x: Spec, *, place: Place | None, blocking: bool) -> Result:
    return x.shape, x.dtype


@op("set_layout", "The same elements under another layout tag.", {"layout": Param(AttrKind.STRING)}, moves_data=True)
def _set_layout(x: Spec, *, layout: str) -> Spec:
    return spec_of(x.shape, x.dtype, x.place, Layout(layout))


@op("bitcast", "A vector's bytes as elements of another dtype.", {"dtype": Param(AttrKind.DTYPE)}, moves_data=True)
def _bitcast(x: Spec, *, dtype: dtypes.DType) -> Result:
    check_rank(x, 1, 1)
    if x.nbytes % dtype.itemsize:
        raise InvalidArgumentError(f"{x.nbytes} bytes are no whole number of elements of {dtype}")
    return (None if x.shape[0] is None else x.shape[0] * x.dtype.itemsize // dtype.itemsize,), dtype


@op("reshape", "The same elements in another shape. One size may be -1.", {"shape": SHAPE}, moves_data=True)
def _reshape(x: Spec, *, shape: Shape) -> Result:
    size, rest = product(x.shape), math.prod(n for n in shape if n != -1)
    if shape.count(-1) == 1 and not rest <= 0 and (size is None or agree(size % rest, 0)):
        quotient = None if size is None else exact_quotient(size, rest)
        quotient = size // rest if size is not None and quotient is None else quotient
        return tuple(quotient if n == -1 else n for n in shape), x.dtype
    if -1 in shape or not agree(size, rest):
        raise InvalidArgumentError(f"shape {x.shape} cannot become {shape}")
    return shape, x.dtype


@op("reshape_like", "The first input in the shape of the second.", moves_data=True)
def _reshape_like(x: Spec, like: Spec) -> Result:
    if not agree(product(x.shape), product(like.shape)):
        raise InvalidArgumentError(f"shape {x.shape} cannot become {like.shape}")
    return like.shape, x.dtype


@op("permute_dims", "Reorder the axes.", {"axes": Param(AttrKind.INT32S)}, moves_data=True)
def _permute_dims(x: Spec, *, axes: tuple[int, ...]) -> Result:
    if len(axes) != x.ndim:
        raise InvalidArgumentError(f"{axes} does not list each of the {x.ndim} axes")
    return tuple(x.shape[axis] for axis in normal_axes(axes, x.ndim)), x.dtype


@op("broadcast_to", "Repeat along new and size-1 axes.", {"shape": SHAPE}, moves_data=True)
def _broadcast_to(x: Spec, *, shape: Shape) -> Result:
    check_broadcasts_to(x.shape, shape)
    return shape, x.dtype


@op("broadcast_like", "Broadcast the first input to the shape of the second.", moves_data=True)
def _broadcast_like(x: Spec, like: Spec) -> Result:
    return _broadcast_to(x, shape=like.shape)


def _common_shape(shapes: list[Shape], tensors: tuple[Spec, ...]) -> Shape:
    common = shapes[0]
    for shape, spec in zip(shapes, tensors):
        if not shapes_agree(common, shape):
            raise InvalidArgumentError(f"shapes {tensors[0].shape} and {spec.shape} cannot be joined")
        common = tuple(m if n is None or is_fixed(m) else n for n, m in zip(common, shape))
    return common


@op("concat", "Join along an existing axis.", {"axis": _FIRST_AXIS}, min_inputs=1, **_COPY)
def _concat(*tensors: Spec, axis: int) -> Result:
    shape = _common_shape([resized(spec.shape, axis, None) for spec in tensors], tensors)
    return resized(shape, axis, total(spec.shape[axis] for spec in tensors)), promoted(*tensors)


@op("stack", "Join along a new axis.", {"axis": _FIRST_AXIS}, min_inputs=1, moves_data=True)
def _stack(*tensors: Spec, axis: int) -> Spec:
    shape = _common_shape([spec.shape for spec in tensors], tensors)
    axis, first = normal_axis(axis, len(shape) + 1), tensors[0]
    return spec_of((*shape[:axis], len(tensors), *shape[axis:]), promoted(*tensors), first.place, first.layout)


@op("roll", "Shift elements along axes, wrapping around.", {"shift": SHAPE, "axis": AXES}, **_COPY)
def _roll(x: Spec, *, shift: tuple[int, ...], axis: tuple[int, ...] | None) -> Result:
    for one in axis or ():
        normal_axis(one, x.ndim)
    if axis is not None and len(shift) != len(axis) and 1 not in (len(shift), len(axis)):
        raise InvalidArgumentError(f"{len(shift)} shifts do not match {len(axis)} axes")
    return x.shape, x.dtype


@op("tile", "Repeat the whole tensor along each axis.", {"repetitions": SHAPE}, **_COPY)
def _tile(x: Spec, *, repetitions: tuple[int, ...]) -> Result:
    if any(count < 0 for count in repetitions):
        raise InvalidArgumentError(f"repetitions cannot be negative: {repetitions}")
    extra = len(repetitions) - x.ndim
    return tuple(map(product, zip((1,) * extra + x.shape, (1,) * -extra + repetitions))), x.dtype


@op("repeat", "Repeat each element along an axis.", {"repeats": Param(AttrKind.INT64), "axis": _FIRST_AXIS}, **_COPY)
def _repeat(x: Spec, *, repeats: int, axis: int) -> Result:
    if repeats < 0:
        raise InvalidArgumentError(f"repeats cannot be negative: {repeats}")
    return resized(x.shape, axis, product((x.shape[normal_axis(axis, x.ndim)], repeats))), x.dtype


@op("repeat_positions", "Each position of the input, as often as the count there.", {"total": Param(AttrKind.INT64)})
def _repeat_positions(counts: Spec, *, total: int) -> Result:
    check_kind(counts, "iu", "the counts")
    check_rank(counts, 1, 1, "the counts")
    return (total,), dtypes.int64


@op(
    "pad",
    "Add elements before and after each axis.",
    {
        "before": SHAPE,
        "after": SHAPE,
        "mode": Param(AttrKind.STRING, "constant", ("constant", "edge", "reflect", "symmetric", "wrap")),
        "value": Param(AttrKind.SCALAR, Scalar(0)),
    },
    **_COPY,
)
def _pad(x: Spec, *, before: Shape, after: Shape, mode: str, value: Scalar) -> Result:
    if not len(before) == len(after) == x.ndim or any(width < 0 for width in before + after):
        raise InvalidArgumentError(f"needs two non-negative widths for each of {x.ndim} axes, not {before} and {after}")
    if mode != "constant" and any(size == 0 and n + m > 0 for size, n, m in zip(x.shape, before, after)):
        raise InvalidArgumentError(f"an axis of size 0 cannot be padded in mode {mode}")
    if is_fixed(value):
        Scalar(value, x.dtype)
    return tuple(map(total, zip(x.shape, before, after))), x.dtype


@op("tril", "Zero the elements above the k-th diagonal.", {"k": _OFFSET}, moves_data=True)
@op("triu", "Zero the elements below the k-th diagonal.", {"k": _OFFSET}, moves_data=True)
def _triangle(x: Spec, *, k: int) -> Result:
    check_rank(x, 2)
    return x.shape, x.dtype


@op("diagonal", "A diagonal of each matrix.", {"offset": _OFFSET}, moves_data=True)
def _diagonal(x: Spec, *, offset: int) -> Result:
    check_rank(x, 2)
    rows, columns = x.shape[-2:]
    if None in (rows, columns):
        return (*x.shape[:-2], None), x.dtype
    return (*x.shape[:-2], larger(0, smaller(rows + smaller(offset, 0), columns - larger(offset, 0)))), x.dtype
