"""Discrete Fourier transforms, over any number of axes."""

from tensorwire_shared import dtypes
from tensorwire_shared.attributes import AttrKind
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.shapes import check_kind, normal_axes, stated
from tensorwire_shared.registry import AXES, Param, Result, op
from tensorwire_shared.specs import Shape, Spec

_PARAMS = {
    "s": Param(AttrKind.INT64S, None),
    "axes": AXES,
    "norm": Param(AttrKind.STRING, "backward", ("backward", "ortho", "forward")),
}
Sizes = tuple[int, ...] | None


def transform_sizes(name: str, shape: Shape, s: Sizes, axes: Sizes) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The number of points of each transform, and their axes. A size of -1 is the input's."""
    axes = normal_axes(tuple(range(-len(s), 0)) if axes is None and s is not None else axes, len(shape))
    given = stated(tuple(shape[axis] for axis in axes), "a transform")
    if s is None:
        s = (*given[:-1], 2 * (given[-1] - 1)) if name == "irfftn" and axes else given
    elif len(s) == len(axes):
        s = tuple(size if n == -1 else n for n, size in zip(s, given))
    if len(s) != len(axes) or any(n < 1 for n in s) or (not axes and "r" in name):
        raise InvalidArgumentError(f"needs a positive number of points for each of the axes {axes}, not {s}")
    return s, axes


def _register(name: str, doc: str) -> None:
    @op(name, doc, _PARAMS)
    def infer(x: Spec, *, s: Sizes, axes: Sizes, norm: str) -> Result:
        s, axes = transform_sizes(name, x.shape, s, axes)
        if name == "rfftn":
            check_kind(x, "biuf")
            s = (*s[:-1], s[-1] // 2 + 1)
        sizes, dtype = dict(zip(axes, s)), dtypes.complex_of(dtypes.inexact(x.dtype))
        shape = tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape))
        return shape, dtypes.real_of(dtype) if name == "irfftn" else dtype


_register("fftn", "The Fourier transform over axes.")
_register("ifftn", "The inverse Fourier transform over axes.")
_register("rfftn", "The Fourier transform of real input: half of the last axis's frequencies.")
_register("irfftn", "The inverse of rfftn.")
