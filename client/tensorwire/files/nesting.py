"""How a file's tensors were nested: the description that is saved with them, and the value that it gives back.

Another tool may have added, removed or renamed tensors and kept the description, so the tensors have the last word.
"""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorwire import tree
from tensorwire.connection.sites import warn
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import host_array
from tensorwire.tensor.foreign import remote_value
from tensorwire.tensor.ties import is_array
from tensorwire_shared.errors import brief
from tensorwire_shared.formats import numpy_formats, safetensors
from tensorwire_shared.formats.archive import Contents, Stored
from tensorwire_shared.places import Layout

VERSION = 1
_RESERVED = (safetensors.METADATA, numpy_formats.STRUCTURE)


def taken_apart(value: Any) -> Contents:
    """What a file is to hold. A tied tensor goes by its first name, and its other names are aliases."""
    firsts, plain = tree.to_plain(value)
    sources = list(map(_source, firsts))
    leaves, structure = tree.flatten(tree.from_plain(plain, sources))  # in which only tied leaves are one object
    names: dict[int, str] = {}
    arrays: dict[str, Any] = {}
    aliases: dict[str, str] = {}
    positions: list[tuple[int, str]] = []
    for position, (leaf, keys) in enumerate(zip(leaves, tree.paths(structure))):
        if not is_array(leaf):
            continue
        name = _dotted(keys, arrays, _RESERVED)
        arrays[name] = leaf
        if id(leaf) in names:
            aliases[name] = names[id(leaf)]
            positions.append((position, name))
        else:
            names[id(leaf)] = name
    layouts = {name: x.layout.value for name, x in arrays.items() if isinstance(x, Tensor) and x.layout is Layout.NHWC}
    fields = {"version": VERSION, "tree": plain, "names": list(names.values()), "layouts": layouts}
    if positions:
        fields["aliases"] = positions
    is_flat = isinstance(value, dict) and list(value) == list(arrays) and not layouts and not aliases
    return Contents(arrays, aliases, json.dumps(fields), is_flat)


def _source(x: Any) -> Any:
    """A new object for its data, which stays where it is."""
    if isinstance(x, Tensor):
        return x.detach()
    value = remote_value(x)
    return host_array(x).view() if value is None else Tensor(value)


def _dotted(keys: tuple[Any, ...], *taken: Container[str]) -> str:
    """A name that other programs can read: the keys, joined by dots."""
    name = ".".join(map(str, keys)).replace("\0", "_") or "tensor"
    while any(name in names for names in taken):
        name += "_"
    return name


@dataclass(frozen=True)
class _Named:
    """Stands for a tensor in a nested value."""

    name: str


class Nesting(NamedTuple):
    leaves: list[Any]  # plain values, and a _Named for each tensor
    structure: tree.Structure
    layouts: dict[str, str]
    aliases: dict[str, str]

    @property
    def names(self) -> list[str]:
        return [leaf.name for leaf in self.leaves if isinstance(leaf, _Named)]


def parse(description: str) -> Nesting:
    fields = json.loads(description)
    if fields["version"] > VERSION:
        raise ValueError(f"its format version {fields['version']} needs a newer Tensorwire")
    leaves, structure = tree.flatten(tree.from_plain(fields["tree"], [_Named(name) for name in fields["names"]]))
    aliases = {}
    for position, alias in fields.get("aliases", ()):
        aliases[alias] = leaves[position].name
        leaves[position] = _Named(alias)
    return Nesting(leaves, structure, dict(fields["layouts"]), aliases)


def still_tied(aliases: Mapping[str, str], stored: Mapping[str, Stored]) -> dict[str, str]:
    """The aliases that no edit has removed, or given other data."""
    tied = {}
    for alias, name in aliases.items():
        if name in stored and stored[name].stands_for(stored.get(alias)):
            tied[alias] = name
    return tied


def put_together(nesting: Nesting, tensors: dict[str, Tensor], source: str) -> Any:
    """The value that was saved, with the tensors that the file holds now."""
    names = set(nesting.names)
    removed = [name for name in nesting.names if name not in tensors]
    added = {name: x for name, x in tensors.items() if name not in names}
    leaves = [tensors.get(leaf.name, leaf) if isinstance(leaf, _Named) else leaf for leaf in nesting.leaves]
    value = tree.unflatten(nesting.structure, leaves)
    if not removed and not added:
        return value
    changes = f"no longer holds {brief(removed)}" if removed else f"also holds {brief(list(added))}"
    _drop_removed(value)
    has_gaps = any(isinstance(leaf, _Named) for leaf in tree.flatten(value)[0])
    if has_gaps or (added and not (isinstance(value, dict) and added.keys().isdisjoint(value))):
        warn(f"{source} was edited and {changes}; its nesting does not fit, so it is loaded as a dict by dotted names")
        return with_plain_values(nesting, tensors)
    if removed:
        warn(f"{source} was edited and {changes}")
    return value | added if added else value


def _drop_removed(value: Any) -> None:
    """Only from dicts: in a list, the later items would move."""
    if isinstance(value, dict):
        for key in [key for key, item in value.items() if isinstance(item, _Named)]:
            del value[key]
    if (found := tree.contents(value)) is not None:
        for child in found[1]:
            _drop_removed(child)


def with_plain_values(nesting: Nesting, named: dict[str, Any]) -> dict[str, Any]:
    """`named`, and the numbers and strings that were saved, under their dotted names."""
    flat = dict(named)
    for leaf, keys in zip(nesting.leaves, tree.paths(nesting.structure)):
        if not isinstance(leaf, _Named):
            flat[_dotted(keys, flat)] = leaf
    return flat
