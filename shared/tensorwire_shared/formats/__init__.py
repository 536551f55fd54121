"""Tensor files: .npy, .npz and .safetensors. The client and the server both read and write them, piece by piece."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, TypeAlias

from tensorwire_shared.errors import InvalidArgumentError, TensorwireError
from tensorwire_shared.formats import numpy_formats, pickles, safetensors, shards
from tensorwire_shared.formats.archive import Archive, Contents, Opener, PiecesOf

Writer: TypeAlias = Callable[[IO[bytes], Contents, PiecesOf], None]

_WRITERS: dict[str, Writer] = {
    ".npy": numpy_formats.write_npy,
    ".npz": numpy_formats.write_npz,
    ".safetensors": safetensors.write,
}
# What the readers raise for a damaged file. NumPy parses a header as Python, and zipfile refuses an unknown version,
# method or encryption with a RuntimeError.
_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, EOFError, SyntaxError, RuntimeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def writer_for(path: PurePath) -> Writer:
    if path.suffix.lower() not in _WRITERS:
        raise InvalidArgumentError(f"cannot tell the format of {path}; end its name in {', '.join(_WRITERS)}")
    return _WRITERS[path.suffix.lower()]


def data_bytes(writer: Writer, contents: Contents) -> int:
    written = contents.distinct if writer is safetensors.write else contents.arrays
    return sum(x.nbytes for x in written.values())


@contextlib.contextmanager
def loading(path: object) -> Iterator[None]:
    """Whatever shows that the file is damaged becomes an error that names it."""
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, TensorwireError) and str(error).startswith(("cannot load ", "cannot read ")):
            raise
        kind = type(error) if isinstance(error, TensorwireError) else InvalidArgumentError
        raise kind(f"cannot load {path}: {error}") from None


def read(path: Path, opener: Opener) -> Archive:
    """A file's first bytes tell its format. `path` may also be a sharded checkpoint's index or folder."""
    if path.is_dir():
        path = shards.checkpoint_in(path, opener)
    file = opener(path)
    pickles.refuse(file, path.name)
    start = file.read(9)
    if start.startswith(numpy_formats.MAGIC):
        return numpy_formats.read_npy(file, path.name)
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return numpy_formats.read_npz(zipfile.ZipFile(file))
    if safetensors.starts(start):
        return safetensors.read(file)
    if path.suffix.lower() == ".json":
        return shards.read(start + file.read(), path.parent, opener)
    raise ValueError("it is not a .npy, .npz or .safetensors file, or the index of a checkpoint")
