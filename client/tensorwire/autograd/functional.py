"""Gradients as return values, leaving `.grad` alone."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from tensorwire import tree
from tensorwire.autograd.engine import own, propagate
from tensorwire.core.context import setting
from tensorwire.tensor.base import Tensor, in_manner_of
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.ops import local, strong, zeros_as
from tensorwire.tensor.scope import enable_grad, grad_enabled
from tensorwire.tensor.tape import Gradients, Leaf, Node, link
from tensorwire_shared import dtypes
from tensorwire_shared.errors import GradientError, InvalidTypeError

differentiating: ContextVar[bool] = ContextVar("differentiating", default=False)  # inside a value_and_grad


def as_list(tensors: Any, what: str) -> list[Tensor]:
    listed = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    if not all(isinstance(x, Tensor) for x in listed):
        raise InvalidTypeError(f"{what} must be a tensor or a list of tensors")
    return list(map(local, listed))


def gradients_of(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], grads: Any, retain: bool, create_graph: bool
) -> list[Any]:
    """One gradient for each input, or None where there is none."""
    if not isinstance(grads, list | tuple):
        grads = [None] * len(outputs) if grads is None else [grads]
    if len(grads) != len(outputs):
        raise GradientError(f"there are {len(outputs)} outputs, and {len(grads)} gradients for them")
    found = propagate(outputs, grads, {x._edge for x in inputs if x._edge is not None}, retain, create_graph)
    return [own(found[x._edge]) if x._edge in found else None for x in inputs]


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> list[Any]:
    """The gradient of the sum of `outputs`, weighted by `grad_outputs`, with respect to each of `inputs`.

    With `create_graph` the results can be differentiated again. With `allow_unused`, an input that the outputs do not
    depend on gets None instead of raising.
    """
    outputs, inputs = as_list(outputs, "outputs"), as_list(inputs, "inputs")
    for position, x in enumerate(inputs):
        if x._edge is None:
            raise GradientError(
                f"input {position} needs no gradient; set stop_gradient = False before computing with it"
            )
    results = gradients_of(
        outputs, inputs, grad_outputs, create_graph if retain_graph is None else retain_graph, create_graph
    )
    for position, result in enumerate(results):
        if result is None and not allow_unused:
            raise GradientError(f"the outputs do not depend on input {position}; pass allow_unused=True to get None")
    return results


class _Identity(Node[tuple[()]]):
    def backward(self, saved: tuple[()], grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
        return grads


def watched_copy(x: Any, nested: bool) -> Tensor:
    """A leaf of its own or, if `nested`, a step of its own in the history of `x`."""
    source = strong(local(to_tensor(x)))
    if source.dtype == dtypes.bool_:
        raise InvalidTypeError("a bool tensor cannot have a gradient")
    watched = in_manner_of(source, Tensor(source._value, (Leaf(guarded=False), 0)))
    if nested and source._edge is not None:
        link(_Identity("value_and_grad", [source], [watched], ()), [watched])
    return watched


def check_argnums(positions: Sequence[int], count: int) -> None:
    if len({n % count for n in positions if -count <= n < count}) < len(positions):
        shown = positions[0] if len(positions) == 1 else tuple(positions)
        raise GradientError(f"argnums={shown} must name different ones of the {count} positional arguments")


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that gives `fn`'s result, one element, and its gradient with respect to the arguments `argnums`.

    An argument may be nested lists, tuples and dicts, and its gradient is nested alike. With `has_aux`, `fn` returns
    `(value, aux)` and the result is `((value, aux), gradient)`. The results have no history, unless the call is itself
    inside a `value_and_grad`.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        check_argnums(positions, len(args))
        nested = differentiating.get() and grad_enabled.get()
        leaves, structure = tree.flatten(tuple(args[n] for n in positions))
        inputs = [watched_copy(leaf, nested) for leaf in leaves]
        arguments = list(args)
        for n, argument in zip(positions, tree.unflatten(structure, map(own, inputs))):
            arguments[n] = argument
        with enable_grad(), setting(differentiating, True):
            result = fn(*arguments, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise GradientError("with has_aux the function must return (value, aux)")
        value = result[0] if has_aux else result
        if not isinstance(value, Tensor) or value.size != 1:
            got = f"the shape {value.shape}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise GradientError(f"value_and_grad needs a function whose value is a tensor of one element, not {got}")
        grads = gradients_of([local(value)], inputs, None, nested, nested)
        grads = tree.unflatten(structure, [zeros_as(x) if g is None else g for g, x in zip(grads, inputs)])
        if not nested:
            result = tree.map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, result)
        return result, grads[0] if isinstance(argnums, int) else grads

    return differentiated
