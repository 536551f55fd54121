"""Tracing a jit function, and telling when the trace would not do what the function does."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tensorwire import tree
from tensorwire.core.session import Session
from tensorwire.static.region import Capture, Number, Region
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import scope
from tensorwire.tensor.tape import Leaf
from tensorwire.tensor.views import Step, View, attach, view_of
from tensorwire.tracing.call import Compiled
from tensorwire.tracing.outer_names import OuterNames
from tensorwire_shared.errors import ProgramError


class FloatsRead(Exception):
    """The trace needed the values of the floats at these positions among the leaves."""

    def __init__(self, positions: set[int]) -> None:
        self.positions = positions


class Trace:
    def __init__(
        self,
        fn: Callable[..., Any],
        session: Session,
        leaves: Sequence[Any],
        structure: tree.Structure,
        uploaded: Sequence[int],
    ) -> None:
        regions: list[Region] = []
        floats: dict[int, int] = {}  # each float's variable, and its position

        def watched(*args: Any, **kwargs: Any) -> Any:
            regions.append(scope.get().region)  # type: ignore[arg-type]
            for n, x in enumerate(tree.flatten((args, kwargs))[0]):
                if isinstance(x, Number) and type(leaves[n]) is float:
                    floats[x._value.id] = n
            result = fn(*args, **kwargs)
            self._views = _views_among(result, regions[0])
            return result

        named = zip(argument_names(fn, structure), leaves)
        self.outer = OuterNames(fn, {name: leaf for name, leaf in named if not isinstance(leaf, Tensor)})
        try:
            self._compiled = Compiled(watched, session, leaves, structure, uploaded)
        except ProgramError:
            if regions and (read := regions[0].numbers_read & floats.keys()):
                raise FloatsRead({floats[variable] for variable in read}) from None
            raise
        finally:
            self.outer.keep(regions[0].captures if regions else ())
            if (rebound := self.outer.rebound()) is not None:
                self.outer.restore()
        if rebound is not None:
            raise ProgramError(
                f"{name_of(fn)} gives the name {rebound} another value, which would happen only while it is traced. "
                "Write in place, with an operator such as -= or with tw.assign, or return the new value"
            )
        captures = regions[0].captures.values()
        self._always = next(filter(None, map(_unrepeatable, captures)), None)
        self._differentiates = any(c.initial._edge and c.initial._edge[0].asked for c in captures)  # type: ignore[attr-defined]

    def sources(self, leaves: Sequence[Any]) -> list[Tensor] | None:
        """The tensors to call it on, or None if it is out of date."""
        return self._compiled.sources(leaves) if self.outer.rebound() is None else None

    def __call__(self, arguments: Any, leaves: Sequence[Any], sources: list[Tensor]) -> Any:
        result = self._compiled(arguments, leaves, sources)
        if self._views:
            tensors = [*tree.flatten(result)[0], *sources]
            for position, base, steps, tracked in self._views:
                outer = view_of(tensors[base]) or View(tensors[base], (), True)
                attach(tensors[position], View(outer.root, outer.steps + steps, outer.tracked and tracked))
        return result

    def obstacle(self, arguments: Any, sources: Sequence[Tensor]) -> str | None:
        """Why a call on these tensors has to run op by op, if it has."""
        if self._differentiates:  # the trace took each tensor that needs a gradient for a leaf of its own
            nodes = [x._edge[0] for x in sources if x._edge is not None]
            if len(set(nodes)) < len(nodes) or not all(isinstance(node, Leaf) and node.guarded for node in nodes):
                return "it takes the gradient of inputs that depend on each other, or on tensors outside it"
            if any(node.hooks for node in nodes):
                return "it takes the gradient of a tensor that has a hook"
        if not self._compiled.is_safe(sources):
            return "it writes to a tensor that shares its elements with another input"
        if not self._compiled.containers.is_safe(arguments):
            return "it changes a list or dict that it is given twice"
        return self._always


def _views_among(result: Any, region: Region) -> list[tuple[int, int, tuple[Step, ...], bool]]:
    """The results that are views of a result or a source. Positions count the results, and then the sources."""
    results = [region.local(x) if isinstance(x, Tensor) else None for x in tree.flatten(result)[0]]
    positions = {id(x): n for n, x in enumerate([*results, *(c.proxy for c in region.captures.values())])}
    views = [(n, view_of(x)) for n, x in enumerate(results) if x is not None and positions[id(x)] == n]
    return [(n, positions[id(v.root)], v.steps, v.tracked) for n, v in views if v and id(v.root) in positions]


def _unrepeatable(capture: Capture) -> str | None:
    before, after = capture.initial, capture.proxy
    if after._edge is not before._edge and (not capture.written or (after._edge and isinstance(after._edge[0], Leaf))):
        return "it sets stop_gradient on a tensor from outside"
    if (after.shape, after.dtype) != (before.shape, before.dtype):
        return "it assigns another shape or dtype to a tensor from outside"
    return None


def name_of(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def argument_names(fn: Callable[..., Any], structure: tree.Structure) -> list[str]:
    """What to call each leaf of `(args, kwargs)`, such as `params['w']`."""
    try:
        positional = [p.name for p in inspect.signature(fn).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:  # a built-in
        positional = []
    names = []
    for by_keyword, name, *keys in tree.paths(structure):
        if not by_keyword:
            name = positional[name] if name < len(positional) else f"number {name}"
        names.append(name + "".join(f"[{key!r}]" for key in keys))
    return names
