"""`vmap`: trace a function for one example, and run its ops on all of them at once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorwire import tree
from tensorwire.autograd.engine import own
from tensorwire.functions.arguments import integer
from tensorwire.functions.manipulation import moveaxis
from tensorwire.static.region import current_region, values_of
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import local
from tensorwire.tensor.scope import entering, grad_enabled, scope
from tensorwire.tensor.tape import Gradients, Leaf, Node, link
from tensorwire.tracing.batching import EXAMPLE, Stacked, run_with_sums
from tensorwire.tracing.closure import Closure, Pair, is_data, outward, rebuilt, taken
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief
from tensorwire_shared.ops.shapes import normal_axis, stated
from tensorwire_shared.specs import WEAK, Size


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Make a function that gives what a loop of `fn` over slices of its arguments would, stacked.

    `in_axes` is the axis to slice, or None for an argument that every call gets whole. It may be a tuple with an entry
    for each positional argument, and an entry may be nested as its argument is. Keyword arguments are sliced along
    their first axis. `out_axes` says in the same way where the new axis goes in the results.
    """
    if not callable(fn):
        raise InvalidTypeError(f"vmap takes a function, not a {type(fn).__name__}")

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten((args, kwargs))
        axes = _axes_for(args, in_axes, "in_axes") + _axes_for(kwargs, 0, "in_axes")
        sliced = [n for n, axis in enumerate(axes) if axis is not None and is_data(leaves[n])]
        closure = Closure("vmap", leaves)
        closure.iteration = closure.parameter(WEAK[int])
        rows = [closure.row_of(_examples_first(taken(leaves[n], leaves), axes[n])) for n in sliced]
        size = common_length([pair.outer for pair in rows], "vmap")
        for n, pair in zip(sliced, rows):
            leaves[n] = closure.read_only(pair.inner)
        with entering(closure, scope.get().place):
            args, kwargs = tree.unflatten(structure, leaves)
            result = fn(*args, **kwargs)
            returned, structure = tree.flatten(result)
            outputs = [closure.result(leaf) for leaf in returned if is_data(leaf)]
        whole = closure.outside()
        closure.check_gradients(rows, whole)
        targets = [axis for axis, leaf in zip(_axes_for(result, out_axes, "out_axes"), returned) if is_data(leaf)]
        varying = {closure.iteration._value.id, *(pair.inner._value.id for pair in rows)}
        each, same = ([out for out, axis in zip(outputs, targets) if (axis is None) == flag] for flag in (False, True))
        if not varying.isdisjoint(closure.needed(values_of(same)) if same else ()):
            raise InvalidArgumentError("vmap: a result differs between the examples, so its out_axes cannot be None")
        stacked = iter(Mapping(closure, rows, whole, each, [False] * len(each), size).run())
        shared = iter(Mapping(closure, [], whole, same, [True] * len(same), 1).run() if same else ())
        results = [next(shared) if axis is None else _moved_to(next(stacked), axis) for axis in targets]
        return rebuilt(structure, returned, results)

    return call


def _axes_for(value: Any, axes: Any, name: str) -> list[int | None]:
    """One for each leaf."""
    if not isinstance(axes, list | tuple | dict):
        return [None if axes is None else integer(axes)] * len(tree.flatten(value)[0])
    if isinstance(axes, dict) and isinstance(value, dict) and axes.keys() == value.keys():
        return [axis for key in value for axis in _axes_for(value[key], axes[key], name)]
    if isinstance(axes, list | tuple) and isinstance(value, list | tuple) and len(axes) == len(value):
        return [axis for item, entry in zip(value, axes) for axis in _axes_for(item, entry, name)]
    found = f"a {type(value).__name__} of {len(value)}" if isinstance(value, list | tuple | dict) else "one value"
    raise InvalidArgumentError(f"vmap: {name} has {brief(axes)} where there is {found}")


def _examples_first(x: Tensor, axis: int | None) -> Tensor:
    if not x.ndim:
        raise InvalidArgumentError(
            "vmap cannot slice a number; give None for it in in_axes, or bind a keyword with functools.partial, and "
            "pass a list of numbers as one array"
        )
    axis = normal_axis(axis or 0, x.ndim)
    return own(moveaxis(x, axis, 0)) if axis else x


def _moved_to(x: Tensor, axis: int) -> Tensor:
    return moveaxis(x, 0, axis) if axis else x


def common_length(tensors: Sequence[Tensor], name: str) -> Size:
    lengths = list(dict.fromkeys(stated(x.shape[:1], name)[0] for x in tensors))
    if len(lengths) != 1:
        problem = f"the lengths {' and '.join(map(str, lengths))} differ" if lengths else "there is no tensor to slice"
        raise InvalidArgumentError(f"{name}: {problem}")
    return lengths[0]


class Mapping(NamedTuple):
    """Outputs of a closure, for each example."""

    closure: Closure
    rows: list[Pair]
    whole: list[Pair]
    outputs: list[Tensor]
    summed: list[bool]  # for each output, whether it is added up rather than stacked
    size: Size

    @property
    def inputs(self) -> list[Pair]:
        return [*self.rows, *(pair for pair in self.whole if isinstance(pair.outer, Tensor))]

    def run(self) -> list[Tensor]:
        params = [pair.inner for pair in (*self.rows, *self.whole)]
        operands = [*(Stacked(pair.outer) for pair in self.rows), *(pair.outer for pair in self.whole)]
        if self.closure.iteration is not None:
            params.append(self.closure.iteration)
            operands.append(EXAMPLE)
        with entering(current_region()):
            found = run_with_sums(self.closure.closed(params, self.outputs), operands, self.size, self.summed)
        results = [outward(out, Tensor(local(x)._value)) for out, x in zip(self.outputs, found)]
        if grad_enabled.get():
            node = _MapNode("vmap", [pair.outer for pair in self.inputs], results, self)
            link(node, [x if out._edge else None for x, out in zip(results, self.outputs)])
        return results


class _MapNode(Node[Mapping]):
    """Its backward pass is the closure's, mapped in turn. That repeats as much of the forward pass as it needs."""

    def backward(self, saved: Mapping, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
        closure, rows, whole = saved.closure, list(saved.rows), list(saved.whole)
        outputs, weights = [], []
        for out, is_sum, g in zip(saved.outputs, saved.summed, grads):
            if g is not None:
                outputs.append(out)
                weights.append(closure.parameter(out._value.spec, (Leaf(), 0)))
                (whole if is_sum else rows).append(Pair(weights[-1], g))
        chosen = [n for n, is_wanted in enumerate(wanted) if is_wanted]
        found = closure.pull_back(outputs, weights, [saved.inputs[n].inner for n in chosen], grad_enabled.get())
        reached = {n: g for n, g in zip(chosen, found) if g is not None}
        summed = [n >= len(saved.rows) for n in reached]
        results = Mapping(closure, rows, whole + closure.outside(), list(reached.values()), summed, saved.size).run()
        return list(map(dict(zip(reached, results)).get, range(len(wanted))))
