"""The backward pass. It only issues ops, so it never waits."""

import heapq
from collections.abc import Collection, Sequence
from typing import Any

from tensorwire import structured
from tensorwire.autograd.shaping import filled, unbroadcast
from tensorwire.core.context import setting
from tensorwire.core.current import home
from tensorwire.core.session import Remote
from tensorwire.tensor.base import Tensor, in_manner_of
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.ops import local, moved
from tensorwire.tensor.rules import SPECTRA, OpNode
from tensorwire.tensor.scope import entering, grad_enabled, scope
from tensorwire.tensor.tape import Edge, Leaf, Like, Node, like_of, node_of, reached_from
from tensorwire.tensor.views import sever
from tensorwire_shared import dtypes
from tensorwire_shared.errors import GradientError, InvalidTypeError
from tensorwire_shared.ops.shapes import shapes_agree


def set_stop_gradient(x: Tensor, stop: bool) -> None:
    if stop != (x._edge is None):
        if not stop and x.dtype == dtypes.bool_:
            raise InvalidTypeError("a bool tensor cannot have a gradient")
        sever(x)
        x._edge = None if stop else (Leaf(), 0)


def set_grad(x: Tensor, grad: Any) -> None:
    if isinstance(leaf := node_of(x), Leaf):
        leaf.grad = None if grad is None else own(cotangent(grad, like_of(x._value), "a gradient"))
    elif grad is not None:
        raise GradientError("only a leaf that needs a gradient has a grad to set")


def own(grad: Any, history: bool = True) -> Any:
    """A gradient as a tensor that is no other's alias, so that a write to it stays there."""
    if isinstance(grad, structured.SelectedRows):
        return grad.of_parts(own(grad.rows, history), own(grad.value, history), grad.height)
    return in_manner_of(grad, Tensor(grad._value, grad._edge if history else None))


def dense(grad: Any) -> Any:
    return grad.to_dense() if isinstance(grad, structured.SelectedRows) else grad


def _like(grad: Any) -> Like:
    if isinstance(grad, structured.SelectedRows):
        return grad.value._value.spec.shaped(grad.shape)
    return like_of(grad._value)


def cotangent(grad: Any, like: Like, what: str = "the gradient") -> Any:
    """A gradient that the user supplied, checked against what it is the gradient of."""
    if not isinstance(grad, structured.SelectedRows):
        grad = local(grad) if isinstance(grad, Tensor) else to_tensor(grad, dtype=like.dtype, device=like.place)
    if not shapes_agree(grad.shape, like.shape):
        raise GradientError(f"{what} must have the shape {like.shape}, not {grad.shape}")
    return _conform(grad, like, None)


def _conform(grad: Any, like: Like, rule: str | None) -> Any:
    if isinstance(grad, structured.SelectedRows):
        return grad.of_parts(moved(grad.rows, like.place), _cast(grad.value, like, rule), grad.height)
    return _cast(grad if grad.shape == like.shape and grad.size is not None else unbroadcast(grad, like), like, rule)


def _cast(grad: Tensor, like: Like, rule: str | None) -> Tensor:
    if grad.dtype != like.dtype:
        if rule and dtypes.KIND[like.dtype] in "iu" and dtypes.KIND[grad.dtype] in "fc":
            raise GradientError(f"{rule}: the gradient is not a whole number, so an {like.dtype} tensor cannot have it")
        grad = apply("astype", grad, dtype=like.dtype)
    region = scope.get().region
    return grad if region is not None and region.floating else moved(grad, like.place)


def step(node: Node[Any], grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    if node.saved is None:
        raise GradientError(
            f"the saved tensors of {node.name} were freed by an earlier backward pass; pass retain_graph=True to it"
        )
    results = node.backward(node.saved, [dense(g) for g in grads], wanted)
    return [
        _conform(g, like, node.name) if w and g is not None else None for g, like, w in zip(results, node.likes, wanted)
    ]


def leading_to(targets: Collection[Edge], roots: Sequence[Node[Any]]) -> set[Node[Any]]:
    """The nodes from which a gradient can reach one of the targets."""
    earliest = min((node.order for node, _ in targets), default=0)
    seen, stack = set(roots), list(roots)
    while stack:
        for edge in stack.pop().edges:
            if edge is not None and edge[0] not in seen and edge[0].order > earliest:
                seen.add(edge[0])
                stack.append(edge[0])
    leading: set[Node[Any]] = set()
    for node in sorted(seen, key=lambda node: node.order):
        if any(edge is not None and (edge in targets or edge[0] in leading) for edge in node.edges):
            leading.add(node)
    return leading


def _used_spectra(outputs: Sequence[Tensor]) -> list[Like]:
    """The matrices whose eigenvalues or singular values the outputs depend on."""
    seen = reached_from(*outputs)
    return [node.likes[0] for node, slot in seen if isinstance(node, OpNode) and SPECTRA.get(node.name) == slot]


def _note_values_used_elsewhere(node: Node[Any], arrived: dict[int, Any], spectra: Sequence[Like]) -> None:
    """At a tie, a rule must know whether the loss uses values besides vectors, even values from another call."""
    if any(like.shape == node.likes[0].shape for like in spectra):
        slot = SPECTRA[node.name]
        arrived[slot] = filled("zeros", node.out_likes[slot])


def propagate(
    outputs: Sequence[Tensor], grads: Sequence[Any], targets: Collection[Edge] | None, retain: bool, create_graph: bool
) -> dict[Edge, Any]:
    """The gradients that reach the `targets`, or every leaf. An output's gradient defaults to ones."""
    pending: dict[Node[Any], dict[int, Any]] = {}
    heap: list[tuple[int, int, Node[Any]]] = []
    found: dict[Edge, Any] = {}
    spectra: list[Like] | None = None

    def send(edge: Edge, grad: Any) -> None:
        node, slot = edge
        if node not in pending:
            pending[node] = {}
            heapq.heappush(heap, (-node.order, id(node), node))
        pending[node][slot] = pending[node][slot] + grad if slot in pending[node] else grad

    session = next((out._value.owner for out in outputs if isinstance(out._value, Remote)), home.get())
    with setting(grad_enabled, create_graph), setting(home, session), entering(scope.get().region):
        for out, grad in zip(outputs, grads):
            if out._edge is not None:
                like = like_of(out._value)
                send(out._edge, filled("ones", like) if grad is None else cotangent(grad, like))
        leading = None if targets is None else leading_to(targets, list(pending))
        while heap:
            node = heapq.heappop(heap)[2]
            arrived = pending.pop(node)
            for hook, slot in list(node.hooks.items()):
                if slot in arrived:
                    seen = own(arrived[slot])
                    replacement = hook.fn(seen)
                    if replacement is not None:
                        seen = cotangent(replacement, _like(seen), "a hook's result")
                    arrived[slot] = seen
            for slot in arrived:
                is_sought = isinstance(node, Leaf) if targets is None else (node, slot) in targets
                if is_sought:
                    found[node, slot] = own(arrived[slot], create_graph)
            if isinstance(node, Leaf) or (leading is not None and node not in leading):
                continue
            wanted = [
                edge is not None and (leading is None or edge[0] in leading or edge in targets)  # type: ignore[operator]
                for edge in node.edges
            ]
            if node.name in SPECTRA and isinstance(node, OpNode) and SPECTRA[node.name] not in arrived:
                spectra = _used_spectra(outputs) if spectra is None else spectra
                _note_values_used_elsewhere(node, arrived, spectra)
            results = step(node, [arrived.get(slot) for slot in range(node.num_outputs)], wanted)
            if not retain:
                node.clear_saved()
            for edge, grad in zip(node.edges, results):
                if edge is not None and grad is not None:
                    send(edge, grad)
            del arrived, results
    for node, _ in found if targets is None else targets:
        if isinstance(node, Leaf):
            node.asked = True
    return found


def backward(x: Tensor, grad: Any, retain_graph: bool) -> None:
    x = local(x)
    if x._edge is None:
        raise GradientError(
            "this tensor depends on none that needs a gradient; set stop_gradient = False on the inputs"
        )
    found = propagate([x], [grad], None, retain_graph, False)
    with setting(grad_enabled, False), entering(scope.get().region):
        for (leaf, _), total in found.items():
            assert isinstance(leaf, Leaf)
            if not leaf.guarded:
                raise GradientError(
                    "backward() cannot go on into history from outside the jit function, branch, loop, vmap or "
                    "value_and_grad that it is in; call it outside"
                )
            leaf.grad = total if leaf.grad is None else leaf.grad + total
