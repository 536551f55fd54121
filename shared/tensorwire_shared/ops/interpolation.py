"""Resizing along one to three axes. Adaptive average pooling is the mode "area"."""

import math
from typing import Any

from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops import images
from tensorwire_shared.ops.images import Sizes
from tensorwire_shared.ops.shapes import check_kind, check_rank, check_shape, is_fixed
from tensorwire_shared.registry import FLAG, Param, op
from tensorwire_shared.specs import Shape, Size, Spec, spec_of

KEEP = -1  # in `size`, for an axis that stays as it is
_RESIZE = {
    "size": Param(AttrKind.INT64S, None),
    "scale_factor": Param(AttrKind.FLOAT64S, None),
    "mode": Param(AttrKind.STRING, "nearest", ("nearest", "nearest-exact", "linear", "cubic", "area")),
    "align_corners": FLAG,
    "recompute_scale_factor": FLAG,
    "antialias": FLAG,
    "layout": images.LAYOUT,
}


def _new_size(old: Shape, size: Sizes | None, scale_factor: tuple[float, ...] | None) -> Shape:
    given = scale_factor if size is None else size
    if given is None or (size is not None and scale_factor is not None):
        raise InvalidArgumentError("give either size or scale_factor")
    if len(given) != len(old):
        raise InvalidArgumentError(f"{given} must have one number for each of the {len(old)} spatial axes")
    if size is not None:
        return tuple(n if new == KEEP else new for n, new in zip(old, size))
    if not all(0 < factor < 2.0**63 for factor in given):
        raise InvalidArgumentError(f"scale_factor must be positive and finite, not {given}")
    return tuple(map(_scaled, old, given))


def _scaled(size: Size, factor: float) -> Size:
    """A formula must give what the product in floats would, so only a factor with few bits leaves one."""
    if is_fixed(size):
        return math.floor(size * factor)
    numerator, denominator = float(factor).as_integer_ratio()
    return None if size is None or numerator >= 1 << 16 else size * numerator // denominator


@op("interpolate", "Resize the axes of (N, C, ...) after the first two. A size of -1 keeps its axis.", _RESIZE)
def _interpolate(
    x: Spec,
    *,
    size: Sizes | None,
    scale_factor: tuple[float, ...] | None,
    mode: str,
    align_corners: bool,
    recompute_scale_factor: bool,
    antialias: bool,
    layout: str,
) -> Spec:
    check_rank(x, 3, 5)
    check_kind(x, "biuf" if mode.startswith("nearest") else "f")
    if (align_corners or antialias) and mode not in ("linear", "cubic"):
        raise InvalidArgumentError(f"the mode {mode} has neither align_corners nor antialias")
    if (antialias or mode == "cubic") and x.ndim != 4:
        raise InvalidArgumentError(f"antialias and the cubic mode need two spatial axes, but the shape is {x.shape}")
    if recompute_scale_factor and scale_factor is None:
        raise InvalidArgumentError("recompute_scale_factor needs a scale_factor")
    _, channels, *old = images.channels_first(x, layout)
    new = _new_size(tuple(old), size, scale_factor)
    if 0 in old or (0 in new and mode != "area"):
        raise InvalidArgumentError(f"the sizes {tuple(old)} would become {new}, and none may be 0")
    return images.laid_out(x, layout, channels, new, x.dtype)


@op(
    "interpolate_backward", "From the gradient of interpolate's result, that of its input, which comes second.", _RESIZE
)
def _interpolate_backward(g: Spec, x: Spec, **attrs: Any) -> Spec:
    check_kind(g, "f", "the gradient")
    check_shape(g, _interpolate(x, **attrs).shape, "the gradient")
    return spec_of(x.shape, g.dtype, x.place, x.layout)
