"""Products of vectors, matrices and arrays."""

import string
from typing import Any

from tensorwire.functions import einstein, linear_algebra, manipulation
from tensorwire.linalg import products
from tensorwire.numpy.conventions import ArrayLike, as_array, as_arrays, check_cast, into, public, stored
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError


def _factors(arrays: Any, dtype: Any, casting: str) -> list[Tensor]:
    factors = as_arrays(*arrays)
    for x in factors if dtype is not None else ():
        check_cast(x.dtype, dtypes.as_dtype(dtype), casting)
    return [as_array(x, dtype) for x in factors]


@public
def dot(a: ArrayLike, b: ArrayLike, out: Any = None) -> Tensor:
    """The sum of products over the last axis of `a` and the second to last of `b`."""
    return into(out, linear_algebra.dot(*as_arrays(a, b)), "no")


@public
def matmul(
    x1: ArrayLike, x2: ArrayLike, /, out: Any = None, *, casting: str = "same_kind", dtype: Any = None
) -> Tensor:
    """The matrix product."""
    return into(out, linear_algebra.matmul(*_factors((x1, x2), dtype, casting)), casting)


@public
def vecdot(x1: ArrayLike, x2: ArrayLike, /, out: Any = None, *, axis: int = -1) -> Tensor:
    """The dot product of vectors along an axis, with the first conjugated."""
    return into(out, linear_algebra.vecdot(*as_arrays(x1, x2), axis=axis))


def matvec(x1: ArrayLike, x2: ArrayLike, /, out: Any = None) -> Tensor:
    """Each matrix times each vector."""
    x, y = as_arrays(x1, x2)
    return into(out, matmul(x, y[..., None])[..., 0])


def vecmat(x1: ArrayLike, x2: ArrayLike, /, out: Any = None) -> Tensor:
    """Each vector, conjugated, times each matrix."""
    x, y = as_arrays(x1, x2)
    return into(out, matmul(x.conj()[..., None, :], y)[..., 0, :])


def vdot(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    """The dot product of the flattened arrays, with the first conjugated."""
    return vecdot(*(x.reshape(-1) for x in as_arrays(a, b)))


@public
def inner(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    """The sum of products over the last axes."""
    x, y = as_arrays(a, b)
    return linear_algebra.tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


@public
def outer(a: ArrayLike, b: ArrayLike, out: Any = None) -> Tensor:
    """The product of every pair of elements, as a matrix."""
    x, y = as_arrays(a, b)
    return into(out, x.reshape(-1)[:, None] * y.reshape(-1))


@public
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Tensor:
    """The sum of products over so many last and first axes, or over two lists of axes."""
    x, y = as_arrays(a, b)
    return linear_algebra.tensordot(x, y, axes)


@public
def kron(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The Kronecker product."""
    x, y = as_arrays(a, b)
    left, right = ((1,) * (max(x.ndim, y.ndim) - each.ndim) + each.shape for each in (x, y))
    blocks = x.reshape([n for size in left for n in (size, 1)]) * y.reshape([n for size in right for n in (1, size)])
    return blocks.reshape([n * m for n, m in zip(left, right)])


@public
def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    """The cross product. Of two vectors in a plane, it is the one component that is not zero."""
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    x, y = (manipulation.moveaxis(each, n, -1) for each, n in zip(as_arrays(a, b), (axisa, axisb)))
    if not {x.shape[-1], y.shape[-1]} <= {2, 3}:
        raise InvalidArgumentError(f"cross: the vectors must have 2 or 3 elements, not {x.shape[-1]} and {y.shape[-1]}")
    if x.shape[-1] == y.shape[-1] == 2:
        return x[..., 0] * y[..., 1] - x[..., 1] * y[..., 0]
    x, y = (manipulation.pad(each, [(0, 0)] * (each.ndim - 1) + [(0, 3 - each.shape[-1])]) for each in (x, y))
    return manipulation.moveaxis(products.cross(x, y), -1, axisc)


def _term(labels: Any) -> str:
    return "".join(
        "..." if label is ... else (string.ascii_uppercase + string.ascii_lowercase)[label] for label in labels
    )


@public
def einsum(
    *operands: Any, out: Any = None, dtype: Any = None, order: str = "K", casting: str = "safe", optimize: Any = False
) -> Tensor:
    """Sums of products, by an equation or by lists of labels. The order of contraction is always optimised."""
    if isinstance(operands[0], str):
        equation, arrays = operands[0], operands[1:]
    else:
        equation, arrays = ",".join(map(_term, operands[1::2])), operands[: len(operands) // 2 * 2 : 2]
        equation += f"->{_term(operands[-1])}" if len(operands) % 2 else ""
    return into(out, stored(einstein.einsum(equation, *_factors(arrays, dtype, casting)), order), casting)
