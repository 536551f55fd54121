"""A traced computation that can be called on new values, and differentiated like any other op."""

from collections.abc import Sequence
from typing import Any

from tensorwire import tree
from tensorwire.autograd.engine import propagate
from tensorwire.static.region import Region
from tensorwire.static.runner import Runner
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import entering, grad_enabled
from tensorwire.tensor.tape import Leaf, Node, link


class Traced:
    def __init__(
        self, region: Region, inputs: Sequence[Tensor], outputs: Sequence[Tensor], writes: Sequence[int] = ()
    ) -> None:
        """The last outputs replace the inputs at the positions `writes`."""
        assert region.session is not None
        self._region, self._session, self._inputs, self._outputs = region, region.session, inputs, outputs
        needed = region.needed(outputs)
        self._used = [n for n, x in enumerate(inputs) if x._value.id in needed or n in writes]
        self._runner = Runner(region.block([inputs[n] for n in self._used], outputs))
        self._params = tuple(inputs[n]._value.id for n in self._used)
        self._results = tuple(x._value.id for x in outputs)
        self._writes = tuple(map(self._used.index, writes))
        # A history that a backward pass inside the trace has used up is of no use outside it.
        self.tracked = [x._edge is not None and x._edge[0].saved is not None for x in outputs]
        given = {x._edge for x in inputs}
        # A result that the function made a leaf is a new leaf at each call.
        self._leaves = [
            n for n, x in enumerate(outputs) if x._edge and x._edge not in given and isinstance(x._edge[0], Leaf)
        ]
        for n in self._leaves:
            self.tracked[n] = False
        self._backward: dict[tuple[Any, ...], tuple[Traced, tree.Structure, list[bool], list[Tensor]]] = {}

    def __call__(self, operands: Sequence[Any]) -> list[Tensor]:
        """One instruction. An operand is a tensor, or a Python number."""
        if not self._outputs:
            return []
        values = [x._value if isinstance(x, Tensor) else x for x in map(operands.__getitem__, self._used)]
        session = self._session
        outputs = list(
            map(Tensor, self._runner.run(session, session.places[0], self._params, values, self._results, self._writes))
        )
        for n in self._leaves:
            outputs[n].stop_gradient = False
        if any(self.tracked) and grad_enabled.get():
            kept = [Tensor(x._value, x._edge) if isinstance(x, Tensor) else x for x in operands]
            node = _CallNode("jit", [x for x in kept if isinstance(x, Tensor)], outputs)
            node.saved = self, kept
            link(node, [out if tracked else None for out, tracked in zip(outputs, self.tracked)])
        return outputs

    def backward(self, operands: Sequence[Any], grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Any]:
        """Also one instruction: a program that repeats as much of the forward pass as the gradients need."""
        key = tuple(None if g is None else g._value.spec for g in grads), tuple(wanted)
        if key not in self._backward:
            self._backward[key] = self._trace_backward(grads, wanted)
        traced, structure, reached, captured = self._backward[key]
        results = iter(traced([*operands, *(g for g in grads if g is not None), *captured]))
        return tree.unflatten(structure, [next(results) if there else None for there in reached])  # type: ignore[no-any-return]

    def _trace_backward(
        self, grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> tuple["Traced", tree.Structure, list[bool], list[Tensor]]:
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
        traced = Traced(region, inputs, [g for g in results if g is not None])
        return traced, structure, [g is not None for g in results], [capture.source for capture in late]


class _CallNode(Node):
    def backward(self, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        traced, operands = self.saved
        remaining = iter(wanted)
        results = traced.backward(operands, grads, [isinstance(x, Tensor) and next(remaining) for x in operands])
        return [g for g, x in zip(results, operands) if isinstance(x, Tensor)]
