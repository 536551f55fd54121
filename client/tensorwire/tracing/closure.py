"""Tracing a function that `vmap`, `scan` or `jacobian` is given, whether or not a program is being built around it."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tensorwire import tree
from tensorwire.autograd.engine import dense, leading_to, own, propagate
from tensorwire.core.sink import Inference
from tensorwire.static.region import BlockLeaf, Capture, Region, current_region, values_of
from tensorwire.tensor.base import NUMBER, NUMPY, STANDARD, Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.ops import destination, local, strong
from tensorwire.tensor.scope import entering
from tensorwire.tensor.tape import Leaf, node_of, reached_from
from tensorwire_shared.blocks import Block
from tensorwire_shared.caches import Cache
from tensorwire_shared.errors import GradientError, InvalidTypeError, ProgramError, brief
from tensorwire_shared.specs import Spec, spec_of

INFERENCES: Cache[tuple[Hashable, ...], Inference] = Cache(8192)  # an eager call traces each time, with the same ops


class Pair(NamedTuple):
    """A parameter of a closure, and what it stands for."""

    inner: Tensor
    outer: Any  # a tensor, or an integer of a random key


class Closure(Region):
    """It lives in reference cycles, so it keeps no tensor from outside past `outside`."""

    def __init__(self, name: str, arguments: Sequence[Any]) -> None:
        parent = current_region()
        near = next((x for x in arguments if isinstance(x, Tensor)), None)
        super().__init__(parent, None if parent else destination(None, near)[0])
        self.body, self.is_pure, self.inferences = f"a function under {name}", True, INFERENCES
        self._alive: list[Tensor] = []  # whose ids are keys
        self._rows: dict[int, Tensor] = {}

    def capture(self, key: Hashable, source: Tensor) -> Capture:
        self._alive.append(source)
        return super().capture(key, source if self.parent else own(source))

    def stand_for(self, outer: Tensor, spec: Spec, tracked: bool) -> Pair:
        inner = self.parameter(spec, (BlockLeaf(self.body), 0) if tracked else None)
        inner._manner = outer._manner
        return Pair(inner, outer)

    def row_of(self, outer: Tensor) -> Pair:
        """A parameter for one slice along the first axis."""
        spec = outer._value.spec
        return self.stand_for(outer, plain(spec.shaped(spec.shape[1:])), outer._edge is not None)

    def read_only(self, row: Tensor) -> Tensor:
        """A row as the user's function gets it."""
        given: Tensor = own(row)
        given._manner = row._manner and NUMPY
        self._rows[id(given)] = given
        return given

    def check_write(self, root: Tensor) -> None:
        if id(root) in self._rows:
            raise ProgramError(f"{self.body} cannot write to the slice that it is given; write to a copy()")
        super().check_write(root)

    def result(self, leaf: Any) -> Tensor:
        """What the function returned, as a tensor that later writes leave alone. Call it from inside."""
        if not is_array_like(leaf):
            raise InvalidTypeError(f"{self.body} returns tensors, numbers and containers of them, not {brief(leaf)}")
        return own(strong(self.local(to_tensor(leaf))))  # type: ignore[no-any-return]

    def outside(self) -> list[Pair]:
        """What has been captured since the last call, and the keys for the draws."""
        pairs = [Pair(capture.initial, capture.source) for capture in self.captures.values()]
        if self.parent is None:
            assert self.session is not None
            if self.key:
                pairs += map(Pair, self.key, self.session.take_keys(self.draws))
            for stream, draws in self.streams.items():
                pairs += map(Pair, (draws.seed, draws.counter), stream.take_keys(draws.count))
            self.key, self.draws = (), 0
        for held in self.captures, self.streams, self.uploaded, self._proxies, self._stand_ins, self._alive:
            held.clear()
        return pairs

    def check_gradients(self, given: Sequence[Pair], captured: Sequence[Pair], carried: Sequence[Tensor] = ()) -> None:
        """A gradient that the function took sees each tensor from outside as a leaf of its own."""
        edges = [pair.outer._edge for pair in (*given, *captured) if getattr(pair.outer, "_edge", None)]
        for inner, outer in captured:
            if isinstance(leaf := node_of(inner), Leaf) and leaf.asked:
                others = [node for node, _ in edges if node is not outer._edge[0]]
                is_carried = any(inner._edge in reached_from(x) for x in carried)
                if is_carried or edges.count(outer._edge) > 1 or leading_to({outer._edge}, others):
                    raise GradientError(
                        f"{self.body} takes the gradient of a tensor from outside, and uses another that was computed "
                        "from it outside or in an earlier step; use value_and_grad, which follows only its argument"
                    )

    def closed(self, params: Sequence[Tensor], results: Sequence[Tensor]) -> Block:
        block = self.block(values_of(params), values_of(results))
        if self.parent is None and self.depends_on_sharing:
            raise ProgramError(f"{self.body} writes to a result of cond that may share its elements; copy() it first")
        return block

    def pull_back(
        self, outputs: Sequence[Tensor], weights: Sequence[Tensor], inputs: Sequence[Tensor], create_graph: bool
    ) -> list[Tensor | None]:
        """Add a backward pass. It gives a gradient for each input that it reaches."""
        with entering(self):
            found = propagate(outputs, weights, {x._edge for x in inputs if x._edge}, True, create_graph)
            return [x._edge and dense(found.get(x._edge)) for x in inputs]


def plain(spec: Spec) -> Spec:
    return spec_of(spec.shape, spec.dtype, spec.place)


def is_array_like(leaf: Any) -> bool:
    return isinstance(leaf, int | float | complex | range) or hasattr(leaf, "__array__")


def outward(inner: Tensor, x: Tensor) -> Tensor:
    """`x`, which has the values that an output of a closure took. Stacked or handed back, a number is a tensor."""
    x._manner = STANDARD if inner._manner == NUMBER else inner._manner
    return x


def taken(leaf: Any, others: Sequence[Any]) -> Tensor:
    """An argument as a tensor that later writes leave alone. Host data joins the tensors among the others."""
    if not is_array_like(leaf):
        raise InvalidTypeError(f"arguments are tensors in lists, tuples and dicts, not a {type(leaf).__name__}")
    near = next((x for x in others if isinstance(x, Tensor) and not x._value.spec.weak), None)
    return own(strong(local(to_tensor(leaf, near=near))))  # type: ignore[no-any-return]


def is_data(leaf: Any) -> bool:
    """Whether a result is stacked. None and text are handed back as they are."""
    return not (leaf is None or isinstance(leaf, str))


def rebuilt(structure: tree.Structure, leaves: Sequence[Any], results: Sequence[Tensor]) -> Any:
    remaining = iter(results)
    return tree.unflatten(structure, [next(remaining) if is_data(leaf) else leaf for leaf in leaves])
