"""Between a file and the server, a piece at a time."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from tensorwire.core import transfer
from tensorwire.functions.placement import to_numpy
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.foreign import castable, tensor_dtype, widened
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
    checksum: int | None = None  # of its header and data, if the format has one

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def stands_for(self, alias: "Stored | None") -> bool:
        """Whether an alias is as it was saved: an exact copy in .npz, which has checksums, and otherwise absent."""
        if self.checksum is None:
            return alias is None
        return alias is not None and (alias.checksum, alias.nbytes) == (self.checksum, self.nbytes)


class Archive(NamedTuple):
    """What a reader found."""

    stored: dict[str, Stored]
    aliases: dict[str, str]  # another name of a tensor, and the name that it is stored under
    descriptions: list[str]  # of the nesting, from each file that has one


class Contents(NamedTuple):
    """What a writer is given."""

    arrays: dict[str, Any]  # a tensor or a host array for each name and alias
    aliases: dict[str, str]
    description: str
    is_flat: bool  # the names alone say all that the description does

    @property
    def distinct(self) -> dict[str, Any]:
        return {name: x for name, x in self.arrays.items() if name not in self.aliases}


def send(stored: Stored, device: object) -> Tensor:
    session, place = destination(device)
    assert session is not None
    spec = spec_of(stored.shape[::-1] if stored.fortran else stored.shape, tensor_dtype(stored.dtype), place)

    def pieces() -> Iterator[memoryview]:
        with stored.open() as file:
            file.seek(stored.offset)
            for start in range(0, stored.nbytes, _PIECE_BYTES):
                wanted = min(_PIECE_BYTES, stored.nbytes - start)
                if len(data := file.read(wanted)) != wanted:
                    raise InvalidArgumentError("the file is truncated")
                yield _bytes_as(widened(np.frombuffer(data, stored.dtype)), spec.dtype)

    if spec.nbytes < MIB:
        x = Tensor(transfer.upload(session, np.frombuffer(b"".join(pieces()), spec.dtype), spec))
    else:
        x = Tensor(transfer.upload_pieces(session, spec, pieces))
    return x.T.detach() if stored.fortran else x


def pieces_of(arrays: Iterable[Any]) -> Iterator[tuple[int, memoryview]]:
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
        yield position, _bytes_as(array, dtypes.as_dtype(array.dtype))


def _bytes_as(array: Any, dtype: dtypes.DType) -> memoryview:
    return wire.bytes_of(np.ascontiguousarray(castable(array, dtype), dtype))
