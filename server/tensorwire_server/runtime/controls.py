"""The instructions that are not ops: uploads, definitions, and queries, which have a result in the reply."""

import time
from collections.abc import Callable
from typing import Any

from tensorwire_server.runtime import files
from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell, Stored, bytes_by_place
from tensorwire_server.runtime.programs import define
from tensorwire_server.runtime.shelves import Bundle
from tensorwire_server.runtime.table import Table
from tensorwire_shared import instructions, wire
from tensorwire_shared.errors import InvalidArgumentError, LimitError, ProtocolError, brief
from tensorwire_shared.instructions import (
    Cached,
    Define,
    Describe,
    Get,
    Load,
    Lookup,
    Open,
    Ping,
    Profile,
    Publish,
    Published,
    Put,
    Save,
    Serve,
    Stats,
    Sync,
    Told,
    Unpack,
    Unpublish,
    Usage,
)
from tensorwire_shared.limits import MAX_NAMES, MIB, check_name
from tensorwire_shared.places import CPU, Place
from tensorwire_shared.specs import spec_from_wire

_BYTES_PER_SHARE = 128


def run(table: Table, encoded: Any) -> None:
    """Every such instruction starts with its name and an id. A query's id is a ticket, by which it can be cancelled."""
    kind = instructions.kind_of(encoded)
    if kind is None:
        table.fail(ProtocolError(f"{brief(encoded)} is not an instruction"), ())
        return
    if kind is Told:
        table.told = encoded[1]
        return
    id, handler, outcome = encoded[1], _HANDLERS[kind], table.outcome
    is_query = kind not in (Put, Define, Load)
    if kind is not Put:
        table.pending.finish()
    table.executor.running = id
    try:
        instruction = instructions.decode(encoded)
        if is_query:
            outcome.last_ticket = id
            table.executor.check_cancelled()
            if table.doubts.open and kind not in (Describe, Usage, Ping, Cached):  # which come with uploads
                table.doubts.settle()
            outcome.results.append((None, handler(table, instruction)))
        else:
            table.check_room()
            table.cells[id] = handler(table, instruction)
    except Exception as error:
        if is_query:
            outcome.results.append((table.failure(error, None), None))
        else:
            table.fail(error, (id,))


def _put(table: Table, put: Put) -> Cell:
    spec, data = spec_from_wire(put.spec), put.data
    if type(data) is not bytes or len(data) != spec.nbytes:
        got = len(data) if type(data) is bytes else type(data).__name__
        raise InvalidArgumentError(f"{spec} takes {spec.nbytes} bytes, not {got}")
    table.executor.user.bytes_in += len(data)
    table.pending.make_room(len(data))
    return table.executor.store(spec, data)


def _define(table: Table, definition: Define) -> Cell:
    return define(table.executor, definition.block)


def _get(table: Table, query: Get) -> Any:
    cell, outcome, executor = table.tensor(query.id), table.outcome, table.executor
    spec = cell.spec
    executor.give_up_turn()
    executor.user.bytes_out += spec.nbytes
    if spec.nbytes <= wire.INLINE_REPLY_BYTES and outcome.inline_bytes < MIB:
        outcome.inline_bytes += spec.nbytes
        return spec.wire, executor.planner.backends[spec.place].to_bytes(cell.data, spec)  # type: ignore[index]
    outcome.downloads.append(cell.share())
    return spec.wire, None


def _describe(table: Table, query: Describe) -> Any:
    if table.doubts.among([table.tensor(query.id)]):  # its shape may be made up
        table.doubts.settle()
    return table.tensor(query.id).spec.wire


def _sync(table: Table, query: Sync) -> None:
    table.executor.synchronize()


def _stats(table: Table, query: Stats) -> dict[str, int]:
    table.executor.give_up_turn()
    tensors = [cell for cell in table.cells.values() if cell.spec is not NOT_A_TENSOR]
    return {"tensors": len(tensors), "bytes": sum(bytes_by_place(tensors).values())}


def _usage(table: Table, query: Usage) -> tuple[int, int, int]:
    table.executor.give_up_turn()
    place = table.executor.planner.backend(Place(query.place)).place
    tab = table.executor.tabs[place]
    held = bytes_by_place(cell for cell in table.cells.values() if cell.spec is not NOT_A_TENSOR).get(place, 0)
    tab.peak = held if query.resets_peak else max(tab.peak, held)
    return held, tab.peak, max(0, tab.account.room)


def _profile(table: Table, query: Profile) -> Any:
    """Start timing ops (true), stop and report (false), or just stop (nil). Each is [op, place, start, seconds]."""
    executor = table.executor
    events = executor.events if query.on is False else None
    executor.events = [] if query.on is True else None
    executor.synchronize()
    executor.profile_start = time.perf_counter()
    return [(name, str(backend.place), clock, backend.seconds(*marks)) for name, backend, clock, *marks in events or ()]


def _publish(table: Table, query: Publish) -> None:
    executor, shelf, name, tree, ids = table.executor, table.shelf, query.name, query.tree, query.ids
    if type(tree) is not bytes or type(ids) is not tuple:
        raise ProtocolError("publish takes a name, a bin and a list of ids")
    is_new = check_name(name, "a published name") not in shelf.holders
    if is_new and len(shelf.holders) >= MAX_NAMES and not shelf.for_programs:
        raise LimitError(f"a user may publish {MAX_NAMES:,} names")
    executor.give_up_turn()
    nbytes, find = len(tree) + _BYTES_PER_SHARE * len(ids), table.cell if shelf.for_programs else table.tensor
    executor.reserve(executor.tabs[CPU], nbytes, "a published name")
    holder = Stored(None, NOT_A_TENSOR, executor.tabs[CPU], nbytes)
    holder.data = Bundle(tree, [find(id).share() for id in ids], time.time())
    shelf.put(name, holder)


def _lookup(table: Table, query: Lookup) -> Any:
    """Holds the bundle under the ticket, so that `unpack` gets this one even if the name is replaced meanwhile."""
    table.check_room()
    holder = table.cells[query.ticket] = table.shelf.find(query.name).share()
    return holder.data.tree, [cell.spec.wire for cell in holder.data.cells]


def _unpack(table: Table, query: Unpack) -> None:
    bundle, ids = table.cell(query.held).data, query.ids
    valid = isinstance(bundle, Bundle) and type(ids) is tuple and all(type(id) is int for id in ids)
    if not valid or len(ids) != len(bundle.cells):
        raise ProtocolError("unpack takes a lookup's ticket, and an id for each of its tensors")
    table.check_room(len(ids))
    table.cells.update(zip(ids, bundle.cells))


def _unpublish(table: Table, query: Unpublish) -> None:
    table.shelf.remove(query.name)


def _published(table: Table, query: Published) -> list[str]:
    return sorted(table.shelf.holders)


def _serve(table: Table, query: Serve) -> Any:
    pairs = query.weights
    if type(pairs) is not tuple or not all(type(p) is tuple and len(p) == 2 and type(p[0]) is int for p in pairs):
        raise ProtocolError("serve takes a variable and an id for each weight")
    table.executor.give_up_turn()
    return table.executor.process.on_serve(query, {var: table.tensor(id).share() for var, id in pairs})


def _cached(table: Table, query: Cached) -> tuple[int, bytes]:
    cache = table.executor.user.cache
    table.executor.give_up_turn()
    return (cache.limit, cache.listing()) if cache else (0, b"")


def _ping(table: Table, query: Ping) -> None:
    """The client times it."""


_HANDLERS: dict[type[instructions.Control], Callable[..., Any]] = {
    Put: _put,
    Define: _define,
    Get: _get,
    Describe: _describe,
    Sync: _sync,
    Stats: _stats,
    Usage: _usage,
    Profile: _profile,
    Publish: _publish,
    Lookup: _lookup,
    Unpack: _unpack,
    Unpublish: _unpublish,
    Published: _published,
    Load: files.load,
    Open: files.open_file,
    Save: files.save,
    Serve: _serve,
    Cached: _cached,
    Ping: _ping,
}
