"""Recorded instructions: the body of a program, a branch or a loop.

A block is closed. Whatever it takes from outside is a parameter, and a variable attribute names an operand, so
`Instruction.uses` is the whole of what an instruction reads.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeAlias, TypeVar

from tensorwire_shared import formulas, wire
from tensorwire_shared.attributes import Attribute, BlockBase
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import LimitError, ProgramError, brief
from tensorwire_shared.limits import MAX_BLOCK_DEPTH
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Literal, Spec, literal_spec, spec_from_wire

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


def _literal(fields: tuple[Any, ...]) -> Literal:
    literal = (formulas.from_wire(fields[0]),) if len(fields) == 1 else fields
    literal_spec(literal)
    return literal


def _names_of(call: Call) -> frozenset[str]:
    return frozenset().union(*(block.names for block in _blocks_of(call)), formulas.names_in(list(call.attrs.values())))


def _blocks_of(call: Call) -> list["Block"]:
    values = [value if type(value) is tuple else (value,) for value in call.attrs.values()]
    return [item for items in values for item in items if isinstance(item, Block)]


def is_sized(call: Call) -> bool:
    """Whether it has no named size, and so can run."""
    return not _names_of(call)


def sized(ops: Iterable[Instruction], values: Mapping[str, int]) -> list[Instruction]:
    """With a number for each named size. Raises KeyError for a name that has none."""
    calls: dict[bytes, Call] = {}

    def attribute(value: Any) -> Any:
        if isinstance(value, Block):
            return value.sized(values)
        return tuple(map(attribute, value)) if type(value) is tuple else formulas.at(value, values)

    def instruction(op: Instruction) -> Instruction:
        call = calls.get(op.call.packed)
        if call is None:
            attrs = {key: attribute(op.call.attrs[key]) for key in op.attrs.keys() - op.call.variables}
            call = calls[op.call.packed] = op.call if is_sized(op.call) else Call(op.name, op.attrs | attrs)
        inputs = formulas.at(op.inputs, values) if tuple in map(type, op.inputs) else op.inputs
        return op if call is op.call and inputs is op.inputs else Instruction(call, inputs, op.outputs, op.place)

    return list(map(instruction, ops))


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
            [
                (number[op.call.packed], formulas.to_wire(op.inputs), op.outputs, op.place and str(op.place))
                for op in self.ops
            ],
            self.results,
        )

    @cached_property
    def names(self) -> frozenset[str]:
        """Of the sizes in it."""
        calls = {op.call.packed: op.call for op in self.ops}.values()
        plain = [spec.shape for spec in self.params.values()], [op.inputs for op in self.ops]
        return formulas.names_in(plain).union(*map(_names_of, calls))

    def sized(self, values: Mapping[str, int]) -> "Block":
        if not self.names:
            return self
        params = {
            var: spec if spec.known else spec.shaped(formulas.at(spec.shape, values))
            for var, spec in self.params.items()
        }
        return Block(params, sized(self.ops, values), self.results)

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
                    inputs = tuple([_literal(x) if isinstance(x, tuple) else use(x) for x in inputs])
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
