"""Matrix products and decompositions."""

from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.registry import Result, op
from tensorwire_shared.ops.shapes import agree, broadcast, check_rank, promoted
from tensorwire_shared.specs import Spec


@op("matmul", "The matrix product.")
def _matmul(x1: Spec, x2: Spec) -> Result:
    check_rank(x1, 1)
    check_rank(x2, 1)
    if not agree(x1.shape[-1], x2.shape[-min(2, x2.ndim)]):
        raise InvalidArgumentError(f"inner sizes differ, {x1.shape} and {x2.shape}")
    columns = x2.shape[-1:] if x2.ndim > 1 else ()
    return (*broadcast(x1.shape[:-2], x2.shape[:-2]), *x1.shape[-2:-1], *columns), promoted(x1, x2)
