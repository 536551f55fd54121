"""Branches and loops. In a program they run on the server; eagerly they are Python's own, and wait for each test."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorwire import tree
from tensorwire.autograd.engine import dense, own, propagate
from tensorwire.functions.creation import asarray, zeros_like
from tensorwire.static.numbers import FixedFloat, symbol
from tensorwire.static.region import Region, current_region, values_of
from tensorwire.static.sharing import BranchSharing
from tensorwire.tensor.base import Tensor, in_manner_of
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.dispatch import dispatch
from tensorwire.tensor.ops import destination, moved, strong
from tensorwire.tensor.rules import refuse_gradient
from tensorwire.tensor.scope import entering, grad_enabled, no_grad, scope
from tensorwire.tensor.tape import Gradients, Node, link
from tensorwire_shared.attributes import Var
from tensorwire_shared.blocks import Block
from tensorwire_shared.dtypes import promote
from tensorwire_shared.errors import ProgramError, brief
from tensorwire_shared.specs import WEAK, Spec

refuse_gradient("while_loop", "a loop keeps nothing of its iterations; for a fixed number of them, use tw.scan")
refuse_gradient("run", "an executor keeps no history; build the gradients into the program with static.gradients")


def _number_spec(value: Any) -> Spec | None:
    if isinstance(value, Tensor):
        return value._value.spec if value._value.spec.weak else None
    return WEAK.get(float if type(value) is FixedFloat else type(value))


def _as_tensor(value: Any, like: Any = None) -> Tensor:
    """A number takes the dtype of the tensor `like`, if it would in arithmetic."""
    if not isinstance(like, Tensor) or _number_spec(like):
        return to_tensor(value)
    spec = _number_spec(value)
    dtype = like.dtype if spec and promote(like.dtype, spec.promotes_as) == like.dtype else None
    if isinstance(value, Tensor):
        return asarray(value, dtype, device=like.place) if spec else value
    return to_tensor(value, dtype=dtype, near=like)


def _settled(region: Region, value: Any, like: Any = None) -> Tensor:
    """A result of a block as a tensor of that block, which later writes leave alone."""
    return own(strong(region.local(_as_tensor(value, like))))  # type: ignore[no-any-return]


def _close(
    regions: Sequence[Region], leading: Sequence[Sequence[Tensor]], results: Sequence[Sequence[Tensor]]
) -> tuple[list[Block], list[Tensor]]:
    """Blocks that take their `leading` parameters and then the same captures, and the outer tensors for those."""
    sources = {}
    for region, outputs in zip(regions, results):
        needed = region.needed(values_of(outputs))
        sources.update({key: c.source for key, c in region.captures.items() if c.initial._value.id in needed})
    blocks = [
        region.block(values_of([*params, *map(region.local, sources.values())]), values_of(outputs))
        for region, params, outputs in zip(regions, leading, results)
    ]
    return blocks, list(sources.values())


def emit_blocks(name: str, inputs: Sequence[Tensor], sources: Sequence[Any], **blocks: Any) -> list[Tensor]:
    captures = tuple(Var(len(inputs) + n) for n in range(len(sources)))
    near = None if scope.get().region else next(x for x in (*inputs, *sources) if isinstance(x, Tensor))
    return dispatch(name, [*inputs, *sources], {**blocks, "captures": captures, "place": destination(None, near)[1]})


def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """`true_fn()` if the one element of `pred` is true, else `false_fn()`.

    In a program both are traced, and must give the same containers, shapes and dtypes. Neither may write to a tensor
    from outside it. Gradients follow the branch that is taken.
    """
    parent, guard = current_region(), scope.get().place
    if parent is None or not isinstance(pred, Tensor):
        return true_fn() if pred else false_fn()
    pred, regions = parent.local(pred), [Region(parent), Region(parent)]
    with entering(regions[0], guard):
        returned, structure = tree.flatten(true_fn())
        leaves = [x if _is_static(x) or _number_spec(x) else _settled(regions[0], x) for x in returned]
    with entering(regions[1], guard):
        others = tree.aligned(false_fn(), structure, "the results of both branches")
        for x, y in zip(leaves, others):
            if (_is_static(x) or _is_static(y)) and not (type(x) is type(y) and x == y):
                raise ProgramError(f"cond: one branch gives {brief(x)} where the other gives {brief(y)}")
        pairs = [(x, y) for x, y in zip(leaves, others) if not _is_static(x)]
        second = [_settled(regions[1], _widened(y, x), x) for x, y in pairs]
    with entering(regions[0], guard):
        first = [_settled(regions[0], x, y) for (x, _), y in zip(pairs, second)]
    given = [[x for x in row if not _is_static(x)] for row in (returned, others)]
    sharing = BranchSharing(regions, given)
    outputs = _branch(symbol(pred._value), regions, sharing.with_scalars([first, second]))
    results = iter(sharing.linked(outputs))
    for out, x, y in zip(outputs, first, second):
        out._manner = x._manner or y._manner
    return tree.unflatten(structure, [x if _is_static(x) else next(results) for x in leaves])


def _widened(value: Any, other: Any) -> Any:
    """Two numbers, such as 0.5 and 0, meet in the wider dtype."""
    one, two = _number_spec(value), _number_spec(other)
    return asarray(value, promote(one.dtype, two.dtype)) if one and two and one is not two else value


def _is_static(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, str)


def _branch(pred: Tensor, regions: Sequence[Region], results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    if not results[0]:
        return []
    blocks, sources = _close(regions, [(), ()], results)
    with no_grad():
        outputs = emit_blocks("cond", [pred], sources, branches=tuple(blocks))
    tracked = [any(x._edge is not None for x in pair) for pair in zip(*results)]
    if grad_enabled.get() and any(tracked):
        node = _CondNode("cond", sources, outputs, _Saved(pred, regions, results, sources))
        link(node, [out if is_tracked else None for out, is_tracked in zip(outputs, tracked)])
    return outputs


class _Saved(NamedTuple):
    pred: Tensor
    regions: Sequence[Region]
    results: Sequence[Sequence[Tensor]]
    sources: Sequence[Tensor]


class _CondNode(Node[_Saved]):
    """Its backward pass is another cond, whose branches are the first ones with their own backward passes added."""

    def backward(self, saved: _Saved, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
        pred, regions, results, sources = saved
        chosen = [source for source, is_wanted in zip(sources, wanted) if is_wanted]
        found: list[list[Any]] = []
        for region, outputs in zip(regions, results):
            with entering(region):
                pairs = [(out, region.local(g)) for out, g in zip(outputs, grads) if g is not None]
                edges = [region.local(source)._edge for source in chosen]
                reached = propagate(
                    [out for out, _ in pairs], [g for _, g in pairs], set(filter(None, edges)), True, True
                )
                found.append([edge and dense(reached.get(edge)) for edge in edges])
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
        if result is None:
            raise ProgramError("while_loop: the body must return the loop variables, not None")
        bare = not several or (len(arguments) == 1 and not isinstance(result, list | tuple))
        return tree.aligned([result] if bare else result, structure, "the loop variables")

    parent, guard = current_region(), scope.get().place
    near = next((x for x in leaves if isinstance(x, Tensor) and not _number_spec(x)), None)
    if parent is None:
        state = [own(to_tensor(leaf, near=near)) for leaf in leaves]
        while cond(*tree.unflatten(structure, state)):
            state = [own(_as_tensor(new, x)) for new, x in zip(advance(state), state)]
    else:
        state = [_settled(parent, to_tensor(leaf, near=near)) for leaf in leaves]
        state = [moved(x, guard) for x in state] if parent.floating else state
        regions, params = [Region(parent), Region(parent)], []
        for region in regions:
            region.iteration = region.parameter(WEAK[int])
            params.append([region.iteration, *(in_manner_of(x, region.parameter(x._value.spec)) for x in state)])
        with entering(regions[0], guard):
            test = [_settled(regions[0], cond(*tree.unflatten(structure, map(own, params[0][1:]))))]
        with entering(regions[1], guard):
            step = [_settled(regions[1], new, x) for new, x in zip(advance(list(map(own, params[1][1:]))), state)]
        blocks, sources = _close(regions, params, [test, step])
        state = emit_blocks("while_loop", state, sources, cond=blocks[0], body=blocks[1])
    result = tree.unflatten(structure, state)
    return result if several else result[0]
