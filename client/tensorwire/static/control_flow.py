"""Branches and loops. In a program they run on the server; eagerly they are Python's own, and wait for each test."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorwire import tree
from tensorwire.autograd.engine import dense, own, propagate
from tensorwire.autograd.tape import REFUSED, Node, link
from tensorwire.dispatch import destination, dispatch, moved, strong
from tensorwire.functions.creation import to_tensor, zeros_like
from tensorwire.scope import entering, grad_enabled, no_grad, scope
from tensorwire.static.region import Region, symbol
from tensorwire.tensor import Tensor
from tensorwire_shared.attributes import Var
from tensorwire_shared.blocks import Block
from tensorwire_shared.errors import ProgramError
from tensorwire_shared.specs import WEAK

REFUSED["while_loop"] = "a loop keeps nothing of its iterations; write a fixed number of them as a Python loop"
REFUSED["run"] = "an executor keeps no history; build the gradients into the program with static.gradients"


def _settled(region: Region, value: Any, like: Tensor | None = None) -> Tensor:
    """A result of a block as a tensor of that block, which later writes leave alone."""
    dtype = like.dtype if like is not None and type(value) in WEAK else None
    return own(strong(region.local(to_tensor(value, dtype=dtype))))  # type: ignore[no-any-return]


def _close(
    regions: Sequence[Region], leading: Sequence[Sequence[Tensor]], results: Sequence[Sequence[Tensor]]
) -> tuple[list[Block], list[Tensor]]:
    """Blocks that take their `leading` parameters and then the same captures, and the outer tensors for those."""
    sources = {}
    for region, outputs in zip(regions, results):
        needed = region.needed(outputs)
        sources.update({key: c.source for key, c in region.captures.items() if c.initial._value.id in needed})
    blocks = [
        region.block([*params, *map(region.local, sources.values())], outputs)
        for region, params, outputs in zip(regions, leading, results)
    ]
    return blocks, list(sources.values())


def _emit(name: str, inputs: Sequence[Tensor], sources: Sequence[Tensor], **blocks: Any) -> list[Tensor]:
    captures = tuple(Var(len(inputs) + n) for n in range(len(sources)))
    return dispatch(name, [*inputs, *sources], {**blocks, "captures": captures, "place": destination(None)[1]})


def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """`true_fn()` if the one element of `pred` is true, else `false_fn()`.

    In a program both are traced, and must give the same containers, shapes and dtypes. Neither may write to a tensor
    from outside it. Gradients follow the branch that is taken.
    """
    parent, guard = scope.get()
    if parent is None or not isinstance(pred, Tensor):
        return true_fn() if pred else false_fn()
    pred, regions = parent.local(pred), [Region(parent), Region(parent)]
    with entering(regions[0], guard):
        leaves, structure = tree.flatten(true_fn())
        first = [_settled(regions[0], leaf) for leaf in leaves if leaf is not None]
    with entering(regions[1], guard):
        others = tree.aligned(false_fn(), structure, "the results of both branches")
        if [leaf is None for leaf in leaves] != [leaf is None for leaf in others]:
            raise ProgramError("cond: one branch gives None where the other gives a tensor")
        second = [_settled(regions[1], leaf, x) for leaf, x in zip([o for o in others if o is not None], first)]
    outputs = iter(_branch(symbol(pred._value), regions, [first, second]))
    return tree.unflatten(structure, [None if leaf is None else next(outputs) for leaf in leaves])


def _branch(pred: Tensor, regions: Sequence[Region], results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    if not results[0]:
        return []
    blocks, sources = _close(regions, [(), ()], results)
    with no_grad():
        outputs = _emit("cond", [pred], sources, branches=tuple(blocks))
    tracked = [any(x._edge is not None for x in pair) for pair in zip(*results)]
    if grad_enabled.get() and any(tracked):
        node = _CondNode("cond", sources, outputs)
        node.saved = pred, regions, results, sources
        link(node, [out if is_tracked else None for out, is_tracked in zip(outputs, tracked)])
    return outputs


class _CondNode(Node):
    """Its backward pass is another cond, whose branches are the first ones with their own backward passes added."""

    def backward(self, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        pred, regions, results, sources = self.saved
        chosen = [source for source, is_wanted in zip(sources, wanted) if is_wanted]
        found = []
        for region, outputs in zip(regions, results):
            with entering(region):
                pairs = [(out, region.local(g)) for out, g in zip(outputs, grads) if g is not None]
                edges = [region.local(source)._edge for source in chosen]
                reached = propagate([out for out, _ in pairs], [g for _, g in pairs], edges, True, True)
                found.append([dense(reached.get(edge)) for edge in edges])
        present = [any(g is not None for g in pair) for pair in zip(*found)]
        for region, row in zip(regions, found):
            with entering(region):
                row[:] = [zeros_like(x) if g is None else g for g, x, there in zip(row, chosen, present) if there]
        computed = iter(_branch(pred, regions, found))
        for_chosen = (next(computed) if there else None for there in present)
        return [next(for_chosen) if is_wanted else None for is_wanted in wanted]


def while_loop(cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Any) -> Any:
    """While `cond(*loop_vars)` is true, replace the variables by `body(*loop_vars)`. Gives the last ones.

    The variables may be nested containers. In a program each keeps its shape and dtype, the body may not write to a
    tensor from outside it, and there is no gradient through the loop.
    """
    several = isinstance(loop_vars, list | tuple)
    leaves, structure = tree.flatten(loop_vars if several else [loop_vars])

    def advance(state: Sequence[Tensor]) -> list[Any]:
        arguments = tree.unflatten(structure, state)
        result = body(*arguments)
        bare = not several or (len(arguments) == 1 and not isinstance(result, list | tuple))
        return tree.aligned([result] if bare else result, structure, "the loop variables")

    parent, guard = scope.get()
    if parent is None:
        state = [own(to_tensor(leaf)) for leaf in leaves]
        while cond(*tree.unflatten(structure, state)):
            state = [
                to_tensor(new, dtype=x.dtype if type(new) in WEAK else None, near=x)
                for new, x in zip(advance(state), state)
            ]
    else:
        state = [_settled(parent, leaf) for leaf in leaves]
        state = [moved(x, guard) for x in state] if parent.floating else state
        regions, params = [Region(parent), Region(parent)], []
        for region in regions:
            region.iteration = region.parameter(WEAK[int])
            params.append([region.iteration, *(region.parameter(x._value.spec) for x in state)])
        with entering(regions[0], guard):
            test = [_settled(regions[0], cond(*tree.unflatten(structure, map(own, params[0][1:]))))]
        with entering(regions[1], guard):
            step = [_settled(regions[1], new, x) for new, x in zip(advance(list(map(own, params[1][1:]))), state)]
        blocks, sources = _close(regions, params, [test, step])
        state = _emit("while_loop", state, sources, cond=blocks[0], body=blocks[1])
    result = tree.unflatten(structure, state)
    return result if several else result[0]
