"""One trace of a jit function, and what it takes to make a call of it look like a call of the function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorwire import random, tree
from tensorwire.autograd.engine import own
from tensorwire.core.session import Session
from tensorwire.static.region import Capture, ProxyLeaf, Region
from tensorwire.tensor import writes
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import strong
from tensorwire.tensor.scope import entering, grad_enabled, scope, setting
from tensorwire.tensor.tape import Leaf
from tensorwire.tensor.views import root_of, view_of
from tensorwire.tracing.containers import Containers
from tensorwire.tracing.replay import Traced
from tensorwire_shared.attributes import ELLIPSIS
from tensorwire_shared.errors import InvalidTypeError, ProgramError
from tensorwire_shared.specs import WEAK

NUMBERS = (float, complex)  # run-time inputs; any other Python value is static
_PLAIN = (int, float, complex, str, bytes, type(None), np.dtype, np.generic)


def kind_of(x: Tensor) -> tuple[Any, ...]:
    """All that a trace depends on: the spec, and whether it needs a gradient and may be written to."""
    if x._edge is None:
        return (x._value.spec,)
    root = root_of(x)._edge
    return x._value.spec, isinstance(x._edge[0], Leaf), root is not None and getattr(root[0], "guarded", False)


def _grad_kind(x: Tensor) -> tuple[Any, ...]:
    parts, structure = tree.flatten(x.grad)
    return structure, *(part._value.spec for part in parts if part is not None)


class Compiled:
    """Its sources are the tensors among the arguments, and then those that the function captured."""

    def __init__(
        self,
        fn: Callable[..., Any],
        session: Session,
        leaves: Sequence[Any],
        structure: tree.Structure,
        uploaded: Sequence[int],
    ) -> None:
        self._session, region = session, Region(session=session)
        standing = list(leaves)
        self._tensors = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._numbers = [n for n, leaf in enumerate(leaves) if type(leaf) in NUMBERS]
        for n in self._tensors:
            standing[n] = region.capture(("argument", n), leaves[n]).proxy
        for n in self._numbers:
            standing[n] = region.parameter(WEAK[type(leaves[n])])
        arguments = tree.unflatten(structure, standing)
        self.containers = Containers(arguments)
        with entering(region, scope.get().place):
            result = fn(*arguments[0], **arguments[1])
            returned, self._structure = tree.flatten(self.containers.with_changes(result))
            returned = [region.local(x) if isinstance(x, Tensor) else x for x in returned]
            outputs = self._plan_results(returned, standing, list(region.captures.values()))
        captures = list(region.captures.values())
        for n in uploaded:
            if region.captures["argument", n].written:
                raise ProgramError("a jit function cannot write to a NumPy array that it is given; pass a tensor")
        inputs = [*(c.initial for c in captures), *(standing[n] for n in self._numbers), *region.key]
        self._plan_grads(region, captures, inputs, outputs)
        self._written = [(n, c.proxy._edge is not c.initial._edge) for n, c in enumerate(captures) if c.written]
        outputs += [own(captures[n].proxy) for n, _ in self._written]
        self._traced = Traced(region, inputs, outputs, [n for n, _ in self._written])
        self._draws = region.draws
        self._captured = [(c.source, kind_of(c.source)) for c in captures[len(self._tensors) :]]
        for capture in captures[: len(self._tensors)]:
            capture.source = None  # or the first call's arguments would stay on the server

    def _plan_results(
        self, returned: Sequence[Any], standing: Sequence[Any], captures: Sequence[Capture]
    ) -> list[Tensor]:
        """Says for each leaf where a call finds it: among the arguments, the sources, the outputs, or as a constant."""
        known = {id(c.proxy): ("source", n) for n, c in enumerate(captures)}
        known |= {id(standing[n]): ("argument", n) for n in self._numbers}
        outputs: list[Tensor] = []
        self._results: list[tuple[str, Any]] = []
        for leaf in returned:
            if isinstance(leaf, Tensor) and id(leaf) not in known:
                known[id(leaf)] = "output", len(outputs)
                outputs.append(own(strong(leaf)))
            elif not isinstance(leaf, (Tensor, *_PLAIN)) and not any(leaf is given for given in standing):
                raise InvalidTypeError(
                    f"a jit function returns tensors, plain values and containers of them, not a {type(leaf).__name__}"
                )
            self._results.append(known[id(leaf)] if isinstance(leaf, Tensor) else ("constant", leaf))
        return outputs

    def _plan_grads(
        self, region: Region, captures: Sequence[Capture], inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        """A `.grad` that the function read is a further input, and one that it set is a further output."""
        self._read_grads, self._set_grads = [], []
        for n, capture in enumerate(captures):
            leaf = capture.initial._edge and capture.initial._edge[0]
            if isinstance(leaf, ProxyLeaf):
                if leaf.read is not None:
                    self._read_grads.append((n, _grad_kind(capture.source)))
                    inputs += leaf.read[0]
                if leaf.written:
                    parts, structure = tree.flatten(leaf.grad)
                    parts = [Tensor(part._value) for part in parts if part is not None]
                    self._set_grads.append((n, structure, slice(len(outputs), len(outputs) + len(parts))))
                    outputs += parts
                leaf.source = None

    def sources(self, leaves: Sequence[Any]) -> list[Tensor] | None:
        """None if something that the signature does not cover has changed since the trace."""
        sources = [leaves[n] for n in self._tensors]
        for tensor, kind in self._captured:
            if kind_of(tensor) != kind:
                return None
            sources.append(tensor)
        return sources if all(_grad_kind(sources[n]) == kind for n, kind in self._read_grads) else None

    def is_safe(self, sources: Sequence[Tensor]) -> bool:
        """The trace took its sources to be independent, which matters once one is written to."""
        if not self._written and not self._set_grads:
            return True
        roots = [id(root_of(x)) for x in sources]
        changed = [n for n, _ in self._written] + [n for n, _, _ in self._set_grads]
        return len(set(roots)) == len(roots) or all(roots.count(roots[n]) == 1 for n in changed)

    def __call__(self, arguments: Any, leaves: Sequence[Any], sources: list[Tensor]) -> Any:
        operands = [*sources, *[leaves[n] for n in self._numbers]]
        if self._draws:
            operands += random.advance(self._session, self._draws)
        for n, _ in self._read_grads:
            operands += [part for part in tree.flatten(sources[n].grad)[0] if part is not None]
        outputs = self._traced(operands)
        for (n, has_history), value in zip(self._written, outputs[len(outputs) - len(self._written) :]):
            with setting(grad_enabled, has_history):
                if view_of(sources[n]) is None:
                    writes.rebind(sources[n], value)
                else:
                    writes.scatter(sources[n], (ELLIPSIS,), (), value)
        for n, structure, parts in self._set_grads:
            sources[n].grad = tree.unflatten(structure, outputs[parts] or [None])
        found = {"source": sources, "argument": leaves, "output": outputs}
        result, changed = tree.unflatten(
            self._structure, [x if where == "constant" else found[where][x] for where, x in self._results]
        )
        return self.containers.refill(arguments, leaves, result, changed) if changed else result
