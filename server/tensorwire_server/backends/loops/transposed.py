"""Reductions of a transposed array, which would take a cache miss for each element in the order of its axes.

They go in the order of its memory instead. That order is the same fused or not, since only a stored array can be
transposed: what a loop computes is in C order, whether or not it is stored.
"""

import functools
from collections.abc import Callable
from typing import Any

from tensorwire_server.backends.base import Array, Kernel
from tensorwire_server.backends.loops.recipes import Case
from tensorwire_shared.calls import Call
from tensorwire_shared.dtypes import DType
from tensorwire_shared.limits import MIB
from tensorwire_shared.ops.shapes import normal_axes
from tensorwire_shared.specs import Shape, Spec

# A result in the order of the operand's memory is turned back a piece at a time, so that it is never held twice.
_LEAST_PIECE, _MOST_PIECES = MIB, 32


def is_transposed_reduction(kernel: Kernel, x: Any) -> bool:
    """`x` is its first operand."""
    attrs = kernel.call.attrs
    if "keepdims" not in attrs or (kernel.call.name.startswith("arg") and attrs["axis"] is None):
        return False
    strides = [abs(stride) for size, stride in zip(x.shape, x.strides) if size > 1 and stride]
    return bool(strides) and strides[-1] > min(strides)


def piece_bytes(out: Spec) -> int:
    """Workspace for a reduction whose result has to be turned back, if its pieces are more than the least."""
    is_large = out.nbytes > _MOST_PIECES * _LEAST_PIECE and sum(size > 1 for size in out.shape) > 1
    return 2 * out.nbytes // _MOST_PIECES if is_large else 0


def in_memory_order(
    kernel: Kernel, x: Array, lower: Callable[[Case], Kernel | None], empty: Callable[[Shape, DType], Array]
) -> Callable[[Array], Array]:
    """The kernel's function, for operands with the strides of `x`."""
    order = sorted(range(x.ndim), key=lambda axis: (x.strides[axis] != 0, -abs(x.strides[axis])))
    back, given = [order.index(axis) for axis in range(x.ndim)], kernel.call.attrs["axis"]
    axis = back[given] if isinstance(given, int) else [back[n] for n in normal_axes(given, x.ndim)]
    call = Call(kernel.call.name, {**kernel.call.attrs, "axis": axis, "keepdims": True})
    inputs = (kernel.inputs[0].shaped(x.shape[n] for n in order),)
    (turned,), out = call.infer(inputs), kernel.outputs[0]
    kept = [n for n, size in zip(order, turned.shape) if size > 1]

    @functools.cache
    def reduction(shape: Shape) -> Callable[[Array], Array]:
        specs = (inputs[0].shaped(shape),)
        reordered = lower(Case(call, specs, call.infer(specs)))
        assert reordered is not None
        return reordered.fn

    def whole(operand: Array) -> Array:
        result = reduction(inputs[0].shape)(operand.transpose(order)).transpose(back)
        return (result if result.flags.c_contiguous else result.copy()).reshape(out.shape)

    if kept == sorted(kept) or out.nbytes <= _LEAST_PIECE:
        return whole
    count = min(_MOST_PIECES, -(-out.nbytes // _LEAST_PIECE))
    along = back[next((n for n in kept if x.shape[n] >= count), max(kept, key=x.shape.__getitem__))]
    length = turned.shape[along]
    step = -(-length // count)

    def in_pieces(operand: Array) -> Array:
        result = empty(out.shape, out.dtype)
        source, target = operand.transpose(order), result.reshape([turned.shape[n] for n in back]).transpose(order)
        for start in range(0, length, step):
            key = (*[slice(None)] * along, slice(start, start + step))
            target[key] = reduction(source[key].shape)(source[key])
        return result

    return in_pieces
