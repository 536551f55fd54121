"""Fewer steps to the same view. Every write replays a view's steps, so they must not pile up."""

from typing import Any

from tensorwire.tensor.steps import Ghost, Step, Steps, after, ghosts
from tensorwire_shared import formulas
from tensorwire_shared.attributes import OPERAND
from tensorwire_shared.places import Layout
from tensorwire_shared.specs import Spec

_REARRANGING = ("getitem", "reshape", "permute_dims")
_WHOLE = (None, None, None)


def shortened(root: Spec, steps: Steps, view: Spec) -> Steps:
    if not root.known or formulas.names_in([list(step.attrs.values()) for step in steps]):
        return steps
    start = len(steps)
    while start and steps[start - 1].name in _REARRANGING and not steps[start - 1].copies:
        start -= 1
    walked = ghosts(root.shape, steps)[start:]
    is_tagged = view.layout is Layout.NHWC  # which outlasts only indexing that keeps the rank
    direct = _slices(walked[0], steps[start:]) if is_tagged else _direct(walked[0], walked[-1])
    without_loops = _without_loops(steps[start:], walked) if root.layout is view.layout else steps[start:]
    if direct is not None and len(direct) < len(without_loops) and _leads_to(walked[0], direct, walked[-1]):
        return steps[:start] + direct
    return steps[:start] + without_loops


def _position(ghost: Ghost) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(ghost.shape, ghost.strides))
    return (_address(ghost), ghost.shape, strides) if ghost.size else (0, ghost.shape, ())


def _address(ghost: Ghost) -> int:
    return int(ghost.ctypes.data)


def _leads_to(ghost: Ghost, steps: Steps, target: Ghost) -> bool:
    try:
        for step in steps:
            ghost = after(ghost, step)
    except ValueError:  # the first could not be flattened without a copy
        return False
    return _position(ghost) == _position(target)


def _without_loops(steps: Steps, walked: list[Ghost]) -> Steps:
    """Leave out each run of steps that ends where it began."""
    positions = list(map(_position, walked))
    last = {position: n for n, position in enumerate(positions)}
    kept, n = [], last[positions[0]]
    while n < len(steps):
        kept.append(steps[n])
        n = last[positions[n + 1]]
    return tuple(kept)


def _slices(source: Ghost, steps: Steps) -> Steps | None:
    """Slices of slices, as one."""
    ranges = list(map(range, source.shape))
    for step in steps:
        index = step.attrs["index"]
        if None in index or OPERAND in index:
            return None
        parts: list[Any] = []
        for entry in index:
            parts += [entry] if isinstance(entry, tuple) else [_WHOLE] * (source.ndim - len(index) + 1)
        ranges[: len(parts)] = [whole[slice(*part)] for whole, part in zip(ranges, parts)]
    return (_getitem(*((r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)),)


def _direct(source: Ghost, target: Ghost) -> Steps | None:
    """Flatten the source, cut the target's axes out of it from the widest stride down, and put them in order."""
    steps = [_reshape(source.size)]
    if not target.size:
        return (*steps, _getitem((0, 0, None)), _reshape(*target.shape))
    unit = next((stride for size, stride in zip(source.shape[::-1], source.strides[::-1]) if size > 1), 1)
    axes = [(size, stride // unit) for size, stride in zip(target.shape, target.strides) if size > 1]
    order = sorted(range(len(axes)), key=lambda n: abs(axes[n][1]), reverse=True)
    offset = (_address(target) - _address(source)) // unit
    offset += sum((size - 1) * stride for size, stride in axes if stride < 0)
    runs = _merged([(axes[n][0], abs(axes[n][1])) for n in order])
    done: list[int] = []
    length = source.size
    for level, (size, stride) in enumerate(runs):
        span = 1 + sum((inner - 1) * step for inner, step in runs[level + 1 :])
        row = _widest_row(stride, span, length - (size - 1) * stride)
        if row is None:
            return None
        extent = (size - 1) * stride + row
        first = min(offset, length - extent)
        leading = [_WHOLE] * level
        steps += [_getitem(*leading, (first, first + extent, None)), _reshape(*done, extent // row, row)]
        if row < stride:
            steps.append(_getitem(*leading, (None, None, stride // row)))
        length, offset, done = row, offset - first, [*done, size]
    steps += [_getitem(*[_WHOLE] * len(runs), (offset, offset + 1, None)), _reshape(*(axes[n][0] for n in order))]
    if order != sorted(order):
        steps.append(Step("permute_dims", (), {"axes": tuple(map(order.index, range(len(axes))))}))
    if any(stride < 0 for _, stride in axes):
        steps.append(_getitem(*((None, None, -1 if stride < 0 else None) for _, stride in axes)))
    return (*steps, _reshape(*target.shape))


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sizes and strides, with neighbours that are one even run joined."""
    runs: list[tuple[int, int]] = []
    for size, stride in axes:
        outer = runs.pop()[0] if runs and runs[-1][1] == size * stride else 1
        runs.append((outer * size, stride))
    return runs


def _widest_row(stride: int, least: int, most: int) -> int | None:
    """A divisor of the stride, so that every so many rows of that length begin an element of the axis."""
    if stride <= most:
        return stride if stride >= least else None
    if least == 1:
        return 1
    return next((row for row in range(most, least - 1, -1) if stride % row == 0), None)


def _getitem(*index: tuple[int | None, ...]) -> Step:
    return Step("getitem", (), {"index": index})


def _reshape(*shape: int) -> Step:
    return Step("reshape", (), {"shape": shape})
