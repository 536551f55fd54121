"""What a program asks of its feeds: dtypes, shapes, and one number for each named size."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError, OutOfRangeError, ProgramError
from tensorwire_shared.formulas import Formula
from tensorwire_shared.specs import Shape, Spec


class Fed(NamedTuple):
    label: str  # as an error names it
    declared: Shape
    shape: Shape


class Condition(NamedTuple):
    """Something that a program takes for granted about its sizes."""

    margin: Formula  # it holds where this is not negative
    text: str


def check_host_feed(name: str, declared: Spec, array: Any) -> None:
    """Host data may be cast to the declared dtype if nothing but a float's precision is lost."""
    dtype, values = dtypes.as_dtype(array.dtype), dtypes.INTEGER_RANGE.get(declared.dtype)
    if values and dtypes.KIND[dtype] in "iu" and dtype != declared.dtype and array.size:
        if int(array.min()) not in values or int(array.max()) not in values:
            raise OutOfRangeError(f"the feed {name!r} has values that do not fit {declared.dtype}")
    elif array.size and not dtypes.casts_within_kind(dtype, declared.dtype):
        raise InvalidTypeError(f"the feed {name!r} must be {declared.dtype}, not {dtype}")
    check_feed(name, declared, array.shape, declared.dtype)


def check_feed(name: str, declared: Spec, shape: tuple[int, ...], dtype: dtypes.DType) -> None:
    if not declared.admits(shape):
        raise ProgramError(f"the feed {name!r} must have the shape {declared.shape}, not {shape}")
    if dtype != declared.dtype:
        raise InvalidTypeError(f"the feed {name!r} must be {declared.dtype}, not {dtype}")


def sizes_of(feeds: Iterable[Fed], conditions: Iterable[Condition] = ()) -> dict[str, int]:
    """The number for each name that the feeds have. An axis may also be declared as `2 * n + 1`, say."""
    axes = [(fed, want, got) for fed in feeds for want, got in zip(fed.declared, fed.shape) if type(want) is Formula]
    values: dict[str, int] = {}
    sources: dict[str, str] = {}
    for fed, want, got in sorted(axes, key=lambda axis: (axis[1].name is None, len(axis[1].names))):
        name = min(want.names)
        if len(want.names) == 1 and name not in values and (step := _step(want)):
            values[name], sources[name] = max(0, (got - want.at({name: 0})) // step), fed.label
        if not want.names <= values.keys() or want.at(values) == got:
            continue
        if want.name:
            raise ProgramError(f"the size {name!r} is {values[name]} in {sources[name]}, but {got} in {fed.label}")
        raise ProgramError(f"{fed.label} has a size of {got} where it must have {want}, and {_listed(want, values)}")
    check_conditions(conditions, values)
    return values


def _step(size: Formula) -> int | None:
    """By how much it grows with its one name, if that is always the same."""
    (product, count), *rest = size.terms.items()
    return count if len(product) == 1 and product[0].kind == "name" and not any(term for term, _ in rest) else None


def check_conditions(conditions: Iterable[Condition], values: Mapping[str, int]) -> None:
    for margin, text in conditions:
        if margin.names <= values.keys() and margin.at(values) < 0:
            raise ProgramError(f"the program needs {text}, but {_listed(margin, values)}")


def _listed(size: Formula, values: Mapping[str, int]) -> str:
    return " and ".join(f"{name!r} is {values[name]}" for name in sorted(size.names))
