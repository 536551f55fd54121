"""Whether requests may be joined along a size: each row of each output must come from that row of the inputs alone.

Otherwise a caller's answer would depend on who else called at that moment. The check follows the size through the
shapes, and refuses an op that it sees crossing rows.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from tensorwire_server.worker.rest.served import Served
from tensorwire_shared.attributes import ELLIPSIS, OPERAND
from tensorwire_shared.binding import Bound, bind
from tensorwire_shared.blocks import Instruction
from tensorwire_shared.errors import ProgramError, brief
from tensorwire_shared.formulas import Formula, named, names_in
from tensorwire_shared.ops.fft import transform_sizes
from tensorwire_shared.ops.indexing import with_axes
from tensorwire_shared.ops.shapes import normal_axes, product
from tensorwire_shared.specs import Shape, Spec
from tensorwire_shared.structures import DENSE

_FILLS = frozenset(("zeros", "ones", "full", "broadcast_to", "reshape", "random_normal", "random_uniform"))
_FILLS |= {"random_integers", "arange"}
_INDEXING = frozenset(("getitem", "setitem", "scatter_add"))
_ON_MATRICES = """
    tril triu diagonal inv cofactor cholesky det slogdet solve eigvalsh eigh eigvals eig qr lu_factor svdvals svd pinv
    attention attention_weights attention_backward
"""
# The ops without an attribute `axis`, and the axes of their first input along which they mix elements.
_MIXED = {
    **dict.fromkeys(_ON_MATRICES.split(), slice(-2, None)),
    **dict.fromkeys(("convolution", "conv2d", "max_pool2d", "avg_pool2d", "interpolate", "unfold"), slice(1, None)),
    **dict.fromkeys(("layer_norm", "linear", "matmul", "cross_entropy"), slice(-1, None)),
    **dict.fromkeys(
        ("searchsorted", "bitcast", "repeat_positions", "bincount", "histogram", "convolve", "lstsq"), slice(None)
    ),
}


def batch_axes(served: Served, name: str) -> dict[int, int]:
    """The axis that has the size, for each input and output that does."""
    size = named(name)
    axes: dict[int, int] = {}
    for what, slots in ("input", served.feeds), ("output", served.outputs):
        for key, slot in slots.items():
            for var in slot.variables:
                shape = served.specs[var].shape
                found = _axes_with(name, shape)
                if (found or what == "output") and (slot.kind != DENSE or [shape[n] for n in found] != [size]):
                    raise ProgramError(
                        f"cannot batch along {name!r}: the {what} {key!r} must be a tensor with just one axis of that "
                        f"size, and its shape is {shape}"
                    )
                axes |= dict.fromkeys([var], *found) if found else {}
        if not axes:
            names = ", ".join(sorted(served.block.names)) or "none"
            raise ProgramError(f"cannot batch along {brief(name)}: no input has that size; the named sizes are {names}")
    if op := next(_crossings(served.bound, name), None):
        raise ProgramError(f"cannot batch along {name!r}: {op}, so one request's answer would depend on the others")
    return axes


def _axes_with(name: str, shape: Shape) -> list[int]:
    return [n for n, size in enumerate(shape) if type(size) is Formula and name in size.names]


def _crossings(bound: Bound, name: str) -> Iterator[str]:
    numbering: set[int] = set()  # the variables that are made of the rows' numbers
    for op in bound.ops:
        inputs, outputs = [bound.spec(x) for x in op.inputs], [bound.specs[var] for var in op.outputs]
        if op.name in ("cond", "while_loop"):
            yield from _inside(op, name)
        elif name in names_in(op.inputs):
            yield "that size is used as a number"
        elif _mixes(op, inputs, outputs, name, numbering):
            yield f"{op.name} works across that size"
        has_rows = bool(inputs and _axes_with(name, inputs[0].shape))
        used = op.inputs[: 1 if op.name == "getitem" else 2] if op.name in _INDEXING and has_rows else op.inputs
        if not numbering.isdisjoint(used) or (op.name == "arange" and _axes_with(name, outputs[0].shape)):
            numbering.update(op.outputs)
    if not numbering.isdisjoint(bound.results):
        yield "an output depends on the number of its row"


def _inside(op: Instruction, name: str) -> Iterator[str]:
    attrs = op.call.attrs
    for block in attrs.get("branches") or (attrs["cond"], attrs["body"]):
        yield from _crossings(bind(block, list(block.params.values()), None), name)


def _mixes(op: Instruction, inputs: list[Spec], outputs: list[Spec], name: str, numbering: set[int]) -> bool:
    given = [_axes_with(name, spec.shape) for spec in inputs]
    made = [_axes_with(name, spec.shape) for spec in outputs]
    attrs = op.call.attrs
    if any(len(axes) > 1 for axes in made) or (any(given) and not all(made)):
        return True
    if op.name in _INDEXING and given[0]:
        return not _keeps_rows(op, inputs[0], name, given[0][0], numbering)
    if name in names_in(list(attrs.values())) and op.name not in _FILLS:
        return True
    if not inputs or not given[0]:
        return op.name in ("embedding", "isin") and bool(given[1])
    if op.name in ("reshape", "reshape_like"):  # the rows must lie as far apart as they did
        return bool(product(inputs[0].shape[: given[0][0]]) != product(outputs[0].shape[: made[0][0]]))
    return given[0][0] in _mixed_axes(op, inputs[0]) or (op.name in ("embedding", "isin") and bool(given[1]))


def _mixed_axes(op: Instruction, x: Spec) -> Iterable[int]:
    attrs: dict[str, Any] = op.call.attrs
    if op.name == "pad":
        return [n for n, widths in enumerate(zip(attrs["before"], attrs["after"])) if widths != (0, 0)]
    if op.name == "tile":
        return [n for n, count in zip(reversed(range(x.ndim)), attrs["repetitions"][::-1]) if count != 1]
    if "fft" in op.name:
        return transform_sizes(op.name, x.shape, attrs["s"], attrs["axes"])[1]
    if "axis" in attrs and op.name not in ("stack", "repeat"):
        return normal_axes((attrs["axis"],) if type(attrs["axis"]) is int else attrs["axis"], x.ndim)
    return range(x.ndim)[_MIXED.get(op.name, slice(0))]


def _keeps_rows(op: Instruction, x: Spec, name: str, axis: int, numbering: set[int]) -> bool:
    """Whether the index takes that axis whole, or by the rows' numbers."""
    if (view := op.call.attrs.get("view")) is not None:
        bound = bind(view, [x], None)
        if next(_crossings(bound, name), None):
            return False
        x = bound.result_specs[0]
        axis = _axes_with(name, x.shape)[0]
    operands = iter(op.inputs[1 if op.name == "getitem" else 2 :])
    for entry, covered in with_axes(op.call.attrs["index"], x.ndim):
        operand = next(operands) if entry == OPERAND else None
        if covered == axis and entry not in (None, ELLIPSIS):
            is_whole = type(entry) is tuple and entry[0] in (None, 0) and entry[2] in (None, 1)
            return (is_whole and entry[1] in (None, x.shape[axis])) or operand in numbering
    return True
