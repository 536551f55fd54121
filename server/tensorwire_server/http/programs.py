"""Saved programs, served by name and with no session. Each run starts from the saved weights and keeps nothing."""

import secrets
import threading
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from pydantic import BaseModel

from tensorwire_server.http import codec
from tensorwire_server.http.context import data_format, engine_of, in_own_session, user_of
from tensorwire_server.runtime.executor import Executor
from tensorwire_server.runtime.memory import Cell
from tensorwire_server.runtime.programs import define
from tensorwire_server.runtime.users import User
from tensorwire_server.worker.engine import Engine
from tensorwire_server.worker.rest import models
from tensorwire_server.worker.rest.workspace import Held, Workspace, joined
from tensorwire_shared import wire
from tensorwire_shared.binding import bind
from tensorwire_shared.blocks import prune
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import ForbiddenError, LimitError, NotFoundError, ProgramError, TensorwireError, brief
from tensorwire_shared.limits import MAX_NAMES, check_name
from tensorwire_shared.places import Place
from tensorwire_shared.program_file import Slot, check_feed, decode
from tensorwire_shared.specs import Spec
from tensorwire_shared.structures import DENSE, SELECTED_ROWS, TENSOR_ARRAY

router = APIRouter(prefix="/v1/programs", tags=["programs"])
Name = Annotated[str, Path(description="The name that it was stored under.", examples=["model"])]


class Declared(BaseModel):
    """A tensor's dtype and shape, with null for a size that is open; or the parts of a structured value."""

    dtype: str | None = None
    shape: list[int | None] | None = None
    items: list["Declared"] | None = None
    rows: "Declared | None" = None
    value: "Declared | None" = None
    height: int | None = None


class ProgramReply(BaseModel):
    name: str
    inputs: dict[str, Declared]
    outputs: dict[str, Declared]


class ProgramList(BaseModel):
    programs: list[str]


class RunReply(BaseModel):
    outputs: dict[str, models.ValueReply]


class Served:
    """A program and its weights, which are charged to its owner and copied to each place that it runs on."""

    def __init__(self, engine: Engine, owner: User, data: bytes | bytearray, source: str) -> None:
        saved = decode(data, source)
        self.block, self.feeds, self.outputs, self.key = saved.block, saved.feeds, saved.outputs, saved.key
        wanted = [var for slot in self.outputs.values() for var in slot.variables]
        self.specs = bind(self.block, list(self.block.params.values()), None, results=wanted).specs
        self._executor, self._lock = Executor(engine, owner), threading.Lock()
        self.program = define(self._executor, self.block.packed)
        self._home = engine.planner.default_place
        self._weights = {
            self._home: {
                var: self._executor.store(
                    self.specs[var].at(self._home), wire.filler(wire.pieces_of(array, array.dtype))
                )
                for var, array in saved.weights.items()
            }
        }

    def weights(self, place: Place) -> Mapping[int, Cell]:
        with self._lock:
            if place not in self._weights:
                planner, call = self._executor.engine.planner, Call("copy_to", {"place": place})
                self._weights[place] = {
                    var: self._executor.execute(planner.plan(call, (cell.spec,)), [cell])[0]
                    for var, cell in self._weights[self._home].items()
                }
            return self._weights[place]

    def describe(self, name: str) -> dict[str, Any]:
        def declared(slot: Slot) -> dict[str, Any]:
            parts = [{"dtype": self.specs[var].wire[0], "shape": self.specs[var].shape} for var in slot.variables]
            if slot.kind == SELECTED_ROWS:
                return {"rows": parts[0], "value": parts[1], "height": slot.height}
            return parts[0] if slot.kind == DENSE else {"items": parts}

        inputs, outputs = ({key: declared(slot) for key, slot in slots.items()} for slots in (self.feeds, self.outputs))
        return {"name": name, "inputs": inputs, "outputs": outputs}

    def run(self, workspace: Workspace, wanted: models.RunRequest) -> dict[str, Held]:
        place, fetch = workspace.place(wanted.place), list(self.outputs) if wanted.fetch is None else wanted.fetch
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
        given = {(program := workspace.new_id()): self.program.share()}
        for var, cell in self.weights(place).items():
            operands[var] = workspace.new_id()
            given[operands[var]] = cell.share()
        call = Call("run", {"inputs": list(operands), "outputs": results, "place": place})
        parts = iter(workspace.launch(call, [program, *operands.values()], len(results), given) if results else ())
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
            check_feed(name, want, part.specs[0].shape, part.specs[0].dtype)
            retag = want.layout is not part.specs[0].layout
            parts += workspace.apply("set_layout", [part], {"layout": want.layout.value}) if retag else [part]
        return joined(parts, held.kind, held.height)


def _find(request: Request, name: str) -> Served:
    served = engine_of(request).everyone.programs.get(name) or user_of(request).programs.get(name)
    if served is None:
        raise NotFoundError(f"there is no program named {brief(name)}")
    return served  # type: ignore[no-any-return]


def _check_not_everyones(request: Request, name: str) -> None:
    if name in engine_of(request).everyone.programs:
        raise ForbiddenError(f"the program {brief(name)} was given by --program, and only a restart changes it")


@router.get("", response_model=ProgramList)
async def list_programs(request: Request) -> Response:
    """The names of this user's programs, and of those that are everyone's."""
    names = {*engine_of(request).everyone.programs, *user_of(request).programs}
    return codec.respond(request.headers, {"programs": sorted(names)})


@router.put("/{name}", response_model=ProgramReply, openapi_extra=models.takes(also="application/octet-stream"))
async def store_program(request: Request, name: Name) -> Response:
    """Store the file that Program.save wrote, replacing any of that name. It lasts until the server stops."""
    user = user_of(request)
    _check_not_everyones(request, check_name(name, "a program's name"))
    if len(user.programs) >= MAX_NAMES and name not in user.programs:
        raise LimitError(f"a user may store {MAX_NAMES:,} programs")
    body = await codec.read_body(request)
    served = await in_own_session(request, lambda _: Served(engine_of(request), user, body, "the body"))
    user.programs[name] = served
    return codec.respond(request.headers, served.describe(name))


@router.get("/{name}", response_model=ProgramReply)
async def describe_program(request: Request, name: Name) -> Response:
    """A program's inputs and outputs."""
    return codec.respond(request.headers, _find(request, name).describe(name))


@router.delete("/{name}", status_code=204)
async def remove_program(request: Request, name: Name) -> None:
    """Remove a program, and free its weights."""
    _check_not_everyones(request, name)
    _find(request, name)
    del user_of(request).programs[name]


@router.post("/{name}/run", response_model=RunReply, openapi_extra=models.takes(models.RunRequest))
async def run_program(request: Request, name: Name) -> Response:
    """Run a program once. The outputs come back with their data."""
    served, body = _find(request, name), await codec.read_document(request)

    def work(workspace: Workspace) -> Response:
        outputs = served.run(workspace, codec.parse(request.headers, body, models.RunRequest))
        rendered = {key: workspace.render(held, data_format(request)) for key, held in outputs.items()}
        return codec.respond(request.headers, {"outputs": rendered})

    return await in_own_session(request, work)
