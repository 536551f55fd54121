"""Functions with a gradient of the user's own."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from tensorwire.autograd.engine import cotangent, own
from tensorwire.autograd.shaping import filled
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import local
from tensorwire.tensor.scope import grad_enabled, no_grad
from tensorwire.tensor.tape import Gradients, Node, link
from tensorwire_shared.errors import GradientError


class Context:
    """Carries state from `forward` to `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad  # for each tensor input
        self.saved_tensors: tuple[Any, ...] = ()
        self._constant: list[Tensor] = []
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep the tensors' present values, whatever is written to them later, as `saved_tensors`."""
        self.saved_tensors = tuple(None if x is None else own(local(x)) for x in tensors)

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constant += outputs

    def set_materialize_grads(self, materialize: bool) -> None:
        """Whether the gradient of an unused output is zeros, which is the default, or None."""
        self._materialize = materialize


class _Saved(NamedTuple):
    context: Context
    result_slots: list[int | None]  # for each saved tensor, which result it is


class _FunctionNode(Node[_Saved]):
    function: type["Function"]
    arguments: list[bool]  # which positional arguments were tensors

    def backward(self, saved: _Saved, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
        context = copy.copy(saved.context)
        # A saved result gets its history only now: holding it all along would be a reference cycle.
        context.saved_tensors = tuple(
            x if slot is None else Tensor(x._value, (self, slot))
            for x, slot in zip(context.saved_tensors, saved.result_slots)
        )
        if context._materialize:
            grads = [filled("zeros", like) if g is None else g for g, like in zip(grads, self.out_likes)]
        returned = self.function.backward(context, *(None if g is None else own(g) for g in grads))
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if self.num_inputs < len(results) == len(self.arguments):  # one for each argument, as PyTorch has it
            results = [g for g, is_tensor in zip(results, self.arguments) if is_tensor]
        if len(results) > self.num_inputs or any(edge is not None for edge in self.edges[len(results) :]):
            raise GradientError(
                f"{self.name}.backward must return {self.num_inputs} gradients, one for each tensor input, "
                f"not {len(results)}"
            )
        results += [None] * (self.num_inputs - len(results))
        return [
            None if g is None else cotangent(g, like, f"{self.name}.backward: the gradient of input {n}")
            for n, (g, like) in enumerate(zip(results, self.likes))
        ]


class Function:
    """Subclass it with two static methods, and call `apply`.

    `forward(ctx, *args)` gives a tensor or a tuple. `backward(ctx, *grads)` takes a gradient for each tensor that
    `forward` gave, and returns a gradient or None for each tensor that it took.
    """

    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if not (hasattr(cls, "forward") and hasattr(cls, "backward")):
            raise GradientError(f"{cls.__name__} must define both forward and backward")
        inputs = [own(local(x)) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        context = Context(tuple(x._edge is not None for x in inputs))
        with no_grad():
            returned = cls.forward(context, *args, **kwargs)
        several = isinstance(returned, tuple | list)
        given = list(returned) if several else [returned]
        results = [Tensor(local(x)._value) if isinstance(x, Tensor) else x for x in given]
        outputs = [x for x in results if isinstance(x, Tensor)]
        if grad_enabled.get() and any(context.needs_input_grad):
            saved = _Saved(context, [])
            node = _FunctionNode(cls.__name__, inputs, outputs, saved)
            node.function, node.arguments = cls, [isinstance(x, Tensor) for x in args]
            constant = [any(x is c for c in context._constant) for x in given if isinstance(x, Tensor)]
            link(node, [None if is_constant else out for out, is_constant in zip(outputs, constant)])
            slots = {out._value: slot for slot, out in enumerate(outputs) if out._edge is not None}
            for x in context.saved_tensors:
                saved.result_slots.append(None if x is None or x._edge else slots.get(x._value))
            context._constant = []
        return tuple(results) if several else results[0]
