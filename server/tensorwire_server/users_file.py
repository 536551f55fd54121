"""A team's users file: TOML with each user's hashed token, memory limits and role."""

import contextlib
import hashlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from tensorwire_shared.errors import InvalidArgumentError, NotFoundError, brief
from tensorwire_shared.limits import check_name, parse_size
from tensorwire_shared.places import Place

FORMAT_VERSION = 1
DEFAULT = "default"  # in a table of limits: every place that is not named


class Entry(NamedTuple):
    digest: str
    memory: Mapping[str, int]
    admin: bool

    def limit(self, place: Place) -> int | None:
        return self.memory.get(place, self.memory.get(DEFAULT))


def digest_of(token: str) -> str:
    """A token is 256 random bits, so a fast hash is enough."""
    return hashlib.sha256(token.encode()).hexdigest()


def _limits(memory: Any) -> dict[str, int]:
    table = memory if isinstance(memory, dict) else {DEFAULT: memory}
    return {name if name == DEFAULT else Place(name): parse_size(size) for name, size in table.items()}


def _entries(document: dict[str, Any]) -> dict[str, Entry]:
    version, users = document.pop("format", FORMAT_VERSION), document.pop("users", {})
    if version != FORMAT_VERSION:
        raise ValueError(f"its format is {brief(version)}, and this Tensorwire reads format {FORMAT_VERSION}")
    if document or not isinstance(users, dict):
        raise ValueError(f"each user belongs in a table [users.NAME], unlike {brief(next(iter(document), 'users'))}")
    entries = {}
    for name, fields in users.items():
        try:
            if not isinstance(fields, dict) or not fields.keys() <= {"token_sha256", "memory", "admin"}:
                raise ValueError("the fields are token_sha256, memory and admin")
            digest, admin = str(fields.get("token_sha256")).strip().lower(), fields.get("admin", False)
            if not re.fullmatch("[0-9a-f]{64}", digest):
                raise ValueError("token_sha256 must be 64 hex digits, as `tensorwire token add` writes it")
            if not isinstance(admin, bool):
                raise ValueError("admin must be true or false, without quotes")
            entries[check_name(name, "a user's name")] = Entry(digest, _limits(fields.get("memory", {})), admin)
        except ValueError as error:
            raise ValueError(f"user {brief(name)}: {error}") from None
    if len({entry.digest for entry in entries.values()}) < len(entries):
        raise ValueError("two users have the same token")
    return entries


def _load(path: Path) -> tuple[tomlkit.TOMLDocument, dict[str, Entry]]:
    try:
        document = tomlkit.parse(path.read_text("utf-8-sig"))
        return document, _entries(document.unwrap())
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the users file {path}: {error.strerror}") from None
    except (ValueError, tomlkit.exceptions.TOMLKitError) as error:
        raise InvalidArgumentError(f"the users file {path} is not valid: {error}") from None


def read(path: Path) -> dict[str, Entry]:
    return _load(path)[1]


@contextlib.contextmanager
def _editing(path: Path, create: bool = False) -> Iterator[Any]:
    """The file's table of users. It is written back atomically, with its comments, mode and owner."""
    path = path.expanduser().resolve()
    try:
        with _locked(path.parent):
            document = tomlkit.parse(f"format = {FORMAT_VERSION}\n") if create and not path.exists() else _load(path)[0]
            yield document.setdefault("users", tomlkit.table(is_super_table=True))
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
                try:
                    file.write(tomlkit.dumps(document))
                    file.flush()
                    os.fsync(file.fileno())
                    if path.exists():
                        os.chmod(file.name, path.stat().st_mode)
                        with contextlib.suppress(PermissionError, AttributeError):
                            os.chown(file.name, path.stat().st_uid, path.stat().st_gid)
                    os.replace(file.name, path)
                finally:
                    Path(file.name).unlink(missing_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write the users file {path}: {error.strerror}") from None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """So that two commands at once do not lose one's change. The folder is locked, since the file is replaced."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def add(path: Path, name: str, memory: Sequence[str], admin: bool) -> str:
    """Add a user, and give their token. Each of `memory` is SIZE, or PLACE=SIZE."""
    check_name(name, "a user's name")
    sizes = {
        str(Place(place)) if place else DEFAULT: size.strip() for place, _, size in (m.rpartition("=") for m in memory)
    }
    _limits(sizes)
    token = f"tw_{secrets.token_urlsafe(32)}"
    with _editing(path, create=True) as users:
        if name in users:
            raise InvalidArgumentError(f"{path} already has the user {name!r}; revoke their token first")
        limits = {"memory": sizes[DEFAULT] if list(sizes) == [DEFAULT] else sizes} if sizes else {}
        users[name] = {"token_sha256": digest_of(token), "admin": admin, **limits}
    return token


def revoke(path: Path, name: str) -> None:
    with _editing(path) as users:
        if name not in users:
            raise NotFoundError(f"{path} has no user {brief(name)}")
        del users[name]
