"""Matrix products and decompositions."""

import re
import string
from collections.abc import Sequence
from typing import Any

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidArgumentError, LimitError, LinAlgError, brief
from tensorwire_shared.ops.shapes import agree, broadcast, check_broadcasts_to, check_rank, least, promoted
from tensorwire_shared.registry import FLAG, Param, Result, op
from tensorwire_shared.specs import Shape, Spec


@op("matmul", "The matrix product.")
def _matmul(x1: Spec, x2: Spec) -> Result:
    check_rank(x1, 1)
    check_rank(x2, 1)
    if not agree(x1.shape[-1], x2.shape[-min(2, x2.ndim)]):
        raise InvalidArgumentError(f"inner sizes differ, {x1.shape} and {x2.shape}")
    columns = x2.shape[-1:] if x2.ndim > 1 else ()
    return (*broadcast(x1.shape[:-2], x2.shape[:-2]), *x1.shape[-2:-1], *columns), promoted(x1, x2)


def _square(x: Spec) -> DType:
    check_rank(x, 2, what="a matrix")
    if not agree(*x.shape[-2:]):
        raise LinAlgError(f"the matrices must be square, but the shape is {x.shape}")
    return dtypes.inexact(x.dtype)


def _sizes(x: Spec) -> tuple[Shape, Any, Any, Any]:
    """The batch shape, the rows, the columns, and the smaller of those."""
    check_rank(x, 2, what="a matrix")
    rows, columns = x.shape[-2:]
    return x.shape[:-2], rows, columns, least(rows, columns)


@op("inv", "The inverse of each matrix.")
@op("cofactor", "Each matrix's cofactors: the gradient of its determinant.")
@op("cholesky", "The triangular factor of each positive definite matrix.", {"upper": FLAG})
def _same_square(x: Spec, **attrs: Any) -> Result:
    return x.shape, _square(x)


@op("det", "The determinant of each matrix.")
def _det(x: Spec) -> Result:
    return x.shape[:-2], _square(x)


@op("slogdet", "The sign of each matrix's determinant, and the logarithm of its magnitude.")
def _slogdet(x: Spec) -> list[Result]:
    return [(x.shape[:-2], _square(x)), (x.shape[:-2], dtypes.real_of(_square(x)))]


@op("solve", "The x for which the first input @ x is the second.")
def _solve(x1: Spec, x2: Spec) -> Result:
    return _matmul(x1, x2)[0], dtypes.promote(_square(x1), dtypes.inexact(x2.dtype))


@op("eigvalsh", "The eigenvalues of each Hermitian matrix, ascending.")
def _eigvalsh(x: Spec) -> Result:
    return x.shape[:-1], dtypes.real_of(_square(x))


@op("eigh", "The eigenvalues, ascending, and the eigenvectors of each Hermitian matrix.")
def _eigh(x: Spec) -> list[Result]:
    return [_eigvalsh(x), (x.shape, _square(x))]


@op("eigvals", "The eigenvalues of each matrix, as complex numbers.")
def _eigvals(x: Spec) -> Result:
    return x.shape[:-1], dtypes.complex_of(_square(x))


@op("eig", "The eigenvalues and eigenvectors of each matrix, as complex numbers.")
def _eig(x: Spec) -> list[Result]:
    return [_eigvals(x), (x.shape, _eigvals(x)[1])]


@op("qr", "Q and R of each matrix.", {"mode": Param(AttrKind.STRING, "reduced", ("reduced", "complete"))})
def _qr(x: Spec, *, mode: str) -> list[Result]:
    (batch, rows, columns, rank), dtype = _sizes(x), dtypes.inexact(x.dtype)
    inner = rows if mode == "complete" else rank
    return [((*batch, rows, inner), dtype), ((*batch, inner, columns), dtype)]


@op("lu_factor", "L and U of each matrix in one, and for each row in turn the one that it was swapped with.")
def _lu_factor(x: Spec) -> list[Result]:
    batch, _, _, rank = _sizes(x)
    return [(x.shape, dtypes.inexact(x.dtype)), ((*batch, rank), dtypes.int32)]


@op("svdvals", "The singular values of each matrix, descending.")
def _svdvals(x: Spec) -> Result:
    batch, _, _, rank = _sizes(x)
    return (*batch, rank), dtypes.real_of(dtypes.inexact(x.dtype))


@op("svd", "U, the singular values and Vh of each matrix.", {"full_matrices": Param(AttrKind.BOOL, True)})
def _svd(x: Spec, *, full_matrices: bool) -> list[Result]:
    (batch, rows, columns, rank), dtype = _sizes(x), dtypes.inexact(x.dtype)
    left, right = (rows, columns) if full_matrices else (rank, rank)
    return [((*batch, rows, left), dtype), _svdvals(x), ((*batch, right, columns), dtype)]


@op(
    "pinv",
    "The pseudo-inverse of each matrix. The second input is the relative cut-off for singular values.",
    tensors=1,
)
def _pinv(x: Spec, rtol: Spec) -> Result:
    batch, rows, columns, _ = _sizes(x)
    check_broadcasts_to(rtol.shape, batch)
    return (*batch, columns, rows), dtypes.inexact(x.dtype)


@op(
    "lstsq",
    "The shortest x that brings the first input @ x closest to the second, each column's squared distance, the rank "
    "and the singular values. Those up to rtol times the largest count as zero.",
    {"rtol": Param(AttrKind.FLOAT64)},
)
def _lstsq(x1: Spec, x2: Spec, *, rtol: float) -> list[Result]:
    for spec in x1, x2:
        check_rank(spec, 2, 2, "a matrix")
    if not agree(x1.shape[0], x2.shape[0]):
        raise LinAlgError(f"the numbers of rows differ, {x1.shape} and {x2.shape}")
    if not rtol >= 0:
        raise InvalidArgumentError(f"rtol cannot be negative or NaN: {rtol}")
    dtype, sides = dtypes.promote(dtypes.inexact(x1.dtype), dtypes.inexact(x2.dtype)), x2.shape[1:]
    real = dtypes.real_of(dtype)
    return [((x1.shape[1], *sides), dtype), (sides, real), ((), dtypes.int32), ((least(*x1.shape),), real)]


@op(
    "convolve",
    "The convolution of two vectors: wherever they overlap, or only where one lies within the other.",
    {"mode": Param(AttrKind.STRING, "full", ("full", "valid"))},
)
def _convolve(x1: Spec, x2: Spec, *, mode: str) -> Result:
    for spec in x1, x2:
        check_rank(spec, 1, 1)
    first, second = sizes = x1.shape + x2.shape
    if 0 in sizes:
        raise InvalidArgumentError("neither input may be empty")
    if None in sizes:
        return (None,), promoted(x1, x2)
    return (first + second - 1 if mode == "full" else abs(first - second) + 1,), promoted(x1, x2)


def parse_einsum(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with `...` spelled out and the result made explicit."""
    left, arrow, result = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if not all(
        re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term[:200]) and len(term) < 200 for term in (*terms, result)
    ):
        raise InvalidArgumentError(f"{brief(equation)} is not an equation such as 'ij,jk->ik'")
    if len(terms) != len(ranks):
        raise InvalidArgumentError(f"the equation has {len(terms)} operands, but {len(ranks)} were given")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    for term, rank, count in zip(terms, ranks, hidden):
        if count < 0 or (count and "..." not in term):
            raise InvalidArgumentError(f"{term!r} does not fit an operand of {rank} axes")
    spare = unused_labels(equation, max(hidden))
    if not arrow:
        result = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden)]
    result = result.replace("...", spare)
    if len(set(result)) != len(result) or not set(result) <= set("".join(terms)):
        raise InvalidArgumentError(
            f"each label of the result in {brief(equation)} must be an operand's, and stand once"
        )
    return terms, result


def unused_labels(equation: str, count: int) -> str:
    spare = "".join(label for label in string.ascii_letters if label not in equation)
    if count > len(spare):
        raise LimitError(f"an equation may have {len(string.ascii_letters)} labels")
    return spare[:count]


@op("einsum", "Sums of products, as numpy.einsum.", {"equation": Param(AttrKind.STRING)}, min_inputs=1, max_inputs=32)
def _einsum(*operands: Spec, equation: str) -> Result:
    terms, result = parse_einsum(equation, [x.ndim for x in operands])
    sizes: dict[str, Any] = {}
    for term, x in zip(terms, operands):
        for label, size in zip(term, x.shape):
            seen = sizes.get(label, 1)
            if not agree(size, x.shape[term.index(label)]) or not (1 in (seen, size) or agree(seen, size)):
                raise InvalidArgumentError(f"the label {label!r} has both the size {seen} and the size {size}")
            sizes[label] = broadcast((seen,), (size,))[0]
    return tuple(sizes[label] for label in result), promoted(*operands)
