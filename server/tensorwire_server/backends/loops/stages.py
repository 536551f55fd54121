"""A loop, as the launches that run it.

Usually that is one. But where threads share a reduction, none of them can know its result. Each pass is then a launch
that stores its reductions, and later launches compute the elementwise nodes afresh. So nothing that is held in between
is larger than a reduction's result, times the segments.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorwire_server.backends.base import Axes
from tensorwire_server.backends.loops.assembly import Loop, Store
from tensorwire_server.backends.loops.graph import Expr, Graph, Stream, depths, needed
from tensorwire_shared.dtypes import DType


class Strategy(NamedTuple):
    """How a place runs a reduction. It must follow from the sizes and axes alone, since it sets the order of a sum."""

    segments: int = 1
    many_passes: bool = True  # whether one launch can go over the reduced axes again


class Stages(NamedTuple):
    loops: list[Loop]
    temporaries: list[tuple[tuple[int, ...], DType]]  # for the slots after the results'


def staged(loop: Loop, strategy: Strategy, first_free_slot: int) -> Stages:
    nodes, depth, kept = loop.graph.nodes, depths(loop.graph.nodes), loop.kept
    every = tuple(range(len(loop.sizes)))
    reductions = [id for id in needed(nodes, [store.node for store in loop.stores], {}) if nodes[id].op == "reduce"]
    passes = max([depth[id] for id in reductions], default=0)
    full = [store for store in loop.stores if store.stream.axes == every]
    small = [store for store in loop.stores if store.stream.axes != every]
    consumed = any(depth[store.node] == passes for store in full)
    if not passes or (strategy.segments == 1 and (strategy.many_passes or (passes == 1 and not consumed))):
        parts = [(loop.reduced, loop.stores)] if passes else [((), tuple(full))]
        loops = [_part(loop, every, axes, stores, {}) for axes, stores in parts if stores]
        return Stages(loops if passes or not small else [_part(loop, kept, (), small, {}), *loops], [])

    stages, known = Stages([], []), dict[int, Stream]()
    sizes = tuple(loop.sizes[axis] for axis in kept)

    def temporary(id: int, shape: tuple[int, ...]) -> Stream:
        stages.temporaries.append((shape, nodes[id].dtype))
        return Stream(first_free_slot + len(stages.temporaries) - 1, kept, nodes[id].dtype)

    for number in range(1, passes + 1):
        ids = [id for id in reductions if depth[id] == number]
        partial = {id: temporary(id, (strategy.segments, *sizes)) for id in ids}
        stores = [Store(id, stream) for id, stream in partial.items()]
        # An operand's storage may be a result's, so those are written only by the last loop over all of them.
        stores += full if number == passes and not consumed else []
        stages.loops.append(_part(loop, every, loop.reduced, stores, known, strategy.segments))
        if strategy.segments > 1 and number == passes and not consumed:
            stages.loops.append(_combining(loop, small, known, partial, strategy.segments))
            return stages
        if strategy.segments > 1:
            whole = {id: temporary(id, sizes) for id in ids}
            stores = [Store(id, stream) for id, stream in whole.items()]
            stages.loops.append(_combining(loop, stores, known, partial, strategy.segments))
            partial = whole
        known.update(partial)
    if small:
        stages.loops.append(_part(loop, kept, (), small, known))
    if consumed:
        stages.loops.append(_part(loop, every, (), full, known))
    return stages


def _part(
    loop: Loop, axes: Axes, reduced: Axes, stores: Sequence[Store], known: Mapping[int, Stream], segments: int = 1
) -> Loop:
    """The loop over some of the axes that computes only the `stores`, and loads the nodes that are `known`."""
    graph, places = Graph(), {axis: n for n, axis in enumerate(axes)}
    copied = _copied(loop, stores, graph, places, known, {})
    return Loop(tuple(loop.sizes[axis] for axis in axes), reduced, graph, copied, segments)


def _combining(
    loop: Loop, stores: Sequence[Store], known: Mapping[int, Stream], partial: Mapping[int, Stream], segments: int
) -> Loop:
    """The loop that reduces the segments' results, and goes on from there to the `stores`."""
    graph, places = Graph(), {axis: n for n, axis in enumerate(loop.kept, 1)}
    every = tuple(range(len(places) + 1))
    whole = {
        id: graph.load(stream._replace(axes=every)).apply("reduce", data=loop.graph.nodes[id].data)
        for id, stream in partial.items()
    }
    sizes = (segments, *[loop.sizes[axis] for axis in loop.kept])
    return Loop(sizes, (0,), graph, _copied(loop, stores, graph, places, known, whole))


def _copied(
    loop: Loop,
    stores: Sequence[Store],
    graph: Graph,
    places: Mapping[int, int],
    known: Mapping[int, Stream],
    copies: dict[int, Expr],
) -> tuple[Store, ...]:
    def moved(stream: Stream) -> Stream:
        return stream._replace(axes=tuple(places[axis] for axis in stream.axes))

    source, roots = loop.graph, [store.node for store in stores]
    wanted = needed(source.nodes, roots, {*known, *copies})
    for id in sorted(known.keys() & {*roots, *(arg for user in wanted for arg in source.nodes[user].args)}):
        copies[id] = graph.load(moved(known[id]))
    for id in wanted:
        node = source.nodes[id]
        if node.op in ("load", "position"):
            copies[id] = graph.load(moved(source.streams[node.data]))
        elif node.op == "argument":
            copies[id] = graph.argument(node.data, source.arguments[node.data])
        else:
            copies[id] = graph.add(node.op, node.dtype, [copies[arg] for arg in node.args], node.data)
    return tuple(Store(copies[store.node].id, moved(store.stream)) for store in stores)
