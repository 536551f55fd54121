"""Issuing ops on bare values: to their session, or into the graph that is being compiled."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch

from tensorwire.connection.sites import site_of
from tensorwire.core import transfer
from tensorwire.core.current import current_session
from tensorwire.core.recording import Recording
from tensorwire.core.session import Remote, Session
from tensorwire.core.sink import Draft, Operand, Sink, Value
from tensorwire_shared.errors import LinAlgError, OutOfMemoryError, TensorwireError
from tensorwire_shared.places import Place
from tensorwire_shared.specs import WEAK, Spec

_FLOAT, _INT = WEAK[float], WEAK[int]
_new = object.__new__


class Graph(Recording):
    """A recording that takes in the session's values as further parameters, and numbers its random draws."""

    def __init__(self, session: Session | None) -> None:
        """Without a session its one place floats, and it keeps the host data that it is given."""
        super().__init__(session)
        self.places: Sequence[Any] = [None] if session is None else session.places
        self.constants: dict[int, Any] = {}
        self.captured: dict[Value, Value] = {}  # each with its parameter
        self.key = self.new_key()
        self.drawn: list[tuple[Value, Value]] = []
        self.packed_keys: dict[torch.UntypedStorage, tuple[Value, Value]] = {}

    def new_key(self) -> tuple[Value, Value]:
        return self.new_parameter(_INT), self.new_parameter(_INT)

    def local(self, x: Any) -> Any:
        if type(x) is not Remote:
            return x
        if x not in self.captured:
            self.captured[x] = self.new_parameter(x.spec)
        return self.captured[x]

    def constant(self, array: Any, spec: Spec) -> Value:
        if self.session is not None:
            return transfer.upload_ahead(self.session, array, spec)
        value = self.new_parameter(spec)
        self.constants[value.id] = array.astype(spec.dtype, order="C")
        return value

    def draft(
        self, name: str, operands: Sequence[Operand], attrs: Mapping[str, Hashable], place: Place | None = None
    ) -> Draft:
        return super().draft(name, list(map(self.local, operands)), attrs, place)

    def next_key(self) -> tuple[Value, Value]:
        self.drawn.append((self.key[0], emit("add", self.key[1], len(self.drawn))))
        return self.drawn[-1]


recording: ContextVar[Graph | None] = ContextVar("recording", default=None)


def current_sink() -> Session | Graph:
    return recording.get() or current_session()


def sink_for(operands: Sequence[Operand]) -> Sink:
    return recording.get() or next((x.owner for x in operands if isinstance(x, Value)), None) or current_session()


@functools.cache
def _for_torch(kind: Any) -> Any:
    theirs = {OutOfMemoryError: torch.OutOfMemoryError, LinAlgError: vars(torch.linalg)["LinAlgError"]}.get(
        kind, RuntimeError
    )
    if issubclass(kind, theirs):
        return kind
    return type(kind.__name__, (kind, theirs), {"__module__": "tensorwire"}, code=kind.code, status=kind.status)


@contextlib.contextmanager
def torch_errors() -> Iterator[None]:
    """Each of our errors is also what PyTorch would raise, so that the handlers of both catch it."""
    try:
        yield
    except TensorwireError as error:
        kind: Any = type(error)
        raise _for_torch(kind)(str(error)) from None


def emit_all(name: str, *operands: Operand, **attrs: Any) -> list[Value]:
    with torch_errors():
        return sink_for(operands).emit(name, operands, attrs)


def emit(name: str, *operands: Operand, **attrs: Any) -> Value:
    """`emit_all` for one result, with a fast path for an op that its session has seen before."""
    key: list[Any] = [name]
    instruction: list[Any] = [b"", 0]
    session, large = None, False
    for x in operands:
        if type(x) is Remote and (x.owner is session or session is None):
            session = x.owner
            key.append(x.spec)
            instruction.append(x.id)
        elif type(x) is float:
            key.append(_FLOAT)
            instruction.append((x,))
        elif type(x) is int and -(1 << 63) <= x < 1 << 63:
            key.append(_INT)
            instruction.append((x,))
            large = large or not 0 <= x < 128
        else:
            return emit_all(name, *operands, **attrs)[0]
    if attrs:
        key += attrs.items()
    if session is None or (found := session.inferences.get(tuple(key))) is None:
        return emit_all(name, *operands, **attrs)[0]
    spec = found.simple
    if spec is None or (large and found.integers):
        return emit_all(name, *operands, **attrs)[0]
    if len(session.queue) >= session.threshold:
        session.attend()
    result = _new(Remote)
    instruction[0], result.spec, result.owner = found.packed, spec, session
    instruction[1] = result.id = id = next(session.ids)
    result.release = MethodType(session.enqueue, id)
    session.sites.append(site_of(id, 3))
    session.queue.append(instruction)
    return result


def emit_large(name: str, first: Value, *rest: Value, **attrs: Any) -> Value:
    """For a product or a convolution, before which a batch may end."""
    if type(first) is Remote:
        try:
            first.owner.hand_over()
        except TensorwireError:
            with torch_errors():  # entering it for every op would cost more than the rest
                raise
    return emit(name, first, *rest, **attrs)


def make(name: str, near: Value, *operands: Operand, **attrs: Any) -> Value:
    """Issue an op that has a `place` attribute, in the session and on the place of `near`."""
    with torch_errors():
        return (recording.get() or near.owner).emit(name, operands, {**attrs, "place": near.spec.place})[0]


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x if x.spec.shape == (shape := tuple(shape)) else emit("reshape", x, shape=shape)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    return x if x.spec.shape == (shape := tuple(shape)) else emit("broadcast_to", x, shape=shape)
