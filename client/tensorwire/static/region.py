"""A region: the block that ops are being recorded into.

A tensor from outside is captured: the region gets a parameter for it, and a proxy tensor that stands in for it in
every op and takes every write. The tensor itself is left alone.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorwire import tree
from tensorwire.connection.sites import warn
from tensorwire.core import transfer
from tensorwire.core.context import setting
from tensorwire.core.session import Remote, Session
from tensorwire.core.sink import Value
from tensorwire.core.streams import Stream
from tensorwire.static import sizes
from tensorwire.static.numbers import symbol
from tensorwire.tensor import undecided
from tensorwire.tensor.base import Tensor, in_manner_of
from tensorwire.tensor.scope import Tracer, entering, grad_enabled, scope
from tensorwire.tensor.steps import Reshape
from tensorwire.tensor.tape import Edge, Leaf, is_guarded_leaf, node_of
from tensorwire.tensor.views import View, attach, make_stale, replay, root_of, view_of
from tensorwire_shared.blocks import Block
from tensorwire_shared.errors import LimitError, ProgramError
from tensorwire_shared.limits import MAX_BLOCK_DEPTH
from tensorwire_shared.specs import WEAK, Shape, Spec


class Argument(NamedTuple):
    """The key of a capture that is given anew at each call."""

    position: int


class GradPart(NamedTuple):
    """The key of a capture that is a tensor of the `.grad` of another."""

    holder: Hashable  # that one's key
    position: int


class ProxyLeaf(Leaf):
    """A proxy's leaf in a traced function. The real `.grad` becomes an input only if it is read before it is set."""

    def __init__(self, region: "Region", key: Hashable, source: Leaf) -> None:
        super().__init__()
        self._region, self._key = region, key
        self.source: Leaf | None = source
        self.is_read = self.is_set = False

    @property
    def grad(self) -> Any:
        if self.source is not None and not (self.is_read or self.is_set):
            parts, structure = tree.flatten(self.source.grad)
            for position, part in enumerate(parts):
                if part is not None:
                    parts[position] = self._region.capture(GradPart(self._key, position), part).proxy
            self._grad, self.is_read = tree.unflatten(structure, parts), True
        return self._grad

    @grad.setter
    def grad(self, grad: Any) -> None:
        self._grad, self.is_set = grad, True


class BlockLeaf(Leaf):
    """A proxy's leaf in a branch or a loop, where a change to `.grad` would be lost."""

    def __init__(self, body: str) -> None:
        self._body, self._made = body, False
        super().__init__(guarded=False)
        self._made = True

    @property
    def grad(self) -> Any:
        raise ProgramError(f"{self._body} cannot use the .grad of a tensor from outside it; read it before")

    @grad.setter
    def grad(self, grad: Any) -> None:
        if self._made:
            raise ProgramError(f"{self._body} cannot set the .grad of a tensor from outside it")


class Upload(NamedTuple):
    """Host data that a traced function made a tensor of."""

    origin: Any  # as the user gave it
    array: Any  # as a NumPy array, which may be a copy


@dataclass(slots=True)
class Capture:
    source: Any  # the tensor from outside
    proxy: Tensor
    initial: Tensor  # the proxy as it was before any write

    @property
    def written(self) -> bool:
        return self.proxy._value is not self.initial._value


@dataclass(slots=True)
class Draws:
    """The parameters for a stream's key, and how many keys a run takes."""

    seed: Tensor
    counter: Tensor
    count: int = 0


class Region(Tracer):
    body = "a branch or loop body"  # as errors name it

    def __init__(self, parent: "Region | None" = None, session: Session | None = None) -> None:
        """With neither a parent nor a session it is a static program, whose places float until it is run."""
        super().__init__(parent.session if parent else session)
        self.parent = parent
        self.is_pure = parent is not None  # it may change nothing outside it
        self.lineage: list[Region] = [*(parent.lineage if parent else ()), self]
        if len(self.lineage) > MAX_BLOCK_DEPTH + 1:
            raise LimitError(f"branches and loops may be nested {MAX_BLOCK_DEPTH} deep")
        self.captures: dict[Hashable, Capture] = {}
        self.constants: dict[int, Any] = {}  # host arrays, which a static program uploads when it first runs
        self.uploaded: list[Upload] = []
        self.key: tuple[Tensor, ...] = ()  # the seed and counter
        self.draws = 0
        self.streams: dict[Stream, Draws] = {}
        self.iteration: Tensor | None = None  # in a loop's body
        self.numbers_read: set[int] = set()  # the parameters behind the numbers whose values were asked for
        self.reshapes: list[tuple[Tensor, Reshape, bool]] = []  # of proxies, and whether each gave a view
        self.depends_on_sharing = False  # a result is right only if a result of cond shares no elements
        self._proxies: dict[int, Tensor | Capture] = {}  # by id; in a branch or a loop, with the parent's tensor
        self._stand_ins: dict[tuple[int, Hashable], Tensor] = {}
        self._doubtful: set[int] = set()
        self._has_warned_of_none = False

    def wrap(self, value: Value) -> Tensor:
        return symbol(value)

    def shown(self, shape: Shape) -> Shape:
        root = self.lineage[0]
        return sizes.watched(tuple(sizes.shown(size, root) for size in shape), root._warn_of_none)

    def _warn_of_none(self) -> None:
        if not self._has_warned_of_none:
            self._has_warned_of_none = True
            warn(
                "this size is None until the program runs, and a slice takes None for no bound. To compute with a "
                'size, give it a name: static.data("x", ("batch", 3))'
            )

    def formula_of(self, size: Tensor) -> Any:
        if not isinstance(size, sizes.Size):
            return None
        if size.program is not self.lineage[0]:
            raise ProgramError(f"the size {size} belongs to another program")
        return size.formula

    def parameter(self, spec: Spec, edge: Edge | None = None) -> Tensor:
        return symbol(self.new_parameter(spec), edge)

    def constant(self, array: Any, spec: Spec, origin: Any) -> Tensor:
        root, copy = self.lineage[0], array.astype(spec.dtype, order="C")
        if self.session is not None:
            source = Tensor(transfer.upload(self.session, copy, spec))
            root.uploaded.append(Upload(origin, array))
        else:
            source = root.parameter(spec)
            root.constants[source._value.id] = copy
        return Tensor(self.local(source)._value)

    def local(self, x: Tensor) -> Tensor:
        owner = x._value.owner
        if owner is self:
            return x
        if self.parent is not None:
            return self._stand_in(self.parent.local(x))
        if not isinstance(x._value, Remote):
            raise ProgramError("this tensor belongs to another program, or to a branch, loop or trace that has ended")
        if (view := view_of(x)) is not None:
            root = self.local(view.root)
            with entering(self), setting(grad_enabled, view.tracked):
                return attach(in_manner_of(x, replay(root, view.steps)), View(root, view.steps, view.tracked))
        if id(x) not in self.captures:
            self.capture(id(x), x)
        return self.captures[id(x)].proxy

    def _stand_in(self, outer: Tensor) -> Tensor:
        """Outer tensors of one value share a parameter, but each has its own proxy, since a branch may return it."""
        key = outer._value, outer._edge
        if (id(outer), key) not in self._stand_ins:
            capture = self.captures.get(key) or self.capture(key, symbol(*key))
            proxy = in_manner_of(outer, symbol(capture.initial._value, capture.initial._edge))
            self._stand_ins[id(outer), key] = proxy
            self._proxies[id(proxy)] = outer
        return self._stand_ins[id(outer), key]

    def capture(self, key: Hashable, source: Tensor) -> Capture:
        node = node_of(source)
        leaf: Leaf | None = None
        if node is not None and self.is_pure:
            leaf = BlockLeaf(self.body)
        elif isinstance(node, Leaf) and node.guarded:
            leaf = Leaf() if self.floating else ProxyLeaf(self, key, node)
        elif node is not None:
            leaf = Leaf(guarded=is_guarded_leaf(root_of(source)))
        proxy = in_manner_of(source, self.parameter(source._value.spec, None if leaf is None else (leaf, 0)))
        capture = self.captures[key] = Capture(source, proxy, symbol(proxy._value, proxy._edge))
        self._proxies[id(proxy)] = capture
        return capture

    def is_proxy(self, x: Tensor) -> bool:
        return id(x) in self._proxies

    def outer_of(self, proxy: Tensor) -> Tensor | None:
        found = self._proxies.get(id(proxy))
        return found.source if isinstance(found, Capture) else found

    def note_reshape(self, proxy: Tensor, reshape: Reshape, is_view: bool) -> None:
        self.reshapes.append((proxy, reshape, is_view))

    def check_write(self, root: Tensor) -> None:
        if self.is_pure and self.is_proxy(root):
            raise ProgramError(f"{self.body} cannot write to a tensor from outside it; return the new value")

    def note_write(self, root: Tensor) -> None:
        """Whatever may share elements with `root` gets a variable that no result may depend on."""
        party = undecided.party_of(root)
        for member in party.group() if party is not None else ():
            other = member.root
            self.lineage[0].depends_on_sharing |= member.guessed
            if other is None or other is root:
                continue
            if self.is_proxy(other):
                self.lineage[0].depends_on_sharing = True
            else:
                make_stale(other)
                (other._value,) = self.emit("assign", [other._value], {})
                self._doubtful.add(other._value.id)

    def note_read(self, numbers: list[Value]) -> None:
        needed = self.needed(numbers)
        if self.parent is None:
            self.numbers_read |= needed
        else:
            self.parent.note_read([c.source._value for c in self.captures.values() if c.initial._value.id in needed])

    def next_key(self, stream: Stream | None = None) -> tuple[Any, ...]:
        """The key that an eager run would have used, and then the iteration of each loop around the draw."""
        root, around = self.lineage[0], self.lineage
        key: tuple[Any, ...]
        if stream is None:
            root.key = root.key or (root.parameter(WEAK[int]), root.parameter(WEAK[int]))
            key, root.draws = (root.key[0], root.key[1] + root.draws), root.draws + 1
        elif stream.local in around:
            key, around = stream.take_keys(1), around[around.index(stream.local) + 1 :]
        elif self.floating:
            raise ProgramError(
                "a program cannot draw from a generator made outside it; use tw.random, or make it inside"
            )
        else:
            if stream not in root.streams:
                root.streams[stream] = Draws(root.parameter(WEAK[int]), root.parameter(WEAK[int]))
            draws = root.streams[stream]
            key, draws.count = (draws.seed, draws.counter + draws.count), draws.count + 1
        return *key, *(region.iteration for region in around if region.iteration is not None)

    def block(self, params: Sequence[Value], results: Sequence[Value]) -> Block:
        block = super().block(params, results)
        if self._doubtful and any(op.outputs[0] in self._doubtful for op in block.ops):
            self.lineage[0].depends_on_sharing = True
        return block


def current_region() -> Region | None:
    region = scope.get().region
    assert region is None or isinstance(region, Region)
    return region


def values_of(tensors: Sequence[Tensor]) -> list[Value]:
    return [x._value for x in tensors]
