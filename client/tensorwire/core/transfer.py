"""Moving data between the client's memory and the server's."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorwire.connection.batch import Landing, Upload
from tensorwire.connection.sites import site_of
from tensorwire.connection.uplink import SMALLEST_CACHED
from tensorwire.core import progress
from tensorwire.core.session import Memory, Remote, Session, session_of
from tensorwire.core.sink import Value
from tensorwire_shared import wire
from tensorwire_shared.errors import InvalidArgumentError, OutOfMemoryError, ProgramError, ProtocolError
from tensorwire_shared.instructions import Describe, Get, Put, Usage
from tensorwire_shared.limits import MIB, format_size
from tensorwire_shared.specs import Spec

Source: TypeAlias = tuple[Spec, Callable[[], Iterable[memoryview]]]
_BATCH_BYTES, _BATCH_UPLOADS = 64 * MIB, 1024


def upload(session: Session, array: Any, spec: Spec) -> Remote:
    """A small array is copied and queued. For a large one this waits, so that a lack of memory is raised here."""
    if spec.nbytes >= MIB:
        if _can_go_ahead(session, spec) and session.uplink.is_far():
            return _upload_copy(session, array, spec, checks=True)
        return upload_pieces(session, [(spec, lambda: wire.pieces_of(array, spec.dtype))])[0]
    if _can_go_ahead(session, spec) and session.uplink.caches(spec.nbytes):
        return _upload_copy(session, array, spec, checks=False)
    value = session.new_value(spec)
    session.submit(Put(value.id, spec.wire, array.astype(spec.dtype, copy=False).tobytes()), spec.nbytes)
    if session.profile:
        session.profile.bytes_up += spec.nbytes
    if session.waits_each_op:
        session.synchronize()
    return value


def upload_ahead(session: Session, array: Any, spec: Spec) -> Remote:
    """As `upload`, but an array of up to 64 MiB is copied too, and sent without waiting for the server's reply."""
    if spec.nbytes >= MIB and _can_go_ahead(session, spec):
        return _upload_copy(session, array, spec, checks=False)
    return upload(session, array, spec)


def _can_go_ahead(session: Session, spec: Spec) -> bool:
    if spec.nbytes < SMALLEST_CACHED or session.waits_each_op:
        return False
    return spec.nbytes <= min(_BATCH_BYTES, session.limits[session.place(spec.place)])


def _upload_copy(session: Session, array: Any, spec: Spec, checks: bool) -> Remote:
    """With `checks`, the server is asked for its room just before the data, so the link is not idle for the answer."""
    copy = array.astype(spec.dtype, order="C")
    with progress.bar("upload", spec.nbytes) as bar:
        (value,), uploads = _prepared(session, [(spec, lambda: wire.pieces_of(copy, spec.dtype))], bar, is_own=True)
        if not checks:
            session.channel.exchange((), uploads)
            return value
        usage = Usage(next(session.ids), str(spec.place), False)
        if Memory(*session.ask([usage], uploads=uploads, counts=False, ahead=True)[0]).free < spec.nbytes:
            session.ask([Describe(next(session.ids), value.id)], counts=False)
    return value


def upload_pieces(session: Session, sources: Sequence[Source]) -> list[Remote]:
    """Send tensors from where they are, and wait until they have arrived. Many share a round trip."""
    for spec, _ in sources:
        limit = session.limits[session.place(spec.place)]
        if spec.nbytes > limit:  # the server would have to read it all to refuse it
            raise OutOfMemoryError(
                f"upload: out of memory on {spec.place}: {format_size(spec.nbytes)} asked for {spec}, "
                f"and at most {format_size(limit)} is free"
            )
    values: list[Remote] = []
    with progress.bar("upload", sum(spec.nbytes for spec, _ in sources)) as bar:
        for group in _groups(sources):
            made, uploads = _prepared(session, group, bar, is_own=False)
            session.ask([Describe(next(session.ids), made[-1].id)], uploads=uploads, counts=False)
            values += made
    return values


def _groups(sources: Sequence[Source]) -> Iterator[Sequence[Source]]:
    start = nbytes = 0
    for end, (spec, _) in enumerate(sources, 1):
        nbytes += spec.nbytes
        if nbytes >= _BATCH_BYTES or end - start == _BATCH_UPLOADS or end == len(sources):
            yield sources[start:end]
            start, nbytes = end, 0


def _prepared(
    session: Session, sources: Sequence[Source], bar: progress.Bar, is_own: bool
) -> tuple[list[Remote], list[Upload]]:
    values = [session.new_value(spec) for spec, _ in sources]
    uploads = []
    for upload in session.uplink.prepared([Upload(x.id, *source, is_own) for x, source in zip(values, sources)]):
        session.sites.append(site_of(upload.id))
        uploads.append(upload._replace(pieces=functools.partial(bar.counting, upload.pieces)))
        if upload.is_offered:
            bar.advance(upload.spec.nbytes)
        elif session.profile:
            session.profile.bytes_up += upload.spec.nbytes
    return values, uploads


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
    bars: list[progress.Bar] = []
    try:
        answers = session.ask(queries, download=functools.partial(_landing, values, bars), raises=raises)
    finally:
        for bar in bars:
            bar.close()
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


def _landing(values: Sequence[Value], bars: list[progress.Bar], results: Sequence[Any]) -> Landing:
    read, targets = list(results), deque[memoryview]()
    for position, (value, (failure, answer)) in enumerate(zip(values, results)):
        if failure is None and answer[1] is None:
            spec = _checked(value, answer[0])
            array = np.empty(spec.shape, spec.dtype)
            targets += [wire.bytes_of(array)] if array.size else []
            read[position] = None, (answer[0], array)
    if (bar := progress.outer.get()) is None:
        bars.append(bar := progress.Bar("download", sum(value.spec.nbytes for value in values)))
    return Landing(read, targets, bar.advance)
