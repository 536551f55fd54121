"""From a group of ops to the one plan that runs them."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

from tensorwire_server.backends.base import Group
from tensorwire_server.backends.stepwise import peak_bytes, stepwise
from tensorwire_server.compile.partition import Name, Node
from tensorwire_server.compile.plans import Plan
from tensorwire_shared.caches import Cache
from tensorwire_shared.limits import MIB
from tensorwire_shared.specs import Spec

_MAX_INTERIM_BYTES = 16 * MIB


def fuse(members: Sequence[Node[Name]], wanted: Collection[Name], cache: Cache[Any, Plan]) -> Node[Name]:
    """One node that computes those of the members' results that are `wanted`."""
    made = [name for member in members for name in member.outputs]
    inputs = dict.fromkeys(name for member in members for name in member.inputs)
    for name in made:
        inputs.pop(name, None)
    slots = {name: slot for slot, name in enumerate([*inputs, *made])}
    outputs = tuple(name for name in made if name in wanted)
    key = (
        tuple((member.plan, tuple([slots[name] for name in member.inputs])) for member in members),
        tuple([slots[name] for name in outputs]),
    )
    plan = cache.get(key) or cache.put(key, _plan(*key, len(inputs)))
    return Node(plan, tuple(inputs), outputs, sum(member.weight for member in members))


def _plan(members: Sequence[tuple[Plan, tuple[int, ...]]], outputs: tuple[int, ...], count: int) -> Plan:
    first, steps = members[0][0], []
    inputs: dict[int, Spec] = {}
    for plan, operands in members:
        assert plan.kernel is not None
        steps.append((plan.kernel, operands))
        inputs.update((slot, spec) for slot, spec in zip(operands, plan.kernel.inputs) if slot < count)
    group = Group(tuple(inputs[slot] for slot in range(count)), tuple(steps), outputs)
    specs, backend, is_quick = group.specs, first.backend, all(plan.quick for plan, _ in members)
    spaces = [kernel.space for kernel, _ in steps if kernel.space is not None and not is_quick]
    size = max([math.prod(space.sizes) for space in spaces], default=None)

    def can_take(slot: int, candidate: int) -> bool:
        """A loop writes an element only after its last read of the same element of any operand of that shape."""
        result, operand = specs[slot], specs[candidate]
        return (
            result.size == size and not operand.weak and (result.shape, result.dtype) == (operand.shape, operand.dtype)
        )

    names = list(dict.fromkeys(plan.name for plan, _ in members))
    whole = Plan(
        first.name if len(members) == 1 else f"fused({', '.join(names[:6])}{', ...' * (len(names) > 6)})",
        tuple(specs[slot] for slot in outputs),
        backend,
        into=backend.launch(stepwise(group) if is_quick else backend.fuse(group)),
        donors=[[n for n in range(count) if can_take(slot, n)] for slot in outputs] if spaces else (),
        workspace=sum(plan.workspace for plan, _ in members) if spaces else 0,
        brief=is_quick,
        ops=len(members),
    )
    if spaces and len(members) > 1 and (workspace := peak_bytes(group)) <= _MAX_INTERIM_BYTES:
        whole.interim = dataclasses.replace(whole, into=backend.launch(stepwise(group)), donors=(), workspace=workspace)
        whole.interim_runs = backend.runs_before_compiling(group)
    return whole
