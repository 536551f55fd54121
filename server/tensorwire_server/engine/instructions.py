"""Reading the op instructions of a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Op(NamedTuple):
    call: bytes
    outputs: tuple[int, ...]
    operands: tuple[Any, ...]
    replaces: tuple[int, ...] = ()  # the old values of the last outputs


def parse_op(instruction: Any) -> Op | None:
    """The op that an instruction stands for, or None if it is of another kind."""
    replaces: tuple[Any, ...] = ()
    if type(instruction) is not tuple or len(instruction) < 2:
        return None
    if instruction[0] == "write" and len(instruction) > 3:
        replaces, instruction = _as_tuple(instruction[1]), instruction[2:]
    if type(instruction[0]) is not bytes:
        return None
    outputs = _as_tuple(instruction[1])
    if len(replaces) > len(outputs) or not outputs or not all(type(n) is int for n in outputs + replaces):
        return None
    return Op(instruction[0], outputs, instruction[2:], replaces)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def releases_after(instructions: Sequence[Any], position: int) -> set[int]:
    released = set()
    for index in range(position + 1, len(instructions)):
        if type(instructions[index]) is not int:
            break
        released.add(instructions[index])
    return released


def is_last_op(instructions: Sequence[Any], position: int) -> bool:
    """Whether only the wait for its result follows, so that no op can join it and no operand is released."""
    following = instructions[position + 1 : position + 2]
    return not following or (type(following[0]) is tuple and following[0][:1] in (("sync",), ("get",)))
