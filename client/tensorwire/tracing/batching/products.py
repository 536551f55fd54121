"""Batching rules for products and systems."""

from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tracing.batching.table import Batch, reshaped, rule
from tensorwire_shared import dtypes
from tensorwire_shared.ops.linalg import parse_einsum, unused_labels
from tensorwire_shared.specs import Shape


def _matrices(b: Batch, left: Shape, right: Shape) -> list[Tensor]:
    """The first two operands as stacks of matrices that broadcast. The shapes are those of one example's."""
    rank = max(len(left), len(right))
    return [
        reshaped(b.given(n), (b.size, *(1,) * (rank - len(shape)), *shape) if b.varies(n) else shape)
        for n, shape in enumerate((left, right))
    ]


def _product(x: Tensor, y: Tensor) -> Tensor:
    return apply("multiply" if x.shape[-1] == 1 else "matmul", x, y)  # outer products, as in a weight's gradient


def _transposed(x: Tensor) -> Tensor:
    return apply("permute_dims", x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@rule("matmul")
def _matmul(b: Batch) -> list[Tensor]:
    (left, right), (x, y) = (spec.shape for spec in b.ins), b.all_given()
    if not b.varies(1) and len(right) <= 2:
        return b.again(x, y)
    if not b.varies(0) and len(left) <= 2 and (len(right) == 1 or right[1:] == (1,)):  # one product, not a stack
        return b.again(reshaped(y, (b.size, right[0])), _transposed(x) if x.ndim == 2 else x)
    return [_product(*_matrices(b, left if left[1:] else (1, *left), right if right[1:] else (*right, 1)))]


@rule("linear")
def _linear(b: Batch) -> list[Tensor]:
    if not b.varies(1, 2):
        return b.again(*b.all_given())
    left, out = b.ins[0].shape, b.outs[0]
    x, weight = _matrices(b, left if left[1:] else (1, *left), b.ins[1].shape)
    wide = dtypes.working(out.dtype)
    product = _product(x.astype(wide, copy=False), _transposed(weight).astype(wide, copy=False))
    product = reshaped(product, b.shape if b.varies(0, 1) else out.shape)
    return [(product + b.aligned(2, out.ndim) if b.ins[2:] else product).astype(out.dtype, copy=False)]


@rule("einsum")
def _einsum(b: Batch) -> list[Tensor]:
    terms, result = parse_einsum(b.attrs["equation"], [spec.ndim for spec in b.ins])
    label = unused_labels("".join(terms), 1)
    terms = [label + term if b.varies(n) else term for n, term in enumerate(terms)]
    return b.again(*b.all_given(), equation=f"{','.join(terms)}->{label}{result}")


@rule("solve")
def _solve(b: Batch) -> list[Tensor]:
    left, right = (spec.shape for spec in b.ins)
    if not b.varies(0) and len(left) == 2 and len(right) == 1:  # factored once
        return [_transposed(b.again(b.given(0), _transposed(b.given(1)))[0])]
    return b.again(*_matrices(b, left, right if right[1:] else (*right, 1)))


@rule("pinv")
def _pinv(b: Batch) -> list[Tensor]:
    return b.again(b.stacked(), b.aligned(1, b.ins[0].ndim - 2))
