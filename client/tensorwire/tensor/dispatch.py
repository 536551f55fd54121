"""The one path of every op: infer its results, give them ids, emit the instruction, and record it on the tape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorwire.connection.sites import site_of
from tensorwire.core.session import Session, current_session
from tensorwire.core.values import Remote, Value
from tensorwire.tensor import tape
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import EAGER, entering, scope
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import Var
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import InvalidArgumentError, OutOfRangeError, ProgramError, UnsupportedError
from tensorwire_shared.places import Place
from tensorwire_shared.registry import find
from tensorwire_shared.specs import WEAK, Spec, spec_from_wire, to_literal

_MAX_ENTRIES = 8192
_FLOAT, _INT = WEAK[float], WEAK[int]
_WIRE_INTEGERS = range(-(1 << 63), 1 << 64)
_new = object.__new__


class Entry(NamedTuple):
    """What inference found for an op, its attributes and its operands' specs."""

    packed: bytes
    simple: Spec | None  # the one result, if `apply` needs to do nothing special for it
    integers: range | None  # what a Python integer among the operands must lie in
    call: Call
    specs: tuple[Spec, ...]


def apply(name: str, *inputs: Any, **attrs: Any) -> Tensor:
    """Issue an op with one result. This is `dispatch`, cut down to the usual case: it is where the time goes."""
    if scope.get() is EAGER:
        key, instruction, values, session, tracked, large = [name], [b"", 0], [], None, False, False
        for x in inputs:
            if type(x) is Tensor:
                value = x._value
                if value.owner is not session:
                    if session is not None:
                        break
                    session = value.owner
                key.append(value.spec)  # type: ignore[arg-type]
                instruction.append(value.id)
                values.append(value)  # another thread may rebind x, and its release must come after this op
                if x._edge is not None:
                    tracked = True
            elif type(x) is float:
                key.append(_FLOAT)  # type: ignore[arg-type]
                instruction.append((x,))
            elif type(x) is int and x in _WIRE_INTEGERS:
                key.append(_INT)  # type: ignore[arg-type]
                instruction.append((x,))
                large = large or not 0 <= x < 128
            else:
                break
        else:
            if attrs:
                key += attrs.items()  # type: ignore[arg-type]
            entry = session.entries.get(tuple(key)) if type(session) is Session else None
            if entry is not None and entry[1] is not None and not (large and entry[2]):
                assert session is not None
                if len(session.queue) >= session.threshold:
                    session.attend()
                out, value = _new(Tensor), _new(Remote)
                instruction[0], value.spec, value.owner = entry[0], entry[1], session
                instruction[1] = value.id = next(session.ids)
                out._value, out._edge, out._alias = value, None, None
                session.sites.append(site_of(value.id, 3))
                session.queue.append(instruction)
                if tracked:
                    tape.record(entry.call, inputs, (out,))
                return out
    return dispatch(name, inputs, attrs)[0]


def dispatch(
    name: str,
    inputs: Sequence[Any],
    attrs: dict[str, Any],
    *,
    session: Session | None = None,
    replaces: Value | None = None,
    keep_weak: bool = False,
) -> list[Tensor]:
    """Issue any op. Attributes must be hashable, and of one type each, since 1 == 1.0 == True in the cache's key.

    `session` is for an op without tensor inputs. If the op fails on the server, a result whose spec is that of
    `replaces` takes that value. With `keep_weak`, arithmetic on a traced function's numbers gives a number.
    """
    region, guard = scope.get()
    op = find(name)
    operands = _operands(op.tensors or int(op.elementwise and not keep_weak and all(map(_is_weak, inputs))), inputs)
    if guard is not None and not op.any_place:
        operands = [moved(x, guard) if isinstance(x, Tensor) else x for x in operands]
    held = [x._value if isinstance(x, Tensor) else x for x in operands]
    owner: Any = region or _session_of(held, session)
    specs = [x.spec if isinstance(x, Value) else WEAK[type(x)] for x in held]
    if region is not None and region.floating and not op.any_place:
        specs = [spec.at(guard) for spec in specs]
    entry = _entry(owner, name, specs, attrs)
    ids = [
        x.id if isinstance(x, Value) else _literal(x, entry, name == "setitem" and n > 1) for n, x in enumerate(held)
    ]
    if region is not None:
        outputs = region.emit(entry.call, ids, entry.specs, guard)
    else:
        keeps = replaces is not None and replaces.spec is entry.specs[0]
        outputs = list(
            map(Tensor, emit(owner, entry.packed, ids, entry.specs, (replaces.id,) if keeps and replaces else ()))
        )
        if op.dynamic:
            described = owner.ask([("describe", next(owner.ids), out._value.id) for out in outputs])
            for out, spec in zip(outputs, described):
                out._value.spec = spec_from_wire(spec)
    watched: Any = region.session if region else owner
    if watched and watched.profile:
        watched.profile.record_op(name, attrs, specs, entry.specs)
    if any(isinstance(x, Tensor) and x._edge is not None for x in operands):
        tape.record(entry.call, operands, outputs)
    return outputs


def emit(
    session: Session, call: bytes, operands: Sequence[Any], specs: Sequence[Spec], replaces: Sequence[int] = ()
) -> list[Remote]:
    values = [Remote(next(session.ids), spec, session) for spec in specs]
    instruction = (call, values[0].id if len(values) == 1 else [value.id for value in values], *operands)
    session.submit(("write", replaces, *instruction) if replaces else instruction)
    session.sites.append(site_of(values[0].id))
    if session.waits_each_op:
        session.synchronize()
    return values


def create(name: str, device: object, *inputs: Any, near: Tensor | None = None, **attrs: Any) -> Tensor:
    """Issue an op that has a `place` attribute. The result joins the session of `near`, and by default its place."""
    session, place = destination(device, near)
    region, guard = scope.get()
    if guard is not None and place != guard:
        with entering(region, place):
            return dispatch(name, inputs, {**attrs, "place": place}, session=session)[0]
    return dispatch(name, inputs, {**attrs, "place": place}, session=session)[0]


def destination(device: object, near: Tensor | None = None) -> tuple[Session | None, Place | None]:
    """The session and place for a new tensor. A static program has no session, and may leave the place open."""
    region, guard = scope.get()
    device = guard if device is None else device
    if region is not None and region.floating:
        return None, None if device is None else Place(device)
    if region is None and near is not None:
        session = _session_of([near._value], None)
    else:
        session = region.session if region is not None and region.session else current_session()
    return session, session.place(near.place if device is None and near is not None else device)


def local(x: Tensor) -> Tensor:
    """`x` as the program being built, if there is one, sees it."""
    region = scope.get().region
    return x if region is None else region.local(x)


def moved(x: Tensor, place: Place | None, replaces: Value | None = None) -> Tensor:
    """`x` on a place, copied without waiting if it is elsewhere."""
    if x._value.spec.weak or x._value.spec.place == place:
        return x
    if place is not None:
        destination(place, x)
    with entering(scope.get().region):
        return dispatch("copy_to", [x], {"place": place, "blocking": False}, replaces=replaces)[0]


def strong(x: Tensor) -> Tensor:
    """`x`, or a 0-d tensor of its value if it is a traced function's number."""
    return create("full", None, x, shape=(), fill_value=Var(0)) if x._value.spec.weak else x


def _is_weak(x: Any) -> bool:
    return x._value.spec.weak if isinstance(x, Tensor) else type(x) in WEAK


def _operands(tensors: int, inputs: Sequence[Any]) -> list[Any]:
    """Each input as a tensor or, past the first `tensors`, a Python number. Host data joins the first tensor."""
    operands: list[Any] = []
    for position, x in enumerate(inputs):
        if isinstance(x, Tensor):
            x = local(x)
            x = strong(x) if position < tensors else x
        else:
            if isinstance(x, int | float) and not isinstance(x, np.generic) and type(x) not in WEAK:
                x = int(x) if isinstance(x, int) else float(x)
            if type(x) not in WEAK or position < tensors:
                from tensorwire.functions.creation import to_tensor

                x = to_tensor(
                    x, near=next((y for y in (*operands, *inputs) if isinstance(y, Tensor) and not _is_weak(y)), None)
                )
        operands.append(x)
    return operands


def _session_of(held: Sequence[Any], default: Session | None) -> Any:
    owners = {value.owner for value in held if isinstance(value, Value)}
    if not all(isinstance(owner, Session) for owner in owners):
        raise ProgramError("this tensor is symbolic: use it inside its program_guard, or the function that made it")
    if len(owners) > 1:
        for owner in owners:
            owner.channel.check()
        raise InvalidArgumentError("the inputs belong to different sessions; move one with tw.asarray(x.numpy())")
    return owners.pop() if owners else default or current_session()


def _entry(owner: Any, name: str, specs: Sequence[Spec], attrs: dict[str, Any]) -> Entry:
    key = (name, *specs, *attrs.items())
    entry: Entry | None = owner.entries.get(key)
    if entry is None:
        call = Call(name, attrs)
        outputs = call.infer(specs)
        simple = len(outputs) == 1 and not call.op.dynamic
        if isinstance(owner, Session):
            simple = simple and not (owner.waits_each_op or owner.profile)
            if name in owner.unsupported.get(outputs[0].place, ()):  # type: ignore[arg-type]
                raise UnsupportedError(
                    f'{name} does not run on {outputs[0].place}; move its inputs with copy_to("cpu")'
                )
        stores = (call.op.elementwise and name != "clip") or name == "setitem"
        integers = dtypes.INTEGER_RANGE.get(outputs[0].dtype) if stores else None
        if len(owner.entries) >= _MAX_ENTRIES:
            owner.entries.clear()
        entry = owner.entries[key] = Entry(call.packed, outputs[0] if simple else None, integers, call, outputs)
    return entry


def _literal(number: Any, entry: Entry, is_index: bool) -> tuple[Any, ...]:
    if type(number) is int:
        fits = number in _WIRE_INTEGERS
        if not is_index and entry.integers and number not in entry.integers:
            raise OutOfRangeError(f"{entry.call.name}: the Python integer {number} does not fit {entry.specs[0].dtype}")
        if not fits and (entry.specs[0].kind in "iu" or number.bit_length() > 1023):
            raise OutOfRangeError(f"{entry.call.name}: a Python integer is too large for any dtype")
        return (number if fits else float(number),)
    return to_literal(number)
