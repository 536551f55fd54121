"""`scan`: one loop on the server over the rows of tensors, with a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from tensorwire import tree
from tensorwire.autograd.engine import own
from tensorwire.core.sink import Value
from tensorwire.functions.arguments import size
from tensorwire.functions.creation import asarray
from tensorwire.static.region import current_region
from tensorwire.tensor.base import Tensor, in_manner_of
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.ops import is_weak, moved, zeros_as
from tensorwire.tensor.scope import entering, grad_enabled, scope
from tensorwire.tensor.tape import Gradients, Leaf, Node, link
from tensorwire.tracing.closure import Closure, Pair, is_data, rebuilt, taken
from tensorwire.tracing.looping import interpret, loop_over, reissue, spec_of_operand, tagged
from tensorwire.tracing.vmap import common_length
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, ProgramError
from tensorwire_shared.specs import WEAK, Size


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
    starts = [leaf if is_weak(leaf) else taken(leaf, others) for leaf in state if is_data(leaf)]
    near = next((x for x in (*sequences, *starts) if not is_weak(x)), None)

    def trace(starts: Sequence[Any]) -> tuple[_Loop, Any]:
        closure = Closure("scan", others)
        closure.iteration = closure.parameter(WEAK[int])
        carried, rows = [_carry(closure, x) for x in starts], list(map(closure.row_of, sequences))
        with entering(closure, scope.get().place):
            carry = rebuilt(nesting, state, [x if is_weak(x) else own(x) for x, _ in carried])
            result = fn(carry, rebuilt(sequence_nesting, leaves, [closure.read_only(x) for x, _ in rows]))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ProgramError("scan: the function must return (carry, y), and y may be None")
            new = [x for x, old in zip(tree.aligned(result[0], nesting, "the carry"), state) if is_data(old)]
            outputs = [_new_carry(closure, x, old) for x, (old, _) in zip(new, carried)]
            outputs += [closure.result(leaf) for leaf in tree.flatten(result[1])[0] if is_data(leaf)]
        whole = closure.outside()
        closure.check_gradients([*carried, *rows], whole)
        return _Loop(closure, carried, rows, whole, outputs, steps, bool(reverse)), result[1]

    if any(map(is_weak, starts)):
        first = trace(starts)[0].outputs
        starts = [_started(x, like, near) if is_weak(x) else x for x, like in zip(starts, first)]
    loop, y = trace(starts)
    for (old, _), new in zip(loop.carried, loop.outputs):
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ProgramError(
                f"scan: the carry must keep its shape and dtype, and {old._value.spec.at(None)} becomes "
                f"{new._value.spec.at(None)}"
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


def _carry(closure: Closure, start: Any) -> Pair:
    """A float may come to need a gradient only in a later step, so each is taken to."""
    spec = spec_of_operand(start)
    if spec.weak:
        return Pair(closure.parameter(spec), start)
    return closure.stand_for(start, spec, start._edge is not None or (spec.kind in "fc" and grad_enabled.get()))


def _new_carry(closure: Closure, value: Any, old: Tensor) -> Tensor:
    if is_weak(old):
        return closure.result(value)
    if is_weak(value) and dtypes.promote(old.dtype, spec_of_operand(value).promotes_as) == old.dtype:
        value = asarray(value, old.dtype)
    return tagged(moved(closure.result(value), old.place), old.layout)


def _started(number: Any, like: Tensor, near: Tensor | None) -> Tensor:
    dtype = dtypes.promote(like.dtype, spec_of_operand(number).promotes_as)
    x = number if isinstance(number, Tensor) else to_tensor(number, dtype=dtype, near=near)
    return in_manner_of(like, taken(asarray(x, dtype, device=like.place), []))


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

    def run(self) -> list[Tensor]:
        """If a gradient may be asked for, it also stacks the carry that each step began with."""
        inputs = [pair.outer for pair in self.inputs]
        is_recorded = grad_enabled.get() and any(x._edge for x in inputs) and any(x._edge for x in self.outputs)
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
        results = list(map(in_manner_of, outputs, results))
        if is_recorded:
            history = [x._value for x in results[len(self.outputs) :]]
            node = _ScanNode("scan", inputs, results, _Saved(self, history))
            link(node, [x if out._edge else None for x, out in zip(results, outputs)])
        return results[: len(self.outputs)]


class _Saved(NamedTuple):
    loop: _Loop
    history: list[Value]


class _ScanNode(Node[_Saved]):
    """Its backward pass is a scan the other way. That carries the carry's gradient, and the sums for what is whole."""

    def backward(self, saved: _Saved, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
        loop, count = saved.loop, len(saved.loop.carried)
        closure, inputs, outputs = loop.closure, loop.inputs, loop.outputs + [x for x, _ in loop.carried]
        history = [
            Pair(x, Tensor(value, x._edge and (self, len(loop.outputs) + n)))
            for n, ((x, _), value) in enumerate(zip(loop.carried, saved.history))
        ]

        def standing_for(inner: Tensor, outer: Tensor) -> Pair:
            return Pair(closure.parameter(inner._value.spec, (Leaf(), 0)), outer)

        tracked = [n for n in range(count) if inputs[n].inner._edge is not None]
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
