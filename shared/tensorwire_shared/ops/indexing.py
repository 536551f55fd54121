"""Reading and writing by index, by NumPy's rules. Boolean masks reach here as the positions that they select."""

from collections.abc import Sequence
from typing import Any

from tensorwire_shared.attributes import ELLIPSIS, OPERAND, AttrKind
from tensorwire_shared.binding import bind
from tensorwire_shared.errors import InvalidArgumentError, InvalidIndexError, InvalidTypeError
from tensorwire_shared.formulas import if_negative, larger, smaller
from tensorwire_shared.ops.shapes import agree, broadcast, check_broadcasts_to, is_fixed, normal_axis, resized
from tensorwire_shared.registry import AXIS, Param, Result, op
from tensorwire_shared.specs import Shape, Size, Spec

WRITABLE_VIEWS = frozenset(("getitem", "reshape", "permute_dims", "real", "imag"))
_INDEX = Param(AttrKind.INDEX)
Index = tuple[Any, ...]
_FAR = 1 << 62  # past the end of any axis


def out_of_range(position: int, axis: int, size: int) -> InvalidIndexError:
    return InvalidIndexError(f"index {position} is out of range for axis {axis} of size {size}")


def with_axes(index: Index, ndim: int) -> list[tuple[Any, int]]:
    """Each entry of an index, and the first axis that it applies to. One ellipsis is always among them."""
    used = sum(entry is not None and entry != ELLIPSIS for entry in index)
    if used > ndim:
        raise InvalidIndexError(f"too many indices: {used} for {ndim} axes")
    if index.count(ELLIPSIS) > 1:
        raise InvalidIndexError("an index can have only one ellipsis")
    pairs, axis = [], 0
    for entry in index if ELLIPSIS in index else (*index, ELLIPSIS):
        pairs.append((entry, axis))
        axis += ndim - used if entry == ELLIPSIS else entry is not None
    return pairs


def _check_positions(spec: Spec) -> None:
    if spec.kind not in "iu":
        raise InvalidIndexError(f"indices must be integers, not {spec.dtype}")


def _slice_length(size: Size, start: Size, stop: Size, step: Size) -> Size:
    step = 1 if step is None else step
    if is_fixed(size) and all(part is None or is_fixed(part) for part in (start, stop, step)):
        return len(range(size)[start:stop:step])
    if size is None:
        return None

    def position(bound: Size, default: Size, first: int) -> Size:
        """As `slice.indices`, which keeps a bound from `first` to `size + first`."""
        if bound is None:
            return default
        if is_fixed(bound) and abs(bound) >= _FAR:
            return first if bound < 0 else size + first
        return if_negative(bound, larger(bound + size, first), smaller(bound, size + first))

    forth = 0 if step <= 0 else larger(0, position(stop, size, 0) - position(start, 0, 0))
    back = 0 if step >= 0 else larger(0, position(start, size - 1, -1) - position(stop, -1, -1))
    return (if_negative(step, back, forth) + abs(step) - 1) // abs(step)


def selected(shape: Shape, index: Index, operands: Sequence[Spec]) -> Shape:
    if index.count(OPERAND) != len(operands):
        raise InvalidIndexError(f"the index takes {index.count(OPERAND)} operands, not {len(operands)}")
    for operand in operands:
        _check_positions(operand)
    skipped = len(shape) - sum(entry is not None and entry != ELLIPSIS for entry in index)
    result: list[Any] = []
    for entry, axis in with_axes(index, len(shape)):
        if entry is None:
            result.append(1)
        elif entry == ELLIPSIS:
            result += shape[axis : axis + skipped]
        elif isinstance(entry, tuple):
            if entry[2] == 0:
                raise InvalidArgumentError("a slice's step cannot be zero")
            result.append(_slice_length(shape[axis], *entry))
        elif entry != OPERAND and shape[axis] is not None and (entry < -shape[axis] or entry >= shape[axis]):
            raise out_of_range(entry, axis, shape[axis])
    try:
        picked = broadcast(*(operand.shape for operand in operands))
    except InvalidArgumentError as error:
        raise InvalidIndexError(f"index {error}") from None
    at = picked_axes(shape, index, operands)[0].start if picked else 0
    return (*result[:at], *picked, *result[at:])


def picked_axes(shape: Shape, index: Index, operands: Sequence[Spec]) -> tuple[range, bool]:
    """The result's axes that come from the operands, and whether the entries that pick elements are neighbours.

    If they are not, those axes come first.
    """
    picks = [n for n, entry in enumerate(index) if not (entry is None or entry == ELLIPSIS or type(entry) is tuple)]
    are_together = not picks or picks[-1] - picks[0] == len(picks) - 1
    before = index[: picks[0]] if picks and are_together else ()
    skipped = len(shape) - sum(entry is not None and entry != ELLIPSIS for entry in index)
    at = sum(skipped if entry == ELLIPSIS else 1 for entry in before)
    return range(at, at + max((operand.ndim for operand in operands), default=0)), are_together


@op(
    "getitem",
    "x[index]. Further inputs are the index's operands.",
    {"index": _INDEX},
    tensors=1,
    moves_data=True,
    keeps_layout=True,
)
def _getitem(x: Spec, *operands: Spec, index: Index) -> Result:
    return selected(x.shape, index, operands), x.dtype


def _check_value(x: Spec, value: Spec, target: Shape) -> None:
    if value.weak and value.kind == "c" and x.kind not in "bc":
        raise InvalidTypeError(f"a complex number cannot be stored in {x.dtype}")
    shape = value.shape
    while len(shape) > len(target) and agree(shape[0], 1):
        shape = shape[1:]
    check_broadcasts_to(shape, target)


@op(
    "setitem",
    "The first input with [index] set to the second. With `view`, the index applies to that view of the input.",
    {"index": _INDEX, "view": Param(AttrKind.BLOCK, None)},
    tensors=1,
    moves_data=True,
)
def _setitem(x: Spec, value: Spec, *operands: Spec, index: Index, view: Any) -> Spec:
    target = x
    if view is not None:
        bound = bind(view, [x], x.place)
        source = bound.params
        for step in bound.ops:
            if step.name not in WRITABLE_VIEWS or tuple(step.uses) != source or step.inputs[:1] != source:
                raise InvalidArgumentError("the view must be a chain of basic indexing, reshapes and transposes")
            source = step.outputs
        if bound.results != source:
            raise InvalidArgumentError("the view must end in its one result")
        target = bound.result_specs[0]
    _check_value(target, value, selected(target.shape, index, operands))
    return x


@op("scatter_add", "The first input with the second added at [index]. Repeats add up.", {"index": _INDEX}, tensors=1)
def _scatter_add(x: Spec, value: Spec, *operands: Spec, index: Index) -> Spec:
    _check_value(x, value, selected(x.shape, index, operands))
    if value.kind in "fc" and x.kind not in ("fc" if value.kind == "f" else "c"):
        raise InvalidTypeError(f"{value.dtype} cannot be added into {x.dtype}")
    return x


@op("take", "The slices at the given positions along an axis.", {"axis": Param(AttrKind.INT32, 0)}, moves_data=True)
def _take(x: Spec, indices: Spec, *, axis: int) -> Result:
    _check_positions(indices)
    axis = normal_axis(axis, x.ndim)
    return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype


@op(
    "take_along_axis",
    "For each lane along an axis, the elements at that lane's positions.",
    {"axis": AXIS},
    moves_data=True,
)
def _take_along_axis(x: Spec, indices: Spec, *, axis: int) -> Result:
    _check_positions(indices)
    if indices.ndim != x.ndim:
        raise InvalidArgumentError(f"the indices {indices.shape} must have as many axes as the input {x.shape}")
    return broadcast(resized(x.shape, axis, 1), indices.shape), x.dtype
