"""Moving data between the client's memory and the server's."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorwire.connection.channel import Upload
from tensorwire.connection.sites import site_of
from tensorwire.core import progress
from tensorwire.core.session import Remote, Session, session_of
from tensorwire.core.sink import Value
from tensorwire_shared import wire
from tensorwire_shared.errors import InvalidArgumentError, OutOfMemoryError, ProgramError, ProtocolError
from tensorwire_shared.instructions import Describe, Get, Put
from tensorwire_shared.limits import MIB, format_size
from tensorwire_shared.specs import Spec


def upload(session: Session, array: Any, spec: Spec) -> Remote:
    """A small array is copied and queued. A large one is sent from where it is, so this waits until it has arrived."""
    if spec.nbytes >= MIB:
        return upload_pieces(session, spec, lambda: wire.pieces_of(array, spec.dtype))
    value = session.new_value(spec)
    session.submit(Put(value.id, spec.wire, array.astype(spec.dtype, copy=False).tobytes()), spec.nbytes)
    if session.profile:
        session.profile.bytes_up += spec.nbytes
    if session.waits_each_op:
        session.synchronize()
    return value


def upload_ahead(session: Session, array: Any, spec: Spec) -> Remote:
    """As `upload`, but an array of up to 64 MiB is copied too, and sent without waiting for the server's reply."""
    if not MIB <= spec.nbytes <= min(64 * MIB, session.limits[session.place(spec.place)]) or session.waits_each_op:
        return upload(session, array, spec)
    value, copy = session.new_value(spec), array.astype(spec.dtype, order="C")
    session.sites.append(site_of(value.id))
    with progress.bar("upload", spec.nbytes) as bar:
        pieces = functools.partial(wire.pieces_of, copy, spec.dtype)
        session.channel.exchange((), [Upload(value.id, spec, lambda: bar.counting(pieces()), is_own=True)])
    if session.profile:
        session.profile.bytes_up += spec.nbytes
    return value


def upload_pieces(session: Session, spec: Spec, pieces: Callable[[], Iterable[memoryview]]) -> Remote:
    limit = session.limits[session.place(spec.place)]
    if spec.nbytes > limit:  # the server would have to read it all to refuse it
        raise OutOfMemoryError(
            f"upload: out of memory on {spec.place}: {format_size(spec.nbytes)} asked for {spec}, "
            f"and at most {format_size(limit)} is free"
        )
    value = session.new_value(spec)
    session.sites.append(site_of(value.id))
    with progress.bar("upload", spec.nbytes) as bar:
        uploads = [Upload(value.id, spec, lambda: bar.counting(pieces()))]
        session.ask([Describe(next(session.ids), value.id)], uploads=uploads, counts=False)
    if session.profile:
        session.profile.bytes_up += spec.nbytes
    return value


def unreadable(value: Value) -> ProgramError:
    return ProgramError(
        f"cannot read a symbolic tensor ({value.spec}): it has no value until the program runs. "
        "Fetch or return it, or branch on it with tw.static.cond"
    )


def session_holding(values: Sequence[Value]) -> Session:
    for value in values:
        if not isinstance(value, Remote):
            raise unreadable(value)
        if value.owner is not values[0].owner:
            raise InvalidArgumentError("the tensors belong to different sessions")
    return session_of(values[0])


def download(values: Sequence[Value], raises: bool = True) -> list[Any]:
    """The values as new arrays, in one round trip."""
    session = session_holding(values)
    queries = [Get(next(session.ids), value.id) for value in values]
    answers = session.ask(queries, download=functools.partial(_read_pieces, values), raises=raises)
    results = []
    for value, (described, data) in zip(values, answers):
        spec = _checked(value, described)
        results.append(np.ndarray(spec.shape, spec.dtype, bytearray(data)) if type(data) is bytes else data)
        if session.profile:
            session.profile.bytes_down += spec.nbytes
    return results


def _checked(value: Value, described: Any) -> Spec:
    if described != value.spec.wire:
        raise ProtocolError(f"the server holds {described} where the client expected {value.spec}")
    return value.spec


def _read_pieces(values: Sequence[Value], results: Sequence[Any], fill: wire.Fill) -> list[Any]:
    read = list(results)
    with progress.bar("download", sum(value.spec.nbytes for value in values)) as bar:
        for position, (value, (failure, answer)) in enumerate(zip(values, results)):
            if failure is None and answer[1] is None:
                spec = _checked(value, answer[0])
                array = np.empty(spec.shape, spec.dtype)
                bar.counted(fill)(wire.bytes_of(array))
                read[position] = None, (answer[0], array)
    return read
