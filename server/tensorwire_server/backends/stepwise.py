"""Running a group's kernels one after the other, on bare arrays and with no bookkeeping between them."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorwire_server.backends.base import Array, Fused, Group


def _copying(view: Callable[..., Array]) -> Callable[..., Array]:
    """Each of a group's results must have storage of its own."""
    return lambda *operands: view(*operands).copy()


def peak_bytes(group: Group) -> int:
    """The most that `stepwise` holds at once, besides the operands and the results."""
    specs, last_use, first = group.specs, group.last_uses(), len(group.inputs)
    held: list[int] = []
    peak = 0
    for number, (kernel, _) in enumerate(group.steps):
        held += [slot for slot in range(first, first + len(kernel.outputs)) if slot not in group.outputs]
        first += len(kernel.outputs)
        peak = max(peak, kernel.workspace + sum(specs[slot].nbytes for slot in held))
        held = [slot for slot in held if last_use.get(slot, number) >= number]
    return peak


def stepwise(group: Group) -> Fused:
    """Registers are reused, so a value is freed soon after its last use."""
    last_use, wanted = group.last_uses(), set(group.outputs)
    register = {slot: slot for slot in range(len(group.inputs))}
    free: list[int] = []
    size, steps = len(register), []
    for number, (kernel, operands) in enumerate(group.steps):
        sources = [register[slot] for slot in operands]
        free += [register[slot] for slot in set(operands) if last_use[slot] == number and slot not in wanted]
        targets = []
        for _ in kernel.outputs:
            register[len(register)] = target = free.pop() if free else size
            size = max(size, target + 1)
            targets.append(target)
        # A binary op, which most are, is unpacked ahead of time.
        binary = len(sources) == 2 and len(targets) == 1
        fn = _copying(kernel.fn) if kernel.view else kernel.fn
        steps.append((fn, targets[0], *sources, kernel) if binary else (fn, targets, sources, -1, kernel))
    padding, results = [None] * (size - len(group.inputs)), [register[slot] for slot in group.outputs]
    program: list[Any] = steps

    def run(arrays: Sequence[Array], outs: Sequence[Array | None]) -> list[Array]:
        values = [*arrays, *padding]
        for fn, target, first, second, kernel in program:
            try:
                if second >= 0:
                    values[target] = fn(values[first], values[second])
                elif len(target) == 1:
                    values[target[0]] = fn(*[values[n] for n in first])
                else:
                    for n, result in zip(target, fn(*[values[n] for n in first])):
                        values[n] = result
            except Exception as error:
                error.op_name = kernel.call.name  # type: ignore[attr-defined]
                raise
        return [values[n] for n in results]

    return run
