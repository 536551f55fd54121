"""A team's users file: TOML with each user's hashed token, limits and role."""

import contextlib
import difflib
import hashlib
import os
import re
import secrets
import tempfile
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from tensorwire_shared.errors import InvalidArgumentError, NotFoundError, UnsupportedError, brief
from tensorwire_shared.limits import check_name, parse_size
from tensorwire_shared.places import Place

FORMAT_VERSION = 1
DEFAULT = "default"  # in a table of limits: every place that is not named


class Entry(NamedTuple):
    digest: str
    memory: Mapping[str, int]
    admin: bool
    disk: int | None = None

    def limit(self, place: Place) -> int | None:
        return self.memory.get(place, self.memory.get(DEFAULT))


def digest_of(token: str) -> str:
    """A token is 256 random bits, so a fast hash is enough."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _by_place(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    for name, size in pairs:
        place = DEFAULT if name.strip().lower() in ("", DEFAULT) else str(Place(name))
        if place in sizes:
            raise InvalidArgumentError(f"there are two {place} limits, {brief(sizes[place])} and {brief(size)}")
        sizes[place] = size
    return sizes


def _limits(memory: Any) -> dict[str, int]:
    sizes = _by_place(memory.items()) if isinstance(memory, dict) else {DEFAULT: memory}
    return {place: parse_size(size) for place, size in sizes.items()}


def _entries(document: dict[str, Any]) -> dict[str, Entry]:
    version, users = document.pop("format", FORMAT_VERSION), document.pop("users", {})
    if version != FORMAT_VERSION:
        raise ValueError(f"its format is {brief(version)}, and this Tensorwire reads format {FORMAT_VERSION}")
    if document or not isinstance(users, dict):
        raise ValueError(f"each user belongs in a table [users.NAME], unlike {brief(next(iter(document), 'users'))}")
    entries = {}
    for name, fields in users.items():
        try:
            if not isinstance(fields, dict) or not fields.keys() <= {"token_sha256", "memory", "disk", "admin"}:
                raise ValueError("the fields are token_sha256, memory, disk and admin")
            digest, admin = str(fields.get("token_sha256")).strip().lower(), fields.get("admin", False)
            if not re.fullmatch("[0-9a-f]{64}", digest):
                raise ValueError("token_sha256 must be 64 hex digits, as `tensorwire token add` writes it")
            if not isinstance(admin, bool):
                raise ValueError("admin must be true or false, without quotes")
            disk = parse_size(fields["disk"]) if "disk" in fields else None
            entries[check_name(name, "a user's name")] = Entry(digest, _limits(fields.get("memory", {})), admin, disk)
        except ValueError as error:
            raise ValueError(f"user {brief(name)}: {error}") from None
    if len({entry.digest for entry in entries.values()}) < len(entries):
        raise ValueError("two users have the same token")
    return entries


def _load(path: Path, may_be_empty: bool = True) -> tuple[str, dict[str, Entry]]:
    try:
        text = path.read_text("utf-8-sig")
        document = tomllib.loads(text)
        if not (document or may_be_empty):
            raise ValueError(f"it is empty; to have no users, leave the line format = {FORMAT_VERSION}")
        return text, _entries(document)
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"the users file {path} must be saved as UTF-8") from None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the users file {path}: {error.strerror}") from None
    except ValueError as error:
        raise InvalidArgumentError(f"the users file {path} is not valid: {error}") from None


def read(path: Path, may_be_empty: bool = True) -> dict[str, Entry]:
    return _load(path.expanduser(), may_be_empty)[1]


@dataclass
class _Draft:
    text: str
    entries: dict[str, Entry]  # what the text has to say once it is edited


@contextlib.contextmanager
def _editing(path: Path, create: bool = False) -> Iterator[_Draft]:
    path = path.expanduser().resolve()
    try:
        with _locked(path.parent):
            text, entries = ("", {}) if create and not path.exists() else _load(path)
            if "format" not in tomllib.loads(text):
                text = f"format = {FORMAT_VERSION}\n{text}"
            draft = _Draft(text.removesuffix("\n") + "\n", entries)
            yield draft
            with contextlib.suppress(ValueError):
                if _entries(tomllib.loads(draft.text)) == draft.entries:
                    _replace(path, draft.text)
                    return
            raise InvalidArgumentError(f"cannot edit {path} as it is laid out; give each user a table [users.NAME]")
    except OSError as error:
        raise InvalidArgumentError(f"cannot write the users file {path}: {error.strerror}") from None


def _replace(path: Path, text: str) -> None:
    """Atomically, and with the old file's mode and owner."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        try:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
            if path.exists():
                os.chmod(file.name, path.stat().st_mode)
                with contextlib.suppress(PermissionError):
                    os.chown(file.name, path.stat().st_uid, path.stat().st_gid)
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """So that two commands at once do not lose one's change. The folder is locked, since the file is replaced."""
    if os.name != "posix":
        raise UnsupportedError("run `tensorwire token` on the server's machine, which is not Windows")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def add(path: Path, name: str, memory: Sequence[str], admin: bool, disk: str | None = None) -> str:
    """Add a user, and give their token. Each of `memory` is SIZE, PLACE=SIZE, or a list of these with commas."""
    name = check_name(name.strip(), "a user's name")
    parts = (part.rpartition("=") for given in memory for part in given.split(","))
    sizes = _by_place((place, size.strip()) for place, _, size in parts)
    token = f"tw_{secrets.token_urlsafe(32)}"
    entry = Entry(digest_of(token), _limits(sizes), admin, None if disk is None else parse_size(disk))
    fields: dict[str, Any] = {"token_sha256": entry.digest, "admin": admin}
    if sizes:
        fields["memory"] = sizes[DEFAULT] if list(sizes) == [DEFAULT] else sizes
    if disk is not None:
        fields["disk"] = disk.strip()
    with _editing(path, create=True) as draft:
        if name in draft.entries:
            raise InvalidArgumentError(f"{path} already has the user {name!r}; revoke their token first")
        draft.text += "\n" + tomlkit.dumps({"users": {name: fields}})
        draft.entries[name] = entry
    return token


def revoke(path: Path, given: str) -> str:
    """Remove the user who has this name or this token, and give their name."""
    with _editing(path) as draft:
        entries = draft.entries
        owners = (name for name, entry in entries.items() if entry.digest == digest_of(given.strip()))
        name = given if given in entries else next(owners, given.strip())
        if name not in entries:  # it is not repeated, since it may be a token
            raise NotFoundError(f"{path} has no such user; it has {brief(list(entries), 200) if entries else 'none'}")
        document: Any = tomlkit.parse(draft.text)
        del document["users"][name], entries[name]
        # To tomlkit, the comment above the next user is the end of this one's table, so comments are put back.
        lines = difflib.ndiff(draft.text.splitlines(True), tomlkit.dumps(document).splitlines(True))
        draft.text = "".join(line[2:] for line in lines if line[0] in " +" or re.match(r"-\s+#", line))
    return name
