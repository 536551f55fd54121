"""Normalisation over any axes: what batch, group and root-mean-square norms have in common."""

from typing import Any

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.reductions import Axes, reduced
from tensorwire_shared.ops.shapes import check_broadcasts_to, check_kind, promoted, shapes_agree
from tensorwire_shared.registry import AXES, Param, Result, op
from tensorwire_shared.specs import Spec

_PARAMS = {"axis": AXES, "eps": Param(AttrKind.FLOAT64, 1e-5), "centred": Param(AttrKind.BOOL, True)}


def _with_statistics(x: Spec, dtype: dtypes.DType, axis: Axes, eps: float) -> list[Result]:
    check_kind(x, "f")
    if not eps >= 0:
        raise InvalidArgumentError(f"eps cannot be negative or NaN: {eps}")
    statistic = reduced(x, axis, keepdims=True), dtypes.working(dtype)
    return [(x.shape, dtype), statistic, statistic]


@op(
    "normalize",
    "(x - mean) / sqrt(variance + eps) * weight + bias, the mean and the variance. Unless centred, the mean is 0.",
    _PARAMS,
    tensors=1,
    keeps_layout=True,
)
def _normalize(x: Spec, weight: Spec, bias: Spec, *, axis: Axes, eps: float, **attrs: Any) -> list[Result]:
    for spec in weight, bias:
        check_kind(spec, "biuf", "the weight and bias")
        check_broadcasts_to(spec.shape, x.shape)
    return _with_statistics(x, promoted(x, weight, bias), axis, eps)


@op(
    "normalize_gradient",
    "From the gradient g of a normalised u, and x, its mean and its variance: that of x, sum(g * u) and sum(g).",
    _PARAMS,
    keeps_layout=True,
)
def _gradient(g: Spec, x: Spec, mean: Spec, variance: Spec, *, axis: Axes, eps: float, **attrs: Any) -> list[Result]:
    results = _with_statistics(x, promoted(g, x, mean, variance), axis, eps)
    for spec, (shape, _) in zip((g, mean, variance), results):
        check_kind(spec, "f")
        if not shapes_agree(spec.shape, shape):
            raise InvalidArgumentError(f"for an input of shape {x.shape}, {spec.shape} must be {shape}")
    return results
