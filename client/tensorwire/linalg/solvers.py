"""Inverses and systems. A singular matrix raises LinAlgError at the next wait."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorwire.autograd.shaping import widened
from tensorwire.functions.arguments import Operand, integer, tensor
from tensorwire.functions.creation import eye, zeros_like
from tensorwire.functions.linear_algebra import adjoint
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient, joint_gradient, refuse_gradient
from tensorwire.tensor.tape import Like
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call


class SlogdetResult(NamedTuple):  # stored pickles look for it in this module
    sign: Tensor
    logabsdet: Tensor


def identity(x: Tensor, axis: int = -1) -> Tensor:
    return eye(x.shape[axis], dtype=x.dtype, device=x.place)


def inv(x: Operand, /) -> Tensor:
    """The inverse."""
    return apply("inv", x)


gradient("inv", lambda g, out: -(adjoint(out) @ g @ adjoint(out)))


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """The x for which x1 @ x is x2. Only a 1-D x2 is a vector."""
    return apply("solve", x1, x2)


def _solve_gradients(g: Tensor, x: Tensor, y_like: Like, out: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    is_vector = y_like.ndim == 1
    if is_vector:
        g, out = g[..., None], out[..., None]
    back = solve(adjoint(x), g)
    for_matrix = -(back @ adjoint(out)) if wanted[0] else None
    return [for_matrix, back[..., 0] if is_vector else back]


joint_gradient("solve", _solve_gradients)


def matrix_power(x: Operand, n: int, /) -> Tensor:
    """The matrix multiplied by itself `n` times, by squaring. A negative `n` starts from the inverse."""
    x, n = tensor(x), integer(n)
    Call("inv", {}).infer([x._value.spec])  # it must be square
    if n == 0:
        return zeros_like(x) + identity(x)
    base = inv(widened(x)) if n < 0 else widened(x)
    result: Tensor = base
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    if n == 1:
        return apply("assign", x)
    return result.astype(x.dtype) if x.dtype in dtypes.HALVES else result


refuse_gradient("lu_factor", "it serves the PyTorch device, whose gradients are PyTorch's own")
