"""NumPy's .npy and .npz."""

import contextlib
import functools
import itertools
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidTypeError, brief
from tensorwire_shared.formats.archive import Archive, Contents, PiecesOf, Stored, size_of

MAGIC = b"\x93NUMPY"
STRUCTURE = "__tensorwire__"  # a member that holds, as bytes of JSON, how the others were nested


def _write_header(file: IO[bytes], x: Any) -> None:
    if x.dtype == dtypes.bfloat16:
        raise InvalidTypeError("NumPy's formats cannot hold bfloat16; save it as .safetensors")
    fields: Any = {"descr": dtypes.as_dtype(x.dtype).str, "fortran_order": False, "shape": x.shape}
    np.lib.format.write_array_header_1_0(file, fields)


def write_npy(file: IO[bytes], contents: Contents, pieces_of: PiecesOf) -> None:
    (x,) = contents.arrays.values()
    _write_header(file, x)
    file.writelines(piece for _, piece in pieces_of([x]))


def write_npz(file: IO[bytes], contents: Contents, pieces_of: PiecesOf) -> None:
    """A tied tensor is written under each of its names, since `numpy.load` knows no aliases."""
    named = dict(contents.arrays)
    if not contents.is_flat:
        named[STRUCTURE] = np.frombuffer(contents.description.encode(), np.uint8)
    with zipfile.ZipFile(file, "w") as archive:
        groups = itertools.groupby(pieces_of(named.values()), key=lambda pair: pair[0])
        for (name, x), (_, pieces) in zip(named.items(), groups):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_header(member, x)
                member.writelines(piece for _, piece in pieces)


def _stored(
    name: str,
    opener: Callable[[], contextlib.AbstractContextManager[IO[bytes]]],
    size: int,
    checksum: int | None = None,
) -> Stored:
    with opener() as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError(f"it is a zip archive, but {brief(name)} in it is not a .npy file")
        file.seek(0)
        first = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        stored = Stored(shape, dtype, opener, file.tell(), fortran, checksum)
    try:
        dtypes.as_dtype(dtype)
    except InvalidTypeError as error:
        raise InvalidTypeError(f"{brief(name)}: {error}") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"the header of {brief(name)} is damaged")
    if stored.offset + stored.nbytes > size:
        raise ValueError("the file is truncated")
    return stored


def read_npy(file: IO[bytes], name: str) -> Archive:
    return Archive({"": _stored(name, lambda: contextlib.nullcontext(file), size_of(file))}, {}, [], "array")


def read_npz(archive: zipfile.ZipFile) -> Archive:
    if any(member.header_offset < 0 for member in archive.infolist()):
        raise ValueError("the archive's directory is damaged")
    stored = {
        member.filename.removesuffix(".npy"): _stored(
            member.filename, functools.partial(archive.open, member), member.file_size, member.CRC
        )
        for member in archive.infolist()
        if not member.is_dir()
    }
    if (structure := stored.pop(STRUCTURE, None)) is None:
        return Archive(stored, {}, [])
    assert structure.open is not None
    with structure.open() as file:
        return Archive(stored, {}, [file.read()[structure.offset :].decode()])
