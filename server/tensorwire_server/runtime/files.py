"""The instructions that move tensors between a place and the data folder."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from tensorwire_server.runtime.memory import NOT_A_TENSOR, Cell, Stored
from tensorwire_server.runtime.table import Table
from tensorwire_server.store.drafts import Draft
from tensorwire_server.store.home import Home, explained, required
from tensorwire_shared import formats, wire
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidIndexError, LimitError, ProtocolError, brief
from tensorwire_shared.formats.archive import Contents
from tensorwire_shared.formats.parts import Part
from tensorwire_shared.instructions import Load, Open, Save
from tensorwire_shared.limits import MAX_HEADER_BYTES, MIB
from tensorwire_shared.places import CPU, Place
from tensorwire_shared.remote_paths import remote_path

_OPEN_BYTES = 4 * MIB  # what an open checkpoint is charged, which also bounds how many a user can hold


class _Opened:
    """A checkpoint, whose files stay open for as long as this lives."""

    def __init__(self, home: Home, path: PurePosixPath) -> None:
        self.path, files = path, contextlib.ExitStack()
        weakref.finalize(self, files.close)
        with explained("read", path), formats.loading(path):
            self.archive = formats.read(home.readable(path), lambda found: files.enter_context(home.open(found)))


class _Source(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    nbytes: int
    cell: Cell


def _path(given: Any) -> PurePosixPath:
    if type(given) is not str:
        raise ProtocolError(f"a path is a string, not {brief(given)}")
    return remote_path(given)


def open_file(table: Table, query: Open) -> bytes:
    executor = table.executor
    home, path = required(executor.user.home), _path(query.path)
    table.check_room()
    executor.give_up_turn()
    executor.reserve(executor.tabs[CPU], _OPEN_BYTES, "an open file")
    holder = Stored(None, NOT_A_TENSOR, executor.tabs[CPU], _OPEN_BYTES)
    holder.data = _Opened(home, path)
    with formats.loading(path):
        listing = wire.pack(holder.data.archive.to_wire())
    if len(listing) > MAX_HEADER_BYTES - MIB:
        raise LimitError(f"cannot load {path}: its names and metadata take over {MAX_HEADER_BYTES // MIB - 1} MiB")
    table.cells[query.ticket] = holder
    return listing


def load(table: Table, wanted: Load) -> Cell:
    opened, executor = table.cell(wanted.opened).data, table.executor
    if not isinstance(opened, _Opened) or type(wanted.name) is not str or wanted.name not in opened.archive.stored:
        raise ProtocolError("load takes the ticket of an open, and the name of a tensor in that file")
    stored = opened.archive.stored[wanted.name]
    part = Part(stored, _ranges(wanted.ranges, stored.shape))
    fill = part.filler()

    def fill_until_cancelled(target: memoryview) -> None:
        for start in range(0, len(target), wire.PIECE_BYTES):
            executor.check_cancelled()
            with explained("read", opened.path), formats.loading(opened.path):
                fill(target[start : start + wire.PIECE_BYTES])

    executor.check_cancelled()
    executor.give_up_turn()
    return executor.store(part.spec(Place(wanted.place)), fill_until_cancelled)


def _ranges(given: Any, shape: tuple[int, ...]) -> tuple[range, ...]:
    ranges = []
    for bounds, size in zip(given, shape) if type(given) is tuple and len(given) == len(shape) else ():
        match bounds:
            case (int(start), int(stop), int(step)) if 0 <= start <= stop <= size and step > 0:
                ranges.append(range(start, stop, step))
    if len(ranges) != len(shape):
        raise InvalidIndexError(f"{brief(given)} is not a rising [start, stop, step] within each axis of {shape}")
    return tuple(ranges)


def save(table: Table, query: Save) -> None:
    executor = table.executor
    home, path = required(executor.user.home), _path(query.path)
    writer, target, contents = formats.writer_for(path), home.writable(path), _contents(table, query)

    def pieces_of(arrays: Iterable[Any]) -> Iterator[tuple[int, memoryview]]:
        for position, x in enumerate(arrays):
            yield position, memoryview(b"")
            for piece in executor.pieces(x.cell) if isinstance(x, _Source) else wire.pieces_of(x, x.dtype):
                executor.check_cancelled()
                yield position, piece

    executor.give_up_turn()
    with explained("write", path), Draft(home, target, path, formats.data_bytes(writer, contents)) as draft:
        writer(draft.file, contents, pieces_of)
        executor.check_cancelled()
        draft.commit()


def _contents(table: Table, query: Save) -> Contents:
    ids, aliases = query.ids, query.aliases
    is_valid = type(ids) is dict and type(aliases) is dict and type(query.description) is str
    if not is_valid or not all(type(name) is str and name in ids for name in (*ids, *aliases, *aliases.values())):
        raise ProtocolError("save takes a path, a map of names to ids, a map of aliases to names, a string and a bool")
    cells = {name: table.tensor(id) for name, id in ids.items()}
    arrays = {name: _Source(cell.spec.shape, cell.spec.dtype, cell.spec.nbytes, cell) for name, cell in cells.items()}
    return Contents(arrays, aliases, query.description, bool(query.is_flat))
