"""The instructions that are not ops: uploads, definitions, and queries, which have a result in the reply."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorwire_server.runtime import published
from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell, bytes_by_place
from tensorwire_server.runtime.programs import define
from tensorwire_shared import instructions, wire
from tensorwire_shared.errors import InvalidArgumentError, ProtocolError, brief
from tensorwire_shared.instructions import (
    Define,
    Describe,
    Get,
    Lookup,
    Profile,
    Publish,
    Published,
    Put,
    Stats,
    Sync,
    Unpack,
    Unpublish,
)
from tensorwire_shared.limits import MIB
from tensorwire_shared.specs import spec_from_wire

if TYPE_CHECKING:
    from tensorwire_server.runtime.interpreter import Interpreter


def run(interpreter: "Interpreter", encoded: Any) -> None:
    """Every such instruction starts with its name and an id. A query's id is a ticket, by which it can be cancelled."""
    kind = instructions.kind_of(encoded)
    if kind is None:
        interpreter.fail(ProtocolError(f"{brief(encoded)} is not an instruction"), ())
        return
    id, handler, outcome = encoded[1], _HANDLERS[kind], interpreter.outcome
    is_query = kind not in (Put, Define)
    if kind is not Put:
        interpreter.pending.finish()
    interpreter.executor.running = id
    try:
        instruction = instructions.decode(encoded)
        if is_query:
            outcome.last_ticket = id
            interpreter.executor.check_cancelled()
            if interpreter.doubts.open and kind is not Describe:  # which ends an upload
                interpreter.doubts.settle()
            outcome.results.append((None, handler(interpreter, instruction)))
        else:
            interpreter.check_room()
            interpreter.cells[id] = handler(interpreter, instruction)
    except Exception as error:
        if is_query:
            outcome.results.append((interpreter.failure(error, None), None))
        else:
            interpreter.fail(error, (id,))


def _put(interpreter: "Interpreter", put: Put) -> Cell:
    spec, data = spec_from_wire(put.spec), put.data
    if type(data) is not bytes or len(data) != spec.nbytes:
        got = len(data) if type(data) is bytes else type(data).__name__
        raise InvalidArgumentError(f"{spec} takes {spec.nbytes} bytes, not {got}")
    interpreter.executor.user.bytes_in += len(data)
    interpreter.pending.make_room(len(data))
    return interpreter.executor.store(spec, data)


def _define(interpreter: "Interpreter", definition: Define) -> Cell:
    return define(interpreter.executor, definition.block)


def _get(interpreter: "Interpreter", query: Get) -> Any:
    cell, outcome, executor = interpreter.tensor(query.id), interpreter.outcome, interpreter.executor
    spec = cell.spec
    executor.give_up_turn()
    executor.user.bytes_out += spec.nbytes
    if spec.nbytes <= wire.INLINE_REPLY_BYTES and outcome.inline_bytes < MIB:
        outcome.inline_bytes += spec.nbytes
        return spec.wire, executor.engine.planner.backends[spec.place].to_bytes(cell.data, spec)  # type: ignore[index]
    outcome.downloads.append(cell.share())
    return spec.wire, None


def _describe(interpreter: "Interpreter", query: Describe) -> Any:
    if interpreter.doubts.among([interpreter.tensor(query.id)]):  # its shape may be made up
        interpreter.doubts.settle()
    return interpreter.tensor(query.id).spec.wire


def _sync(interpreter: "Interpreter", query: Sync) -> None:
    interpreter.executor.synchronize()


def _stats(interpreter: "Interpreter", query: Stats) -> dict[str, int]:
    interpreter.executor.give_up_turn()
    tensors = [cell for cell in interpreter.cells.values() if cell.spec is not NOT_A_TENSOR]
    return {"tensors": len(tensors), "bytes": sum(bytes_by_place(tensors).values())}


def _profile(interpreter: "Interpreter", query: Profile) -> Any:
    """Start timing ops (true), stop and report (false), or just stop (nil). Each is [op, place, start, seconds]."""
    executor = interpreter.executor
    events = executor.events if query.on is False else None
    executor.events = [] if query.on is True else None
    executor.synchronize()
    executor.profile_start = time.perf_counter()
    return [(name, str(backend.place), clock, backend.seconds(*marks)) for name, backend, clock, *marks in events or ()]


_HANDLERS: dict[type[instructions.Control], Callable[..., Any]] = {
    Put: _put,
    Define: _define,
    Get: _get,
    Describe: _describe,
    Sync: _sync,
    Stats: _stats,
    Profile: _profile,
    Publish: published.publish,
    Lookup: published.lookup,
    Unpack: published.unpack,
    Unpublish: published.unpublish,
    Published: published.published,
}
