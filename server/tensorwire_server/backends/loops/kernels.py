"""Loops as kernels: an op alone is a group of one, so it runs the code that it runs among others."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from tensorwire_server.backends.base import Array, Axes, Backend, Fused, Group, Kernel
from tensorwire_server.backends.loops.assembly import Loop, assemble, special_numbers
from tensorwire_server.backends.loops.elementwise import VIEWS
from tensorwire_server.backends.loops.networks import ROW_LOSSES
from tensorwire_server.backends.loops.recipes import RECIPES, Case, Recipe, find
from tensorwire_server.backends.loops.stages import Strategy, staged
from tensorwire_server.backends.loops.transposed import in_memory_order, is_transposed_reduction, piece_bytes
from tensorwire_server.backends.reference import Context
from tensorwire_server.backends.reference.indexing import checked
from tensorwire_shared import dtypes
from tensorwire_shared.caches import Cache
from tensorwire_shared.calls import Call
from tensorwire_shared.dtypes import DType
from tensorwire_shared.specs import Shape, Spec, spec_of

_MAX_VARIANTS = 16
Launch: TypeAlias = Callable[[Sequence[Any]], None]  # takes every operand, result and temporary in its slot


class Target(Protocol):
    """What a place supplies to run loops."""

    def strategy(self, sizes: tuple[int, ...], reduced: Axes) -> Strategy: ...

    def bind(self, loop: Loop, arrays: Sequence[Any]) -> Launch:
        """For operands with the strides that these have."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array: ...


def fused(target: Target, group: Group) -> Fused:
    """Nothing is built or compiled until it first runs."""
    numbers = special_numbers(group)
    tensors = [slot for slot, spec in enumerate(group.inputs) if not spec.weak]
    classifiers = list(numbers.values())
    variants: Cache[tuple[Hashable, ...], Fused] = Cache(_MAX_VARIANTS)

    def run(operands: Sequence[Any], outs: Sequence[Array | None]) -> Sequence[Array]:
        kinds = [classify(operands[slot]) for slot, classify in classifiers] if classifiers else ()
        key = (*kinds, *[operands[slot].strides for slot in tensors])
        variant = variants.get(key)
        if variant is None:
            variant = variants.put(key, _variant(target, group, operands, dict(zip(numbers, kinds))))
        return variant(operands, outs)

    return run


def _variant(target: Target, group: Group, like: Sequence[Any], specials: dict[tuple[int, int], Hashable]) -> Fused:
    """The group's launches, for operands with these strides and these kinds of special numbers."""
    ahead = {  # these run first, each in a loop of its own
        step: (in_memory_order(kernel, like[slots[0]], functools.partial(loop_kernel, target), target.empty), slots[0])
        for step, (kernel, slots) in enumerate(group.steps)
        if slots and slots[0] < len(like) and is_transposed_reduction(kernel, like[slots[0]])
    }
    if ahead and len(group.steps) == 1:
        return lambda operands, outs: [ahead[0][0](operands[0])]
    specs, empty, loop = group.specs, target.empty, assemble(group, specials, list(ahead))
    results = [(specs[slot].shape, specs[slot].dtype) for slot in group.outputs]
    samples = [*like, *[None] * len(results)]
    samples += [empty(spec.shape, spec.dtype) for step in ahead for spec in group.steps[step][0].outputs]
    loops, temporaries = staged(loop, target.strategy(loop.sizes, loop.reduced), len(samples))
    samples += [empty(*temporary) for temporary in temporaries]
    launches = [target.bind(stage, samples) for stage in loops]
    checked_first = loop.graph.arguments if len(loops) > 1 else []

    def run(operands: Sequence[Any], outs: Sequence[Array | None]) -> Sequence[Array]:
        made = [empty(*result) if out is None else out for result, out in zip(results, outs)]
        arrays = [*operands, *made]
        for reduce, slot in ahead.values():
            arrays.append(reduce(operands[slot]))
        for temporary in temporaries:
            arrays.append(empty(*temporary))
        for argument in checked_first:  # a number that does not fit must fail before an operand is overwritten
            argument.value(operands)
        for launch in launches:
            launch(arrays)
        return made

    return run


def loop_kernel(target: Target, case: Case, table: Mapping[str, Recipe] = RECIPES) -> Kernel | None:
    found = find(case, table)
    if found is None:
        return None
    recipe, space = found
    count, nothing = len(case.inputs), [None] * len(case.outputs)
    run: Fused | None = None

    def fn(*operands: Any) -> Any:
        nonlocal run
        if run is None:
            step = Kernel(case.call, case.inputs, case.outputs, fn, space=space, recipe=recipe), tuple(range(count))
            run = fused(target, Group(case.inputs, (step,), tuple(range(count, count + len(nothing)))))
        results = run(operands, nothing)
        return results[0] if len(nothing) == 1 else tuple(results)

    segments, many_passes = target.strategy(space.sizes, space.reduced)
    rows = math.prod(size for axis, size in enumerate(space.sizes) if axis not in space.reduced)
    # A recipe has at most three reductions, and in stages each is held twice: in segments, and whole.
    workspace = 0 if segments == 1 and many_passes else 3 * case.dtype.itemsize * rows * (segments + 1)
    workspace += piece_bytes(case.out) if "keepdims" in case.attrs else 0
    return Kernel(
        case.call, case.inputs, case.outputs, fn, workspace, space=space, recipe=recipe, cheap=recipe.exact(case)
    )


def cross_entropy_kernel(backend: Backend, target: Target, case: Case) -> Kernel | None:
    """One loop gives each row's loss. The labels' check, and the total, are small beside it."""
    (logits, labels), out, xp = case.inputs, case.out, backend.xp
    rows = spec_of(labels.shape, case.dtype, out.place)
    call = Call("cross_entropy", {"reduction": "none"})
    losses_of = loop_kernel(target, Case(call, (logits, spec_of(labels.shape, dtypes.int64)), (rows,)), ROW_LOSSES)
    if losses_of is None:
        return None
    context = Context(backend, case.name, case.inputs, out, case.dtype)
    ignored, reduction = case.attrs["ignore_index"], case.attrs["reduction"]

    def fn(x: Array, given: Array) -> Array:
        given = context.cast(given, dtypes.int64)
        counted = given != ignored
        safe = checked(context, given * counted, logits.ndim - 1, logits.shape[-1], lowest=0)
        losses = losses_of.fn(x, xp.where(counted, safe, -1))
        if reduction != "none":
            losses = losses.sum() if reduction == "sum" else losses.sum() / counted.sum(dtype=case.dtype)
        return xp.asarray(losses).astype(out.dtype)

    return Kernel(case.call, case.inputs, case.outputs, fn, losses_of.workspace + 40 * labels.size)


def generated(
    backend: Backend, target: Target, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]
) -> Kernel | None:
    """The op as a generated loop, if it can be one."""
    case = Case(call, inputs, outputs)
    return cross_entropy_kernel(backend, target, case) if call.name == "cross_entropy" else loop_kernel(target, case)


def able_to_follow(kernel: Kernel, loop: Kernel | None = None) -> Kernel:
    """Let a reference kernel be part of a loop that other ops start, where it would give the same bits there."""
    found = find(Case(kernel.call, kernel.inputs, kernel.outputs), VIEWS)
    shape = kernel.outputs[0].shape
    if found is not None:
        kernel.recipe, kernel.space, kernel.cheap = *found, True
        if kernel.call.name == "getitem" and len(shape) > 1:
            kernel.fn = _as_reshape(kernel.fn, shape)
    elif loop is not None and loop.cheap:
        kernel.recipe, kernel.space, kernel.cheap = loop.recipe, loop.space, True
        if len(shape) > 1:
            kernel.fn = _in_c_order(kernel.fn, shape)
    return kernel


def _as_reshape(view: Callable[..., Array], shape: Shape) -> Callable[..., Array]:
    """With the strides that a loop's result has. ATen picks its kernels by them, even along an axis of size 1."""
    return lambda x: x.reshape(shape) if x.flags.c_contiguous else view(x)


def _in_c_order(fn: Callable[..., Any], shape: Shape) -> Callable[..., Any]:
    """As a loop lays a result out. NumPy follows its operands, and the order of a later sum would depend on that."""
    if isinstance(fn, np.ufunc):
        return functools.partial(fn, order="C")
    if 1 in shape:
        return lambda *operands: fn(*operands).ravel().reshape(shape)
    return lambda *operands: np.ascontiguousarray(fn(*operands))
