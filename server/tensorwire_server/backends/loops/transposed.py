"""Reductions of a transposed array, which would take a cache miss for each element in the order of its axes.

They go in the order of its memory instead. That order is the same fused or not, since only a stored array can be
transposed: what a loop computes is in C order, whether or not it is stored.
"""

from collections.abc import Callable
from typing import Any

from tensorwire_server.backends.base import Array, Kernel
from tensorwire_server.backends.loops.recipes import Case
from tensorwire_shared.calls import Call
from tensorwire_shared.ops.shapes import normal_axes


def is_transposed_reduction(kernel: Kernel, x: Any) -> bool:
    """`x` is its first operand."""
    attrs = kernel.call.attrs
    if "keepdims" not in attrs or (kernel.call.name.startswith("arg") and attrs["axis"] is None):
        return False
    strides = [abs(stride) for size, stride in zip(x.shape, x.strides) if size > 1 and stride]
    return bool(strides) and strides[-1] > min(strides)


def in_memory_order(kernel: Kernel, x: Array, lower: Callable[[Case], Kernel | None]) -> Callable[[Array], Array]:
    """The kernel's function, for operands with the strides of `x`."""
    order = sorted(range(x.ndim), key=lambda axis: (x.strides[axis] != 0, -abs(x.strides[axis])))
    back, given = [order.index(axis) for axis in range(x.ndim)], kernel.call.attrs["axis"]
    axis = back[given] if isinstance(given, int) else [back[n] for n in normal_axes(given, x.ndim)]
    call = Call(kernel.call.name, {**kernel.call.attrs, "axis": axis, "keepdims": True})
    inputs = (kernel.inputs[0].shaped(x.shape[n] for n in order),)
    reordered, shape = lower(Case(call, inputs, call.infer(inputs))), kernel.outputs[0].shape
    assert reordered is not None

    def run(operand: Array) -> Array:
        result = reordered.fn(operand.transpose(order)).transpose(back)
        return (result if result.flags.c_contiguous else result.copy()).reshape(shape)

    return run
