"""How a batching rule is declared and applied.

A value that differs between examples is `Stacked`, with the examples on its first axis. A rule gets an op with at least
one such operand and gives its results stacked. Where there is no rule, or it gives None, the server loops.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tensorwire.static.region import current_region
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tracing.looping import interpret, loop_over, reissue, tagged
from tensorwire_shared.blocks import Block, Instruction
from tensorwire_shared.caches import Cache
from tensorwire_shared.ops.shapes import normal_axes, normal_axis, stated
from tensorwire_shared.specs import Shape, Size, Spec, literal_spec


class Stacked(NamedTuple):
    value: Tensor


EXAMPLE = object()  # the number of the example, as the last part of a random key


def varies(x: Any) -> bool:
    return type(x) is Stacked or x is EXAMPLE


def reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return x if x.shape == tuple(shape) else apply("reshape", x, shape=tuple(shape))


def stacked(x: Any, size: Size) -> Tensor:
    return x.value if type(x) is Stacked else apply("broadcast_to", x, shape=(size, *x.shape))


@dataclass(slots=True)
class Batch:
    """An op on many examples."""

    op: Instruction
    operands: list[Any]
    ins: list[Spec]  # for one example
    outs: Sequence[Spec]
    size: Size

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def attrs(self) -> dict[str, Any]:
        return self.op.call.attrs

    @property
    def shape(self) -> Shape:
        """Of the first result, stacked."""
        return self.size, *self.outs[0].shape

    def varies(self, *positions: int) -> bool:
        return any(varies(self.operands[n]) for n in positions if n < len(self.operands))

    def given(self, n: int) -> Any:
        """An operand as it is. In a key any constant will do for the example, since one draw serves them all."""
        x = self.operands[n]
        return x.value if type(x) is Stacked else 0 if x is EXAMPLE else x

    def all_given(self, start: int = 0) -> list[Any]:
        return list(map(self.given, range(start, len(self.operands))))

    def stacked(self, n: int = 0, rank: int = 0) -> Tensor:
        """An operand for each example, with axes of size 1 in front of its own to make up `rank`."""
        shape = self.ins[n].shape
        return reshaped(stacked(self.operands[n], self.size), (self.size, *(1,) * (rank - len(shape)), *shape))

    def aligned(self, n: int, rank: int) -> Any:
        """An operand that broadcasts against stacked ones of this rank."""
        return self.stacked(n, rank) if self.varies(n) else self.operands[n]

    def axis(self, ndim: int | None = None) -> int:
        return normal_axis(self.attrs["axis"], self.ins[0].ndim if ndim is None else ndim) + 1

    def axes(self) -> tuple[int, ...]:
        return tuple(n + 1 for n in normal_axes(self.attrs["axis"], self.ins[0].ndim))

    def again(self, *inputs: Any, **changes: Any) -> list[Tensor]:
        """The same op on other operands."""
        if len(self.outs) == 1:
            return [apply(self.name, *inputs, **self.attrs | changes)]
        return dispatch(self.name, inputs, self.attrs | changes)


Rule: TypeAlias = Callable[[Batch], Sequence[Tensor] | None]  # a result may have any shape of the right size
RULES: dict[str, Rule] = {}
_R = TypeVar("_R", bound=Rule)
_outputs: Cache[tuple[Hashable, ...], tuple[Spec, ...]] = Cache(8192)


def rule(names: str) -> Callable[[_R], _R]:
    def register(fn: _R) -> _R:
        RULES.update(dict.fromkeys(names.split(), fn))
        return fn

    return register


def specs_in(block: Block) -> dict[int, Spec]:
    region = current_region()
    specs: dict[int, Spec] = dict(block.params)
    for op in block.ops:
        ins = [specs[x] if isinstance(x, int) else literal_spec(x) for x in op.inputs]
        if region is not None and region.floating and not op.call.op.any_place:
            ins = [spec.at(op.place) for spec in ins]
        key = (op.call.packed, *ins)
        specs.update(zip(op.outputs, _outputs.get(key) or _outputs.put(key, op.call.infer(ins))))
    return specs


def run_batched(block: Block, operands: Sequence[Any], size: Size, specs: dict[int, Spec] | None = None) -> list[Any]:
    """A result is `Stacked` if it depends on an operand that varies."""
    known = specs or specs_in(block)

    def run(op: Instruction, inputs: list[Any]) -> Sequence[Any]:
        if not any(map(varies, inputs)):
            return reissue(op, inputs)
        ins = [known[x] if isinstance(x, int) else literal_spec(x) for x in op.inputs]
        outs = [known[var] for var in op.outputs]
        for spec in *ins, *outs:
            stated(spec.shape, "vmap")
        batch = Batch(op, inputs, ins, outs, size)
        results = RULES[op.name](batch) if op.name in RULES else None
        results = _one_by_one(batch) if results is None else results
        return [Stacked(tagged(reshaped(x, (size, *out.shape)), out.layout)) for x, out in zip(results, outs)]

    return interpret(block, operands, run)


def _one_by_one(batch: Batch) -> list[Tensor]:
    def step(example: Tensor, carried: Any, rows: Sequence[Tensor], captures: Sequence[Tensor]) -> Sequence[Tensor]:
        own, common = iter(rows), iter(captures)
        inputs = [
            example if x is EXAMPLE else tagged(next(own), spec.layout) if varies(x) else next(common)
            for x, spec in zip(batch.operands, batch.ins)
        ]
        return reissue(batch.op, inputs)

    sequences = [x.value for x in batch.operands if type(x) is Stacked]
    return loop_over(step, batch.size, [], sequences, [x for x in batch.operands if not varies(x)], batch.outs)
