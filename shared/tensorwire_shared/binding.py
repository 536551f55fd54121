"""Binding a block: from the specs of its inputs and the executor's place to a spec for every variable."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorwire_shared.blocks import Block, Instruction, Operand, prune, sized
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import ProgramError
from tensorwire_shared.feeds import Fed, sizes_of
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Spec, literal_spec


@dataclass(frozen=True, slots=True)
class Bound:
    """The ops that the results need, with a copy wherever an op's input is on another place."""

    params: tuple[int, ...]
    ops: list[Instruction]
    results: tuple[int, ...]
    specs: dict[int, Spec]

    def spec(self, operand: Operand) -> Spec:
        return self.specs[operand] if isinstance(operand, int) else literal_spec(operand)

    @property
    def result_specs(self) -> list[Spec]:
        return [self.specs[var] for var in self.results]


def bind(
    block: Block,
    specs: Sequence[Spec],
    place: Place | None,
    *,
    params: Sequence[int] | None = None,
    results: Sequence[int] | None = None,
    result_places: Sequence[Place | None] = (),
    is_run: bool = False,
) -> Bound:
    """`params` and `results` default to the block's own. A result with a place in `result_places` is moved there.

    For a run, the inputs' shapes give each named size its number.
    """
    params = tuple(block.params if params is None else params)
    results = block.results if results is None else results
    if len(params) != len(specs) or len(set(params)) != len(params):
        raise ProgramError(f"the block takes {len(set(params))} inputs, not {len(specs)}")
    for var, spec in zip(params, specs):
        declared = block.params.get(var)
        if declared is None:
            raise ProgramError(f"%{var} is not an input of the block")
        if (declared.dtype, declared.weak) != (spec.dtype, spec.weak) or not declared.admits(spec.shape):
            raise ProgramError(f"the input %{var} must be {declared.at(None)}, not {spec.at(None)}")
    needed_ops, needed = prune(block.ops, results)
    if missing := needed.difference(params):
        raise ProgramError(f"the results need %{min(missing)}, which was not given")
    if is_run and block.names:
        values = sizes_of(Fed(f"%{var}", block.params[var].shape, spec.shape) for var, spec in zip(params, specs))
        try:
            needed_ops = sized(needed_ops, values)
        except KeyError as error:
            raise ProgramError(f"the results need the size {error}; give a feed that has it") from None

    bound = Bound(params, [], (), dict(zip(params, specs)))
    fresh = itertools.count(-1, -1)
    copies: dict[tuple[int, Place | None], int] = {}
    inferred: dict[tuple[object, ...], tuple[Call, tuple[Spec, ...]]] = {}

    def add(call: Call, inputs: tuple[Operand, ...], outputs: tuple[int, ...], where: Place | None) -> None:
        key = (call.packed, where, *map(bound.spec, inputs))
        if key not in inferred:
            placed = call.at(where)
            inferred[key] = placed, placed.infer([bound.spec(operand) for operand in inputs])
        call, out_specs = inferred[key]
        if call.op.dynamic:
            raise ProgramError(f"{call.name}: the result's shape depends on the data, which a program cannot allow")
        if len(out_specs) != len(outputs):
            raise ProgramError(f"{call.name} has {len(out_specs)} results, not {len(outputs)}")
        bound.specs.update(zip(outputs, out_specs))
        bound.ops.append(Instruction(call, inputs, outputs, where))

    def moved(var: int, where: Place | None) -> int:
        if bound.specs[var].weak or bound.specs[var].place == where:
            return var
        if (var, where) not in copies:
            copies[var, where] = next(fresh)
            add(Call("copy_to", {}), (var,), (copies[var, where],), where)
        return copies[var, where]

    for op in needed_ops:
        where = op.call.attrs.get("place") or op.place or place
        inputs = op.inputs
        if not op.call.op.any_place:
            inputs = tuple(moved(operand, where) if isinstance(operand, int) else operand for operand in inputs)
        add(op.call, inputs, op.outputs, where)
    final = tuple(
        moved(var, to) if to else var
        for var, to in zip(results, itertools.chain(result_places, itertools.repeat(None)))
    )
    return Bound(params, bound.ops, final, bound.specs)


def bind_run(block: Block, call: Call, specs: Sequence[Spec]) -> Bound:
    """Bind a `run` call. A result that replaces an input goes back to that input's place."""
    outputs, writes = call.attrs["outputs"], call.attrs["writes"]
    if len(writes) > len(outputs) or not all(0 <= position < len(specs) for position in writes):
        raise ProgramError("writes must name operands, one for each of the last outputs")
    places = [None] * (len(outputs) - len(writes)) + [specs[position].place for position in writes]
    bound = bind(
        block,
        specs,
        call.attrs["place"],
        params=call.attrs["inputs"],
        results=outputs,
        result_places=places,
        is_run=True,
    )
    if any(spec.weak for spec in bound.result_specs):
        raise ProgramError("a program's results must be tensors, not bare numbers")
    return bound
