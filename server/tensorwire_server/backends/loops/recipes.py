"""How an op says what its loop computes."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorwire_server.backends.base import Axes, Space
from tensorwire_server.backends.loops.graph import Argument, Expr, Graph, Stream
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.dtypes import DType
from tensorwire_shared.specs import Shape, Spec


@dataclass(frozen=True, slots=True)
class Case:
    """A call and its specs, which is all that the choice of a kernel may depend on."""

    call: Call
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def attrs(self) -> dict[str, Any]:
        return self.call.attrs

    @property
    def out(self) -> Spec:
        return self.outputs[0]

    @property
    def dtype(self) -> DType:
        """To compute in: the result's, or float32 for a 16-bit float."""
        return dtypes.working(self.out.dtype)


class Number(NamedTuple):
    """An operand that is a Python number. Its value comes at each launch."""

    slot: int
    special: Hashable  # what the recipe's `special` made of its value


@dataclass(frozen=True, slots=True)
class Context(Case):
    """A recipe's first argument. The operands follow it as expressions or Numbers, and the attributes are keywords."""

    graph: Graph
    space: Space
    axes: Axes  # for each axis of the op's own space, that of the loop which it is part of

    @property
    def count(self) -> int:
        """How many elements each reduction takes in."""
        return math.prod(self.space.sizes[axis] for axis in self.space.reduced)

    def cast(self, operand: Expr | Number, dtype: DType | None = None) -> Expr:
        """An operand in `dtype`, by default the one to compute in. A number is rounded to a 16-bit float."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(operand, Expr):
            return operand.cast(dtypes.working(dtype))
        return self.graph.argument((operand.slot, dtype), Argument(dtypes.working(dtype), _reader(operand.slot, dtype)))

    def given(self, value: Any, dtype: DType | None = None) -> Expr:
        """A number that follows from the sizes or attributes. Unlike a constant, it is not part of the code."""
        dtype = self.dtype if dtype is None else dtype
        with np.errstate(over="ignore"):
            exact = dtype.type(value).item()
        return self.computed(lambda operands: exact, dtype)

    def divisor(self) -> Expr:
        """The count, under a name: it is the same for every op in a loop, so equal means become one node."""
        count = float(self.dtype.type(self.count))
        return self.computed(lambda operands: count, self.dtype, "count")

    def computed(self, value: Callable[[Sequence[Any]], Any], dtype: DType, name: Hashable = None) -> Expr:
        """A number that the host computes at each launch, from the operands in their slots."""
        return self.graph.argument(name or object(), Argument(dtype, value))

    def position(self, axes: Axes | None = None) -> Expr:
        """How many elements come before this one, in C order, along the op's axes: by default all."""
        chosen = self.axes if axes is None else tuple(self.axes[axis] for axis in axes)
        return self.graph.load(Stream(None, chosen, dtypes.int64))


def _reader(slot: int, dtype: DType) -> Callable[[Sequence[Any]], Any]:
    """Converts as NumPy does, so an integer that does not fit raises OverflowError."""
    convert = dtype.type
    if dtypes.KIND[dtype] == "f":
        return lambda operands: float(convert(float(operands[slot])))
    return lambda operands: int(convert(operands[slot]))


def space_of(shape: Shape, reduced: Sequence[int], inputs: Sequence[Shape | None], outputs: Sequence[Shape]) -> Space:
    """The loop over `shape`, for operands and results whose shapes broadcast to it. None stands for a number."""
    long = [axis for axis, size in enumerate(shape) if size != 1]

    def placed(own: Shape) -> Axes:
        return tuple(long.index(axis) for axis, size in enumerate(own, len(shape) - len(own)) if size != 1)

    return Space(
        tuple(shape[axis] for axis in long),
        tuple(n for n, axis in enumerate(long) if axis in reduced),
        tuple(None if own is None else placed(own) for own in inputs),
        tuple(map(placed, outputs)),
    )


def shapes_of(specs: Sequence[Spec]) -> list[Shape | None]:
    return [None if spec.weak else spec.shape for spec in specs]


def kept(shape: Shape, reduced: Sequence[int]) -> Shape:
    return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))


def elementwise_space(case: Case) -> Space | None:
    return space_of(case.out.shape, (), shapes_of(case.inputs), [case.out.shape])


def reducing_space(case: Case, shape: Shape, reduced: Sequence[int], outputs: Sequence[Shape]) -> Space | None:
    """None where there is nothing to reduce, since such an op would take on the axes of the group that it joined."""
    space = space_of(shape, reduced, shapes_of(case.inputs), outputs)
    return space if space.reduced else None


@dataclass(frozen=True, slots=True)
class Recipe:
    build: Callable[..., Expr | Sequence[Expr]]  # its results are rounded to their specs' dtypes afterwards
    space: Callable[[Case], Space | None] = elementwise_space  # None: this case has no loop
    # For a case in which some values of a Number need other code: from the value to one of a few kinds.
    special: Callable[[Case, int], Callable[[Any], Hashable] | None] = lambda case, position: None
    exact: Callable[[Case], bool] = lambda case: False  # whether its bits are sure to be the reference kernel's


RECIPES: dict[str, Recipe] = {}
_F = TypeVar("_F", bound=Callable[..., Any])


def recipe(*names: str, table: dict[str, Recipe] = RECIPES, **options: Any) -> Callable[[_F], _F]:
    def register(build: _F) -> _F:
        table.update(dict.fromkeys(names, Recipe(build, **options)))
        return build

    return register


def find(case: Case, table: Mapping[str, Recipe] = RECIPES) -> tuple[Recipe, Space] | None:
    found = table.get(case.name)
    if found is None or case.call.variables or case.out.weak:
        return None
    if not all(spec.size and spec.kind != "c" for spec in case.inputs + case.outputs):
        return None
    space = found.space(case)
    return None if space is None else (found, space)
