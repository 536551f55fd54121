"""The instructions that are not ops: uploads, definitions, and queries, which have a result in the reply."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorwire_server.engine import published
from tensorwire_server.engine.memory import NOT_A_TENSOR, Cell, bytes_by_place
from tensorwire_server.engine.programs import define
from tensorwire_shared import wire
from tensorwire_shared.errors import InvalidArgumentError, ProtocolError, brief
from tensorwire_shared.limits import MIB
from tensorwire_shared.specs import spec_from_wire

if TYPE_CHECKING:
    from tensorwire_server.engine.interpreter import Interpreter


def run(interpreter: "Interpreter", instruction: Any) -> None:
    """Every such instruction is [name, id, arguments...]. A query's id is a ticket, by which it can be cancelled."""
    valid = type(instruction) is tuple and len(instruction) >= 2 and type(instruction[0]) is str
    if not valid or instruction[0] not in _HANDLERS or type(instruction[1]) is not int:
        interpreter.fail(ProtocolError(f"{brief(instruction)} is not an instruction"), ())
        return
    name, id = instruction[:2]
    handler, outcome = _HANDLERS[name], interpreter.outcome
    is_query = name not in ("put", "define")
    if name != "put":
        interpreter.pending.finish()
    interpreter.executor.running = id
    try:
        if len(instruction) != handler.__code__.co_argcount:
            raise ProtocolError(f"{name} takes {handler.__code__.co_argcount - 1} fields, not {len(instruction) - 1}")
        if is_query:
            outcome.last_ticket = id
            interpreter.executor.check_cancelled()
            if interpreter.doubts.open and name != "describe":  # which ends an upload
                interpreter.doubts.settle()
            outcome.results.append((None, handler(interpreter, *instruction[1:])))
        else:
            interpreter.check_room()
            interpreter.cells[id] = handler(interpreter, *instruction[1:])
    except Exception as error:
        if is_query:
            outcome.results.append((interpreter.failure(error, None), None))
        else:
            interpreter.fail(error, (id,))


def _put(interpreter: "Interpreter", id: int, wire_spec: Any, data: Any) -> Cell:
    spec = spec_from_wire(wire_spec)
    if type(data) is not bytes or len(data) != spec.nbytes:
        got = len(data) if type(data) is bytes else type(data).__name__
        raise InvalidArgumentError(f"{spec} takes {spec.nbytes} bytes, not {got}")
    interpreter.executor.user.bytes_in += len(data)
    interpreter.pending.make_room(len(data))
    return interpreter.executor.store(spec, data)


def _define(interpreter: "Interpreter", id: int, block: Any) -> Cell:
    return define(interpreter.executor, block)


def _get(interpreter: "Interpreter", ticket: int, id: Any) -> Any:
    cell, outcome, executor = interpreter.tensor(id), interpreter.outcome, interpreter.executor
    spec = cell.spec
    executor.give_up_turn()
    executor.user.bytes_out += spec.nbytes
    if spec.nbytes <= wire.INLINE_REPLY_BYTES and outcome.inline_bytes < MIB:
        outcome.inline_bytes += spec.nbytes
        return spec.wire, executor.engine.planner.backends[spec.place].to_bytes(cell.data, spec)  # type: ignore[index]
    outcome.downloads.append(cell.share())
    return spec.wire, None


def _describe(interpreter: "Interpreter", ticket: int, id: Any) -> Any:
    if interpreter.doubts.among([interpreter.tensor(id)]):  # its shape may be made up
        interpreter.doubts.settle()
    return interpreter.tensor(id).spec.wire


def _sync(interpreter: "Interpreter", ticket: int) -> None:
    interpreter.executor.synchronize()


def _stats(interpreter: "Interpreter", ticket: int) -> dict[str, int]:
    interpreter.executor.give_up_turn()
    tensors = [cell for cell in interpreter.cells.values() if cell.spec is not NOT_A_TENSOR]
    return {"tensors": len(tensors), "bytes": sum(bytes_by_place(tensors).values())}


def _profile(interpreter: "Interpreter", ticket: int, on: Any) -> Any:
    """Start timing ops (true), stop and report (false), or just stop (nil). Each is [op, place, start, seconds]."""
    executor = interpreter.executor
    events, executor.events = executor.events if on is False else None, [] if on is True else None
    executor.synchronize()
    executor.profile_start = time.perf_counter()
    return [(name, str(backend.place), clock, backend.seconds(*marks)) for name, backend, clock, *marks in events or ()]


_HANDLERS: dict[str, Callable[..., Any]] = {
    "put": _put,
    "define": _define,
    "get": _get,
    "describe": _describe,
    "sync": _sync,
    "stats": _stats,
    "profile": _profile,
    "publish": published.publish,
    "lookup": published.lookup,
    "unpack": published.unpack,
    "unpublish": published.unpublish,
    "published": published.published,
}
