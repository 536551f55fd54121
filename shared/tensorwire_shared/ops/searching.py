"""Sorting, searching and sets."""

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError, brief
from tensorwire_shared.ops.shapes import check_kind, check_rank, normal_axis, resized
from tensorwire_shared.registry import AXIS, FLAG, Param, Result, op
from tensorwire_shared.specs import Spec

_ORDER = {"axis": AXIS, "descending": FLAG}
_UNKNOWN = (None,)


@op("sort", "Sort along an axis.", _ORDER)
def _sort(x: Spec, *, axis: int, descending: bool) -> Result:
    normal_axis(axis, x.ndim)
    return x.shape, x.dtype


@op("argsort", "The positions that sort along an axis, stably.", _ORDER)
def _argsort(x: Spec, *, axis: int, descending: bool) -> Result:
    normal_axis(axis, x.ndim)
    return x.shape, dtypes.int64


@op(
    "top_k",
    "The k largest or smallest elements along an axis, in order, and their positions.",
    {"k": Param(AttrKind.INT64), "axis": AXIS, "largest": Param(AttrKind.BOOL, True)},
)
def _top_k(x: Spec, *, k: int, axis: int, largest: bool) -> list[Result]:
    check_kind(x, "biuf")
    size = x.shape[normal_axis(axis, x.ndim)]
    if k < 0 or (size is not None and k > size):
        raise InvalidArgumentError(f"k must be between 0 and the axis's size {size}, not {k}")
    shape = resized(x.shape, axis, k)
    return [(shape, x.dtype), (shape, dtypes.int64)]


@op(
    "select_ranks",
    "The elements that sorting along an axis would put at these positions.",
    {"ranks": Param(AttrKind.INT64S), "axis": AXIS},
)
def _select_ranks(x: Spec, *, ranks: tuple[int, ...], axis: int) -> Result:
    size = x.shape[normal_axis(axis, x.ndim)]
    if any(rank < 0 or (size is not None and rank >= size) for rank in ranks):
        raise InvalidArgumentError(f"each rank must be from 0 to below the axis's size {size}, not {brief(ranks)}")
    return resized(x.shape, axis, len(ranks)), x.dtype


@op(
    "searchsorted",
    "Where the second input's elements would go in the sorted first.",
    {"side": Param(AttrKind.STRING, "left", ("left", "right"))},
)
def _searchsorted(x1: Spec, x2: Spec, *, side: str) -> Result:
    check_rank(x1, 1, 1, "the sorted input")
    return x2.shape, dtypes.int64


@op("isin", "Whether each element of the first input is in the second.", {"invert": FLAG})
def _isin(x1: Spec, x2: Spec, *, invert: bool) -> Result:
    return x1.shape, dtypes.bool_


@op("nonzero", "The positions of the elements that are not zero, one result per axis.", dynamic=True)
def _nonzero(x: Spec) -> list[Result]:
    check_rank(x, 1)
    return [(_UNKNOWN, dtypes.int64)] * x.ndim


@op("unique_values", "The distinct elements, sorted.", dynamic=True)
def _unique_values(x: Spec) -> Result:
    return _UNKNOWN, x.dtype


@op("unique_all", "The distinct elements, their first positions, each element's rank, and their counts.", dynamic=True)
def _unique_all(x: Spec) -> list[Result]:
    return [(_UNKNOWN, x.dtype), (_UNKNOWN, dtypes.int64), (x.shape, dtypes.int64), (_UNKNOWN, dtypes.int64)]
