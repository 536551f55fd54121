"""REST on top of a session: turns each request into the instructions that a batch would carry.

The server picks the ids, and each instruction runs at once, so that its error is the request's.
"""

import contextlib
import itertools
import secrets
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import RootModel

from tensorwire_server.runtime.memory import Cell
from tensorwire_server.runtime.table import Outcome
from tensorwire_server.worker.rest import models, values
from tensorwire_server.worker.session import Session
from tensorwire_shared import dtypes, wire
from tensorwire_shared.attributes import AttrKind, Var
from tensorwire_shared.calls import Call
from tensorwire_shared.dtypes import Number
from tensorwire_shared.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    LimitError,
    NotFoundError,
    OutOfRangeError,
    SessionLostError,
    brief,
    from_code,
)
from tensorwire_shared.instructions import Control, Describe, Encoded, Get, Put, encode
from tensorwire_shared.limits import MAX_BODY_BYTES, MAX_JSON_ELEMENTS, MIB, format_size
from tensorwire_shared.places import CPU, Layout, Place
from tensorwire_shared.registry import find
from tensorwire_shared.specs import WEAK, Spec, spec_from_wire, spec_of, to_literal
from tensorwire_shared.structures import DENSE, SELECTED_ROWS, TENSOR_ARRAY, check_rows, check_selected_rows

_Variable = RootModel[models.Part]
_BYTES_PER_NUMBER, _BYTES_PER_LIST = 64, 80  # in a JSON reply, as Python's objects and as text
_WHOLE_KINDS = AttrKind.INT32, AttrKind.INT32S, AttrKind.INT64, AttrKind.INT64S, AttrKind.INDEX
_CREATING = threading.Lock()


@dataclass(frozen=True, slots=True)
class Held:
    """A tensor, or the tensors that make up a structured value."""

    ids: tuple[int, ...]
    specs: tuple[Spec, ...]
    kind: str = DENSE
    height: int = 0
    array: Any = None  # in place of an id, for a tensor that has been read already

    def parts(self) -> list["Held"]:
        return [Held((id,), (spec,)) for id, spec in zip(self.ids, self.specs)]


def joined(parts: Sequence[Held], kind: str, height: int = 0) -> Held:
    if any(part.kind != DENSE for part in parts):
        raise InvalidTypeError(f"the parts of a {kind} must be plain tensors")
    return Held(tuple(part.ids[0] for part in parts), tuple(part.specs[0] for part in parts), kind, height)


def inline_array(tensor: models.Tensor, dtype: dtypes.DType | None) -> Any:
    """`dtype` is for data that names none."""
    dtype = dtype if tensor.dtype is None else dtypes.as_dtype(tensor.dtype)
    shape = None if tensor.shape is None else tuple(tensor.shape)
    if not isinstance(tensor.data, bytes):
        return values.from_list(tensor.data, dtype, shape)
    if tensor.dtype is None or dtype is None or shape is None:
        raise InvalidArgumentError("raw data needs a dtype and a shape")
    array = values.from_bytes(tensor.data, dtype, shape)
    return array.byteswap() if tensor.dtype.startswith(">") else array  # how NumPy names a big-endian dtype


def check_on(place: Place, operands: Sequence[Held | Number]) -> None:
    """A request that names a place gets its result there, or an error."""
    for spec in (spec for operand in operands if isinstance(operand, Held) for spec in operand.specs):
        if spec.place != place:
            raise InvalidArgumentError(f"the request's place is {place}, but a tensor is on {spec.place}; use copy_to")


class Workspace:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._kept: dict[str, Held] = {}
        self._ids = itertools.count()
        self._temporary: set[int] = set()
        self._lock = threading.Lock()
        self._reply_size = self._reply_bytes = self._reply_charged = 0

    @classmethod
    def of(cls, session: Session) -> "Workspace":
        with _CREATING:
            workspace: Workspace = session.workspace or cls(session)
            if session.mode == "rest":
                session.workspace = workspace
        return workspace

    @contextlib.contextmanager
    def request(self) -> Iterator["Workspace"]:
        """Whatever a request makes and does not keep is freed at its end, even after an error."""
        with self._lock:
            self._reply_size = self._reply_bytes = 0
            try:
                yield self
            finally:
                self.session.executor.tabs[CPU].charge(-self._reply_charged)
                self._reply_charged = 0
                temporary, self._temporary = self._temporary, set()
                with contextlib.suppress(SessionLostError):  # closing it has freed them
                    self.session.run(list(temporary))

    @contextlib.contextmanager
    def part(self) -> Iterator[None]:
        """Frees the tensors that are made inside and, after an error, what was charged there."""
        before, nbytes, charged = set(self._temporary), self._reply_bytes, self._reply_charged
        try:
            yield
        except BaseException:
            self.session.executor.tabs[CPU].charge(charged - self._reply_charged)
            self._reply_bytes, self._reply_charged = nbytes, charged
            raise
        finally:
            made, self._temporary = self._temporary - before, before
            with contextlib.suppress(SessionLostError):
                self.session.run(list(made))

    def new_id(self) -> int:
        id = next(self._ids)
        self._temporary.add(id)
        return id

    def run(self, *instructions: Encoded) -> Outcome:
        outcome = self.session.run(instructions)
        for failure in [*outcome.failures, *(failure for failure, _ in outcome.results if failure)]:
            raise from_code(failure.code, failure.message)
        return outcome

    def ask(self, instruction: Control) -> Any:
        """A query's result."""
        results = self.run(encode(instruction)).results
        return results[0][1] if results else None

    def keep(self, held: Held) -> str:
        # With the session in it, an id that is sent to the wrong session finds nothing, rather than another tensor.
        name = f"t{held.ids[0] if held.ids else self.new_id()}-{self.session.id[:6]}"
        self._temporary.difference_update(held.ids)
        self._kept[name] = held
        return name

    def find(self, name: str) -> Held:
        if name not in self._kept:
            raise NotFoundError(f"there is no tensor with the id {brief(name)} in this session")
        return self._kept[name]

    def free(self, name: str) -> None:
        self._temporary.update(self.find(name).ids)
        del self._kept[name]

    def place(self, name: str | None) -> Place:
        return self.session.executor.planner.backend(None if name is None else Place(name)).place

    def place_among(self, inputs: Sequence[Any], default: Place) -> Place:
        """The place of the first input that has one, which is where the others are meant to go."""
        for given in inputs:
            if isinstance(given, models.Reference) and (specs := self.find(given.id).specs):
                return self.place(specs[0].place)
            if isinstance(given, models.Tensor) and given.place:
                return self.place(given.place)
        return default

    def put(self, spec: Spec, array: Any) -> Held:
        id = self.new_id()
        self.ask(Put(id, spec.wire, array.astype(spec.dtype, copy=False).tobytes()))
        return Held((id,), (spec,))

    def hold(self, cell: Cell) -> Held:
        id = self.new_id()
        self.session.hold(id, cell)
        return Held((id,), (cell.spec,))

    def receive(self, spec: Spec, fill: wire.Fill) -> Held:
        """A tensor of any size, a piece at a time."""
        self.session.user.bytes_in += spec.nbytes
        return self.hold(self.session.executor.store(spec, fill))

    def put_npy(self, body: bytearray, place: Place) -> Held:
        array = values.from_npy(body)
        spec = spec_of(array.shape, dtypes.as_dtype(array.dtype), place)
        return self.put(spec, array)

    def take(self, given: Any, place: Place, dtype: dtypes.DType | None = None) -> Held:
        """Any input of the API as something held. `dtype` is for data that names none."""
        if isinstance(given, models.Reference):
            return self.find(given.id)
        if isinstance(given, models.TensorArray):
            return joined([self.take(item, place, dtype) for item in given.items], TENSOR_ARRAY)
        if isinstance(given, models.SelectedRows):
            place = self.place_among([given.value, given.rows], place)
            rows, value = self.take(given.rows, place, dtypes.int64), self.take(given.value, place, dtype)
            held = joined([rows, value], SELECTED_ROWS, given.height)
            check_selected_rows(*held.specs)
            check_rows(self.array(rows), given.height)
            return held
        tensor = given if isinstance(given, models.Tensor) else models.Tensor(data=given)
        array = inline_array(tensor, dtype)
        return self.put(
            spec_of(array.shape, array.dtype, self.place(tensor.place or place), Layout(tensor.layout)), array
        )

    def run_op(self, name: str, request: models.OpRequest) -> list[Held]:
        op = find(name)
        place = self.place(request.place) if request.place else self.place_among(request.inputs, self.place(None))
        operands: list[Held | Number] = []
        given: Any
        for position, given in enumerate(request.inputs):
            weak = isinstance(given, int | float) and position >= op.tensors
            if weak and op.elementwise and position == len(request.inputs) - 1:
                weak = any(isinstance(operand, Held) for operand in operands)
            operands.append(given if weak else self.take(given, place))
        if op.keyed and len(operands) == op.tensors:
            operands.append(secrets.randbits(63))
        attrs = dict(request.attrs)
        for key, param in op.params.items():
            given = attrs.get(key)
            if param.variable and isinstance(given, dict) and ("id" in given or "data" in given):
                attrs[key] = Var(len(operands))
                operands.append(self.take(_Variable.model_validate(given).root, place))
            elif param.kind in (AttrKind.SCALAR, AttrKind.FLOAT64):
                attrs[key] = values.scalar(given)
            elif param.kind in _WHOLE_KINDS:
                attrs[key] = values.whole(given)
        if request.place and name != "copy_to":
            check_on(place, operands)
        if name in ("assign", "copy_to") and len(operands) == 1 and isinstance(operands[0], Held):
            return [self.map(name, operands[0], attrs, place)]
        return self.apply(name, operands, attrs, place)

    def map(self, name: str, held: Held, attrs: dict[str, Any], place: Place) -> Held:
        """Apply a copying op to each tensor of a value."""
        self.place(Call(name, attrs).attrs.get("place"))  # a mistake is one even if the value is empty
        return joined([self.apply(name, [part], attrs, place)[0] for part in held.parts()], held.kind, held.height)

    def apply(
        self, name: str, operands: Sequence[Held | Number], attrs: dict[str, Any], place: Place | None = None
    ) -> list[Held]:
        specs, inputs = [], []
        for operand in operands:
            if isinstance(operand, Held) and operand.kind != DENSE:
                raise InvalidTypeError(f"{name} takes plain tensors, not a {operand.kind}")
            if isinstance(operand, int) and not -(1 << 63) <= operand < 1 << 64:
                raise OutOfRangeError(f"{brief(operand)} does not fit 64 bits")
            specs.append(operand.specs[0] if isinstance(operand, Held) else WEAK[type(operand)])
            inputs.append(operand.ids[0] if isinstance(operand, Held) else to_literal(operand))
        call = Call(name, attrs).at(place)
        return self.launch(call, inputs, len(call.infer(specs)))

    def launch(self, call: Call, inputs: Sequence[Any], count: int, before: Sequence[Encoded] = ()) -> list[Held]:
        """`before` holds instructions without a result in the reply, which go in the same batch."""
        ids = tuple(self.new_id() for _ in range(count))
        outcome = self.run(*before, (call.packed, ids, *inputs), *(encode(Describe(self.new_id(), id)) for id in ids))
        return [Held((id,), (spec_from_wire(spec),)) for id, (_, spec) in zip(ids, outcome.results)]

    def pieces(self, held: Held) -> Iterator[memoryview]:
        """A plain tensor's bytes. The iterator holds the tensor, and may outlive the request."""
        outcome = self.run(encode(Get(self.new_id(), held.ids[0])))
        if not outcome.downloads:
            return iter([memoryview(outcome.results[0][1][1])])
        return self.session.executor.pieces(outcome.downloads[0])

    def _raw(self, held: Held) -> bytes | bytearray:
        if held.array is not None:
            return held.array.tobytes()  # type: ignore[no-any-return]
        raw = bytearray(held.specs[0].nbytes)
        wire.filler(self.pieces(held))(memoryview(raw))
        return raw

    def array(self, held: Held) -> Any:
        return (
            np.ndarray(held.specs[0].shape, held.specs[0].dtype, self._raw(held)) if held.array is None else held.array
        )

    def render(self, held: Held, data: str | None = None) -> dict[str, Any]:
        """A value as a reply has it: with no data, or with its data as "bytes", a nested "list" or a "flat" one."""
        if held.kind == TENSOR_ARRAY:
            return {"items": [self.render(part, data) for part in held.parts()]}
        if held.kind == SELECTED_ROWS:
            rows, value = (self.render(part, data) for part in held.parts())
            return {"rows": rows, "value": value, "height": held.height}
        spec = held.specs[0]
        reply: dict[str, Any] = dict(zip(("dtype", "shape", "place", "layout"), spec.wire))
        if data is not None:
            self._count_reply(spec, data)
            if data == "bytes":
                reply["data"] = self._raw(held)
            else:
                reply["data"] = values.to_list(self.array(held).reshape(-1 if data == "flat" else spec.shape))
        return reply

    def render_kept(self, held: Held) -> dict[str, Any]:
        return {"id": self.keep(held), **self.render(held)}

    def _count_reply(self, spec: Spec, data: str) -> None:
        # An empty tensor of shape (10**9, 0) is still that many lists.
        *lists, numbers = itertools.accumulate((1, *spec.shape), int.__mul__)
        self._reply_size += spec.nbytes if data == "bytes" else max([*lists, numbers])
        if self._reply_size > (MAX_BODY_BYTES if data == "bytes" else MAX_JSON_ELEMENTS):
            raise LimitError(
                f"a reply may hold {MAX_JSON_ELEMENTS:,} elements in JSON and {format_size(MAX_BODY_BYTES)} in "
                "msgpack; keep the result in a session, and download it with Accept: application/x-npy"
            )
        # What it takes to build, past its first MiB: the data and its packed copy, or Python's objects and their text.
        each = _BYTES_PER_LIST + 2 * _BYTES_PER_NUMBER if spec.kind == "c" else _BYTES_PER_NUMBER
        self.charge(2 * spec.nbytes if data == "bytes" else each * numbers + _BYTES_PER_LIST * sum(lists))

    def charge(self, nbytes: int) -> None:
        """For host memory that the request holds until its end."""
        self._reply_bytes += nbytes
        more = max(0, self._reply_bytes - MIB) - self._reply_charged
        if more > 0:
            purpose = "a reply (Accept: application/x-npy needs none)"
            self.session.executor.reserve(self.session.executor.tabs[CPU], more, purpose)
            self._reply_charged += more
