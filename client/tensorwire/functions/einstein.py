"""Sums of products in Einstein's notation."""

from collections.abc import Sequence

from tensorwire.autograd.shaping import conjugate, filled
from tensorwire.functions.arguments import Operand
from tensorwire.functions.creation import eye
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient
from tensorwire.tensor.tape import Like
from tensorwire_shared.ops.linalg import parse_einsum, unused_labels


def einsum(equation: str, /, *operands: Operand, optimize: object = True) -> Tensor:
    """As numpy.einsum with an equation such as "ij,jk->ik". The order of contraction is always optimised."""
    return apply("einsum", *operands, equation=equation)


def _einsum_gradient(g: Tensor, xs: Sequence[Tensor], likes: Sequence[Like], i: int, equation: str) -> Tensor:
    terms, result = parse_einsum(equation, [x.ndim for x in xs])
    factors = [(result, g), *((term, conjugate(x)) for n, (term, x) in enumerate(zip(terms, xs)) if n != i)]
    own, wanted = terms[i], ""
    spare = iter(unused_labels("".join(terms), len(own) - len(set(own))))
    for axis, label in enumerate(own):
        if label in wanted:  # a diagonal was taken
            wanted += next(spare)
            factors.append((label + wanted[-1], eye(likes[i].shape[axis], dtype=g.dtype, device=g.place)))
        else:
            wanted += label
    reached = {(label, size) for term, x in factors for label, size in zip(term, x.shape)}
    if any(
        (label, size) not in reached and not (size == 1 and label in dict(reached))
        for label, size in zip(wanted, likes[i].shape)
    ):
        factors.append((wanted, filled("ones", likes[i], g.dtype)))  # an axis that only this operand has
    return einsum(f"{','.join(term for term, _ in factors)}->{wanted}", *(x for _, x in factors))


gradient("einsum", _einsum_gradient, each=True)
