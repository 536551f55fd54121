"""Between a file and the server, a piece at a time."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from tensorwire.core import transfer
from tensorwire.functions.placement import to_numpy
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import destination
from tensorwire_shared import dtypes, wire
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.limits import MIB
from tensorwire_shared.specs import spec_of

_SLAB_BYTES = 16 * MIB  # each costs a round trip
_PIECE_BYTES = MIB


class Stored(NamedTuple):
    """A tensor in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # in the file's byte order
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    offset: int
    fortran: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def send(stored: Stored, device: object) -> Tensor:
    session, place = destination(device)
    assert session is not None
    spec = spec_of(stored.shape[::-1] if stored.fortran else stored.shape, dtypes.as_dtype(stored.dtype), place)

    def pieces() -> Iterator[memoryview]:
        with stored.open() as file:
            file.seek(stored.offset)
            for start in range(0, spec.nbytes, _PIECE_BYTES):
                wanted = min(_PIECE_BYTES, spec.nbytes - start)
                if len(data := file.read(wanted)) != wanted:
                    raise InvalidArgumentError("the file is truncated")
                yield wire.bytes_of(np.frombuffer(data, stored.dtype).astype(spec.dtype, copy=False))

    if spec.nbytes < MIB:
        x = Tensor(transfer.upload(session, np.frombuffer(b"".join(pieces()), spec.dtype), spec))
    else:
        x = Tensor(transfer.upload_pieces(session, spec, pieces))
    return x.T.detach() if stored.fortran else x


def contents(arrays: Iterable[Any]) -> Iterator[tuple[int, memoryview]]:
    """The bytes of tensors or host arrays in order, each piece with its array's position. Small ones share a wait."""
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
        yield position, wire.bytes_of(np.ascontiguousarray(array, dtypes.as_dtype(array.dtype)))
