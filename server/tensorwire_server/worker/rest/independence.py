"""Whether requests may be joined along a size: each row of each output must come from that row of the inputs alone.

Otherwise a caller's answer would depend on who else called at that moment. The check follows the size through the
shapes, and refuses every op that it does not know to keep the rows apart.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from tensorwire_server.worker.rest.served import Served
from tensorwire_shared.attributes import ELLIPSIS, OPERAND
from tensorwire_shared.binding import Bound, bind
from tensorwire_shared.blocks import Instruction
from tensorwire_shared.errors import ProgramError, brief
from tensorwire_shared.formulas import Formula, exact_quotient, named, names_in
from tensorwire_shared.ops.fft import transform_sizes
from tensorwire_shared.ops.indexing import with_axes
from tensorwire_shared.ops.linalg import parse_einsum
from tensorwire_shared.ops.shapes import normal_axes, product
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import Shape, Size, Spec
from tensorwire_shared.structures import DENSE

_FILLS = "zeros ones full broadcast_to reshape random_normal random_uniform random_integers"
# The one attribute in which an op may have the size.
_SIZED = {**dict.fromkeys(_FILLS.split(), "shape"), "arange": "stop", "tile": "repetitions", "repeat": "repeats"}
_INDEXING = frozenset(("getitem", "setitem", "scatter_add"))
_COPYING = frozenset(("assign", "copy_to", "set_layout", "broadcast_to", "broadcast_like", "permute_dims", "reshape"))
_KEEPING = _COPYING | _INDEXING | {*_FILLS.split(), "real", "imag", "special", "dropout", "stack", "reshape_like"}
_ON_MATRICES = """
    tril triu diagonal inv cofactor cholesky det slogdet eigvalsh eigh eigvals eig qr lu_factor svdvals svd pinv solve
    attention attention_weights attention_backward
"""
_NONE, _ALL, _LAST = slice(0), slice(None), slice(-1, None)
# For ops without an attribute `axis`: the axes along which each input is mixed. The last entry serves the other inputs.
_MIXED: dict[str, tuple[slice, ...]] = {
    **dict.fromkeys(_ON_MATRICES.split(), (slice(-2, None),)),
    **dict.fromkeys(
        ("convolution", "conv2d", "max_pool2d", "avg_pool2d", "interpolate", "unfold"), (slice(1, None), _ALL)
    ),
    **dict.fromkeys(("isin", "embedding"), (_NONE, _ALL)),
    "refuse_if": (_NONE,),
    "linear": (_LAST, _ALL),
    "cross_entropy": (_LAST, _NONE),
    "searchsorted": (_ALL, _NONE),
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
    try:
        _Rows(served.bound, name).check()
    except _Crossing as crossing:
        raise ProgramError(
            f"cannot batch along {name!r}: {crossing}, so one request's answer might depend on the others"
        ) from None
    return axes


def _axes_with(name: str, shape: Shape) -> list[int]:
    return [n for n, size in enumerate(shape) if type(size) is Formula and name in size.names]


class _Crossing(Exception):
    pass


class _Rows:
    """An axis with the size may be merged with others. It then goes through all the rows so many `rounds`."""

    def __init__(self, bound: Bound, name: str) -> None:
        self._bound, self._name = bound, name
        self._rounds: dict[Any, Size] = {}  # by variable; 1 if it is left out
        self._numbered: set[Any] = set()  # the variables that depend on the rows' numbers
        self._numbers: set[Any] = set()  # those of them that are just that number

    def check(self) -> None:
        for op in self._bound.ops:
            inputs, outputs = list(map(self._bound.spec, op.inputs)), list(map(self._bound.spec, op.outputs))
            if self._name in names_in(op.inputs):
                raise _Crossing("that size is used as a number")
            if op.name in ("cond", "while_loop"):
                self._check_blocks(op)
            elif not self._keeps_apart(op, inputs, outputs):
                raise _Crossing(f"{op.name} works across that size")
            self._follow_numbers(op, inputs, outputs[0])
        if not self._numbered.isdisjoint(self._bound.results):
            raise _Crossing("an output depends on the number of its row")
        if any(self._rounds.get(var, 1) != 1 for var in self._bound.results):
            raise _Crossing("a result has its rows merged with another axis")

    def _check_blocks(self, op: Instruction) -> None:
        if not self._numbered.isdisjoint(op.uses) or any(self._rounds.get(var, 1) != 1 for var in op.uses):
            raise _Crossing(f"{op.name} is given the rows' numbers, or rows that are merged with another axis")
        attrs = op.call.attrs
        for block in attrs.get("branches") or (attrs["cond"], attrs["body"]):
            _Rows(bind(block, list(block.params.values()), None), self._name).check()

    def _axis(self, spec: Spec) -> int | None:
        return next(iter(_axes_with(self._name, spec.shape)), None)

    def _keeps_apart(self, op: Instruction, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> bool:
        given = {n: axis for n, spec in enumerate(inputs) if (axis := self._axis(spec)) is not None}
        made = [_axes_with(self._name, spec.shape) for spec in outputs]
        if any(len(axes) > 1 for axes in made) or (given and not all(made)):
            return False
        attrs = {key: value for key, value in op.call.attrs.items() if key != _SIZED.get(op.name)}
        if op.name in _INDEXING and 0 in given:
            if not self._indexes_by_row(op, inputs):
                return False
        elif self._name in names_in(list(attrs.values())):
            return False
        if not given:
            return not any(made) or _is_even(op, inputs, outputs[0], made[0][0])
        rounds = {self._rounds.get(op.inputs[n], 1) for n in given}
        if op.name in ("reshape", "reshape_like") and 0 in given:
            before = product(inputs[0].shape[: given[0]]) * self._rounds.get(op.inputs[0], 1)
            blocks = product(outputs[0].shape[: made[0][0]])
            rounds = {exact_quotient(before, blocks) if blocks != 0 else None}
        if len(rounds) > 1 or None in rounds:
            return False
        self._rounds.update(dict.fromkeys(op.outputs, count := rounds.pop()))
        if any(
            exact_quotient(out.shape[axes[0]], count * named(self._name)) is None for out, axes in zip(outputs, made)
        ):
            return False
        return not any(axis in _mixed_axes(op, inputs, n) for n, axis in given.items())

    def _row_entry(self, op: Instruction, x: Spec) -> tuple[Any, int | None]:
        """The index's entry for the rows, and which input it stands for if it is an operand."""
        position, axis = 0 if op.name == "getitem" else 1, self._axis(x)
        for entry, covered in with_axes(op.call.attrs["index"], x.ndim):
            position += entry == OPERAND
            if covered == axis and entry not in (None, ELLIPSIS):
                return entry, position if entry == OPERAND else None
        return (None, None, None), None

    def _target(self, op: Instruction, x: Spec) -> Spec:
        if (view := op.call.attrs.get("view")) is None:
            return x
        _Rows(bound := bind(view, [x], None), self._name).check()
        return bound.result_specs[0]

    def _indexes_by_row(self, op: Instruction, inputs: Sequence[Spec]) -> bool:
        """Whether the index takes the rows whole, or each by its own number."""
        if op.call.attrs.get("view") is not None and self._rounds.get(op.inputs[0], 1) != 1:
            return False
        x = self._target(op, inputs[0])
        (entry, position), length = self._row_entry(op, x), x.shape[self._axis(x) or 0]
        if self._name in names_in([other for other in op.call.attrs["index"] if other is not entry]):
            return False
        if position is not None:
            return op.inputs[position] in self._numbers and length == named(self._name)
        is_whole = (
            type(entry) is tuple and entry[0] in (None, 0) and entry[1] in (None, length) and entry[2] in (None, 1)
        )
        return is_whole and all(self._axis(spec) is None for spec in inputs[1 if op.name == "getitem" else 2 :])

    def _follow_numbers(self, op: Instruction, inputs: Sequence[Spec], out: Spec) -> None:
        attrs, used = op.call.attrs, list(op.inputs)
        if op.name in _INDEXING and self._axis(inputs[0]) is not None:
            position = self._row_entry(op, self._target(op, inputs[0]))[1]
            used = [x for n, x in enumerate(used) if n != position]
        if op.name == "arange" and self._axis(out) is not None:
            self._numbered.update(op.outputs)
            is_exact = (attrs["start"], attrs["stop"], attrs["step"]) == (Scalar(0), named(self._name), Scalar(1))
        elif not self._numbered.isdisjoint(used):
            self._numbered.update(op.outputs)
            is_copy = op.name in _COPYING or op.name in ("getitem", "astype")
            is_exact = is_copy and op.inputs[0] in self._numbers
        else:
            return
        if is_exact and out.kind in "iu" and out.dtype.itemsize >= 4:
            self._numbers.update(op.outputs)


def _is_even(op: Instruction, inputs: Sequence[Spec], out: Spec, axis: int) -> bool:
    """Whether an op that makes rows of its own makes them all alike. Those of `arange` are followed."""
    if op.name in ("tile", "repeat"):
        return bool(((1,) * out.ndim + inputs[0].shape)[axis - out.ndim] == 1)
    return op.name in _SIZED and op.name != "reshape"


def _mixed_axes(op: Instruction, inputs: Sequence[Spec], n: int) -> Iterable[int]:
    """Of the n-th input."""
    attrs, x = op.call.attrs, inputs[n]
    every = range(x.ndim)
    if op.name in _KEEPING or op.call.op.elementwise:
        return ()
    if op.name == "pad":
        return [axis for axis, widths in enumerate(zip(attrs["before"], attrs["after"])) if widths != (0, 0)]
    if op.name == "tile":
        return [axis for axis, count in zip(reversed(every), attrs["repetitions"][::-1]) if count != 1]
    if op.name == "matmul":
        return [x.ndim - 1 if n == 0 else max(x.ndim - 2, 0)]
    if op.name == "einsum":
        terms, result = parse_einsum(attrs["equation"], [spec.ndim for spec in inputs])
        return [axis for axis, label in enumerate(terms[n]) if label not in result]
    if op.name == "layer_norm":
        return every[-max(1, inputs[1].ndim, inputs[2].ndim) :]
    if op.name.endswith("fftn"):
        return transform_sizes(op.name, x.shape, attrs["s"], attrs["axes"])[1]
    if op.name == "repeat" or (op.name in ("take", "take_along_axis") and n):
        return () if type(attrs.get("repeats")) is not Formula else every
    if "axis" in attrs:
        axes = (attrs["axis"],) if type(attrs["axis"]) is int else attrs["axis"]
        return [axis - inputs[0].ndim + x.ndim for axis in normal_axes(axes, inputs[0].ndim)]
    mixed = _MIXED.get(op.name, (_ALL,))
    return every[mixed[min(n, len(mixed) - 1)]]
