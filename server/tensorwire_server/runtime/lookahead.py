"""Looking ahead in a batch."""

from collections.abc import Sequence
from typing import Any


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
