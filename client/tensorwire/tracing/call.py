"""Calling a trace so that it looks like a call of the function, or telling why it would not."""

from collections.abc import Sequence
from typing import Any

from tensorwire import tree
from tensorwire.static.region import Argument
from tensorwire.tensor import writes
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.reshapes import is_view
from tensorwire.tensor.steps import with_values
from tensorwire.tensor.tape import Leaf, node_of
from tensorwire.tensor.undecided import party_of
from tensorwire.tensor.views import as_view, attach, root_of
from tensorwire.tracing.signature import grad_kind, kind_of
from tensorwire.tracing.trace import SOURCES, Captured, Trace


def sources_for(trace: Trace, leaves: Sequence[Any]) -> list[Tensor] | None:
    """The tensors to call it on, or None if something that the signature does not cover has changed."""
    if not trace.outer.is_current():
        return None
    sources: list[Tensor] = []
    for n, origin in enumerate(trace.sources):
        if isinstance(origin, Argument):
            source = leaves[origin.position]
        elif isinstance(origin, Captured):
            source = origin.tensor
            if kind_of(source) != origin.kind:
                return None
        else:
            source = tree.flatten(sources[origin.source].grad)[0][origin.part]
        if n in trace.read_grads and grad_kind(source) != trace.read_grads[n]:
            return None
        sources.append(source)
    for n, reshape, was_view, is_view_of_a_root in trace.reshapes:
        if was_view != (is_view_of_a_root if sources[n]._alias is None else is_view(sources[n], reshape)):
            return None
    return sources


def obstacle_to(trace: Trace, arguments: Any, sources: Sequence[Tensor]) -> str | None:
    """Why a call on these tensors has to run op by op, if it has."""
    if trace.written or trace.parties:
        _settle(trace, sources)
    if trace.differentiates:  # the trace took each tensor that needs a gradient for a leaf of its own
        nodes = [node for node in map(node_of, sources) if node is not None]
        if len(set(nodes)) < len(nodes) or not all(isinstance(node, Leaf) and node.guarded for node in nodes):
            return "it takes the gradient of inputs that depend on each other, or on tensors outside it"
        if any(node.hooks for node in nodes):
            return "it takes the gradient of a tensor that has a hook"
    if _changes_a_shared_source(trace, sources):
        return "it writes to a tensor that shares its elements with another input"
    for n in trace.written:
        if sources[n]._alias is not None and not as_view(sources[n]).writable:
            return "it writes to a view that is read-only"
    if not trace.containers.is_safe(arguments):
        return "it changes a list or dict that it is given twice"
    return trace.obstacle


def _settle(trace: Trace, sources: Sequence[Tensor]) -> None:
    """Before a write, and before a result is linked to an earlier call's, since such a chain would grow for ever."""
    for n in trace.written:
        if sources[n]._alias is not None:
            writes.settle(sources[n])
    for among, n in trace.parties.values():
        if among == SOURCES and (party := party_of(root_of(sources[n]))) is not None and party.links:
            writes.settle(sources[n])


def _changes_a_shared_source(trace: Trace, sources: Sequence[Tensor]) -> bool:
    """The trace took its sources to be independent, which matters once one is changed."""
    if not trace.written and not trace.set_grads:
        return False
    roots = [id(root_of(x)) for x in sources]
    changed = trace.written + [n for n, _, _ in trace.set_grads]
    return len(set(roots)) < len(roots) and any(roots.count(roots[n]) > 1 for n in changed)


def run(trace: Trace, arguments: Any, leaves: Sequence[Any], sources: list[Tensor]) -> Any:
    operands = [*sources, *[leaves[n] for n in trace.numbers]]
    if trace.draws:
        operands += trace.session.take_keys(trace.draws)
    for stream, draws in trace.streams:
        operands += stream.take_keys(draws)
    outputs = trace.replay(operands, trace.histories)
    found = leaves, sources, outputs, trace.constants
    if trace.views or trace.parties:
        values = {value: outputs[n]._value for value, n in trace.values.items()}
        for output, (among, n), steps, tracked in trace.views:
            attach(outputs[output], as_view(found[among][n]).then(with_values(steps, values), tracked))
        trace.links.remake({party: found[among][n] for party, (among, n) in trace.parties.items()}, values)
    for source, structure, refs in trace.set_grads:
        leaf = node_of(sources[source])
        assert isinstance(leaf, Leaf)
        leaf.grad = tree.unflatten(structure, [found[among][n] for among, n in refs])
    result, changed = tree.unflatten(trace.structure, [found[among][n] for among, n in trace.results])
    return trace.containers.refill(arguments, leaves, result, changed) if changed else result
