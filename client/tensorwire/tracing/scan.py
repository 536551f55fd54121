"""`scan`: one loop on the server over the rows of tensors, with a gradient."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from tensorwire import tree
from tensorwire.autograd.engine import own
from tensorwire.core.sink import Value
from tensorwire.functions.arguments import size
from tensorwire.static.region import current_region
from tensorwire.tensor.base import NUMBER, Tensor, in_manner_of
from tensorwire.tensor.ops import is_weak, moved, zeros_as
from tensorwire.tensor.scope import entering, grad_enabled, scope
from tensorwire.tensor.tape import Edge, Gradients, Leaf, Node, link, reached_from
from tensorwire.tracing.closure import Closure, Pair, is_data, outward, rebuilt, taken
from tensorwire.tracing.looping import interpret, loop_over, reissue, tagged
from tensorwire.tracing.vmap import common_length
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, ProgramError
from tensorwire_shared.specs import WEAK, WEAK_BY_KIND, Size


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any = None, *, length: Any = None, reverse: bool = False
) -> tuple[Any, Any]:
    """For each `x` along the first axis of `xs`, `carry, y = fn(carry, x)`. Gives the last carry and the `y`s, stacked.

    The carry starts as `init`, and keeps its shapes and dtypes; a Python number there takes the dtype that `fn` makes
    of it. All may be nested containers, and `y` may be None. With no `xs`, give the `length`. With `reverse` the loop
    starts at the end, and each `y` still lands at the position of its `x`.
    """
    (state, nesting), (leaves, sequence_nesting) = tree.flatten(init), tree.flatten(xs)
    if any(type(leaf) in WEAK for leaf in leaves):
        raise InvalidArgumentError("scan cannot slice a number; pass a list of numbers as one array")
    others = [*leaves, *state]
    sequences = [taken(leaf, others) for leaf in leaves if is_data(leaf)]
    steps = _length(sequences, length)
    starts = [_start(leaf, others) for leaf in state if is_data(leaf)]

    def trace() -> tuple[_Loop, Any]:
        closure = Closure("scan", others)
        closure.iteration = closure.parameter(WEAK[int])
        carried, rows = [_carry(closure, x) for x in starts], list(map(closure.row_of, sequences))
        with entering(closure, scope.get().place):
            carry = rebuilt(nesting, state, [own(x) for x, _ in carried])
            result = fn(carry, rebuilt(sequence_nesting, leaves, [closure.read_only(x) for x, _ in rows]))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ProgramError("scan: the function must return (carry, y), and y may be None")
            given = tree.aligned(result[0], nesting, "the carry")
            if list(map(is_data, given)) != list(map(is_data, state)):
                raise ProgramError("scan: the carry must keep one structure, with None only where init has it")
            new = [_new_carry(closure, x, old) for x, (old, _) in zip(filter(is_data, given), carried)]
            stacked = [closure.result(leaf) for leaf in tree.flatten(result[1])[0] if is_data(leaf)]
        whole = closure.outside()
        closure.check_gradients([*carried, *rows], whole, new)
        return _Loop(closure, carried, rows, whole, new + stacked, steps, bool(reverse)), result[1]

    loop, y = trace()
    while not all(map(operator.is_, settled := list(map(_widened, starts, loop.outputs)), starts)):
        starts = settled
        loop, y = trace()
    for position, (old, new) in enumerate(zip(starts, loop.outputs)):
        before, after = old._value.spec.at(None), new._value.spec.at(None)
        if before is not after:
            raise ProgramError(
                f"scan: the carry must keep its shape and dtype, and its layout, but its tensor {position} goes from "
                f"{before} to {after}; start it as that, or cast the result"
            )
    results, (returned, structure) = loop.run(), tree.flatten(y)
    return rebuilt(nesting, state, results[: len(starts)]), rebuilt(structure, returned, results[len(starts) :])


def _length(sequences: Sequence[Tensor], given: Any) -> Size:
    if not all(x.ndim for x in sequences):
        raise InvalidArgumentError("scan cannot slice a 0-d tensor")
    if given is None and not sequences:
        raise InvalidArgumentError("scan needs either xs or a length")
    length = common_length(sequences, "scan") if sequences else size(given)
    if given is not None and (size(given) != length or length < 0):
        raise InvalidArgumentError(
            f"scan: the length cannot be {given}" + (f", as xs has {length}" if sequences else "")
        )
    return length


def _start(leaf: Any, others: Sequence[Any]) -> Tensor:
    x = taken(leaf, others)
    x._manner = NUMBER if is_weak(leaf) else x._manner
    guard = scope.get().place
    return x if guard is None else in_manner_of(x, moved(x, guard))


def _carry(closure: Closure, start: Tensor) -> Pair:
    """A float may come to need a gradient only in a later step, so each is taken to. `_Loop.live` tells which do."""
    spec = start._value.spec
    return closure.stand_for(start, spec, start._edge is not None or (spec.kind in "fc" and grad_enabled.get()))


def _new_carry(closure: Closure, value: Any, old: Tensor) -> Tensor:
    new: Tensor = closure.result(value)
    is_number = is_weak(value) or new._manner == NUMBER
    if is_number and _meeting(new, old) == old.dtype:
        new = new.astype(old.dtype, copy=False)
    new = moved(new, old.place)
    new._manner = NUMBER if is_number and old._manner == NUMBER else old._manner if is_number else new._manner
    return new


def _meeting(number: Tensor, other: Tensor) -> dtypes.DType:
    return dtypes.promote(other.dtype, WEAK_BY_KIND[number._value.spec.kind].promotes_as)


def _widened(start: Tensor, new: Tensor) -> Tensor:
    """A number as what a step makes of it, or `start` itself. It only ever widens, or becomes a tensor."""
    if start._manner != NUMBER or (new._manner == NUMBER and _meeting(start, new) == start.dtype):
        return start
    return in_manner_of(new, start.astype(_meeting(start, new)))


class _Loop(NamedTuple):
    closure: Closure
    carried: list[Pair]
    rows: list[Pair]
    whole: list[Pair]
    outputs: list[Tensor]  # the new carry, and then what is stacked
    length: Size
    reverse: bool

    @property
    def inputs(self) -> list[Pair]:
        return [*self.carried, *self.rows, *(pair for pair in self.whole if isinstance(pair.outer, Tensor))]

    def live(self) -> set[Edge]:
        """The parameters that, in some step, stand for what needs a gradient."""
        found = {inner._edge for inner, outer in self.inputs if inner._edge and outer._edge}
        sources = {x._edge: reached_from(new) for (x, _), new in zip(self.carried, self.outputs) if found and x._edge}
        while more := {edge for edge, reached in sources.items() if edge not in found and reached & found}:
            found |= more
        return found

    def run(self) -> list[Tensor]:
        """If a gradient may be asked for, it also stacks the carry that each step began with."""
        inputs = [pair.outer for pair in self.inputs]
        live = self.live() if grad_enabled.get() else set()
        is_recorded = any(live & reached_from(x) for x in self.outputs if live)
        outputs = self.outputs + [pair.inner for pair in self.carried if is_recorded]
        assert self.closure.iteration is not None
        groups = self.carried, self.rows, self.whole
        block = self.closure.closed([self.closure.iteration, *(x for group in groups for x, _ in group)], outputs)

        def step(position: Tensor, carry: Sequence[Tensor], rows: Sequence[Tensor], whole: Sequence[Tensor]) -> Any:
            rows = [tagged(x, pair.inner.layout) for x, pair in zip(rows, self.rows)]
            return interpret(block, [position, *carry, *rows, *whole], reissue)

        starts, sequences, captures = ([x for _, x in group] for group in groups)
        stacked = [x._value.spec for x in outputs[len(starts) :]]
        with entering(current_region()):
            results = loop_over(step, self.length, starts, sequences, captures, stacked, self.reverse)
        results = list(map(outward, outputs, results))
        if is_recorded:
            history = [x._value for x in results[len(self.outputs) :]]
            node = _ScanNode("scan", inputs, results, _Saved(self, history))
            passed_on = [x._edge in live for x, _ in self.carried]  # with no steps, the carry is its start
            is_live = [live & reached_from(out) or first for out, first in itertools.zip_longest(outputs, passed_on)]
            link(node, [x if flag else None for x, flag in zip(results, is_live)])
        return results[: len(self.outputs)]


class _Saved(NamedTuple):
    loop: _Loop
    history: list[Value]


class _ScanNode(Node[_Saved]):
    """Its backward pass is a scan the other way. That carries the carry's gradient, and the sums for what is whole."""

    def backward(self, saved: _Saved, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
        loop, count = saved.loop, len(saved.loop.carried)
        closure, inputs, outputs = loop.closure, loop.inputs, loop.outputs + [x for x, _ in loop.carried]
        live = loop.live()
        history = [
            Pair(x, Tensor(value, (self, len(loop.outputs) + n) if x._edge in live else None))
            for n, ((x, _), value) in enumerate(zip(loop.carried, saved.history))
        ]

        def standing_for(inner: Tensor, outer: Tensor) -> Pair:
            return Pair(closure.parameter(inner._value.spec, (Leaf(), 0)), outer)

        # A carry that the loss does not use stays out: its zero gradient could meet an infinite slope.
        used = [n for n, g in enumerate(grads) if g is not None]
        for n in used:  # which grows meanwhile
            edges = reached_from(outputs[n]) & live
            used += [m for m in range(count) if m not in used and inputs[m].inner._edge in edges]
        tracked = [n for n in used if n < count]
        carried = [
            standing_for(outputs[n], g if (g := grads[n]) is not None else zeros_as(inputs[n].outer)) for n in tracked
        ]
        given = [n for n in range(count, len(outputs)) if grads[n] is not None]
        rows = [standing_for(outputs[n], cast(Tensor, grads[n])) for n in given]
        chosen = tracked + [n for n in range(count, len(inputs)) if wanted[n]]
        found = closure.pull_back(
            [outputs[n] for n in tracked + given],
            [x for x, _ in carried + rows],
            [inputs[n].inner for n in chosen],
            grad_enabled.get(),
        )
        reached = {n: g for n, g in zip(chosen, found) if g is not None}
        shared = [n for n in reached if n >= count + len(loop.rows)]
        sliced = [n for n in reached if count <= n < count + len(loop.rows)]
        sums = [standing_for(inputs[n].inner, zeros_as(inputs[n].outer)) for n in shared]
        with entering(closure):
            new = [reached[n] if n in reached else zeros_as(inputs[n].inner) for n in tracked]
            new += [total + reached[n] for n, (total, _) in zip(shared, sums)]
            new = [tagged(x, old.layout) for x, (old, _) in zip(new, carried + sums)]
        whole, stacked = loop.whole + closure.outside(), [reached[n] for n in sliced]
        back = _Loop(
            closure, carried + sums, history + loop.rows + rows, whole, new + stacked, loop.length, not loop.reverse
        )
        return list(map(dict(zip(tracked + shared + sliced, back.run())).get, range(len(wanted))))
