"""The methods for gradients, of a tensor and of a node of the tape."""

from collections.abc import Callable
from typing import Any

from tensorwire.autograd import engine
from tensorwire.structured import SelectedRows
from tensorwire.tensor import tape
from tensorwire.tensor.base import Tensor, in_manner_of
from tensorwire.tensor.ops import local
from tensorwire_shared.errors import GradientError


class Gradients:
    @property
    def stop_gradient(self: Tensor) -> bool:
        """True unless gradients are wanted for this tensor, or for one that it was computed from."""
        return local(self)._edge is None

    @stop_gradient.setter
    def stop_gradient(self: Tensor, stop: bool) -> None:
        engine.set_stop_gradient(local(self), bool(stop))

    @property
    def is_leaf(self: Tensor) -> bool:
        return self.grad_node is None

    @property
    def grad_node(self: Tensor) -> tape.Node[Any] | None:
        """The node that takes this tensor's gradient back to its inputs. None for a leaf."""
        edge = local(self)._edge
        return None if edge is None or isinstance(edge[0], tape.Leaf) else edge[0]

    @property
    def grad(self: Tensor) -> Tensor | SelectedRows | None:
        """The gradients of a leaf, summed over every backward pass since `clear_grad`."""
        edge = local(self)._edge
        return edge[0].grad if edge is not None and isinstance(edge[0], tape.Leaf) else None

    @grad.setter
    def grad(self: Tensor, grad: Tensor | SelectedRows | None) -> None:
        engine.set_grad(local(self), grad)

    def clear_grad(self: Tensor) -> None:
        """Set `grad` back to None."""
        self.grad = None

    def backward(self: Tensor, grad: Any = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient, weighted by `grad` (ones by default), to each leaf's. It never waits."""
        engine.backward(self, grad, retain_graph)

    def detach(self: Tensor) -> Tensor:
        """The same value with no history. Later writes to either tensor do not reach the other."""
        return in_manner_of(self, Tensor(local(self)._value))

    def register_hook(self: Tensor, hook: Callable[[Any], Any]) -> tape.Hook:
        """Call `hook` with this tensor's gradient. What it returns, unless None, is used instead."""
        return tape.Hook(local(self)._edge, hook)


class NodeMethods:
    def __call__(self: tape.Node[Any], *grads: Any) -> tuple[Any, ...]:
        if len(grads) != self.num_outputs:
            raise GradientError(f"{self.name} takes {self.num_outputs} gradients, not {len(grads)}")
        given = [None if g is None else engine.cotangent(g, like) for g, like in zip(grads, self.out_likes)]
        return tuple(engine.step(self, given, [edge is not None for edge in self.edges]))
