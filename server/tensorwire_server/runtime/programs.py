"""Programs on the server: bound once for each place and set of input specs, then run on the one executor."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorwire_server.compile.optimiser import schedule
from tensorwire_server.compile.partition import Node
from tensorwire_server.compile.plans import Plan, Planner
from tensorwire_server.runtime import exchanges
from tensorwire_server.runtime.doubts import verify
from tensorwire_server.runtime.exchanges import Exchange, Journal, exchange_for
from tensorwire_server.runtime.executor import Executor
from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell, Shared, Stored, number_cell
from tensorwire_shared import wire
from tensorwire_shared.binding import Bound, bind_run
from tensorwire_shared.blocks import Block
from tensorwire_shared.caches import Cache
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import LimitError, NotFoundError, ProtocolError
from tensorwire_shared.limits import MAX_PROGRAM_BYTES, format_size
from tensorwire_shared.ops.control import bind_cond, bind_while
from tensorwire_shared.places import CPU
from tensorwire_shared.specs import WEAK, Spec

_MIN_BINDINGS, _MAX_BOUND_OPS = 16, 20_000  # a served model meets dozens of batch sizes and lengths
_HELD_PER_BYTE = 64  # what a byte of a program takes once it is decoded and bound
# The positions of the inputs that nobody will read again, each with whether it must outlast a run that fails.
LastReads = Mapping[int, bool]


@dataclass(frozen=True, slots=True)
class _Step:
    plan: Plan
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    spare: frozenset[int]  # positions of the inputs that are read here for the last time
    dead: tuple[Hashable, ...]  # variables to free afterwards
    weight: int
    exchange: Exchange | None  # the step as a write to an input that can be undone


class Executable:
    def __init__(self, planner: Planner, bound: Bound) -> None:
        nodes, literals, self._results = schedule(planner, bound)
        self._constants = {name: number_cell(literal) for name, literal in literals.items()}
        self._params = bound.params
        self._steps = _with_lifetimes(nodes, self._params, self._results)
        taken = {step.inputs[n] for step in self._steps for ns in step.plan.donors for n in step.spare.intersection(ns)}
        taken.update(self._results)
        self.only_reads = [param not in taken for param in self._params]  # such an input needs no share
        # One loop fails before it writes, if at all.
        self.is_one_loop = (
            len(self._steps) == 1 and self._steps[0].plan.into is not None and self._steps[0].plan.kernel is None
        )

    def run(
        self, executor: Executor, inputs: list[Cell], lent: Collection[Cell] = (), journal: Journal | None = None
    ) -> list[Cell]:
        """Takes over `inputs`, and may overwrite them: pass a share of what must last.

        The storage of a share in `lent` has to last only if the run fails. Writes to it are noted in `journal`.
        """
        values: dict[Hashable, Cell] = dict(zip(self._params, inputs))
        values.update(self._constants)
        inputs.clear()
        journal = [] if journal is None else journal
        try:
            for step in self._steps:
                executor.pace(step.weight)
                if step.exchange and _is_only_holder(values[step.inputs[0]], lent):
                    exchanges.write(executor, step.exchange, [values[n] for n in step.inputs], journal)
                    values[step.outputs[0]] = values[step.inputs[0]]
                else:
                    values.update(
                        zip(step.outputs, executor.execute(step.plan, [values[n] for n in step.inputs], step.spare))
                    )
                for variable in step.dead:
                    del values[variable]
        except BaseException:
            exchanges.undo(journal)
            raise
        results, seen = [], set()
        for variable in self._results:
            results.append(values[variable].share() if variable in seen else values[variable])
            seen.add(variable)
        return results


def _is_only_holder(cell: Cell, lent: Collection[Cell]) -> bool:
    return isinstance(cell, Shared) and cell in lent and cell.base.shares == 1 and cell.data.flags.c_contiguous


def _with_lifetimes(
    nodes: Sequence[Node[Hashable]], params: Sequence[Hashable], results: Sequence[Hashable]
) -> list[_Step]:
    given = set(params)  # the inputs, and what partial writes make of them
    for node in nodes:
        if node.plan.kernel and node.plan.kernel.mutate and node.inputs[0] in given:
            given.update(node.outputs)
    live, steps, exchange = set(results), [], functools.cache(exchange_for)
    for node in reversed(nodes):
        dead = {*node.inputs, *node.outputs} - live
        spare = frozenset(position for position, variable in enumerate(node.inputs) if variable in dead)
        writes = 0 in spare and node.inputs[0] in given and node.inputs.count(node.inputs[0]) == 1
        in_place = exchange(node.plan) if writes else None
        steps.append(_Step(node.plan, node.inputs, node.outputs, spare, tuple(dead), node.weight, in_place))
        live.update(node.inputs)
    return steps[::-1]


def _shares(cells: Sequence[Cell]) -> list[Cell]:
    return [cell.share() for cell in cells]


def _is_true(executor: Executor, cell: Cell) -> bool:
    if cell.spec.weak:
        return bool(cell.data)
    backend, value = executor.planner.backend(cell.spec.place), cell.data
    if backend.quick_bytes < 0:
        executor.give_up_turn()  # reading it waits for the device
        value = np.frombuffer(backend.to_bytes(value, cell.spec), cell.spec.dtype)
    verify(executor)  # or a loop could go on for ever on made-up values
    return bool(value)


def control_flow(
    planner: Planner, call: Call, inputs: Sequence[Spec], outputs: Sequence[Spec]
) -> Callable[..., list[Cell]]:
    leading, attrs = call.arguments(inputs)
    first, second = (
        Executable(planner, b) for b in (bind_cond if call.name == "cond" else bind_while)(*leading, **attrs)
    )

    def declared(cells: list[Cell]) -> list[Cell]:
        return [cell if cell.spec is spec else Shared(cell.data, spec, cell) for cell, spec in zip(cells, outputs)]

    def cond(executor: Executor, cells: list[Cell]) -> list[Cell]:
        return declared((first if _is_true(executor, cells[0]) else second).run(executor, _shares(cells[1:])))

    def while_loop(executor: Executor, cells: list[Cell]) -> list[Cell]:
        carried, captures, iteration = _shares(cells[: len(leading)]), _shares(cells[len(leading) :]), 0
        while True:
            executor.pace()
            counter = Cell(iteration, WEAK[int])
            if not _is_true(executor, first.run(executor, [counter, *_shares(carried), *captures])[0]):
                return declared(carried)
            carried = [counter, *carried, *captures]
            carried, iteration = second.run(executor, carried), iteration + 1

    return cond if call.name == "cond" else while_loop


class Defined:
    """A program as it was sent, and its most recent bindings."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self._bindings: Cache[tuple[Any, ...], Executable] = Cache(
            max(_MIN_BINDINGS, _MAX_BOUND_OPS // (len(block.ops) + 50) if block.names else 0)
        )

    def run(
        self, executor: Executor, packed: bytes, inputs: list[Cell], last_reads: LastReads, journal: Journal | None
    ) -> list[Cell]:
        key: tuple[Any, ...] = (packed, *[cell.spec for cell in inputs])
        executable = self._bindings.get(key)
        if executable is None:
            executor.give_up_turn()
            call = Call.from_wire(wire.unpack(packed))
            if call.name != "run":
                raise ProtocolError(f"{call.name} takes tensors, not a program")
            executable = Executable(executor.planner, bind_run(self.block, call, key[1:]))
            self._bindings.put(key, executable)
        may_fail_later = journal is not None or not executable.is_one_loop
        replaced = [n for n, is_replaced in last_reads.items() if is_replaced and may_fail_later]
        written = {inputs[n] for n in replaced}  # if one is read under another name too, its share count must show it
        shares = [
            cell if only_read and cell not in written else cell.share()
            for cell, only_read in zip(inputs, executable.only_reads)
        ]
        if len(replaced) < len(last_reads):
            uses = Counter(inputs)
            for n in last_reads.keys() - replaced:
                shares[n] = inputs[n] if uses[inputs[n]] == 1 else shares[n]
        lent = {shares[n]: inputs[n] for n in replaced if isinstance(inputs[n], Stored)}
        return [lent.get(cell, cell) for cell in executable.run(executor, shares, lent, journal)]


def define(executor: Executor, packed: Any) -> Cell:
    """A cell that holds a program, charged to the user's host memory."""
    if type(packed) is not bytes:
        raise ProtocolError("a program is a block, packed in a bin")
    if len(packed) > MAX_PROGRAM_BYTES:
        raise LimitError(f"a program's instructions may take {format_size(MAX_PROGRAM_BYTES)}")
    executor.give_up_turn()
    nbytes = len(packed) * _HELD_PER_BYTE
    executor.reserve(executor.tabs[CPU], nbytes, "a program")
    cell = Stored(None, NOT_A_TENSOR, executor.tabs[CPU], nbytes)
    cell.data = Defined(Block.from_wire(wire.unpack(packed)))
    return cell


def run_program(
    executor: Executor, call: bytes, operands: list[Cell], last_reads: LastReads, journal: Journal | None = None
) -> list[Cell]:
    program, *inputs = operands
    if not isinstance(program.data, Defined) or any(cell.spec is NOT_A_TENSOR for cell in inputs):
        raise NotFoundError("run takes a program's id, and then tensors")
    return program.data.run(executor, call, inputs, last_reads, journal)
