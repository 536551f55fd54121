"""Writing a file in a user's folder so that it is whole or as it was, and within their limit.

A draft's name has the size that it is to reach, and its writer holds a lock on it. So both processes can count the room
that is promised, and the system itself says which drafts are litter. Those never count against the user.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import time
from pathlib import Path
from typing import Self

from tensorwire_server.store.home import Home, charge_for
from tensorwire_server.store.layout import is_draft, make_folders, sync_folder
from tensorwire_shared.errors import CancelledError, DiskError
from tensorwire_shared.limits import format_size

_RESUMABLE, _KEPT_SECONDS = "upload-", 24 * 3600


def _path(home: Home, upload: str | None, size: int) -> Path:
    return home.folder / "drafts" / f"{_RESUMABLE + upload if upload else secrets.token_hex(8)}.{size}"


def received(home: Home, upload: str) -> int:
    """How much there is of a draft that can be resumed."""
    with home.locked():
        return max((path.stat().st_size for path in home.folder.glob(f"drafts/{_RESUMABLE}{upload}.*")), default=0)


def _is_held(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Draft:
    """Leaving its context without `commit` discards it. With the name of an `upload`, `pause` keeps it instead."""

    def __init__(
        self, home: Home, target: Path, label: object, size: int, upload: str | None = None, offset: int = 0
    ) -> None:
        self._home, self._target, self._label, self._size = home, Path(os.path.realpath(target)), label, size
        self._path = _path(home, upload, size)
        with home.locked():
            if target.is_dir():
                raise IsADirectoryError
            make_folders(self._path.parent)
            exists = self._path.exists()
            if (exists and _is_held(self._path)) or offset > (self._path.stat().st_size if exists else 0):
                raise CancelledError(f"the upload of {label} is not at offset {offset}; ask again where it is")
            self._make_room(size, size - offset)
            self.file = self._path.open("r+b" if exists else "xb")
            fcntl.flock(self.file, fcntl.LOCK_EX)
        self.file.truncate(offset)
        self.file.seek(offset)

    def commit(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        with self._home.locked():
            self._make_room(os.fstat(self.file.fileno()).st_size, 0)
            make_folders(self._target.parent)
            if self._target.is_file():
                shutil.copymode(self._target, self._path)
            os.replace(self._path, self._target)
            sync_folder(self._target.parent)
            self.file.close()

    def pause(self) -> None:
        self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        if not self.file.closed:
            with contextlib.suppress(OSError), self._home.locked(), self.file:  # closing meets a full disk again
                self._path.unlink()

    def _make_room(self, size: int, unwritten: int) -> None:
        """The file that is replaced does not count, or a checkpoint of over half the limit could be saved only once."""
        home, promised, paused = self._home, 0, []
        for path in filter(is_draft, self._path.parent.iterdir()):
            if path == self._path:
                continue
            if _is_held(path):
                promised += charge_for(int(path.suffix[1:]))
            elif path.name.startswith(_RESUMABLE) and time.time() - path.stat().st_mtime < _KEPT_SECONDS:
                paused.append(path)
            else:
                path.unlink()
        is_tight = False
        if home.limit is not None:
            replaced = charge_for(self._target.stat().st_size) if self._target.is_file() else 0
            new_folders = [p for p in self._target.parents if home.files in p.parents and not p.exists()]
            free = home.limit - home.used() - promised + replaced - charge_for(0) * len(new_folders)
            if charge_for(size) > max(free, replaced):
                raise DiskError(
                    f"cannot write {self._label} on the server: it takes {format_size(charge_for(size))}, and "
                    f"{format_size(max(free, 0))} of your {format_size(home.limit)} is free"
                )
            is_tight = size + sum(charge_for(path.stat().st_size) for path in paused) > free
        is_full = unwritten > shutil.disk_usage(home.folder).free
        for path in [*paused * (is_tight or is_full), *(home.folder.glob("cache/*") if is_full else ())]:
            path.unlink(missing_ok=True)
        if is_full and unwritten > (free := shutil.disk_usage(home.folder).free):
            raise DiskError(
                f"cannot write {self._label} on the server: it takes {format_size(size)}, and the disk has "
                f"{format_size(free)} free"
            )
