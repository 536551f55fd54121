"""A checkpoint in several safetensors files, with the JSON index that Hugging Face's libraries write."""

import json
from pathlib import Path, PureWindowsPath

from tensorwire_shared.errors import InvalidTypeError, brief
from tensorwire_shared.formats import pickles, safetensors
from tensorwire_shared.formats.archive import Archive, Opener, Stored

_INDEX = ".index.json"


def checkpoint_in(folder: Path, opener: Opener) -> Path:
    """The folder's one index, or else its one safetensors file."""
    files = sorted(folder.glob("[!.]*.safetensors"))
    indexes = sorted(folder.glob(f"[!.]*.safetensors{_INDEX}"))
    unsharded = [file for file in files if file.with_name(file.name + _INDEX) in indexes]
    found = indexes + unsharded if indexes else files
    if len(found) == 1:
        if not indexes and found[0].match("*-[0-9]*-of-[0-9]*.safetensors"):
            raise ValueError(f"it holds the shard {brief(found[0].name)}, but no index")
        return found[0]
    if found:
        raise ValueError(f"it holds {brief([file.name for file in found])}; name the file or index to load")
    for file in sorted(folder.iterdir()):
        if file.suffix in pickles.SUFFIXES and file.is_file():
            pickles.refuse(opener(file), file.name)
    raise ValueError("the folder holds no .safetensors file")


def read(index: bytes, folder: Path, opener: Opener) -> Archive:
    """Every tensor of every shard. If several shards hold a name, the index says which one counts."""
    fields = json.loads(index)
    homes = fields.get("weight_map") if isinstance(fields, dict) else None
    if not isinstance(homes, dict) or not all(isinstance(shard, str) for shard in homes.values()):
        raise ValueError("it is not a checkpoint's index, which has a weight_map from names to files")
    paths = {shard: _inside(folder, shard) for shard in homes.values()}
    stored: dict[str, Stored] = {}
    aliases: dict[str, str] = {}
    descriptions: list[str] = []
    for shard, path in paths.items():
        archive = _read_shard(shard, path, opener)
        for name, entry in archive.stored.items():
            if name in stored and name not in homes:
                raise ValueError(f"several shards hold {brief(name)}, and the index does not list it")
            if homes.get(name, shard) == shard:
                stored[name] = entry
        aliases |= archive.aliases
        descriptions += [text for text in archive.descriptions if text not in descriptions]
    aliases |= safetensors.aliases_in(fields.get("metadata") or {}, stored)
    for name, shard in homes.items():
        if name not in stored and aliases.get(name) not in stored:
            raise ValueError(f"the index puts {brief(name)} in {brief(shard)}, which does not hold it")
    return Archive(stored, aliases, descriptions, "shards")


def _inside(folder: Path, shard: str) -> Path:
    """Only the name is checked: in a Hugging Face cache, each file is a link to somewhere else."""
    name = PureWindowsPath(shard)  # which knows both separators, and drives
    if name.anchor or ".." in name.parts:
        raise ValueError(f"the shard {brief(shard)} is outside the index's folder")
    return folder / shard


def _read_shard(shard: str, path: Path, opener: Opener) -> Archive:
    if not path.is_file():
        raise ValueError(f"the shard {brief(shard)} is missing")
    file = opener(path)
    pickles.refuse(file, path.name)
    try:
        return safetensors.read(file)
    except InvalidTypeError:
        raise
    except ValueError as error:
        raise ValueError(f"the shard {brief(shard)}: {error}") from None
