"""Diagonals and triangles, and their positions."""

from collections.abc import Callable
from typing import Any

from tensorwire.functions import arithmetic, creation, manipulation, searching, statistical
from tensorwire.functions.arguments import integer
from tensorwire.numpy.conventions import ArrayLike, as_array, into, public, stored, written
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError


@public
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = float,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Tensor:
    """Ones on the k-th diagonal, and zeros elsewhere."""
    return stored(creation.eye(N, M, k, dtype=dtype, device=device), order)


def identity(n: int, dtype: Any = None, *, like: Any = None) -> Tensor:
    """The identity matrix."""
    return eye(n, dtype=dtype)


@public
def diag(v: ArrayLike, k: int = 0) -> Tensor:
    """A matrix's k-th diagonal, as a read-only view, or the matrix that has a vector there."""
    x, k = as_array(v), integer(k)
    if x.ndim == 2:
        return x.diagonal(k)
    if x.ndim != 1:
        raise InvalidArgumentError(f"diag: the input must be 1-D or 2-D, and its shape is {x.shape}")
    matrix = creation.zeros_like(x, shape=(x.size + abs(k),) * 2)
    along = creation.arange(x.size, device=x.place)
    matrix[along + max(-k, 0), along + max(k, 0)] = x
    return matrix


def diagflat(v: ArrayLike, k: int = 0) -> Tensor:
    """The matrix with the flattened input on its k-th diagonal."""
    return diag(as_array(v).reshape(-1), k)


@public
def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A diagonal over two axes, as a read-only view."""
    return as_array(a).diagonal(offset, axis1, axis2)


@public
def trace(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Tensor:
    """The sum of a diagonal."""
    return into(out, as_array(a).trace(offset, axis1, axis2, dtype), "unsafe")


def fill_diagonal(a: Tensor, val: ArrayLike, wrap: bool = False) -> None:
    """Write to the main diagonal, repeating the values. With `wrap`, a tall matrix has it again after each square."""
    a = written(a, "fill_diagonal")
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise InvalidArgumentError(f"the array must be at least 2-d, and past that its axes of equal length: {a.shape}")
    rows = creation.arange(min(a.shape), device=a.place)
    key: tuple[Tensor, ...] = (rows,) * a.ndim
    if wrap and a.ndim == 2:
        key = divmod(creation.arange(0, a.size, a.shape[1] + 1, device=a.place), a.shape[1])
    values = as_array(val, a.dtype, a).reshape(-1)
    if values.size:
        a[key] = values[creation.arange(key[0].size, device=a.place) % values.size]


@public
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float, *, like: Any = None) -> Tensor:
    """Ones on and below the k-th diagonal."""
    return creation.tril(creation.ones((N, N if M is None else M), dtype), k)


def _matrix(m: ArrayLike) -> Tensor:
    x = as_array(m)
    return manipulation.broadcast_to(x, x.shape * 2) if x.ndim == 1 else x


@public
def tril(m: ArrayLike, k: int = 0) -> Tensor:
    """With zeros above the k-th diagonal."""
    return creation.tril(_matrix(m), k)


@public
def triu(m: ArrayLike, k: int = 0) -> Tensor:
    """With zeros below the k-th diagonal."""
    return creation.triu(_matrix(m), k)


@public
def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Tensor:
    """The powers of a vector, as columns."""
    x = as_array(x)
    if x.ndim != 1:
        raise InvalidArgumentError("vander: x must be one-dimensional")
    count = len(x) if N is None else N
    factors = manipulation.broadcast_to(x[:, None], (len(x), max(count - 1, 0)))
    powers = statistical.cumulative_prod(
        factors, axis=1, dtype=dtypes.promote(x.dtype, dtypes.int64), include_initial=True
    )
    return powers[:, :count] if increasing else powers[:, :count][:, ::-1].copy()


@public
def diag_indices(n: int, ndim: int = 2) -> tuple[Tensor, ...]:
    """The positions of the main diagonal."""
    return (creation.arange(n),) * ndim


def diag_indices_from(arr: Tensor) -> tuple[Tensor, ...]:
    """The positions of an array's main diagonal."""
    if arr.ndim < 2 or len(set(arr.shape)) > 1:
        raise InvalidArgumentError(f"the array must be at least 2-d, and its axes of equal length: {arr.shape}")
    return diag_indices(arr.shape[0], arr.ndim)


def _positions(lengths: range, limit: int, is_upper: bool) -> tuple[Tensor, Tensor]:
    """From how long each row's part is, so that nothing waits."""
    total = sum(min(max(length, 0), limit) for length in lengths)
    counts = arithmetic.clip(creation.arange(lengths.start, lengths.stop, lengths.step), 0, limit)
    rows = apply("repeat_positions", counts, total=total)
    starts = counts.cumsum() - (limit if is_upper else counts)
    return rows, creation.arange(total) - starts[rows]


@public
def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, Tensor]:
    """The positions of a lower triangle."""
    n, k, m = integer(n), integer(k), integer(n if m is None else m)
    return _positions(range(k + 1, k + 1 + n), m, False)


@public
def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, Tensor]:
    """The positions of an upper triangle."""
    n, k, m = integer(n), integer(k), integer(n if m is None else m)
    return _positions(range(m - k, m - k - n, -1), m, True)


def _rows_and_columns(arr: Tensor) -> tuple[int, int]:
    if arr.ndim != 2:
        raise InvalidArgumentError(f"the array must be 2-d, and its shape is {arr.shape}")
    return arr.shape[0], arr.shape[1]


def tril_indices_from(arr: Tensor, k: int = 0) -> tuple[Tensor, Tensor]:
    """The positions of a matrix's lower triangle."""
    rows, columns = _rows_and_columns(arr)
    return tril_indices(rows, k, columns)


def triu_indices_from(arr: Tensor, k: int = 0) -> tuple[Tensor, Tensor]:
    """The positions of a matrix's upper triangle."""
    rows, columns = _rows_and_columns(arr)
    return triu_indices(rows, k, columns)


@public
def mask_indices(n: int, mask_func: Callable[[Tensor, int], Tensor], k: int = 0) -> tuple[Tensor, ...]:
    """The positions that a function such as `triu` keeps. It waits."""
    return searching.nonzero(mask_func(creation.ones((n, n), dtypes.int64), k))
