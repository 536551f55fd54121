"""Running a jit function on proxies, and noting all that a call has to do besides its ops."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorwire import tree
from tensorwire.autograd.engine import own
from tensorwire.core.session import Remote, Session
from tensorwire.core.sink import Value
from tensorwire.static.region import Argument, Capture, GradPart, ProxyLeaf, Region
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import strong
from tensorwire.tensor.parties import Party
from tensorwire.tensor.scope import entering, scope
from tensorwire.tensor.steps import Reshape, Steps, values_in
from tensorwire.tensor.tape import Leaf, node_of
from tensorwire.tensor.undecided import Links, party_of
from tensorwire.tensor.views import view_of
from tensorwire.tracing.containers import Containers
from tensorwire.tracing.outer_names import OuterNames
from tensorwire.tracing.replay import Replay
from tensorwire.tracing.signature import NUMBERS, argument_names, grad_kind, kind_of, name_of
from tensorwire_shared.errors import InvalidTypeError, ProgramError
from tensorwire_shared.specs import WEAK

_PLAIN = (int, float, complex, str, bytes, type(None), np.dtype, np.generic)
ARGUMENTS, SOURCES, OUTPUTS, CONSTANTS = range(4)


class FloatsRead(Exception):
    """The trace needed the values of the floats at these positions among the leaves."""

    def __init__(self, positions: set[int]) -> None:
        self.positions = positions


class Ref(NamedTuple):
    """Where a call finds something."""

    among: int  # ARGUMENTS, SOURCES, OUTPUTS or CONSTANTS
    position: int


class Captured(NamedTuple):
    tensor: Tensor
    kind: Hashable


class GradOf(NamedTuple):
    source: int
    part: int


class Reshaped(NamedTuple):
    source: int
    reshape: Reshape
    was_view: bool
    is_view_of_a_root: bool


class ResultView(NamedTuple):
    output: int
    root: Ref
    steps: Steps
    tracked: bool


class Trace:
    """Its sources are the tensors that it reads: those among the arguments, captured ones, and gradients of both."""

    def __init__(
        self, fn: Callable[..., Any], session: Session, leaves: Sequence[Any], structure: tree.Structure
    ) -> None:
        self.session = session
        self.numbers = [n for n, leaf in enumerate(leaves) if type(leaf) in NUMBERS]
        self.constants: list[Any] = []
        self.views: list[ResultView] = []
        self.values: dict[Value, int] = {}  # the output for each position or flag that a view or a link needs
        self._region = region = Region(session=session)
        self._outputs: list[Tensor] = []
        self._refs: dict[int, tuple[Any, Ref]] = {}  # by id, with the object so that the id stays its own
        standing = list(leaves)
        for n, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                standing[n] = region.capture(Argument(n), leaf).proxy
            elif type(leaf) in NUMBERS:
                standing[n] = region.parameter(WEAK[type(leaf)])
        arguments = tree.unflatten(structure, standing)
        self.containers = Containers(arguments)
        statics = {name: x for name, x in zip(argument_names(fn, structure), leaves) if not isinstance(x, Tensor)}
        self.outer = OuterNames(fn, statics)
        with entering(region, scope.get().place):
            self._plan_results(self._run(fn, arguments, standing), standing)
        self._plan_sources([standing[n] for n in self.numbers])
        self.outer.watch_arrays(region.uploaded)
        region.uploaded, self._refs = [], {}

    def _run(self, fn: Callable[..., Any], arguments: Any, standing: Sequence[Any]) -> list[Any]:
        """The leaves of the function's result, and of the containers that it changed."""
        args, kwargs = arguments
        try:
            returned, self.structure = tree.flatten(self.containers.with_changes(fn(*args, **kwargs)))
            returned = [self._region.local(x) if isinstance(x, Tensor) else x for x in returned]
        except ProgramError:
            floats = (n for n in self.numbers if standing[n]._value.spec is WEAK[float])
            if read := {n for n in floats if standing[n]._value.id in self._region.numbers_read}:
                raise FloatsRead(read) from None
            raise
        finally:
            self.outer.keep({*self._region.captures, *map(id, self._region.streams)})
            if (rebound := self.outer.rebound()) is not None:
                self.outer.restore()
        if rebound is not None:
            raise ProgramError(
                f"{name_of(fn)} gives the name {rebound} another value, which would happen only while it is traced. "
                "Write in place, with an operator such as -= or with tw.assign, or return the new value"
            )
        return returned

    def _plan_results(self, returned: Sequence[Any], standing: Sequence[Any]) -> None:
        grads: list[tuple[int, list[Any], tree.Structure]] = []
        for n, capture in enumerate(list(self._region.captures.values())):
            if isinstance(leaf := node_of(capture.initial), ProxyLeaf) and leaf.is_set:
                grads.append((n, *tree.flatten(leaf.grad)))
        for n, x in enumerate(standing):
            self._refs[id(x)] = x, Ref(ARGUMENTS, n)
        for n, capture in enumerate(self._region.captures.values()):
            self._refs[id(capture.proxy)] = capture.proxy, Ref(SOURCES, n)
        self.results = list(map(self._ref, returned))
        self.set_grads = [(n, structure, list(map(self._ref, parts))) for n, parts, structure in grads]
        self._plan_links()

    def _ref(self, x: Any) -> Ref:
        """A result that is a view needs its root as well, since a write to either must reach the other."""
        if isinstance(x, _PLAIN) and not isinstance(x, float):  # an equal argument may be the same object by chance
            return self._constant(x)
        if id(x) in self._refs:
            return self._refs[id(x)][1]
        if isinstance(x, float):
            return self._constant(x)
        if not isinstance(x, Tensor):
            raise InvalidTypeError(
                f"a jit function returns tensors, plain values and containers of them, not a {type(x).__name__}"
            )
        ref = Ref(OUTPUTS, self._output(x))
        self._refs[id(x)] = x, ref
        if (view := view_of(x)) is not None:
            self.views.append(ResultView(ref.position, self._ref(view.root), view.steps, view.tracked))
            self._hand_out(values_in(view.steps))
        return ref

    def _constant(self, x: Any) -> Ref:
        self.constants.append(x)
        return Ref(CONSTANTS, len(self.constants) - 1)

    def _output(self, x: Tensor) -> int:
        self._outputs.append(own(strong(x)))
        return len(self._outputs) - 1

    def _hand_out(self, values: Sequence[Value]) -> None:
        for value in values:
            if not isinstance(value, Remote) and value not in self.values:
                self.values[value] = self._output(self._region.wrap(value))

    def _plan_links(self) -> None:
        """Keeps the links of cond's results only if they join two things that the caller will hold."""
        refs: dict[Party, Ref] = {}
        for x, ref in self._refs.values():
            if isinstance(x, Tensor) and (party := party_of(x)) is not None:
                refs[party] = ref
        linked = [party for party in refs if party.links and len(refs.keys() & party.group()) > 1]
        self.links = Links(linked)
        self.parties = {party: refs[party] for party in self.links.parties if party in refs}
        self._hand_out(self.links.values)

    def _plan_sources(self, numbers: Sequence[Tensor]) -> None:
        region = self._region
        captures, positions = list(region.captures.values()), {key: n for n, key in enumerate(region.captures)}
        self.written = [n for n, capture in enumerate(captures) if capture.written]
        self.written_arguments = {
            k.position for k, c in region.captures.items() if isinstance(k, Argument) and c.written
        }
        proxies = {id(capture.proxy): n for n, capture in enumerate(captures)}
        self.reshapes = [
            Reshaped(proxies[id(proxy)], reshape, is_view, reshape.is_view_of(proxy._value.spec))
            for proxy, reshape, is_view in region.reshapes
        ]
        self.histories = [captures[n].proxy._edge is not captures[n].initial._edge for n in self.written]
        inputs = [*(capture.initial for capture in captures), *numbers, *region.key]
        inputs += [part for draws in region.streams.values() for part in (draws.seed, draws.counter)]
        self.streams = [(stream, draws.count) for stream, draws in region.streams.items()]
        outputs = [*self._outputs, *(own(captures[n].proxy) for n in self.written)]
        self.replay, self.draws = Replay(region, inputs, outputs, self.written), region.draws
        self.obstacle = next(filter(None, map(_unrepeatable, captures)), None)
        if region.depends_on_sharing or any(party.guessed for party in self.links.parties):
            self.obstacle = (
                "its outcome depends on whether a result of cond shares its elements. Return a copy() from the branch"
            )
        leaves = [node_of(capture.initial) for capture in captures]
        self.differentiates = any(isinstance(leaf, Leaf) and leaf.asked for leaf in leaves)
        self.read_grads: dict[int, Hashable] = {}
        self.sources: list[Argument | Captured | GradOf] = []
        self.unseen: list[str] = []  # captured tensors that could be replaced without the trace's knowing
        for n, (key, capture, leaf) in enumerate(zip(region.captures, captures, leaves)):
            if isinstance(leaf, ProxyLeaf):
                if leaf.is_read:
                    self.read_grads[n] = grad_kind(capture.source)
                leaf.source = None
            if isinstance(key, Argument | GradPart):
                self.sources.append(key if isinstance(key, Argument) else GradOf(positions[key.holder], key.position))
                capture.source = None  # or the first call's tensors would stay on the server
                continue
            # A constant has no holder but the capture and this call.
            if sys.getrefcount(capture.source) > 2 and not self.outer.reaches(capture.source):
                self.unseen.append(str(capture.source._value.spec))
            self.sources.append(Captured(capture.source, kind_of(capture.source)))


def _unrepeatable(capture: Capture) -> str | None:
    before, after = capture.initial, capture.proxy
    if after._edge is not before._edge and (not capture.written or isinstance(node_of(after), Leaf)):
        return "it sets stop_gradient on a tensor from outside"
    if (after.shape, after.dtype) != (before.shape, before.dtype):
        return "it assigns another shape or dtype to a tensor from outside"
    return None
