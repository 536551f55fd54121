"""Shape and dtype rules that the families share. A size that is None or a formula is checked when it is known."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tensorwire_shared import dtypes
from tensorwire_shared.errors import AxisError, InvalidArgumentError, InvalidTypeError, ProgramError
from tensorwire_shared.formulas import Formula, broadcast_size, smaller
from tensorwire_shared.specs import Shape, Size, Spec

_KIND_NAMES = {"iu": "an integer", "f": "a real floating", "fc": "a floating", "biuf": "a real", "b": "a boolean"}


def is_fixed(size: Size) -> bool:
    return size is not None and type(size) is not Formula


def broadcast(*shapes: Shape) -> Shape:
    result: list[Any] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            seen = result[axis]
            if seen == 1 or size in (1, seen):
                result[axis] = size if seen == 1 else seen
            elif is_fixed(seen) and is_fixed(size):
                raise InvalidArgumentError(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
            elif None in (seen, size):
                result[axis] = next(filter(is_fixed, (seen, size)), None)
            else:
                result[axis] = broadcast_size(seen, size)
    return tuple(result)


def check_broadcasts_to(shape: Shape, target: Shape) -> None:
    if len(shape) > len(target) or not all(n == 1 or agree(n, m) for n, m in zip(shape[::-1], target[::-1])):
        raise InvalidArgumentError(f"shape {shape} cannot be broadcast to {target}")


def agree(first: Size, second: Size) -> bool:
    return first == second or not (is_fixed(first) and is_fixed(second))


def shapes_agree(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(map(agree, first, second))


def normal_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise AxisError(f"axis {axis} is out of range for {ndim} axes")
    return axis % ndim


def normal_axes(axes: Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(ndim))
    normal = tuple(normal_axis(axis, ndim) for axis in axes)
    if len(set(normal)) != len(normal):
        raise InvalidArgumentError(f"an axis is repeated in {tuple(axes)}")
    return normal


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    axis = normal_axis(axis, len(shape))
    return (*shape[:axis], size, *shape[axis + 1 :])


def product(sizes: Iterable[Any]) -> Any:
    sizes = tuple(sizes)
    return None if None in sizes else math.prod(sizes)


def total(sizes: Iterable[Any]) -> Any:
    sizes = tuple(sizes)
    return None if None in sizes else sum(sizes)


def least(first: Size, second: Size) -> Size:
    return None if None in (first, second) else smaller(first, second)


def stated(shape: Shape, who: str) -> Shape:
    """Numbers or formulas."""
    if None in shape:
        raise ProgramError(
            f"{who} needs every size of {shape} as a number, and one is None until the program runs; "
            'give it a name, as in static.data("x", ("batch", 3))'
        )
    return shape


def known(shape: Shape, who: str) -> tuple[int, ...]:
    if not all(map(is_fixed, shape)):
        raise ProgramError(f"{who} needs every size of {shape} as a number, and one is open until the program runs")
    return shape


def promoted(*specs: Spec) -> dtypes.DType:
    return dtypes.promote(
        *dict.fromkeys(spec.dtype for spec in specs if not spec.weak), *(s.promotes_as for s in specs if s.weak)
    )


def check_kind(spec: Spec, kinds: str, what: str = "the input") -> None:
    if spec.kind not in kinds:
        raise InvalidTypeError(f"{what} must have {_KIND_NAMES[kinds]} dtype, not {spec.dtype}")


def check_shape(spec: Spec, shape: Shape, what: str) -> None:
    if not shapes_agree(spec.shape, shape):
        raise InvalidArgumentError(f"{what} must have the shape {shape}, not {spec.shape}")


def chosen(results: Sequence[Spec], gradients: Sequence[bool]) -> list[Spec]:
    """The results of a gradient op that its attribute `gradients` asks for."""
    if len(gradients) != len(results) or not any(gradients):
        raise InvalidArgumentError(f"gradients must be {len(results)} truth values, and one must be true")
    return [spec for spec, is_wanted in zip(results, gradients) if is_wanted]


def check_rank(spec: Spec, fewest: int, most: int | None = None, what: str = "the input") -> None:
    if spec.ndim < fewest or (most is not None and spec.ndim > most):
        wanted = f"at least {fewest}" if most is None else " to ".join(map(str, sorted({fewest, most})))
        raise InvalidArgumentError(f"{what} must have {wanted} axes, but its shape is {spec.shape}")
