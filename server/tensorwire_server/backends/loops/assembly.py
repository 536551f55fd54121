"""From a group of ops to one graph."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorwire_server.backends.base import Axes, Group, Kernel
from tensorwire_server.backends.loops.graph import Expr, Graph, Stream
from tensorwire_server.backends.loops.recipes import Case, Context, Number, Recipe


class Store(NamedTuple):
    node: int
    stream: Stream


@dataclass(frozen=True, slots=True)
class Loop:
    """A graph, the sizes to walk it over, and what to keep. A store has every axis, or those that are not reduced."""

    sizes: tuple[int, ...]
    reduced: Axes
    graph: Graph
    stores: tuple[Store, ...]
    segments: int = 1  # if more, each part of the reduced axes has results of its own, along the stores' first axis

    @property
    def kept(self) -> Axes:
        return tuple(axis for axis in range(len(self.sizes)) if axis not in self.reduced)


def _recipe_of(kernel: Kernel) -> Recipe:
    assert isinstance(kernel.recipe, Recipe)
    return kernel.recipe


def special_numbers(group: Group) -> dict[tuple[int, int], tuple[int, Callable[[Any], Hashable]]]:
    """By step and position, the operands whose value can change the graph: their slots, and what classifies them."""
    found = {}
    for step, (kernel, slots) in enumerate(group.steps):
        case = Case(kernel.call, kernel.inputs, kernel.outputs)
        for position, spec in enumerate(kernel.inputs):
            if spec.weak and (classify := _recipe_of(kernel).special(case, position)):
                found[step, position] = slots[position], classify
    return found


def assemble(group: Group, specials: dict[tuple[int, int], Hashable], done: Sequence[int] = ()) -> Loop:
    """The operands keep their slots, and the results are stored to the slots that follow them.

    The steps that are `done` have run already. Each has one result, which is loaded from the slots after those.
    """
    spaces = [kernel.space for kernel, _ in group.steps if kernel.space is not None]
    whole = max(spaces, key=lambda space: (len(space.reduced), len(space.sizes)))
    graph, made = Graph(), dict[int, tuple[Expr, Axes]]()
    for step, ((kernel, slots), space) in enumerate(zip(group.steps, spaces, strict=True)):
        axes = whole.place(space)
        assert axes is not None
        if step in done:
            source = len(group.inputs) + len(group.outputs) + done.index(step)
            stream = Stream(source, _moved(space.results[0], axes), kernel.outputs[0].dtype)
            made[len(group.inputs) + len(made)] = graph.load(stream).widened(stream.dtype), stream.axes
            continue
        operands: list[Expr | Number] = []
        for position, (slot, spec, own) in enumerate(zip(slots, kernel.inputs, space.operands)):
            if own is None:
                operands.append(Number(slot, specials.get((step, position))))
            elif slot in made:
                operands.append(made[slot][0])
            else:
                operands.append(graph.load(Stream(slot, _moved(own, axes), spec.dtype)).widened(spec.dtype))
        context = Context(kernel.call, kernel.inputs, kernel.outputs, graph, space, axes)
        built = _recipe_of(kernel).build(context, *operands, **kernel.call.attrs)
        for result, spec, own in zip([built] if isinstance(built, Expr) else built, kernel.outputs, space.results):
            made[len(group.inputs) + len(made)] = result.rounded(spec.dtype), _moved(own, axes)
    specs = group.specs
    stores = [
        Store(made[slot][0].stored(specs[slot].dtype).id, Stream(target, made[slot][1], specs[slot].dtype))
        for target, slot in enumerate(group.outputs, len(group.inputs))
    ]
    return Loop(whole.sizes, whole.reduced, graph, tuple(stores))


def _moved(own: Axes, axes: Sequence[int]) -> Axes:
    return tuple(axes[axis] for axis in own)
