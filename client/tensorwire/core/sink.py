"""Values, and the sinks that ops on them go into: a session, which runs them, or a recording, which keeps them.

`sink.emit(op, values, attrs)` is all that a front end needs. A write is `draft` and then `overwrite`.
"""

import abc
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeAlias

from tensorwire_shared import dtypes
from tensorwire_shared.caches import Cache
from tensorwire_shared.calls import Call
from tensorwire_shared.dtypes import Number
from tensorwire_shared.errors import OutOfRangeError
from tensorwire_shared.places import Place
from tensorwire_shared.registry import find
from tensorwire_shared.specs import WEAK, Literal, Shape, Spec, to_literal

WIRE_INTEGERS = range(-(1 << 63), 1 << 64)
_MAX_INFERENCES = 8192


class Value:
    """An op's result or a program's parameter. It never changes."""

    __slots__ = ("id", "spec", "owner")

    def __init__(self, id: int, spec: Spec, owner: "Sink") -> None:
        self.id, self.spec, self.owner = id, spec, owner


Operand: TypeAlias = Value | Number
Assignment: TypeAlias = tuple[object, str, object]  # the arguments of a setattr


class Inference(NamedTuple):
    """What follows from an op, its attributes and its operands' specs."""

    packed: bytes
    simple: Spec | None  # the one result, if queuing the instruction is all that there is to do
    integers: range | None  # what a Python integer among the operands must lie in
    call: Call
    specs: tuple[Spec, ...]


@dataclass(slots=True)
class Draft:
    """An op that is checked and has its results' ids, but is not in its sink yet."""

    sink: "Sink"
    call: Call
    operands: list[int | Literal]
    results: list[Value]
    reads: list[Value]  # held here, so that their releases come after the op
    place: Place | None = None  # what a static program pins it to
    replaces: tuple[int, ...] = ()


class Sink:  # not an ABC, whose isinstance is slow
    floating = False  # whether places are left open until it is run

    def __init__(self) -> None:
        self.inferences: Cache[tuple[Hashable, ...], Inference] = Cache(_MAX_INFERENCES)

    @abc.abstractmethod
    def new_value(self, spec: Spec) -> Value: ...

    @abc.abstractmethod
    def commit(self, draft: Draft) -> None: ...

    @abc.abstractmethod
    def overwrite(self, draft: Draft, olds: list[Value], assignments: Sequence[Assignment]) -> None:
        """Commit a write, and make the assignments that put its results in the places of `olds`.

        Each old value must still be held by the attribute that an assignment sets.
        """

    def emit(self, name: str, operands: Sequence[Operand], attrs: Mapping[str, Hashable]) -> list[Value]:
        """Issue an op on values of this sink. It waits only if a result's shape depends on the data."""
        draft = self.draft(name, operands, attrs)
        self.commit(draft)
        return draft.results

    def draft(
        self, name: str, operands: Sequence[Operand], attrs: Mapping[str, Hashable], place: Place | None = None
    ) -> Draft:
        """Attributes must be of one type each, since 1 == 1.0 == True in the cache's key."""
        reads: list[Value] = []
        specs: list[Spec] = []
        for x in operands:
            if isinstance(x, Value):
                if x.owner is not self:
                    self.refuse(x)
                reads.append(x)
                specs.append(x.spec)
            else:
                specs.append(WEAK[type(x)])
        if self.floating and not find(name).any_place:
            specs = [spec.at(place) for spec in specs]
        key = (name, *specs, *attrs.items())
        found = self.inferences.get(key) or self.inferences.put(key, self._infer(Call(name, attrs), specs))
        ids: list[int | Literal] = []
        for x in operands:
            ids.append(x.id if isinstance(x, Value) else _literal(x, found, name == "setitem" and len(ids) > 1))
        if found.simple is not None:
            return Draft(self, found.call, ids, [self.new_value(found.simple)], reads)
        self._observe(found.call, specs, found.specs)
        return Draft(self, found.call, ids, list(map(self.new_value, found.specs)), reads, place)

    def shown(self, shape: Shape) -> Shape:
        """A shape with open sizes, as the user's code gets it."""
        return shape

    @abc.abstractmethod
    def refuse(self, value: Value) -> NoReturn:
        """Raise for a value of another sink."""

    @abc.abstractmethod
    def _observe(self, call: Call, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
        """Tell a profile, if there is one."""

    def _infer(self, call: Call, specs: Sequence[Spec]) -> Inference:
        outputs = call.infer(specs)
        stores = (call.op.elementwise and call.name != "clip") or call.name == "setitem"
        integers = dtypes.INTEGER_RANGE.get(outputs[0].dtype) if stores else None
        return Inference(call.packed, None, integers, call, outputs)


def _literal(number: Number, found: Inference, is_index: bool) -> Literal:
    if type(number) is not int:
        return to_literal(number)
    if 0 <= number < 128:  # fits every dtype
        return (number,)
    name, result = found.call.name, found.specs[0]
    if not is_index and found.integers and number not in found.integers:
        raise OutOfRangeError(f"{name}: the Python integer {number} does not fit {result.dtype}")
    if number in WIRE_INTEGERS:
        return (number,)
    if result.kind in "iu" or number.bit_length() > 1023:
        raise OutOfRangeError(f"{name}: a Python integer is too large for any dtype")
    return (float(number),)
