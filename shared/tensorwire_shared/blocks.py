"""Recorded instructions: the body of a program, a branch or a loop.

A block is closed. Whatever it takes from outside is a parameter, and a variable attribute names an operand, so
`Instruction.uses` is the whole of what an instruction reads.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeAlias, TypeVar

from tensorwire_shared import wire
from tensorwire_shared.attributes import Attribute, BlockBase
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import LimitError, ProgramError, brief
from tensorwire_shared.limits import MAX_BLOCK_DEPTH
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Literal, Spec, from_literal, spec_from_wire

Operand: TypeAlias = int | Literal  # a variable's id, or a number


@dataclass(frozen=True, slots=True)
class Instruction:
    call: Call
    inputs: tuple[Operand, ...]
    outputs: tuple[int, ...]
    place: Place | None = None  # None: the executor's

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def attrs(self) -> dict[str, Attribute]:
        return self.call.attributes

    @property
    def uses(self) -> list[int]:
        return [operand for operand in self.inputs if isinstance(operand, int)]


class _Node(Protocol):
    @property
    def uses(self) -> list[int]: ...
    @property
    def outputs(self) -> tuple[int, ...]: ...


_N = TypeVar("_N", bound=_Node)


def prune(ops: Sequence[_N], wanted: Iterable[int]) -> tuple[list[_N], set[int]]:
    """The ops that the `wanted` variables depend on, and the variables that those ops need from outside."""
    needed, kept = set(wanted), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            kept.append(op)
            needed.difference_update(op.outputs)
            needed.update(op.uses)
    return kept[::-1], needed


class Block(BlockBase):
    """Immutable. Two blocks are equal when they encode alike."""

    def __init__(self, params: dict[int, Spec], ops: Sequence[Instruction], results: Sequence[int] = ()) -> None:
        self.params, self.ops, self.results = params, tuple(ops), tuple(results)

    def to_wire(self) -> Any:
        calls = {op.call.packed: op.call for op in self.ops}
        number = {packed: n for n, packed in enumerate(calls)}
        return (
            [(var, spec.wire) for var, spec in self.params.items()],
            [call.to_wire() for call in calls.values()],
            [(number[op.call.packed], op.inputs, op.outputs, op.place and str(op.place)) for op in self.ops],
            self.results,
        )

    @cached_property
    def packed(self) -> bytes:
        return wire.pack(self.to_wire())

    @classmethod
    def from_wire(cls, fields: Any, depth: int = 0) -> "Block":
        if depth > MAX_BLOCK_DEPTH:
            raise LimitError(f"branches and loops may be nested {MAX_BLOCK_DEPTH} deep")
        if not isinstance(fields, tuple) or len(fields) != 4 or not all(isinstance(part, tuple) for part in fields):
            raise ProgramError(f"a block is [parameters, calls, instructions, results], not {brief(fields)}")
        defined: set[int] = set()

        def define(var: Any) -> int:
            if type(var) is not int or var < 0 or var in defined:
                raise ProgramError(f"the variable {brief(var)} is not a new, non-negative id")
            defined.add(var)
            return var

        def use(var: Any) -> int:
            if type(var) is not int or var not in defined:
                raise ProgramError(f"the variable {brief(var)} is used before it is defined")
            return var

        params, ops = {}, []
        for param in fields[0]:
            if not isinstance(param, tuple) or len(param) != 2:
                raise ProgramError(f"a parameter is [id, spec], not {brief(param)}")
            params[define(param[0])] = spec_from_wire(param[1], symbolic=True)
        calls = [Call.from_wire(call, depth) for call in fields[1]]
        for op in fields[2]:
            match op:
                case [int(number), tuple(inputs), tuple(outputs), place] if 0 <= number < len(calls):
                    for operand in inputs:
                        check = from_literal if isinstance(operand, tuple) else use
                        check(operand)
                    place = None if place is None else Place(place)
                    ops.append(Instruction(calls[number], inputs, tuple(map(define, outputs)), place))
                case _:
                    raise ProgramError(f"an instruction is [call number, inputs, outputs, place], not {brief(op)}")
        return cls(params, ops, list(map(use, fields[3])))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Block) and self.packed == other.packed

    def __hash__(self) -> int:
        return hash(self.packed)

    def __repr__(self) -> str:
        return f"<block of {len(self.ops)} ops>"
