"""What the readers find in a file, and what the writers are given."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from tensorwire_shared import dtypes
from tensorwire_shared.host_arrays import tensor_dtype

# Whoever supplies it keeps each file open, so a load is all of one version even if the file is replaced meanwhile.
Opener: TypeAlias = Callable[[Path], IO[bytes]]
# The bytes of arrays in order, each piece with its array's position. An empty array has one empty piece.
PiecesOf: TypeAlias = Callable[[Iterable[Any]], Iterator[tuple[int, memoryview]]]


class Stored(NamedTuple):
    """A tensor in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # in the file's byte order
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]] | None  # None if the other end has the file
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
    kind: str = "archive"  # or "shards", or "array" for a file of one tensor, whose name is ""

    def to_wire(self) -> Any:
        stored = {
            name: (dtypes.NAME[tensor_dtype(x.dtype)], x.shape, x.fortran, x.checksum)
            for name, x in self.stored.items()
        }
        return stored, *self[1:]

    @classmethod
    def from_wire(cls, encoded: Any) -> "Archive":
        listed, aliases, descriptions, kind = encoded
        stored = {
            name: Stored(shape, dtypes.as_dtype(dtype), None, 0, fortran, checksum)
            for name, (dtype, shape, fortran, checksum) in listed.items()
        }
        return cls(stored, aliases, list(descriptions), kind)


class Contents(NamedTuple):
    """What a writer is given."""

    arrays: dict[str, Any]  # for each name and alias, something with a shape, a dtype and nbytes
    aliases: dict[str, str]
    description: str
    is_flat: bool  # the names alone say all that the description does

    @property
    def distinct(self) -> dict[str, Any]:
        return {name: x for name, x in self.arrays.items() if name not in self.aliases}


def size_of(file: IO[bytes]) -> int:
    size = file.seek(0, 2)
    file.seek(0)
    return size
