"""Resizing, and adaptive average pooling."""

import math
from typing import Any

from tensorwire_server.backends.aten.images import as_nchw, in_layout
from tensorwire_server.backends.aten.table import Case, Context, Tensor, copies, itemsize, kernel
from tensorwire_shared.ops.images import channels_first
from tensorwire_shared.specs import Shape


def _sizes(case: Case) -> tuple[Shape, Shape]:
    """The spatial sizes before and after the forward op."""
    new, old = case.inputs if case.name == "interpolate_backward" else (case.out, case.inputs[0])
    return channels_first(old, case.attrs["layout"])[2:], channels_first(new, case.attrs["layout"])[2:]


def _factors(case: Case) -> tuple[float | None, ...]:
    given = None if case.attrs["recompute_scale_factor"] else case.attrs["scale_factor"]
    return given or (None,) * (case.out.ndim - 2)


def _accepts(case: Case) -> bool:
    """The cases left out are those in which ATen's kernels disagree with each other, or with their own gradients."""
    old, new = _sizes(case)
    if case.attrs["mode"].startswith("nearest"):  # only with these ratios is no coordinate rounded
        exact = all(factor in (None, m / n) for n, m, factor in zip(old, new, _factors(case)))
        return exact and all(
            max(n, m) % min(n, m) == 0 and (max(n, m) // min(n, m)).bit_count() == 1 for n, m in zip(old, new)
        )
    if case.attrs["antialias"] and (case.on_gpu or 1 in new):  # on a GPU the filter must fit shared memory
        return False
    return all(n != m or factor in (None, 1) for n, m, factor in zip(old, new, _factors(case)))


def _operator(k: Context, suffix: str = "") -> tuple[Any, tuple[Any, ...]]:
    """ATen's op, and its arguments after the sizes."""
    mode, rank = k.attrs["mode"], k.out.ndim - 2
    if mode.startswith("nearest"):
        name, options = (
            f"upsample_nearest{rank}d" if mode == "nearest" else f"_upsample_nearest_exact{rank}d",
            _factors(k),
        )
    else:
        name, options = f"upsample_{('', 'bi', 'tri')[rank - 1]}{mode}{rank}d", (k.attrs["align_corners"], *_factors(k))
        name = f"_{name}_aa" if k.attrs["antialias"] else name
    return getattr(k.torch.ops.aten, name + suffix).default, options


def _workspace(case: Case) -> int:
    """Tables of weights for each axis and, with antialias, images of the old height and the new width."""
    old, new = _sizes(case)
    planes = math.prod(channels_first(case.out, case.attrs["layout"])[:2])
    between = planes * old[0] * new[1] * itemsize(case) if case.attrs["antialias"] else 0
    return int(copies(case) + between + 128 * sum(old + new))


@kernel("interpolate", accepts=_accepts, workspace=_workspace)
def _interpolate(k: Context, x: Tensor, *, mode: str, layout: str, **attrs: Any) -> Tensor:
    x, (_, new) = as_nchw(k.cast(x), layout), _sizes(k)
    if mode == "area":
        return in_layout(getattr(k.torch.nn.functional, f"adaptive_avg_pool{len(new)}d")(x, new), layout)
    resize, options = _operator(k)
    return in_layout(resize(x, new, *options), layout)


@kernel("interpolate_backward", accepts=_accepts, workspace=_workspace)
def _interpolate_backward(k: Context, g: Tensor, x: Tensor, *, mode: str, layout: str, **attrs: Any) -> Tensor:
    g, x, aten = as_nchw(k.cast(g), layout), as_nchw(x, layout), k.torch.ops.aten
    if mode != "area":
        backward, options = _operator(k, "_backward")
        return in_layout(backward(g, g.shape[2:], x.shape, *options), layout)
    if g.shape[2:].numel() == 1:
        return in_layout(g / x.shape[2:].numel(), layout).expand(k.out.shape).contiguous()
    if g.ndim == 3:
        return aten._adaptive_avg_pool2d_backward.default(g.unsqueeze(2), k.cast(x).unsqueeze(2)).squeeze(2)
    return in_layout(getattr(aten, f"_adaptive_avg_pool{g.ndim - 2}d_backward").default(g, k.cast(x)), layout)
