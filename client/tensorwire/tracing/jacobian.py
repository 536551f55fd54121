"""Whole matrices of derivatives: one backward pass, mapped over the elements of the result."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorwire import tree
from tensorwire.autograd.engine import own
from tensorwire.autograd.functional import check_argnums, differentiating, watched_copy
from tensorwire.core.context import setting
from tensorwire.functions.arguments import integers
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import create, zeros_as
from tensorwire.tensor.scope import enable_grad, entering, grad_enabled, scope
from tensorwire.tracing.closure import Closure, Pair, is_data, rebuilt, taken
from tensorwire.tracing.vmap import Mapping
from tensorwire_shared.errors import InvalidTypeError
from tensorwire_shared.ops.shapes import stated


def jacobian(fn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Make a function that gives the derivative of each element of `fn`'s result by each of the arguments `argnums`.

    For one tensor in and one out, its shape is the result's followed by the argument's. A nested result has the
    derivatives in place of each tensor, nested as the arguments are.
    """
    positions, is_one = integers(argnums), not isinstance(argnums, Sequence)

    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        check_argnums(positions, len(args))
        leaves, nesting = tree.flatten(tuple(args[n] for n in positions))
        sources = [_checked(taken(leaf, leaves), "fc", "an argument") for leaf in leaves if is_data(leaf)]
        if not sources:
            raise InvalidTypeError("jacobian: the arguments hold no tensor")
        closure, arguments = Closure("jacobian", sources), list(args)
        with entering(closure, scope.get().place), enable_grad(), setting(differentiating, True):
            inputs = [watched_copy(x, nested=True) for x in sources]
            for n, argument in zip(positions, rebuilt(nesting, leaves, list(map(own, inputs)))):
                arguments[n] = argument
            returned, structure = tree.flatten(fn(*arguments, **kwargs))
            outputs = [_checked(closure.result(leaf), "f", "a result") for leaf in returned if is_data(leaf)]
        whole = closure.outside()
        closure.check_gradients([], whole)
        by_output = [rebuilt(nesting, leaves, row) for row in _derivatives(closure, whole, outputs, inputs, sources[0])]
        return rebuilt(structure, returned, [row[0] if is_one else row for row in by_output])

    return differentiated


def hessian(fn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The `jacobian` of the `jacobian`. For a scalar function of one tensor, it has that tensor's shape twice over."""
    return jacobian(jacobian(fn, argnums), argnums)


def _checked(x: Tensor, kinds: str, what: str) -> Tensor:
    if x._value.spec.kind not in kinds:
        remedy = "return its real and imag apart" if x._value.spec.kind == "c" else "make it a float"
        raise InvalidTypeError(f"jacobian: {what} is {x.dtype}; {remedy}")
    return x


def _derivatives(
    closure: Closure, whole: list[Pair], outputs: Sequence[Tensor], inputs: Sequence[Tensor], near: Tensor
) -> list[list[Tensor]]:
    """Each output has a pass of its own: in a joint one its zero weights would make NaN of another's infinities."""
    blocks = []
    for out in outputs:
        size = math.prod(stated(out.shape, "jacobian"))
        basis = create("eye", out.place, near=near, n_rows=size, dtype=out.dtype).reshape((size, *out.shape))
        row = Pair(closure.parameter(out._value.spec), own(basis))
        found = closure.pull_back([out], [row.inner], inputs, grad_enabled.get())
        with entering(closure):
            grads = [zeros_as(x) if g is None else g for g, x in zip(found, inputs)]
        whole = whole + closure.outside()
        results = Mapping(closure, [row], whole, grads, [False] * len(grads), size).run()
        blocks.append([x.reshape((*out.shape, *x.shape[1:])) for x in results])
    return blocks
