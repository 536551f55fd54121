"""The tape: the nodes that a backward pass walks, and the edges from tensors to them."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeAlias, TypeVar

from tensorwire.core.sink import Value
from tensorwire.tensor import seam
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import grad_enabled
from tensorwire_shared.errors import GradientError
from tensorwire_shared.specs import Spec

Edge: TypeAlias = tuple["Node[Any]", int]  # a node, and which of its results
Like: TypeAlias = Spec | Tensor  # a tensor only where a program leaves a size open
Gradients: TypeAlias = Sequence["seam.Gradient | None"]

_order = itertools.count()
_Saved = TypeVar("_Saved")


def like_of(value: Value) -> Like:
    return value.spec if value.spec.known else Tensor(value)


class Node(seam.NodeMethods, Generic[_Saved]):
    """A step of the backward pass. Call it with a gradient for each result to get one for each tensor input."""

    def __init__(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], saved: _Saved) -> None:
        self.name = name
        self.order = next(_order)  # later than every node that it has an edge to
        self.edges = [x._edge for x in inputs]
        self.likes = [like_of(x._value) for x in inputs]
        self.out_likes = [like_of(out._value) for out in outputs]
        self.hooks: dict[Hook, int] = {}
        self.saved: _Saved | None = saved  # None once cleared

    @property
    def num_inputs(self) -> int:
        return len(self.edges)

    @property
    def num_outputs(self) -> int:
        return len(self.out_likes)

    def backward(self, saved: _Saved, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
        raise NotImplementedError

    def copy(self) -> Self:
        """A node that does the same, and whose saved tensors can be cleared apart from this one's."""
        twin = copy.copy(self)
        twin.hooks = dict(self.hooks)
        return twin

    def clear_saved(self) -> None:
        self.saved = None

    def __repr__(self) -> str:
        return f"<grad node {self.name}>"


class Leaf(Node[tuple[()]]):
    """Where a tensor's gradients add up. One that is not `guarded` stands, in a trace, for a tensor with history."""

    def __init__(self, guarded: bool = True) -> None:
        super().__init__("leaf", (), (), ())
        self.guarded = guarded
        self.asked = False  # whether a backward pass has been after its gradient
        self.grad: seam.Gradient | None = None


class Hook:
    """A function that sees a tensor's gradient, until it is removed."""

    def __init__(self, edge: Edge | None, fn: Callable[[Any], Any]) -> None:
        if edge is None:
            raise GradientError("a hook needs a tensor that needs a gradient; set stop_gradient = False")
        node, slot = edge
        self.fn, self._hooks = fn, node.hooks
        self._hooks[self] = slot

    def remove(self) -> None:
        self._hooks.pop(self, None)


def node_of(x: Tensor) -> Node[Any] | None:
    return None if x._edge is None else x._edge[0]


def is_guarded_leaf(x: Tensor) -> bool:
    """Whether it is the user's own leaf, which may be written to only under no_grad."""
    node = node_of(x)
    return isinstance(node, Leaf) and node.guarded


def is_recorded(*operands: Any) -> bool:
    """Whether an op on these goes on the tape, so that it is worth keeping what only its gradient needs."""
    return grad_enabled.get() and any(isinstance(x, Tensor) and x._edge is not None for x in operands)


def link(node: Node[Any], outputs: Sequence[Tensor | None]) -> None:
    """Make `node` the history of its results. A truth value has none, nor has an integer computed from floats."""
    tracked = [like.dtype.kind for like, edge in zip(node.likes, node.edges) if edge is not None]
    if not tracked:
        return
    kinds = "fciu" if "i" in tracked or "u" in tracked else "fc"
    for position, out in enumerate(outputs):
        if out is not None and out._value.spec.kind in kinds:
            out._edge = node, position


def reached_from(*outputs: Tensor) -> set[Edge]:
    """Where their gradients could go."""
    seen = {x._edge for x in outputs if x._edge is not None}
    stack = list(seen)
    while stack:
        fresh = set(filter(None, stack.pop()[0].edges)) - seen
        seen |= fresh
        stack += fresh
    return seen
