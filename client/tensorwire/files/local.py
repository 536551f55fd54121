"""Files on the client's disk. Only a piece is in memory at a time."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorwire.core import progress, transfer
from tensorwire.core.session import Remote, Session
from tensorwire.files.atomic import replacing
from tensorwire.functions.placement import to_numpy
from tensorwire_shared import dtypes, formats, wire
from tensorwire_shared.formats.archive import Contents
from tensorwire_shared.formats.parts import Part
from tensorwire_shared.host_arrays import castable
from tensorwire_shared.limits import MIB
from tensorwire_shared.places import Place

_SLAB_BYTES = 16 * MIB  # each costs a round trip


class LocalFile:
    def __init__(self, path: Path, files: contextlib.ExitStack) -> None:
        self._label = path.name
        self.archive = formats.read(path, lambda found: files.enter_context(found.open("rb")))

    def load(self, session: Session, place: Place, parts: dict[str, Part]) -> Sequence[Remote]:
        sources = [(part.spec(place), part.pieces) for part in parts.values()]
        with progress.bar(self._label, sum(spec.nbytes for spec, _ in sources)):
            if sum(spec.nbytes for spec, _ in sources) >= MIB:
                return transfer.upload_pieces(session, sources)
            return [
                transfer.upload(session, np.frombuffer(b"".join(pieces()), spec.dtype), spec)
                for spec, pieces in sources
            ]


def save(path: Path, writer: formats.Writer, contents: Contents) -> None:
    with progress.bar(path.name, formats.data_bytes(writer, contents)), replacing(path) as file:
        writer(file, contents, _pieces_of)


def _pieces_of(arrays: Iterable[Any]) -> Iterator[tuple[int, memoryview]]:
    """Of tensors or host arrays. Small ones share a wait."""
    batch: list[tuple[int, Any]] = []
    held = 0
    for position, array in enumerate(arrays):
        for slab in wire.slabs(array, _SLAB_BYTES):
            batch.append((position, slab))
            held += slab.nbytes
            if held >= _SLAB_BYTES // 2:
                yield from _fetched(batch)
                batch, held = [], 0
    yield from _fetched(batch)


def _fetched(batch: list[tuple[int, Any]]) -> Iterator[tuple[int, memoryview]]:
    for position, array in to_numpy(batch):
        dtype = dtypes.as_dtype(array.dtype)
        yield position, wire.bytes_of(np.ascontiguousarray(castable(array, dtype), dtype))
