"""The gradients of a step, dense or sparse: finding them, checking them, and holding them back."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from tensorwire.functions import logic, statistical
from tensorwire.optim.settings import beside, is_tracing
from tensorwire.structured import SelectedRows
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.ops import zeros_as
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import OPERAND
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import GradientError, InvalidArgumentError

Gradient: TypeAlias = Tensor | SelectedRows


def own_gradients(params: Sequence[Tensor]) -> list[Gradient | None]:
    if not all(param.is_leaf for param in params):
        raise GradientError(
            "a parameter was computed from another tensor, so it never gets a .grad; "
            "set stop_gradient = False after its last cast, copy or scaling"
        )
    return [param.grad for param in params]


def fitted(given: Any, param: Tensor) -> Gradient | None:
    if given is None:
        return None
    grad = given if isinstance(given, SelectedRows) else to_tensor(given, near=param)
    elsewhere = not is_tracing() and grad.place != param.place
    if grad.shape != param.shape or elsewhere or dtypes.KIND[grad.dtype] == "c":
        raise InvalidArgumentError(
            f"a gradient of {grad.dtype}{list(grad.shape)} on {grad.place} does not fit a parameter of "
            f"{param.dtype}{list(param.shape)} on {param.place}"
        )
    if isinstance(grad, Tensor) and is_tracing():  # host data was put on the default place before the trace saw it
        return beside(grad, param.place)
    return grad


def require_some(grads: Sequence[Gradient | None]) -> None:
    if all(grad is None for grad in grads):
        raise InvalidArgumentError("no parameter has a gradient; set stop_gradient = False and call backward()")


def cast(grad: Gradient, dtype: DType) -> Gradient:
    if isinstance(grad, SelectedRows):
        return grad.with_value(grad.value.astype(dtype, copy=False))
    return grad.astype(dtype, copy=False)


def summed(grad: SelectedRows) -> SelectedRows:
    """The same gradient, with each row's total in one entry and zeros in its others. Unlike `merge`, it never waits."""
    rows, value = apply("sort", grad.rows), grad.value.astype(dtypes.working(grad.dtype), copy=False)
    slots = apply("searchsorted", rows, grad.rows)
    totals = apply("scatter_add", zeros_as(value), value, slots, index=(OPERAND,))
    return SelectedRows.of_parts(rows, totals, grad.height)


def elements(grad: Gradient) -> Tensor:
    """The elements of the dense form, less some zeros."""
    return summed(grad).value if isinstance(grad, SelectedRows) else grad


def all_finite(grads: Sequence[Gradient]) -> Tensor:
    verdicts = [statistical.all(logic.isfinite(elements(grad))) for grad in grads]
    return functools.reduce(logic.logical_and, [beside(verdict, verdicts[0].place) for verdict in verdicts])


def gated(gate: Tensor | None, x: Any, otherwise: float = 0) -> Any:
    """`x`, dense or sparse, unless there is a gate and it is false."""
    if gate is None:
        return x
    if isinstance(x, SelectedRows):
        return x.with_value(logic.where(gate, x.value, otherwise))
    return logic.where(gate, x, otherwise)
