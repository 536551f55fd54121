"""The steps that take a view from its root, and what NumPy's strides would be after them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorwire.core.sink import Value
from tensorwire.tensor.base import Tensor
from tensorwire_shared import formulas
from tensorwire_shared.attributes import ELLIPSIS, OPERAND
from tensorwire_shared.blocks import Block, Instruction
from tensorwire_shared.calls import Call
from tensorwire_shared.specs import Shape, Spec

Ghost: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]  # an array with a view's strides and no memory; never read


class Step(NamedTuple):
    name: str
    numbers: tuple[Any, ...]  # the op's operands after the first: integers, or the values of 0-d tensors
    attrs: dict[str, Any]

    @property
    def operands(self) -> list[Any]:
        return [Tensor(number) if isinstance(number, Value) else number for number in self.numbers]

    @property
    def copies(self) -> bool:
        """Whether only the server knows the position. It answers with a copy then, which a write has to put back."""
        return any(isinstance(number, Value) for number in self.numbers)


Steps: TypeAlias = tuple[Step, ...]


def values_in(steps: Steps) -> list[Value]:
    return [number for step in steps for number in step.numbers if isinstance(number, Value)]


def with_values(steps: Steps, new: Mapping[Value, Value]) -> Steps:
    return tuple(step._replace(numbers=tuple(new.get(number, number) for number in step.numbers)) for step in steps)


def block_of(source: Spec, steps: Steps) -> Block | None:
    """Steps that copy nothing, as the `view` attribute of setitem."""
    if not steps:
        return None
    ops = [
        Instruction(Call(step.name, step.attrs), (n, *((number,) for number in step.numbers)), (n + 1,))
        for n, step in enumerate(steps)
    ]
    return Block({0: source.at(None)}, ops, [len(ops)])


def ghosts(shape: Shape, steps: Sequence[Step], stand_in: int = 5040) -> list[Ghost]:
    """A root in C order, and then the view after each step. Raises ValueError if NumPy would have to copy.

    `stand_in` is taken for each size that a program leaves open.
    """
    values: dict[str, int] = defaultdict(lambda: stand_in)
    sizes = [stand_in if size is None else formulas.at(size, values) for size in shape]
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    found = [np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), sizes, strides)]
    for step in steps:
        attrs = {key: formulas.at(value, values) for key, value in step.attrs.items()}
        found.append(after(found[-1], step._replace(attrs=attrs)))
    return found


def after(ghost: Ghost, step: Step) -> Ghost:
    if step.name == "getitem":
        return ghost[_host_key(step)]  # type: ignore[no-any-return]
    if step.name == "reshape":
        return ghost.reshape(step.attrs["shape"], copy=False)
    if step.name == "diagonal":
        return np.linalg.diagonal(ghost, **step.attrs)
    if step.name == "permute_dims":
        return ghost.transpose(step.attrs["axes"])
    if step.name == "broadcast_to":
        return np.broadcast_to(ghost, step.attrs["shape"])
    return ghost  # a real or imaginary part


def _host_key(step: Step) -> tuple[Any, ...]:
    numbers = (0 if isinstance(number, Value) else number for number in step.numbers)
    key: list[Any] = []
    for entry in step.attrs["index"]:
        if entry == OPERAND:
            key.append(next(numbers))
        elif entry == ELLIPSIS:
            key.append(...)
        else:
            key.append(slice(*entry) if isinstance(entry, tuple) else entry)
    return tuple(key) if ... in key else (*key, ...)


class Reshape(NamedTuple):
    """Steps that end in a reshape. With `contiguous` its result must have no gaps, which is what `ravel` asks."""

    steps: Steps
    contiguous: bool

    def after(self, steps: Steps) -> "Reshape":
        return Reshape(steps + self.steps, self.contiguous)

    def is_view_of(self, root: Spec) -> bool:
        """Whether NumPy could do it without a copy, from a root in C order."""
        if all(step.name == "reshape" for step in self.steps):
            return True
        # A named size may have to fit a table, or to divide.
        return self._is_view_with(root, 5040) or (self._is_named(root) and self._is_view_with(root, 24))

    def _is_named(self, root: Spec) -> bool:
        return bool(formulas.names_in([root.shape, *(list(step.attrs.values()) for step in self.steps)]))

    def _is_view_with(self, root: Spec, stand_in: int) -> bool:
        try:
            ghost = ghosts(root.shape, self.steps, stand_in)[-1]
        except (ValueError, IndexError):
            return False
        is_part = root.kind == "c" and any(step.name in ("real", "imag") for step in self.steps)
        return not self.contiguous or (ghost.flags.c_contiguous and not (is_part and ghost.size > 1))
