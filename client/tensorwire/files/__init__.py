"""Tensors in files on the client's disk: .npy, .npz and .safetensors. Only a piece is in memory at a time."""

import contextlib
import json
import os
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from tensorwire import tree
from tensorwire.core import progress
from tensorwire.files import numpy_formats, safetensors
from tensorwire.files.atomic import replacing
from tensorwire.files.streams import Stored, send
from tensorwire.functions.creation import asarray
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import host_array
from tensorwire.tensor.scope import entering, no_grad
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError, TensorwireError
from tensorwire_shared.places import Layout

__all__ = ["load", "save"]

STRUCTURE_VERSION = 1
_WRITERS = {".npy": numpy_formats.write_npy, ".npz": numpy_formats.write_npz, ".safetensors": safetensors.write}
# What the readers raise for a damaged file. NumPy parses a header as Python, and zipfile refuses an unknown version,
# method or encryption with a RuntimeError.
_DAMAGE = (
    *(ValueError, KeyError, TypeError, AttributeError, EOFError, SyntaxError, RuntimeError),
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
    leaves, plain = tree.to_plain(value, _is_array)
    if suffix == ".npy" and plain != 0:
        raise InvalidArgumentError("a .npy file holds one tensor; save containers as .npz or .safetensors")
    leaves = [x.detach() if isinstance(x, Tensor) else host_array(x) for x in leaves]
    named = dict(zip(_names(value), leaves))
    layouts = {name: x.layout.value for name, x in named.items() if getattr(x, "layout", None) is Layout.NHWC}
    is_flat = isinstance(value, dict) and list(value) == list(named) and suffix == ".npz" and not layouts
    described = {"version": STRUCTURE_VERSION, "tree": plain, "names": list(named), "layouts": layouts}
    with (
        entering(None),
        no_grad(),
        progress.bar(Path(path).name, sum(x.nbytes for x in leaves)),
        replacing(path) as file,
    ):
        _WRITERS[suffix](file, named, None if is_flat else json.dumps(described))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | np.generic)


def _names(value: Any) -> list[str]:
    """A name for each tensor that other programs can read: its keys, joined by dots."""
    leaves, structure = tree.flatten(value)
    names: dict[str, None] = {}
    for leaf, keys in zip(leaves, tree.paths(structure)):
        if _is_array(leaf):
            name = ".".join(map(str, keys)).replace("\0", "_") or "tensor"
            while name in names or name in (safetensors.METADATA, numpy_formats.STRUCTURE):
                name += "_"
            names[name] = None
    return list(names)


def load(path: str | os.PathLike[str], *, device: object = None) -> Any:
    """Upload a file's tensors to a place. Gives what `save` was given, or for another program's archive, a dict."""
    file = Path(path).expanduser()
    with open(file, "rb") as stream:
        start = stream.read(9)
    closing = contextlib.ExitStack()
    try:
        if start.startswith(numpy_formats.MAGIC):
            stored, structure = {"": numpy_formats.read_npy(file)}, None
        elif start.startswith((b"PK\3\4", b"PK\5\6")):
            stored, structure = numpy_formats.read_npz(closing.enter_context(zipfile.ZipFile(file)))
        elif start[8:] == b"{":
            stored, structure = safetensors.read(file)
        else:
            raise ValueError("it is not a .npy, .npz or .safetensors file")
        described = None if structure is None else json.loads(structure)
        if described is not None and described["version"] > STRUCTURE_VERSION:
            raise ValueError(f"its format version {described['version']} needs a newer Tensorwire")
        tensors = _upload(file.name, stored, device)
        if described is None:
            return tensors[""] if start.startswith(numpy_formats.MAGIC) else tensors
        listed = [asarray(tensors[name], layout=described["layouts"].get(name)) for name in described["names"]]
        return tree.from_plain(described["tree"], listed)
    except _DAMAGE as error:
        kind = type(error) if isinstance(error, TensorwireError) else InvalidArgumentError
        raise kind(f"cannot load {path}: {error}") from None
    finally:
        closing.close()


def _upload(label: str, stored: dict[str, Stored], device: object) -> dict[str, Tensor]:
    with entering(None), progress.bar(label, sum(entry.nbytes for entry in stored.values())):
        return {name: send(entry, device) for name, entry in stored.items()}
