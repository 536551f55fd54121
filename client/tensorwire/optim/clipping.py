"""Gradient clipping, by the norm of all gradients together or by each element. Nothing here waits."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from tensorwire import tree
from tensorwire.functions import arithmetic, logic, statistical
from tensorwire.functions.creation import asarray, zeros_like
from tensorwire.functions.manipulation import stack
from tensorwire.optim import gradients
from tensorwire.optim.gradients import Gradient
from tensorwire.optim.groups import listed
from tensorwire.optim.settings import amount, beside
from tensorwire.structured import SelectedRows
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import no_grad
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, brief

_NORM_EPSILON = 1e-6  # PyTorch's


def clip_by_norm(grads: Any, max_norm: Any, norm_type: float = 2.0) -> tuple[Any, Tensor]:
    """Nested gradients, scaled so that their joint norm is at most `max_norm`, and the norm that they had."""
    limit = _limit("max_norm", max_norm)
    if not isinstance(norm_type, Real) or not float(norm_type) > 0:
        raise InvalidArgumentError(f"norm_type must be a number above 0, or infinity, not {brief(norm_type)}")
    found: list[Gradient] = []
    _mapped(found.append, grads)
    gradients.require_some(found)
    norm = _joint_norm(found, float(norm_type))
    if isinstance(limit, Tensor):
        limit = beside(limit, norm.place)
    factor = arithmetic.minimum(limit / (norm + _NORM_EPSILON), 1.0)
    kinds = dict.fromkeys((grad.place, dtypes.working(grad.dtype)) for grad in found)
    factors = {(place, dtype): beside(factor, place).astype(dtype, copy=False) for place, dtype in kinds}

    def scaled(grad: Gradient) -> Gradient:
        return gradients.cast(grad * factors[grad.place, dtypes.working(grad.dtype)], grad.dtype)

    widest = max((dtype for _, dtype in kinds), key=lambda dtype: dtype.itemsize)
    return _mapped(scaled, grads), norm.astype(widest, copy=False)


def clip_by_value(grads: Any, clip_value: Any) -> Any:
    """Nested gradients with each element brought within `clip_value` of 0. Repeated sparse rows are added first."""
    limit = _limit("clip_value", clip_value)

    def clipped(grad: Gradient) -> Gradient:
        bound = beside(limit, grad.place) if isinstance(limit, Tensor) else limit
        if isinstance(grad, SelectedRows):
            totals = gradients.summed(grad)
            return gradients.cast(totals.with_value(arithmetic.clip(totals.value, -bound, bound)), grad.dtype)
        return gradients.cast(arithmetic.clip(grad, -bound, bound), grad.dtype)

    return _mapped(clipped, grads)


def clip_grad_norm_(parameters: Any, max_norm: Any, norm_type: float = 2.0) -> Tensor:
    """`clip_by_norm` on the `.grad` of nested parameters. Gives the norm that they had."""
    params, grads = _with_gradients(parameters)
    with no_grad():
        grads, norm = clip_by_norm(grads, max_norm, norm_type)
        for param, grad in zip(params, grads):
            param.grad = grad
    return norm


def clip_grad_value_(parameters: Any, clip_value: Any) -> None:
    """`clip_by_value` on the `.grad` of nested parameters."""
    params, grads = _with_gradients(parameters)
    with no_grad():
        for param, grad in zip(params, clip_by_value(grads, clip_value)):
            param.grad = grad


def _limit(name: str, value: Any) -> float | Tensor:
    return math.inf if isinstance(value, float) and value == math.inf else amount(name, value)


def _with_gradients(parameters: Any) -> tuple[list[Tensor], list[Gradient | None]]:
    leaves, _ = tree.flatten(listed(parameters))
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise InvalidTypeError("the parameters must be tensors; for an optimiser's, pass optimiser.params")
    params = list({id(leaf): leaf for leaf in leaves}.values())  # a tied parameter counts once
    grads = gradients.own_gradients(params)
    gradients.require_some(grads)
    return params, grads


def _mapped(fn: Callable[[Gradient], Any], grads: Any) -> Any:
    """Like `tree.map_leaves`, but a sparse gradient stays whole, and None stays None."""
    if grads is None:
        return None
    found = None if isinstance(grads, SelectedRows) else tree.contents(grads)
    if found is not None:
        keys, children = found
        items = [_mapped(fn, child) for child in children]
        return tree.unflatten((type(grads), keys, (None,) * len(items)), items)
    grad = grads if isinstance(grads, Tensor | SelectedRows) else asarray(grads)
    if dtypes.KIND[grad.dtype] != "f":
        raise InvalidTypeError(f"only gradients of a real floating dtype can be clipped, not {grad.dtype}")
    return fn(grad)


def _joint_norm(grads: Sequence[Gradient], order: float) -> Tensor:
    norms = [_norm(gradients.elements(grad), order) for grad in grads]
    return _norm(stack([beside(norm, norms[0].place) for norm in norms]), order)


def _norm(x: Tensor, order: float) -> Tensor:
    """In float64, and finite whenever the true norm is: an overflow would clip every gradient to 0."""
    if x.size == 0:
        return zeros_like(x, dtypes.float64, shape=())
    sizes = arithmetic.abs(x.astype(dtypes.float64, copy=False))
    if order == math.inf:
        return statistical.max(sizes)
    if x.dtype != dtypes.float64 and order <= 2:
        return _plain_norm(sizes, order)
    largest = statistical.max(sizes)
    unit = logic.where(logic.isfinite(largest) & (largest > 0), largest, 1.0)
    return arithmetic.multiply(unit, _plain_norm(sizes / unit, order))


def _plain_norm(sizes: Tensor, order: float) -> Tensor:
    return arithmetic.pow(statistical.sum(sizes**order), 1 / order)
