"""The tape's nodes, and how a gradient rule is declared.

A rule is one function for each input that can have a gradient. Its parameter names say what it needs, and only that
is saved:

    g, gs                  the gradient of the result; of each result, with None for an unused one
    x, y, z, xs            the first, second and third input; all of them
    keys                   the inputs after those that have a function
    out, outs              the result; the results
    x_like, y_like, likes  something with that input's shape, dtype and place, but not its elements
    i                      which input the gradient is for (`each=True` makes one function serve them all)
    wanted                 for each input, whether its gradient is wanted
    attrs                  all the attributes, by name
    anything else          the attribute of that name

Where the gradients share their work, `joint_gradient` takes one function that gives them all, in the inputs' order.

A rule may give a gradient in the result's shape and dtype: the engine undoes broadcasting and promotion. For
complex numbers the convention is PyTorch's: the gradient of a real loss L with respect to z is dL/dRe(z) + i dL/dIm(z).
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from tensorwire.core.values import Value
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import grad_enabled
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import GradientError
from tensorwire_shared.specs import Spec

Edge: TypeAlias = tuple["Node", int]  # a node, and which of its results
Like: TypeAlias = Spec | Tensor  # a tensor only where a program leaves a size open

_order = itertools.count()
_INPUT_NAMES = {"x": 0, "y": 1, "z": 2}


def like_of(value: Value) -> Like:
    return value.spec if value.spec.known else Tensor(value)


class Node:
    """A step of the backward pass. Call it with a gradient for each result to get one for each tensor input."""

    def __init__(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.name = name
        self.order = next(_order)  # later than every node that it has an edge to
        self.edges = [x._edge for x in inputs]
        self.likes = [like_of(x._value) for x in inputs]
        self.out_likes = [like_of(out._value) for out in outputs]
        self.hooks: dict[Hook, int] = {}
        self.saved: Any = ()  # None once cleared

    @property
    def num_inputs(self) -> int:
        return len(self.edges)

    @property
    def num_outputs(self) -> int:
        return len(self.out_likes)

    def backward(self, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        raise NotImplementedError

    def __call__(self, *grads: Any) -> tuple[Any, ...]:
        from tensorwire.autograd.engine import cotangent, step

        if len(grads) != self.num_outputs:
            raise GradientError(f"{self.name} takes {self.num_outputs} gradients, not {len(grads)}")
        given = [None if g is None else cotangent(g, like) for g, like in zip(grads, self.out_likes)]
        return tuple(step(self, given, [edge is not None for edge in self.edges]))

    def copy(self) -> Self:
        """A node that does the same, and whose saved tensors can be cleared apart from this one's."""
        twin = copy.copy(self)
        twin.hooks = dict(self.hooks)
        return twin

    def clear_saved(self) -> None:
        self.saved = None

    def __repr__(self) -> str:
        return f"<grad node {self.name}>"


class Leaf(Node):
    """Where a tensor's gradients add up. One that is not `guarded` stands, in a trace, for a tensor with history."""

    def __init__(self, guarded: bool = True) -> None:
        super().__init__("leaf", (), ())
        self.guarded = guarded
        self.asked = False  # whether a backward pass has been after its gradient
        self.grad: Any = None


class Hook:
    """A function that sees a tensor's gradient, until it is removed."""

    def __init__(self, edge: Edge | None, fn: Callable[[Any], Any]) -> None:
        if edge is None:
            raise GradientError("a hook needs a tensor that needs a gradient; set stop_gradient = False")
        self.fn, self._hooks = fn, edge[0].hooks
        self._hooks[self] = edge[1]

    def remove(self) -> None:
        self._hooks.pop(self, None)


class Rule(NamedTuple):
    functions: tuple[Callable[..., Any] | None, ...]
    needs: tuple[tuple[str, ...], ...]
    each: bool
    joint: bool = False


RULES: dict[str, Rule] = {}
NO_GRADIENT: set[str] = set()  # their results are constants: positions, truth values, fresh tensors
REFUSED: dict[str, str] = {}  # differentiable, but a backward pass that reaches one raises, with this reason


def gradient(name: str, *functions: Callable[..., Any] | None, each: bool = False) -> None:
    needs = tuple(() if f is None else f.__code__.co_varnames[: f.__code__.co_argcount] for f in functions)
    RULES[name] = Rule(functions, needs, each)


def joint_gradient(name: str, function: Callable[..., Sequence[Any]]) -> None:
    """The function may give None for a gradient that is zero or not wanted, and may leave out the last ones."""
    gradient(name, function, each=True)
    RULES[name] = RULES[name]._replace(joint=True)


def is_recorded(*operands: Any) -> bool:
    """Whether an op on these goes on the tape, so that it is worth keeping what only its gradient needs."""
    return grad_enabled.get() and any(isinstance(x, Tensor) and x._edge is not None for x in operands)


def no_gradient(*names: str) -> None:
    NO_GRADIENT.update(names)


class OpNode(Node):
    def __init__(self, call: Call, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        self._positions = [n for n, x in enumerate(operands) if isinstance(x, Tensor)]
        super().__init__(call.name, [operands[n] for n in self._positions], outputs)
        self._attrs, self._rule = call.attrs, RULES.get(call.name)
        names: set[str] = set()
        for slot, position in enumerate(self._positions if self._rule else ()):
            function, needs = self._function(position)
            if function is None:
                self.edges[slot] = None
            elif self.edges[slot] is not None:
                names.update(needs)
        kept = {_INPUT_NAMES[name] for name in names if name in _INPUT_NAMES}
        if self._rule and ("xs" in names or "keys" in names):
            kept.update(range(0 if "xs" in names else len(self._rule.functions), len(operands)))
        inputs = [(x._value if n in kept else None) if isinstance(x, Tensor) else x for n, x in enumerate(operands)]
        self.saved = inputs, [out._value for out in outputs] if "out" in names or "outs" in names else None

    def _function(self, position: int) -> tuple[Callable[..., Any] | None, tuple[str, ...]]:
        assert self._rule is not None
        position = 0 if self._rule.each else position
        return (
            (self._rule.functions[position], self._rule.needs[position])
            if position < len(self._rule.needs)
            else (None, ())
        )

    def backward(self, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        if self._rule is None:
            raise GradientError(
                f"{self.name} has no gradient" + (f": {REFUSED[self.name]}" if self.name in REFUSED else " rule")
            )
        xs, likes = list(self.saved[0]), list(self.saved[0])
        for slot, position in enumerate(self._positions):
            xs[position] = xs[position] and Tensor(xs[position], self.edges[slot])
            likes[position] = self.likes[slot]
        outs = [
            Tensor(value, (self, n) if value.spec.kind in "fc" else None) for n, value in enumerate(self.saved[1] or ())
        ]
        given = {**self._attrs, **dict(zip("xyz", xs)), **dict(zip(("x_like", "y_like"), likes))}
        given.update(g=grads[0], gs=grads, xs=xs, keys=xs[len(self._rule.functions) :], likes=likes, outs=outs)
        given["out"], given["attrs"] = outs[0] if outs else None, self._attrs
        if self._rule.joint:
            asked = dict(zip(self._positions, wanted))
            given["wanted"] = tuple(asked.get(position, False) for position in range(len(xs)))
            function, needs = self._function(0)
            assert function is not None
            found = dict(enumerate(function(*[given[name] for name in needs])))
            return [found.get(position) for position in self._positions]
        results = []
        for position, is_wanted in zip(self._positions, wanted):
            function, needs = self._function(position)
            given["i"] = position
            results.append(function(*[given[name] for name in needs]) if function and is_wanted else None)
        return results


def record(call: Call, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    if call.name not in NO_GRADIENT and grad_enabled.get():
        link(OpNode(call, operands, outputs), outputs)


def link(node: Node, outputs: Sequence[Tensor | None]) -> None:
    """Make `node` the history of its results. A truth value has none, nor has an integer computed from floats."""
    tracked = [like.dtype.kind for like, edge in zip(node.likes, node.edges) if edge is not None]
    kinds = "fciu" if "i" in tracked or "u" in tracked else "fc" if tracked else ""
    for position, out in enumerate(outputs):
        if out is not None and out._value.spec.kind in kinds:
            out._edge = node, position
