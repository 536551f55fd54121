"""Ops that count elements into bins."""

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.shapes import check_kind, check_rank, check_shape, total
from tensorwire_shared.registry import Param, Result, op
from tensorwire_shared.specs import Spec


def _totals_dtype(x: Spec, weights: Spec | None) -> DType:
    check_rank(x, 1, 1)
    if weights is None:
        return dtypes.int64
    check_kind(weights, "biuf", "the weights")
    check_shape(weights, x.shape, "the weights")
    return dtypes.float64


@op(
    "bincount",
    "For each integer below `length`, how often the first input has it, or the sum of the second input there.",
    {"length": Param(AttrKind.INT64)},
)
def _bincount(x: Spec, weights: Spec | None = None, *, length: int) -> Result:
    check_kind(x, "iu")
    return (length,), _totals_dtype(x, weights)


@op(
    "histogram",
    "How many elements of the first input lie from each of the second's ascending edges up to the next, or the sum of "
    "the third input there. The last bin includes its end.",
)
def _histogram(x: Spec, edges: Spec, weights: Spec | None = None) -> Result:
    check_kind(x, "biuf")
    check_kind(edges, "biuf", "the edges")
    check_rank(edges, 1, 1, "the edges")
    if edges.shape == (0,):
        raise InvalidArgumentError("there must be at least one edge")
    return (total((edges.shape[0], -1)),), _totals_dtype(x, weights)
