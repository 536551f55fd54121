"""A traced computation that can be called on new values, and differentiated like any other op."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tensorwire import tree
from tensorwire.autograd.engine import propagate
from tensorwire.static.region import Region, values_of
from tensorwire.static.runner import Runner
from tensorwire.tensor import writes
from tensorwire.tensor.base import Tensor, in_manner_of
from tensorwire.tensor.scope import entering, grad_enabled
from tensorwire.tensor.tape import Gradients, Leaf, Node, link, node_of


class Replay:
    def __init__(
        self, region: Region, inputs: Sequence[Tensor], outputs: Sequence[Tensor], written: Sequence[int] = ()
    ) -> None:
        """The last outputs replace the inputs at the positions `written`."""
        assert region.session is not None
        self._region, self._session, self._inputs, self._outputs = region, region.session, inputs, outputs
        needed = region.needed(values_of(outputs))
        self._used = [n for n, x in enumerate(inputs) if x._value.id in needed or n in written]
        self._runner = Runner(region.block([inputs[n]._value for n in self._used], values_of(outputs)))
        self._params = tuple(inputs[n]._value.id for n in self._used)
        self._results = tuple(x._value.id for x in outputs)
        self._written, self._writes = written, tuple(map(self._used.index, written))
        # A history that a backward pass inside the trace has used up is of no use outside it.
        self._tracked = [node is not None and node.saved is not None for node in map(node_of, outputs)]
        given = {x._edge for x in inputs}
        # A result that the function made a leaf is a new leaf at each call.
        self._leaves = [n for n, x in enumerate(outputs) if x._edge not in given and isinstance(node_of(x), Leaf)]
        for n in self._leaves:
            self._tracked[n] = False
        self._backward: dict[Hashable, _Backward] = {}

    def __call__(self, operands: Sequence[Any], histories: Sequence[bool] = ()) -> list[Tensor]:
        """One instruction. An operand is a tensor or a Python number. `histories` is as for `writes.commit`."""
        if not self._outputs:
            return []
        session, used = self._session, [operands[n] for n in self._used]
        with session.write_lock:
            draft = self._runner.draft(session, session.places[0], self._params, used, self._results, self._writes)
            outputs = list(map(in_manner_of, self._outputs, map(Tensor, draft.results)))
            for n in self._leaves:
                outputs[n].stop_gradient = False
            if any(self._tracked) and grad_enabled.get():
                kept = [Tensor(x._value, x._edge) if isinstance(x, Tensor) else x for x in operands]
                node = _CallNode("jit", [x for x in kept if isinstance(x, Tensor)], outputs, (self, kept))
                link(node, [out if tracked else None for out, tracked in zip(outputs, self._tracked)])
            if self._written:
                targets = [operands[n] for n in self._written]
                writes.commit(draft, targets, outputs[-len(targets) :], histories)
            else:
                session.commit(draft)
        return outputs

    def backward(self, operands: Sequence[Any], grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Any]:
        """Also one instruction: a program that repeats as much of the forward pass as the gradients need."""
        key = tuple(None if g is None else g._value.spec for g in grads), tuple(wanted)
        if key not in self._backward:
            self._backward[key] = self._trace_backward(grads, wanted)
        traced, structure, reached, captured = self._backward[key]
        results = iter(traced([*operands, *(g for g in grads if g is not None), *captured]))
        return tree.unflatten(structure, [next(results) if there else None for there in reached])  # type: ignore[no-any-return]

    def _trace_backward(self, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> "_Backward":
        region = self._region
        outputs = [out for out, g in zip(self._outputs, grads) if g is not None]
        weights = [region.parameter(g._value.spec, (Leaf(), 0)) for g in grads if g is not None]
        edges = [x._edge if is_wanted else None for x, is_wanted in zip(self._inputs, wanted)]
        with entering(region):
            found = propagate(outputs, weights, {edge for edge in edges if edge}, True, True)
        results, structure = tree.flatten([found.get(edge) if edge else None for edge in edges])
        known = {x._value for x in self._inputs}
        late = [c for c in region.captures.values() if c.initial._value not in known]  # by a custom backward
        inputs = [*self._inputs, *weights, *(capture.initial for capture in late)]
        traced = Replay(region, inputs, [g for g in results if g is not None])
        return _Backward(traced, structure, [g is not None for g in results], [capture.source for capture in late])


class _Backward(NamedTuple):
    replay: Replay
    structure: tree.Structure  # of the gradients, some of which are sparse
    reached: list[bool]
    captured: list[Tensor]


_Saved = tuple[Replay, list[Any]]  # what was called, and on which operands


class _CallNode(Node[_Saved]):
    def backward(self, saved: _Saved, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
        traced, operands = saved
        remaining = iter(wanted)
        results = traced.backward(operands, grads, [isinstance(x, Tensor) and next(remaining) for x in operands])
        return [g for g, x in zip(results, operands) if isinstance(x, Tensor)]
