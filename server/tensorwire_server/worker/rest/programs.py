"""Saved programs, served by name. Each run starts from the saved weights and keeps nothing.

For each place that a program has run on, its definition and its weights there are a bundle on the shelf for programs.
With a data folder, a program is kept there too, and a new worker loads it on first need.
"""

import contextlib
import itertools
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tensorwire_server.runtime.users import User
from tensorwire_server.store import programs as on_disk
from tensorwire_server.worker.rest import models
from tensorwire_server.worker.rest.workspace import Held, Workspace, joined
from tensorwire_server.worker.session import Session
from tensorwire_shared.binding import bind
from tensorwire_shared.blocks import prune
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import LimitError, ProgramError, TensorwireError, brief
from tensorwire_shared.instructions import Define, Lookup, Publish, Unpack, Unpublish
from tensorwire_shared.limits import MAX_NAMES
from tensorwire_shared.places import Place
from tensorwire_shared.program_file import SavedProgram, Slot, check_feed, check_host_feed, decode
from tensorwire_shared.specs import Spec
from tensorwire_shared.structures import DENSE, SELECTED_ROWS, TENSOR_ARRAY


class Served:
    """What a request needs to know of a program."""

    def __init__(self, name: str, saved: SavedProgram) -> None:
        self.name, self.weights = name, list(saved.weights)
        self.block, self.feeds, self.outputs, self.key = saved.block, saved.feeds, saved.outputs, saved.key
        wanted = [var for slot in self.outputs.values() for var in slot.variables]
        self.specs = bind(self.block, list(self.block.params.values()), None, results=wanted).specs
        self.bundles: dict[Place, str] = {}  # their names on the shelf

    def describe(self) -> dict[str, Any]:
        def declared(slot: Slot) -> dict[str, Any]:
            parts = [{"dtype": self.specs[var].wire[0], "shape": self.specs[var].shape} for var in slot.variables]
            if slot.kind == SELECTED_ROWS:
                return {"rows": parts[0], "value": parts[1], "height": slot.height}
            return parts[0] if slot.kind == DENSE else {"items": parts}

        inputs, outputs = ({key: declared(slot) for key, slot in slots.items()} for slots in (self.feeds, self.outputs))
        return {"name": self.name, "inputs": inputs, "outputs": outputs}

    def run(self, workspace: Workspace, wanted: models.RunRequest, place: Place, ids: list[int]) -> dict[str, Held]:
        """`ids` are those of the definition, and then of the weights."""
        fetch = list(self.outputs) if wanted.fetch is None else wanted.fetch
        for names, known, what in (wanted.feed, self.feeds, "input"), (fetch, self.outputs, "output"):
            for name in set(names) - known.keys():
                raise ProgramError(f"the program has no {what} {brief(name)}; it has {', '.join(known) or 'none'}")
        slots = {name: self.outputs[name] for name in fetch}
        results = [var for slot in slots.values() for var in slot.variables]
        needed = prune(self.block.ops, results)[1]
        operands: dict[int, Any] = dict(zip(self.key, [(secrets.randbits(63),), (0,)]))
        for name, slot in self.feeds.items():
            if name in wanted.feed:
                operands.update(zip(slot.variables, self._fed(workspace, name, slot, wanted.feed[name], place).ids))
            elif not needed.isdisjoint(slot.variables):
                raise ProgramError(f"the feed {name!r} is missing")
        operands.update(zip(self.weights, ids[1:]))
        call = Call("run", {"inputs": list(operands), "outputs": results, "place": place})
        parts = iter(workspace.launch(call, [ids[0], *operands.values()], len(results)) if results else ())
        return {
            name: joined([next(parts) for _ in slot.variables], slot.kind, slot.height) for name, slot in slots.items()
        }

    def _fed(self, workspace: Workspace, name: str, slot: Slot, given: Any, place: Place) -> Held:
        declared: list[Spec] = [self.specs[var] for var in slot.variables]
        if slot.kind == TENSOR_ARRAY and isinstance(given, list):
            given = models.TensorArray(items=given)
        try:
            held = workspace.take(given, place, declared[-1].dtype if declared else None)
        except TensorwireError as error:
            raise type(error)(f"the feed {name!r}: {error}") from None
        if (held.kind, len(held.ids), held.height) != (slot.kind, len(slot.variables), slot.height):
            size = {SELECTED_ROWS: f" of height {slot.height}", TENSOR_ARRAY: f" of {len(declared)} items", DENSE: ""}
            raise ProgramError(f"the feed {name!r} must be a {slot.kind}{size[slot.kind]}")
        parts = []
        for want, part in zip(declared, held.parts()):
            if part.specs[0].dtype != want.dtype:
                check_host_feed(name, want, workspace.array(part))
                (part,) = workspace.apply("astype", [part], {"dtype": want.dtype})
            check_feed(name, want, part.specs[0].shape, part.specs[0].dtype)
            retag = want.layout is not part.specs[0].layout
            parts += workspace.apply("set_layout", [part], {"layout": want.layout.value}) if retag else [part]
        return joined(parts, held.kind, held.height)


class Programs:
    def __init__(self, open_session: Callable[[], Session], owner: User) -> None:
        """`open_session` gives one of the programs' owner, to whom their weights are charged whoever runs them."""
        self._open_session, self._owner = open_session, owner
        self._served: dict[str, Served] = {}
        self._serials = itertools.count()
        self._lock = threading.RLock()  # held while a program and its bundles may disagree
        self._changing = threading.Lock()  # held while a program and its file may, which does not hold up a run

    def names(self) -> list[str]:
        return list({*self._served, *on_disk.names(self._owner.home)})

    def find(self, name: str) -> Served:
        with self._lock:
            home = self._owner.home
            if name not in self._served and home is not None and on_disk.has(home, name):
                with on_disk.reading(home, name) as file:
                    self.load(name, file.read(), f"the stored program {brief(name)}")
            if name not in self._served:
                raise models.missing_program(name)
            return self._served[name]

    def load(self, name: str, data: bytes, source: str) -> None:
        with self._owners_workspace() as workspace:
            self._install(workspace, *self._define(workspace, name, data, source))

    def store(self, workspace: Workspace, name: str, data: bytes | bytearray) -> Served:
        if len(names := self.names()) >= MAX_NAMES and name not in names:
            raise LimitError(f"a user may store {MAX_NAMES:,} programs")
        served, ids = self._define(workspace, name, data, "the body")
        with self._changing:
            self._shelve(workspace, served, workspace.place(None), ids)
            try:
                if self._owner.home is not None:
                    on_disk.write(self._owner.home, name, data)
            except BaseException:
                self._unshelve(served)
                raise
            self._swap(served)
        return served

    def remove(self, name: str) -> None:
        with self._changing, self._lock:
            home = self._owner.home
            if home is not None and on_disk.has(home, name):
                on_disk.remove(home, name)
            elif name not in self._served:
                raise models.missing_program(name)
            if name in self._served:
                self._unshelve(self._served.pop(name))

    def _define(
        self, workspace: Workspace, name: str, data: bytes | bytearray, source: str
    ) -> tuple[Served, list[int]]:
        saved = decode(data, source)
        served, home, ids = Served(name, saved), workspace.place(None), [workspace.new_id()]
        workspace.ask(Define(ids[0], served.block.packed))
        for var in served.weights:
            ids += workspace.put(served.specs[var].at(home), saved.weights.pop(var).tobytes()).ids
        return served, ids

    def _install(self, workspace: Workspace, served: Served, ids: list[int]) -> None:
        self._shelve(workspace, served, workspace.place(None), ids)
        self._swap(served)

    def _swap(self, served: Served) -> None:
        with self._lock:
            replaced, self._served[served.name] = self._served.get(served.name), served
            if replaced is not None:
                self._unshelve(replaced)

    def run(self, workspace: Workspace, name: str, wanted: models.RunRequest) -> dict[str, Held]:
        place = workspace.place(wanted.place)
        with self._lock:
            served = self.find(name)
            if place not in served.bundles:
                self._copy(served, place)
            ids = _unpack(workspace, served.bundles[place])
        return served.run(workspace, wanted, place, ids)

    def _copy(self, served: Served, place: Place) -> None:
        with self._owners_workspace() as workspace:
            definition, *weights = _unpack(workspace, served.bundles[workspace.place(None)])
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


def _unpack(workspace: Workspace, bundle: str) -> list[int]:
    ticket = workspace.new_id()
    _, specs = workspace.ask(Lookup(ticket, bundle))
    ids = [workspace.new_id() for _ in specs]
    workspace.ask(Unpack(workspace.new_id(), ticket, tuple(ids)))
    return ids
