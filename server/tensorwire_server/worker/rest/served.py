"""One stored program: what it takes and gives, and a run of it. Each run starts from its weights and keeps nothing."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorwire_server.store.programs import Options
from tensorwire_server.worker.rest import models
from tensorwire_server.worker.rest.workspace import Held, Workspace, inline_array, joined
from tensorwire_shared import dtypes, formulas
from tensorwire_shared.binding import bind
from tensorwire_shared.blocks import prune
from tensorwire_shared.caches import Cache
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import InvalidTypeError, NotFoundError, ProgramError, TensorwireError, brief
from tensorwire_shared.feeds import Fed, check_host_feed, sizes_of
from tensorwire_shared.instructions import Put, Unpack, encode
from tensorwire_shared.places import Layout, Place
from tensorwire_shared.program_file import SavedProgram, Slot
from tensorwire_shared.specs import Spec, spec_of
from tensorwire_shared.structures import DENSE, SELECTED_ROWS, TENSOR_ARRAY, check_rows, check_selected_rows


class Order(NamedTuple):
    """What one run is given and asked for. It has been checked."""

    feeds: dict[int, Any]  # a host array for each variable
    fetch: tuple[str, ...]
    place: Place
    sizes: dict[str, int]


class Served:
    def __init__(self, name: str, saved: SavedProgram, options: Options) -> None:
        self.name, self.options, self.weights = name, options, list(saved.weights)
        self.block, self.feeds, self.outputs, self.key = saved.block, saved.feeds, saved.outputs, saved.key
        self.conditions = saved.conditions
        wanted = [var for slot in self.outputs.values() for var in slot.variables]
        self.bound = bind(self.block, list(self.block.params.values()), None, results=wanted)
        self.specs = self.bound.specs
        self.bundles: dict[Place, str] = {}  # their names on the shelf
        self._needs: Cache[tuple[str, ...], set[int]] = Cache(16)
        self._calls: Cache[tuple[Any, ...], Call] = Cache(16)

    def describe(self) -> dict[str, Any]:
        def declared(slot: Slot) -> dict[str, Any]:
            parts = [_described(self.specs[var]) for var in slot.variables]
            if slot.kind == SELECTED_ROWS:
                return {"rows": parts[0], "value": parts[1], "height": slot.height}
            return parts[0] if slot.kind == DENSE else {"items": parts}

        inputs, outputs = ({key: declared(slot) for key, slot in slots.items()} for slots in (self.feeds, self.outputs))
        return {"name": self.name, **self.options._asdict(), "inputs": inputs, "outputs": outputs}

    def order(self, feed: Mapping[str, Any], fetch: Iterable[str] | None, place: Place) -> Order:
        """Each feed is a host array, or an input as the API has it."""
        fetch = tuple(self.outputs if fetch is None else dict.fromkeys(fetch))
        for names, known, what in (feed, self.feeds, "input"), (fetch, self.outputs, "output"):
            for name in set(names) - known.keys():
                raise ProgramError(f"the program has no {what} {brief(name)}; it has {', '.join(known) or 'none'}")
        if (needed := self._needs.get(fetch)) is None:
            needed = self._needs.put(fetch, prune(self.block.ops, self._results(fetch))[1])
        feeds, fed = {}, []
        for name, slot in self.feeds.items():
            if name not in feed and not needed.isdisjoint(slot.variables):
                raise ProgramError(f"the feed {name!r} is missing")
            for var, array in zip(slot.variables, self._arrays(name, slot, feed[name]) if name in feed else ()):
                check_host_feed(name, self.specs[var], array)
                with np.errstate(all="ignore"):
                    feeds[var] = array.astype(self.specs[var].dtype, copy=False)
                fed.append(Fed(f"the feed {name!r}", self.specs[var].shape, array.shape))
        return Order(feeds, fetch, place, sizes_of(fed, self.conditions))

    def _results(self, fetch: tuple[str, ...]) -> list[int]:
        return [var for name in fetch for var in self.outputs[name].variables]

    def _arrays(self, name: str, slot: Slot, given: Any) -> list[Any]:
        declared = [self.specs[var] for var in slot.variables]
        if isinstance(given, models.SelectedRows):
            kind, parts, height = SELECTED_ROWS, [given.rows, given.value], given.height
        elif isinstance(given, models.TensorArray) or (slot.kind == TENSOR_ARRAY and isinstance(given, list)):
            given = models.TensorArray(items=given) if isinstance(given, list) else given
            kind, parts, height = TENSOR_ARRAY, list(given.items), 0
        else:
            kind, parts, height = DENSE, [given], 0
        if (kind, len(parts), height) != (slot.kind, len(declared), slot.height):
            size = {SELECTED_ROWS: f" of height {slot.height}", TENSOR_ARRAY: f" of {len(declared)} items", DENSE: ""}
            raise ProgramError(f"the feed {name!r} must be a {slot.kind}{size[slot.kind]}")
        try:
            arrays = [_array(part, spec.dtype) for part, spec in zip(parts, declared)]
            if kind == SELECTED_ROWS:
                check_selected_rows(*(spec_of(array.shape, array.dtype) for array in arrays))
                check_rows(arrays[0], height)
        except TensorwireError as error:
            raise type(error)(f"the feed {name!r}: {error}") from None
        return arrays

    def launch(self, workspace: Workspace, bundle: int, order: Order) -> dict[str, Held]:
        """`bundle` is the ticket that holds the definition and the weights."""
        results = self._results(order.fetch)
        if not results:
            return {name: joined([], TENSOR_ARRAY) for name in order.fetch}
        own = tuple([workspace.new_id() for _ in range(1 + len(self.weights))])
        workspace.ask(Unpack(workspace.new_id(), bundle, own))
        puts = [
            Put(workspace.new_id(), self.specs[var].shaped(array.shape).at(order.place).wire, array.tobytes())
            for var, array in order.feeds.items()
        ]
        key = [(secrets.randbits(63),), (0,)] if self.key else []
        if (call := self._calls.get(form := (order.fetch, order.place, *order.feeds))) is None:
            attrs = {"inputs": [*self.weights, *order.feeds, *self.key], "outputs": results, "place": order.place}
            call = self._calls.put(form, Call("run", attrs))
        operands = [*own, *(put.id for put in puts), *key]
        parts = iter(workspace.launch(call, operands, len(results), list(map(encode, puts))))
        slots = {name: self.outputs[name] for name in order.fetch}
        return {name: joined([next(parts) for _ in s.variables], s.kind, s.height) for name, s in slots.items()}


def _described(spec: Spec) -> dict[str, Any]:
    described = {"dtype": dtypes.NAME[spec.dtype], "shape": [n if type(n) is int else None for n in spec.shape]}
    sizes = [str(n) if type(n) is formulas.Formula else n for n in spec.shape]
    return described | {"sizes": sizes} if formulas.names_in(spec.shape) else described


def _array(given: Any, dtype: dtypes.DType) -> Any:
    if isinstance(given, np.ndarray):
        return given
    if isinstance(given, models.Reference):
        raise NotFoundError(f"there is no tensor with the id {brief(given.id)}, since a run has no session")
    if isinstance(given, models.TensorArray | models.SelectedRows):
        raise InvalidTypeError("its parts must be plain tensors")
    tensor = given if isinstance(given, models.Tensor) else models.Tensor(data=given)
    Layout(tensor.layout)
    return inline_array(tensor, dtype)
