"""An op's translation, for sizes that have only names.

The device's translations work on tensors, whose sizes are numbers. So an op is translated at several sizes, and each
number that differs between those sketches is matched with one of the op's own sizes. Sketches that differ in any other
way mean that the translation depends on the size, and the op is refused.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from tensorwire.core.context import setting
from tensorwire.core.sink import Value
from tensorwire.torch import backend
from tensorwire.torch.emitting import Graph, recording
from tensorwire.torch.storage import read, wrap
from tensorwire_shared import formulas
from tensorwire_shared.blocks import Instruction, prune
from tensorwire_shared.calls import Call
from tensorwire_shared.scalar import Scalar
from tensorwire_shared.specs import Spec

_FEWEST_SAMPLES = 4


class Sketch(NamedTuple):
    """Its variables are numbered: the key's two, the op's tensors, and then the rest."""

    ops: list[Instruction]
    constants: dict[int, Any]
    results: list[int | None]
    draws: int


class _Unlike(Exception):
    pass


def sketch(
    op: Callable[..., Any],
    leaves: Sequence[Any],
    structure: Any,
    samples: Sequence[dict[str, int]],
    shapes: Sequence[Any],
) -> Sketch:
    """Among the leaves of the arguments, a spec stands for a tensor. `shapes` are those of the results."""
    shapes = [
        *shapes,
        *(x.shape if isinstance(x, Spec) else (x,) for x in leaves if isinstance(x, Spec | formulas.Formula)),
    ]
    names = sorted(formulas.names_in(shapes))
    if not names:
        return _at(op, leaves, structure, {})
    distinct = {tuple(map(sample.get, names)): sample for sample in samples}.values()
    found: list[tuple[dict[str, int], Sketch]] = []
    errors: list[Exception] = []
    for sample in distinct:
        try:
            found.append((sample, _at(op, leaves, structure, sample)))
        except (RuntimeError, ValueError, IndexError) as error:  # a window may not fit, say
            errors.append(error)
    if len(found) < min(_FEWEST_SAMPLES, len(distinct)):
        raise errors[0]
    try:
        return _Merger([sample for sample, _ in found], shapes).merged([each for _, each in found])
    except _Unlike:
        raise NotImplementedError(f"it cannot be exported with a size that varies ({', '.join(names)})") from None


def _at(op: Callable[..., Any], leaves: Sequence[Any], structure: Any, sample: dict[str, int]) -> Sketch:
    graph = Graph(None)

    def argument(x: Any) -> Any:
        if isinstance(x, Spec):
            return wrap(graph.new_parameter(x.shaped(formulas.at(x.shape, sample))))
        return backend.device_at(0) if isinstance(x, torch.device) else formulas.at(x, sample)

    with setting(recording, graph), torch.no_grad():
        args, kwargs = pytree.tree_unflatten(list(map(argument, leaves)), structure)
        given = op(*args, **kwargs)
        values: list[Value | None] = [x if x is None else read(x) for x in pytree.tree_leaves(given)]
    results = [None if value is None else value.id for value in values]
    return Sketch(
        prune(graph.ops, [id for id in results if id is not None])[0], graph.constants, results, len(graph.drawn)
    )


def _same(items: Sequence[Any]) -> Any:
    if any(item != items[0] for item in items):
        raise _Unlike
    return items[0]


class _Merger:
    def __init__(self, samples: Sequence[dict[str, int]], shapes: Sequence[Any]) -> None:
        sizes = dict.fromkeys(size for size in _products(shapes) if isinstance(size, formulas.Formula))
        self._sizes = [(size, [size.at(sample) for sample in samples]) for size in sizes]

    def merged(self, sketches: Sequence[Sketch]) -> Sketch:
        _same([(len(each.ops), each.results, each.draws) for each in sketches])
        _same([{id: (x.shape, x.tobytes()) for id, x in each.constants.items()} for each in sketches])
        return sketches[0]._replace(ops=list(map(self._instruction, zip(*(each.ops for each in sketches)))))

    def _instruction(self, ops: Sequence[Instruction]) -> Instruction:
        name, outputs, *_ = _same([(op.name, op.outputs, op.uses, op.attrs.keys()) for op in ops])
        inputs, call = self._value([op.inputs for op in ops]), ops[0].call
        if len({op.call.packed for op in ops}) > 1:
            attrs = {key: self._value([op.call.attrs[key] for op in ops]) for key in call.attributes}
            if name in ("full", "arange"):  # a formula has no dtype to give the result
                attrs["dtype"] = call.infer([])[0].dtype
            call = Call(name, attrs)
        return Instruction(call, inputs, outputs)

    def _value(self, values: Sequence[Any]) -> Any:
        if len({repr(value) for value in values}) == 1 and not any(hasattr(value, "packed") for value in values):
            return values[0]  # unlike ==, this holds for NaN
        if all(type(value) is tuple for value in values):
            _same(list(map(len, values)))
            return tuple(map(self._value, zip(*values)))
        numbers: list[Any] = [value.item() if isinstance(value, Scalar) else value for value in values]
        if all(type(number) in (int, float) and float(number).is_integer() for number in numbers):
            return self._formula(list(map(int, numbers)))
        return _same(values)

    def _formula(self, numbers: list[int]) -> Any:
        """One of the sizes or, failing that, a multiple of one plus a constant.

        The least multiple is taken, since a size that was divided by a stride may fit the samples by chance.
        """
        for size, at_samples in self._sizes:
            if at_samples == numbers:
                return size
        fits = []
        for size, at_samples in self._sizes:
            points = sorted(set(zip(at_samples, numbers)))
            (x, y), (last_x, last_y) = points[0], points[-1]
            slope = (last_y - y) // (last_x - x or 1)
            if len(points) > 2 and all(b == y + slope * (a - x) for a, b in points):
                fits.append((abs(slope), slope * (size - x) + y))
        if not fits:
            raise _Unlike
        return min(fits, key=lambda fit: fit[0])[1]


def _products(shapes: Sequence[Any]) -> Iterator[Any]:
    """Of each run of neighbouring sizes, the shortest first."""
    for count, shape in itertools.product(range(1, 1 + max(map(len, shapes))), shapes):
        yield from (math.prod(shape[start : start + count]) for start in range(len(shape) - count + 1))
