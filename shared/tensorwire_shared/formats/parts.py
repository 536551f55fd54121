"""Reading a stored tensor, or a slice of it, a piece at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from tensorwire_shared import wire
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.formats.archive import Stored
from tensorwire_shared.host_arrays import castable, tensor_dtype, widened
from tensorwire_shared.limits import KIB, MIB
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Spec, spec_of

_PIECE_BYTES = MIB
_GAP_BYTES = 32 * KIB  # it is quicker to read over a smaller one than to seek


class Part(NamedTuple):
    """Rising positions along each axis of a stored tensor. One in Fortran order is read as its transpose."""

    stored: Stored
    ranges: tuple[range, ...]

    @classmethod
    def whole(cls, stored: Stored) -> "Part":
        return cls(stored, tuple(map(range, stored.shape)))

    def spec(self, place: Place) -> Spec:
        return spec_of(tuple(map(len, self._as_stored(self.ranges))), tensor_dtype(self.stored.dtype), place)

    def pieces(self) -> Iterator[memoryview]:
        stored, dtype = self.stored, tensor_dtype(self.stored.dtype)
        assert stored.open is not None
        with stored.open() as file:
            if stored.checksum is not None:
                file.read(stored.offset)  # seeking would switch the checksum off
            shape, ranges = self._as_stored(stored.shape), self._as_stored(self.ranges)
            for block in _blocks(file, stored.offset, stored.dtype, shape, ranges) if all(ranges) else ():
                yield wire.bytes_of(np.ascontiguousarray(castable(widened(block), dtype), dtype))

    def filler(self) -> wire.Fill:
        """The same bytes. Where they lie in the file as they are wanted, they go straight to their target."""
        stored = self.stored
        is_plain = stored.dtype == tensor_dtype(stored.dtype) and stored.dtype.kind != "b" and stored.checksum is None
        if not is_plain or self != Part.whole(stored):
            return wire.filler(self.pieces())
        position = stored.offset

        def fill(target: memoryview) -> None:
            nonlocal position
            assert stored.open is not None
            with stored.open() as file:
                _read(file, position, target)
            position += len(target)

        return fill

    def _as_stored(self, axes: tuple[Any, ...]) -> tuple[Any, ...]:
        return axes[::-1] if self.stored.fortran else axes


def _read(file: Any, position: int, target: memoryview) -> None:
    file.seek(position)
    if file.readinto(target) != len(target):
        raise InvalidArgumentError("the file is truncated")


def _blocks(
    file: IO[bytes], offset: int, dtype: np.dtype[Any], shape: Sequence[int], ranges: Sequence[range]
) -> Iterator[Any]:
    if all(len(wanted) == size for wanted, size in zip(ranges, shape)):
        shape, ranges = [math.prod(shape)], [range(math.prod(shape))]
    rows, inner = ranges[0], [slice(r.start, r.stop, r.step) for r in ranges[1:]]
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if row_bytes > _GAP_BYTES:
        for row in rows:
            yield from _blocks(file, offset + row * row_bytes, dtype, shape[1:], ranges[1:])
        return
    count = _PIECE_BYTES // (row_bytes * rows.step) if row_bytes * (rows.step - 1) <= _GAP_BYTES else 1
    for start in range(0, len(rows), count):
        some = rows[start : start + count]
        block = np.empty((some[-1] + 1 - some[0], *shape[1:]), dtype)
        _read(file, offset + some[0] * row_bytes, wire.bytes_of(block))
        yield block[(slice(None, None, rows.step), *inner)]
