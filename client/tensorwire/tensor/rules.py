"""How a gradient rule is declared, and the node that applies one.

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

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorwire.core.sink import Operand, Value
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import grad_enabled
from tensorwire.tensor.tape import Gradients, Node, link
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import GradientError
from tensorwire_shared.registry import Op, find

_INPUT_NAMES = {"x": 0, "y": 1, "z": 2}
_LIKE_NAMES = {"x_like": 0, "y_like": 1}
_OTHER_NAMES = {"g", "gs", "xs", "keys", "out", "outs", "likes", "attrs"}
_PLAIN = inspect.Parameter.POSITIONAL_OR_KEYWORD


class Partial(NamedTuple):
    """A rule's function, and the names of its parameters."""

    function: Callable[..., Any]
    needs: tuple[str, ...]

    def __call__(self, given: dict[str, Any]) -> Any:
        return self.function(*[given[name] for name in self.needs])


class Rule(NamedTuple):
    partials: tuple[Partial | None, ...]
    each: bool
    joint: bool

    def for_input(self, position: int) -> Partial | None:
        if self.each:
            return self.partials[0]
        return self.partials[position] if position < len(self.partials) else None


RULES: dict[str, Rule] = {}
NO_GRADIENT: set[str] = set()  # their results are constants: positions, truth values, fresh tensors
REFUSED: dict[str, str] = {}  # differentiable, but a backward pass that reaches one raises, with this reason
SPECTRA: dict[str, int] = {}  # the ops that give a matrix's eigenvalues or singular values, and as which result


def gradient(name: str, *functions: Callable[..., Any] | None, each: bool = False) -> None:
    _register(name, functions, each, joint=False)


def joint_gradient(name: str, function: Callable[..., Sequence[Any]]) -> None:
    """The function may give None for a gradient that is zero or not wanted, and may leave out the last ones."""
    _register(name, [function], each=True, joint=True)


def no_gradient(*names: str) -> None:
    for name in names:
        NO_GRADIENT.add(_undeclared(name).name)


def refuse_gradient(name: str, reason: str) -> None:
    REFUSED[_undeclared(name).name] = reason


def _undeclared(name: str) -> Op:
    if name in RULES or name in NO_GRADIENT or name in REFUSED:
        raise TypeError(f"the gradient of {name} is declared twice")
    return find(name)


def _register(name: str, functions: Sequence[Callable[..., Any] | None], each: bool, joint: bool) -> None:
    op = _undeclared(name)
    operands = op.max_inputs + sum(param.variable for param in op.params.values())
    most = 1 if each else operands
    if len(functions) > most or not any(functions):
        raise TypeError(f"the gradient of {name} takes 1 to {most} functions, not {len(functions)}")
    known = _OTHER_NAMES | {"wanted" if joint else "i"}
    known |= {key for key, position in (_INPUT_NAMES | _LIKE_NAMES).items() if position < operands}
    partials = [function and _checked(op, function, known) for function in functions]
    RULES[name] = Rule(tuple(partials), each, joint)


def _checked(op: Op, function: Callable[..., Any], known: set[str]) -> Partial:
    parameters = inspect.signature(function).parameters
    for key, parameter in parameters.items():
        if parameter.kind is not _PLAIN or (key in known) == (key in op.params):
            names = ", ".join(sorted(known ^ op.params.keys()))
            raise TypeError(f"the gradient of {op.name} asks for {parameter}, and can have only {names}")
    return Partial(function, tuple(parameters))


class _Saved(NamedTuple):
    inputs: list[Operand | None]  # None for a tensor whose elements the rule does not need
    outputs: list[Value]


class OpNode(Node[_Saved]):
    def __init__(self, call: Call, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        self._positions = [n for n, x in enumerate(operands) if isinstance(x, Tensor)]
        self._attrs, self._rule = call.attrs, RULES.get(call.name)
        saved = _Saved([None if isinstance(x, Tensor) else x for x in operands], [])
        super().__init__(call.name, [operands[n] for n in self._positions], outputs, saved)
        if self._rule is None:
            return
        names: set[str] = set()
        for slot, position in enumerate(self._positions):
            partial = self._rule.for_input(position)
            if partial is None:
                self.edges[slot] = None
            elif self.edges[slot] is not None:
                names.update(partial.needs)
        kept = {_INPUT_NAMES[name] for name in names if name in _INPUT_NAMES}
        if "xs" in names or "keys" in names:
            kept.update(range(0 if "xs" in names else len(self._rule.partials), len(operands)))
        for position in kept.intersection(self._positions):
            saved.inputs[position] = operands[position]._value
        if "out" in names or "outs" in names:
            saved.outputs.extend([out._value for out in outputs])

    def backward(self, saved: _Saved, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
        rule = self._rule
        if rule is None and self.name in REFUSED:
            raise GradientError(f"{self.name} has no gradient: {REFUSED[self.name]}")
        if rule is None:
            raise GradientError(f"{self.name} has no gradient rule")
        given = self._arguments(saved, grads, len(rule.partials))
        if rule.joint and (whole := rule.for_input(0)):
            asked = dict(zip(self._positions, wanted))
            given["wanted"] = tuple(asked.get(position, False) for position in range(len(saved.inputs)))
            found = dict(enumerate(whole(given)))
            return [found.get(position) for position in self._positions]
        results = []
        for position, is_wanted in zip(self._positions, wanted):
            partial = rule.for_input(position)
            given["i"] = position
            results.append(partial(given) if partial and is_wanted else None)
        return results

    def _arguments(self, saved: _Saved, grads: Sequence[Tensor | None], first_key: int) -> dict[str, Any]:
        xs: list[Any] = list(saved.inputs)
        likes: list[Any] = list(saved.inputs)
        for position, edge, like in zip(self._positions, self.edges, self.likes):
            if xs[position] is not None:
                xs[position] = Tensor(xs[position], edge)
            likes[position] = like
        outs = [Tensor(value, (self, n) if value.spec.kind in "fc" else None) for n, value in enumerate(saved.outputs)]
        given = {**self._attrs, **dict(zip(_INPUT_NAMES, xs)), **dict(zip(_LIKE_NAMES, likes))}
        given.update(g=grads[0], gs=grads, xs=xs, keys=xs[first_key:], likes=likes, attrs=self._attrs)
        given.update(outs=outs, out=outs[0] if outs else None)
        return given


def record(call: Call, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    if call.name not in NO_GRADIENT and grad_enabled.get():
        link(OpNode(call, operands, outputs), outputs)
