"""Tensors in files, on the client's disk or on the server's: .npy, .npz and .safetensors."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorwire.core.session import Session
from tensorwire.files import local, nesting, selection
from tensorwire.files import remote as on_server
from tensorwire.functions.creation import asarray
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.ops import destination
from tensorwire.tensor.scope import entering, no_grad
from tensorwire.tensor.ties import is_array
from tensorwire_shared import formats
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError
from tensorwire_shared.formats.parts import Part
from tensorwire_shared.places import Place
from tensorwire_shared.remote_paths import remote_path

__all__ = ["load", "save"]


def save(path: Any, value: Any, *, remote: bool = False) -> None:
    """Write a tensor, or nested lists, tuples and dicts of tensors, numbers and strings, in the format of the suffix.

    The file is replaced atomically. A .npy file holds one tensor. The arguments may come in either order.
    With `remote`, the file is in the user's folder on the server.
    """
    if not isinstance(path, str | os.PathLike):
        path, value = value, path
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError("save needs a file's name, as a string or a Path; an open file cannot be replaced whole")
    name = remote_path(path) if remote else Path(path)
    writer = formats.writer_for(name)
    contents = nesting.taken_apart(value)
    if name.suffix.lower() == ".npy" and not is_array(value):
        raise InvalidArgumentError("a .npy file holds one tensor; save containers as .npz or .safetensors")
    with entering(None), no_grad():
        if remote:
            on_server.save(remote_path(path), contents)
        else:
            local.save(Path(path), writer, contents)


def load(
    path: str | os.PathLike[str],
    *,
    device: object = None,
    remote: bool = False,
    name: str | Iterable[str] | None = None,
    index: Any = None,
) -> Any:
    """A file's tensors, on a place. Gives what `save` was given, or for another program's archive, a dict.

    A checkpoint in shards is loaded by its index file or its folder. With `remote`, the file is on the server.
    `name` picks one tensor, or with a list a dict of them. `index`, such as np.s_[:100], reads only that slice of each.
    """
    where = remote_path(path) if remote else None
    with formats.loading(where or path), contextlib.ExitStack() as files:
        file = None if remote else local.LocalFile(Path(path).expanduser(), files)
        with entering(None):
            session, place = destination(device)
            assert session is not None and place is not None
            source = file or on_server.RemoteFile(session, remote_path(path))
            nestings = [nesting.parse(description) for description in source.archive.descriptions]
            named = _tensors(source, nestings, session, place, name, index)
        if source.archive.kind == "array" or isinstance(name, str):
            return next(iter(named.values()))
        if name is not None:
            return named
        if nestings and source.archive.kind != "shards":
            return nesting.put_together(nestings[0], named, str(path))
        for described in nestings:
            named = nesting.with_plain_values(described, named)
        return named


def _tensors(
    source: local.LocalFile | on_server.RemoteFile,
    nestings: list[nesting.Nesting],
    session: Session,
    place: Place,
    name: str | Iterable[str] | None,
    index: Any,
) -> dict[str, Tensor]:
    """A tensor for each name and alias that is wanted."""
    archive = source.archive
    aliases = dict(archive.aliases)
    layouts: dict[str, str] = {}
    for described in nestings:
        aliases |= described.aliases
        layouts |= described.layouts
    aliases = nesting.still_tied(aliases, archive.stored)
    homes = {key: aliases.get(key, key) for key in selection.chosen(archive, aliases, name)}
    parts, afters = {}, {}
    for key in homes.values():
        stored = archive.stored[key]
        parts[key], afters[key] = (Part.whole(stored), ()) if index is None else selection.sliced(stored, index)
    tensors = {}
    for (key, part), value in zip(parts.items(), source.load(session, place, parts)):
        x = Tensor(value).T.detach() if part.stored.fortran else Tensor(value)
        keeps_axes = all(isinstance(item, slice) for item in afters[key])
        if any(item != slice(None) for item in afters[key]):
            x = x[afters[key]].detach()
        tensors[key] = asarray(x, layout=layouts.get(key) if keeps_axes else None)
    return {key: tensors[home] for key, home in homes.items()}
