"""Fusion: neighbouring ops that a back end can run as one, in a program or in an eager batch."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorwire_server.backends.base import Group
from tensorwire_server.engine.plans import Plan
from tensorwire_shared.specs import Spec


@dataclass(frozen=True, slots=True)
class Node:
    """A plan, and the names of its operands and results."""

    plan: Plan
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    weight: int = 1  # how many ops it stands for


def fuse(members: Sequence[Node], wanted: Collection[Hashable], cache: dict[Any, Plan]) -> Node:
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
    if key not in cache:
        cache[key] = _plan(*key, len(inputs))
    return Node(cache[key], tuple(inputs), outputs, len(members))


def _plan(members: Sequence[tuple[Plan, tuple[int, ...]]], outputs: tuple[int, ...], count: int) -> Plan:
    first, steps = members[0][0], []
    inputs: dict[int, Spec] = {}
    for plan, operands in members:
        assert plan.kernel is not None
        steps.append((plan.kernel, operands))
        inputs.update((slot, spec) for slot, spec in zip(operands, plan.kernel.inputs) if slot < count)
    group = Group(tuple(inputs[slot] for slot in range(count)), tuple(steps), outputs)
    specs, last_use, kind = group.specs, group.last_uses(), first.group
    assert kind is not None

    def can_take(slot: int, candidate: int) -> bool:
        """Each element of a result is written after the last read of the same element of the candidate."""
        alike = (specs[slot].shape, specs[slot].dtype) == (specs[candidate].shape, specs[candidate].dtype)
        return alike and not specs[candidate].weak and last_use[candidate] <= slot - count

    names = list(dict.fromkeys(plan.name for plan, _ in members))
    return Plan(
        first.name if len(members) == 1 else f"fused({', '.join(names[:6])}{', ...' * (len(names) > 6)})",
        tuple(specs[slot] for slot in outputs),
        first.backend,
        into=first.backend.launch(first.backend.fuse(kind, group)),
        donors=[[n for n in range(count) if can_take(slot, n)] for slot in outputs] if kind.elementwise else (),
        brief=first.brief,
        ops=len(members),
    )
