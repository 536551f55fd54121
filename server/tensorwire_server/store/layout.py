"""The data folder as a whole. docs/deployment.md has its layout."""

import fcntl
import hashlib
import os
import re
from pathlib import Path

from tensorwire_shared.errors import InvalidArgumentError, brief
from tensorwire_shared.remote_paths import COMMON

FORMAT_VERSION = 1
_VERSION_FILE = "tensorwire-format"


def file_name(name: str) -> str:
    """For a user's or a program's name. No two share one, even where the file system ignores case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_.@-]{0,63}", name):
        return name
    return f"{re.sub('[^A-Za-z0-9]', '_', name)[:32]}~{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def is_draft(path: Path) -> bool:
    """Whether it has a name that the server would have given it."""
    return bool(re.fullmatch(r"(upload-[0-9a-z]{8,64}|[0-9a-f]{16})\.[0-9]+", path.name))


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folders(folder: Path) -> None:
    """They are on disk when this returns."""
    if not folder.is_dir():
        make_folders(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        sync_folder(folder.parent)


def take_over(given: Path) -> Path:
    """Make or check the folder, hold it until this process ends, and clear away what an earlier server left."""
    root = given.expanduser().resolve()
    try:
        root.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        marker = root / _VERSION_FILE
        version = marker.read_text("utf-8-sig", errors="replace").strip() if marker.exists() else ""
        if not version:
            marker.write_text(f"{FORMAT_VERSION}\n")
        elif version != str(FORMAT_VERSION):
            raise InvalidArgumentError(
                f"the data folder {given} has format {brief(version)}, and this Tensorwire reads {FORMAT_VERSION}"
            )
        if not (root / COMMON).is_symlink():
            (root / COMMON).mkdir(exist_ok=True)
        make_folders(root / "users")
        if not os.access(root / "users", os.W_OK):
            raise InvalidArgumentError(f"cannot use the data folder {given}: its users/ cannot be written")
        for draft in filter(is_draft, root.glob("users/*/drafts/*")):
            draft.unlink()
    except BlockingIOError:
        raise InvalidArgumentError(f"another server is using the data folder {given}") from None
    except OSError as error:
        raise InvalidArgumentError(f"cannot use the data folder {given}: {error.strerror}") from None
    return root
