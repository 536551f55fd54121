"""Framing. A message is a msgpack `bin` that holds its header, then one `bin` per piece of tensor data.

A `str` in place of a piece is an error, "code message", and ends the message. docs/protocol.md has the rest.
"""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import msgpack
import numpy as np

from tensorwire_shared.errors import LimitError, ProtocolError, TensorwireError, from_code
from tensorwire_shared.limits import KIB, MAX_CONTAINERS, MAX_HEADER_BYTES, MIB, format_size

PROTOCOL_VERSION = 1
UPGRADE_TOKEN = "tensorwire"
MSGPACK = "application/msgpack"
PIECE_BYTES = 8 * MIB
KEY_BYTES = 16  # of a SHA-256 digest, by which the server lists what it has cached
INLINE_REPLY_BYTES = 64 * KIB  # a larger result follows the header as pieces

PREFIX = struct.Struct(">BI")
BIN32, STR32 = 0xC6, 0xDB
_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, BIN32: 4, STR32: 4}

Fill: TypeAlias = Callable[[memoryview], None]  # fills its argument with the next bytes of a tensor


def pack(value: Any) -> bytes:
    return msgpack.Packer(buf_size=512).pack(value)  # type: ignore[no-any-return]


def unpack(data: bytes | bytearray | memoryview) -> Any:
    """Decode one msgpack value, with tuples for arrays."""
    try:
        if len(data) <= MAX_CONTAINERS:
            return msgpack.unpackb(data, use_list=False)
        return _unpack_counting(data)
    except LimitError:
        raise
    except msgpack.StackError:
        raise LimitError("the message is nested more than 1024 levels deep") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"the message is not valid msgpack: {str(error) or type(error).__name__}") from None


def _unpack_counting(data: bytes | bytearray | memoryview) -> Any:
    # One byte of msgpack can become 70 in Python, so a long message is bounded by what it builds.
    containers, elements = itertools.count(), 0

    def count(container: Any) -> Any:
        nonlocal elements
        elements += len(container)
        if next(containers) > MAX_CONTAINERS or elements > MAX_HEADER_BYTES:
            raise LimitError(f"a message may hold {MAX_CONTAINERS:,} lists and maps and {MAX_HEADER_BYTES:,} items")
        return container

    limit = min(len(data), MAX_HEADER_BYTES)
    return msgpack.unpackb(
        data, use_list=False, list_hook=count, object_hook=count, max_array_len=limit, max_map_len=limit // 2
    )


def frame(header: bytes) -> bytes:
    return PREFIX.pack(BIN32, len(header)) + header


def error_frame(error: TensorwireError) -> bytes:
    text = f"{error.code} {error}".encode()
    return PREFIX.pack(STR32, len(text)) + text


def bytes_of(array: Any) -> memoryview:
    """The memory of a C-contiguous array of any dtype, empty and 0-d ones included."""
    return array.reshape(-1).view(np.uint8).data  # type: ignore[no-any-return]


def slabs(array: Any, nbytes: int = PIECE_BYTES) -> Iterator[Any]:
    """Cut an array of any library and strides into views of at most `nbytes` that follow each other in C order."""
    if array.nbytes <= nbytes or array.ndim == 0:
        yield array
    elif (rows := nbytes // (array.nbytes // array.shape[0])) > 0:
        for start in range(0, array.shape[0], rows):
            yield array[start : start + rows]
    else:
        for row in range(array.shape[0]):
            yield from slabs(array[row], nbytes)


def pieces_of(array: Any, dtype: Any) -> Iterator[memoryview]:
    """A host array's bytes as `dtype` in C order, copying one piece at a time and only where it must."""
    for slab in slabs(array, PIECE_BYTES * array.itemsize // dtype.itemsize) if array.size else ():
        yield bytes_of(np.ascontiguousarray(slab, dtype))


def filler(pieces: Iterable[memoryview]) -> Fill:
    """Serve a run of pieces as reads of any size."""
    source, rest = iter(pieces), memoryview(b"")

    def fill(target: memoryview) -> None:
        nonlocal rest
        while len(target):
            rest = rest or next(source)
            n = min(len(rest), len(target))
            target[:n] = rest[:n]
            target, rest = target[n:], rest[n:]

    return fill


def after(pieces: Iterable[memoryview], nbytes: int) -> Iterator[memoryview]:
    """A run of pieces without its first bytes."""
    for piece in pieces:
        if nbytes < len(piece):
            yield piece[nbytes:]
        nbytes = max(0, nbytes - len(piece))


def discard(fill: Fill, nbytes: int) -> None:
    scratch = memoryview(bytearray(min(MIB, nbytes)))
    for start in range(0, nbytes, MIB):
        fill(scratch[: nbytes - start])


def keys_in(listing: bytes) -> set[bytes]:
    return {listing[start : start + KEY_BYTES] for start in range(0, len(listing), KEY_BYTES)}


class FrameReader:
    """Reads messages from `receive`, which fills part of a buffer as `recv_into` does and raises at the end."""

    def __init__(self, receive: Callable[[memoryview], int]) -> None:
        self._receive = receive
        self._buffer = memoryview(bytearray(128 * KIB))
        self._start = self._end = 0
        self._piece_left = 0
        self.data_read = 0  # bytes of tensor data since the last header

    def header(self) -> Any:
        buffer = self._buffer
        self.data_read = 0
        if self._piece_left:
            self.check_end()
        if self._start == self._end:
            self._start, self._end = 0, self._receive(buffer)
            if self._end > PREFIX.size and PREFIX.unpack_from(buffer) == (BIN32, self._end - PREFIX.size):
                self._start = self._end
                return unpack(buffer[PREFIX.size : self._end])
        return unpack(self._take(self._length(MAX_HEADER_BYTES)))

    def fill(self, target: memoryview) -> None:
        while len(target):
            target = target[self.fill_some(target) :]

    def fill_some(self, target: memoryview) -> int:
        """Gives how many bytes of tensor data it has put there, so that none is lost if the connection breaks next."""
        while not self._piece_left:
            self._piece_left = self._length(1 << 32)
        n = self._read_some(target[: self._piece_left])
        self._piece_left -= n
        self.data_read += n
        return n

    def check_end(self) -> None:
        """Call once a message's tensors have all been read."""
        if self._piece_left:
            raise ProtocolError(
                f"a piece is {self._piece_left} bytes longer than the tensors that its message declares"
            )

    def skip_to(self, data_read: int) -> None:
        discard(self.fill, max(0, data_read - self.data_read))

    def _length(self, limit: int) -> int:
        tag = self._take(1)[0]
        if tag not in _LENGTH_BYTES:
            raise ProtocolError(f"a frame must be a msgpack bin, but this one starts with the byte {tag:#04x}")
        length = int.from_bytes(self._take(_LENGTH_BYTES[tag]))
        if length > (MAX_HEADER_BYTES if tag == STR32 else limit):
            raise LimitError(f"a header may take {format_size(MAX_HEADER_BYTES)}, not {format_size(length)}")
        if tag == STR32:
            code, _, message = self._take(length).decode(errors="replace").partition(" ")
            raise from_code(code, message)
        return length

    def _take(self, n: int) -> bytearray:
        data = bytearray(n)
        self._read(memoryview(data))
        return data

    def _read(self, target: memoryview) -> None:
        while len(target):
            target = target[self._read_some(target) :]

    def _read_some(self, target: memoryview) -> int:
        if self._start == self._end:
            if len(target) >= len(self._buffer) // 2:
                return self._receive(target)
            self._start, self._end = 0, self._receive(self._buffer)
        n = min(len(target), self._end - self._start)
        target[:n] = self._buffer[self._start : self._start + n]
        self._start += n
        return n
