"""Tensors in files on the client's disk: .npy, .npz and .safetensors. Only a piece is in memory at a time."""

import contextlib
import os
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

from tensorwire.core import progress
from tensorwire.files import nesting, numpy_formats, pickles, safetensors, shards
from tensorwire.files.atomic import replacing
from tensorwire.files.streams import Archive, send
from tensorwire.functions.creation import asarray
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import entering, no_grad
from tensorwire.tensor.ties import is_array
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, TensorwireError

__all__ = ["load", "save"]

_WRITERS = {".npy": numpy_formats.write_npy, ".npz": numpy_formats.write_npz, ".safetensors": safetensors.write}
# What the readers raise for a damaged file. NumPy parses a header as Python, and zipfile refuses an unknown version,
# method or encryption with a RuntimeError.
_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, EOFError, SyntaxError, RuntimeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def save(path: Any, value: Any) -> None:
    """Write a tensor, or nested lists, tuples and dicts of tensors, numbers and strings, in the format of the suffix.

    The file is replaced atomically. A .npy file holds one tensor. The arguments may come in either order.
    """
    if not isinstance(path, str | os.PathLike):
        path, value = value, path
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError("save needs a file's name, as a string or a Path; an open file cannot be replaced whole")
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise InvalidArgumentError(f"cannot tell the format of {path}; end its name in {', '.join(_WRITERS)}")
    contents = nesting.taken_apart(value)
    if suffix == ".npy" and not is_array(value):
        raise InvalidArgumentError("a .npy file holds one tensor; save containers as .npz or .safetensors")
    written = contents.distinct if suffix == ".safetensors" else contents.arrays
    with (
        entering(None),
        no_grad(),
        progress.bar(Path(path).name, sum(x.nbytes for x in written.values())),
        replacing(path) as file,
    ):
        _WRITERS[suffix](file, contents)


def load(path: str | os.PathLike[str], *, device: object = None) -> Any:
    """Upload a file's tensors to a place. Gives what `save` was given, or for another program's archive, a dict.

    A checkpoint in shards is loaded by its index file or its folder.
    """
    file = Path(path).expanduser()
    try:
        return _load(shards.checkpoint_in(file) if file.is_dir() else file, device)
    except _DAMAGE as error:
        kind = type(error) if isinstance(error, TensorwireError) else InvalidArgumentError
        raise kind(f"cannot load {path}: {error}") from None


def _load(file: Path, device: object) -> Any:
    pickles.refuse(file)
    with open(file, "rb") as stream:
        start = stream.read(9)
    if start.startswith(numpy_formats.MAGIC):
        return _upload(file.name, Archive({"": numpy_formats.read_npy(file)}, {}, []), [], device)[""]
    with contextlib.ExitStack() as closing:
        sharded = False
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            archive = numpy_formats.read_npz(closing.enter_context(zipfile.ZipFile(file)))
        elif safetensors.starts(start):
            archive = safetensors.read(file)
        elif file.suffix.lower() == ".json":
            archive, sharded = shards.read(file), True
        else:
            raise ValueError("it is not a .npy, .npz or .safetensors file, or the index of a checkpoint")
        nestings = [nesting.parse(description) for description in archive.descriptions]
        named = _upload(file.name, archive, nestings, device)
    if nestings and not sharded:
        return nesting.put_together(nestings[0], named, str(file))
    for described in nestings:
        named = nesting.with_plain_values(described, named)
    return named


def _upload(label: str, archive: Archive, nestings: list[nesting.Nesting], device: object) -> dict[str, Tensor]:
    """A tensor for each name and alias."""
    aliases = dict(archive.aliases)
    layouts: dict[str, str] = {}
    for described in nestings:
        aliases |= described.aliases
        layouts |= described.layouts
    aliases = nesting.still_tied(aliases, archive.stored)
    stored = {name: entry for name, entry in archive.stored.items() if name not in aliases}
    with entering(None), progress.bar(label, sum(entry.nbytes for entry in stored.values())):
        tensors = {name: asarray(send(entry, device), layout=layouts.get(name)) for name, entry in stored.items()}
    return tensors | {alias: tensors[name] for alias, name in aliases.items()}
