"""A user's stored programs, by name.

For each place that a program has run on, its definition and its weights there are a bundle on the shelf for programs.
With a data folder, a program is kept there too, and a new worker loads it on first need.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorwire_server.runtime.memory import Cell
from tensorwire_server.runtime.users import User
from tensorwire_server.store import programs as on_disk
from tensorwire_server.store.programs import Options
from tensorwire_server.worker.messages import Claim, Listed
from tensorwire_server.worker.rest import models
from tensorwire_server.worker.rest.batching import Batcher
from tensorwire_server.worker.rest.served import Order, Served
from tensorwire_server.worker.rest.workspace import Held, Workspace
from tensorwire_server.worker.session import Session
from tensorwire_shared import program_file
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import ProgramError, ProtocolError, brief
from tensorwire_shared.instructions import Define, Lookup, Publish, Serve, Unpack, Unpublish
from tensorwire_shared.limits import check_program_name
from tensorwire_shared.places import Place
from tensorwire_shared.program_file import Readable, SavedProgram


class Entry(NamedTuple):
    served: Served
    batcher: Batcher | None


class Lease(NamedTuple):
    """A program, held for one request, which therefore outlasts its being replaced."""

    served: Served
    batcher: Batcher | None
    bundle: int

    def run(self, workspace: Workspace, order: Order) -> tuple[dict[str, Held], int]:
        """The outputs, and the size of the batch if this request ran one."""
        if self.batcher is None:
            return self.served.launch(workspace, self.bundle, order), 1
        return self.batcher.run(workspace, self.bundle, order)


class Programs:
    def __init__(self, open_session: Callable[[], Session], owner: User, ask_front: Callable[[Any], Any]) -> None:
        """`open_session` gives one of the programs' owner, to whom their weights are charged whoever runs them."""
        self._open_session, self._owner, self._ask_front = open_session, owner, ask_front
        self._entries: dict[str, Entry] = {}
        self._serials = itertools.count()
        self._lock = threading.RLock()  # held while a program and its bundles may disagree
        self._changing = threading.Lock()  # held while a program and its file may, which does not hold up a run

    def find(self, name: str, is_guest: bool = False) -> Entry:
        with self._lock:
            home = self._owner.home
            if name not in self._entries and home is not None and (options := on_disk.options_of(home, name)):
                with on_disk.reading(home, name) as file:
                    self.load(name, file, f"the stored program {brief(name)}", options)
            entry = self._entries.get(name)
            if entry is None or (is_guest and not entry.served.options.shared):
                raise models.missing_program(name)
            return entry

    def lease(self, workspace: Workspace, name: str, place: Place, is_guest: bool) -> Lease:
        with self._lock:
            served, batcher = self.find(name, is_guest)
            if place not in served.bundles:
                self._copy(served, place)
            ticket = workspace.new_id()
            workspace.ask(Lookup(ticket, served.bundles[place]))
        return Lease(served, batcher, ticket)

    def load(self, name: str, file: Readable, source: str, options: Options) -> None:
        with self._owners_workspace() as workspace:
            self._swap(self._shelved(workspace, name, _read(workspace, file, source), options))

    def store_file(self, workspace: Workspace, name: str, file: Readable, options: Options) -> Served:
        return self._store(workspace, name, _read(workspace, file, "the body"), options)

    def store_cells(self, query: Serve, weights: dict[int, Cell]) -> Served:
        """For weights that are on the server already."""
        if type(query.head) is not bytes or type(query.shared) is not bool or not isinstance(query.batch, str | None):
            raise ProtocolError("serve takes a name, a bin, the weights, a truth value, and a name or nil")
        saved = program_file.from_head(query.head, dict(weights))
        with self._owners_workspace() as workspace:
            place = workspace.place(None)
            for var, cell in weights.items():
                declared, held = saved.block.params[var], workspace.hold(cell)
                if (cell.spec.shape, cell.spec.dtype) != (declared.shape, declared.dtype):
                    raise ProgramError(f"a weight must be {declared}, not {cell.spec.at(None)}")
                saved.weights[var] = held if cell.spec.place == place else workspace.map("copy_to", held, {}, place)
            return self._store(workspace, check_program_name(query.name), saved, Options(query.shared, query.batch))

    def _store(self, workspace: Workspace, name: str, saved: SavedProgram, options: Options) -> Served:
        entry = self._shelved(workspace, name, saved, options)
        with self._listed(name):
            try:
                if refusal := self._ask_front(Claim(name, options.shared)):
                    raise refusal
                if self._owner.home is not None:
                    on_disk.write(self._owner.home, name, options, saved.pieces(workspace.pieces), saved.size_bound())
            except BaseException:
                self._unshelve(entry.served)
                raise
            self._swap(entry)
        return entry.served

    def remove(self, name: str, only_if_shared: bool = False) -> None:
        with self._listed(name), self._lock:
            options, home = self._options(name), self._owner.home
            if options is None or (only_if_shared and not options.shared):
                raise models.missing_program(name)
            if home is not None and on_disk.options_of(home, name):
                on_disk.remove(home, name)
            if name in self._entries:
                self._unshelve(self._entries.pop(name).served)

    def _options(self, name: str) -> Options | None:
        entry = self._entries.get(name)
        return on_disk.options_of(self._owner.home, name) if entry is None else entry.served.options

    @contextlib.contextmanager
    def _listed(self, name: str) -> Iterator[None]:
        """The front process knows of a change before its maker does."""
        with self._changing:
            try:
                yield
            finally:
                self._ask_front(Listed(name, self._options(name)))

    def _shelved(self, workspace: Workspace, name: str, saved: SavedProgram, options: Options) -> Entry:
        served, definition = Served(name, saved, options), workspace.new_id()
        entry = Entry(served, None if options.batch is None else Batcher(served, options.batch))
        workspace.ask(Define(definition, served.block.packed))
        ids = [definition, *(held.ids[0] for held in saved.weights.values())]
        self._shelve(workspace, served, workspace.place(None), ids)
        return entry

    def _swap(self, entry: Entry) -> None:
        with self._lock:
            replaced, self._entries[entry.served.name] = self._entries.get(entry.served.name), entry
            if replaced is not None:
                self._unshelve(replaced.served)

    def _copy(self, served: Served, place: Place) -> None:
        with self._owners_workspace() as workspace:
            ticket, (definition, *weights) = workspace.new_id(), [workspace.new_id() for _ in [0, *served.weights]]
            workspace.ask(Lookup(ticket, served.bundles[workspace.place(None)]))
            workspace.ask(Unpack(workspace.new_id(), ticket, (definition, *weights)))
            call = Call("copy_to", {"place": place})
            self._shelve(
                workspace, served, place, [definition, *(workspace.launch(call, [id], 1)[0].ids[0] for id in weights)]
            )

    def _shelve(self, workspace: Workspace, served: Served, place: Place, ids: list[int]) -> None:
        bundle = str(next(self._serials))
        workspace.ask(Publish(workspace.new_id(), bundle, served.name.encode(), tuple(ids)))
        served.bundles[place] = bundle

    def _unshelve(self, served: Served) -> None:
        """Not in the request's session, which may be closed half-way."""
        with self._owners_workspace() as workspace:
            for bundle in served.bundles.values():
                workspace.ask(Unpublish(workspace.new_id(), bundle))

    @contextlib.contextmanager
    def _owners_workspace(self) -> Iterator[Workspace]:
        with Workspace(self._open_session()).request() as workspace:
            yield workspace


def _read(workspace: Workspace, file: Readable, source: str) -> SavedProgram:
    place = workspace.place(None)
    return program_file.read(file, source, lambda spec, fill: workspace.receive(spec.at(place), fill))
