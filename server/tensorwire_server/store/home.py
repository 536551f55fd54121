"""One user's part of the data folder, and what they may see of the rest."""

import contextlib
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from tensorwire_server.store.layout import file_name, make_folders, sync_folder
from tensorwire_shared.errors import (
    DiskError,
    ForbiddenError,
    InvalidArgumentError,
    MissingFileError,
    TensorwireError,
    UnsupportedError,
    one_line,
)
from tensorwire_shared.limits import KIB
from tensorwire_shared.remote_paths import COMMON, is_plain_text

_LEAST_BYTES = 4 * KIB  # that a file or a folder counts for


class Entry(NamedTuple):
    name: str
    is_folder: bool
    bytes: int
    modified: float


def charge_for(nbytes: int) -> int:
    return max(nbytes, _LEAST_BYTES)


@contextlib.contextmanager
def explained(verb: str, path: object) -> Iterator[None]:
    """The system's errors as ours, with the user's name for the file in place of the server's."""
    start = f"cannot {verb} {path} on the server"
    try:
        yield
    except TensorwireError:
        raise
    except FileNotFoundError:
        raise MissingFileError(f"{start}: there is no such file or folder") from None
    except IsADirectoryError:
        raise InvalidArgumentError(f"{start}: it is a folder") from None
    except (NotADirectoryError, FileExistsError):
        raise InvalidArgumentError(f"{start}: one of its folders is a file") from None
    except PermissionError:
        raise ForbiddenError(f"{start}: the server's own account may not") from None
    except OSError as error:
        raise DiskError(f"{start}: {error.strerror or error}") from None


@dataclass(frozen=True)
class Home:
    root: Path
    user: str
    limit: int | None  # for files and programs together
    cache_limit: int

    @property
    def folder(self) -> Path:
        return Path(os.path.realpath(self.root / "users" / file_name(self.user)))

    @property
    def files(self) -> Path:
        return Path(os.path.realpath(self.folder / "files"))

    def readable(self, path: PurePosixPath) -> Path:
        if path.parts[:1] == (COMMON,):
            return self.root / path
        return self._confined(self.files / path)

    def writable(self, path: PurePosixPath) -> Path:
        if path.parts[:1] == (COMMON,):
            raise ForbiddenError(f"{path} cannot be changed: {COMMON}/ is the operator's, and read-only")
        if not path.parts:
            raise InvalidArgumentError("name a file inside your folder on the server")
        return self.readable(path)

    def _confined(self, found: Path) -> Path:
        if not Path(os.path.realpath(found)).is_relative_to(self.files):
            raise ForbiddenError(f"{found.relative_to(self.files)} is a link that leads out of your folder")
        return found

    def open(self, found: Path) -> IO[bytes]:
        """A file at or below what `readable` gave. A pipe or a device could keep a reader for ever."""
        if not found.is_relative_to(self.root / COMMON):
            self._confined(found)
        if not (stat.S_ISREG(mode := found.stat().st_mode) or stat.S_ISDIR(mode)):
            raise ForbiddenError(f"{found.name} is not a regular file")
        return found.open("rb")

    def entries(self, path: PurePosixPath, after: str, count: int) -> tuple[list[Entry], list[str]]:
        """The first of a folder's whose names come after `after`. A file is its own only entry.

        Also, with escapes, the names that cannot be read: links that lead nowhere, and bytes that are no text.
        """
        with explained("list", path):
            found = self.readable(path)
            if found.is_file():
                names, path = [path.name], path.parent
            elif path.parts:
                names = os.listdir(found)
            else:
                names = list({COMMON, *(os.listdir(found) if found.exists() else ())})
        entries: list[Entry] = []
        unreadable = []
        for name in sorted(name for name in names if name > after):
            try:
                if not is_plain_text(name) or "\\" in name:
                    raise PermissionError
                about = self.readable(path / name).stat()
                is_folder = stat.S_ISDIR(about.st_mode)
                entries.append(Entry(name, is_folder, 0 if is_folder else about.st_size, about.st_mtime))
            except OSError:
                if os.path.lexists(found / name):  # or else it has just gone
                    unreadable.append(one_line(name))
            if len(entries) == count:
                break
        return entries, unreadable[:count]

    def remove(self, path: PurePosixPath, recursive: bool) -> None:
        """A folder goes with the last thing in it."""
        with explained("remove", path), self.locked():
            is_link = path.parts[:1] != (COMMON,) and (self.files / path).is_symlink()  # wherever it leads
            found = self._confined((self.files / path).parent) / path.name if is_link else self.writable(path)
            if found.is_symlink() or not found.is_dir():
                found.unlink()
            elif recursive:
                shutil.rmtree(found)
            else:
                raise InvalidArgumentError(f"{path} is a folder; removing it with all that it holds takes --recursive")
            folder = found.parent
            while folder != self.files and not folder.is_symlink() and not any(folder.iterdir()):
                folder.rmdir()
                folder = folder.parent
            sync_folder(folder)

    def used(self) -> int:
        """Counted afresh each time, since the operator may add or remove files too."""
        total = 0
        for top in self.files, self.folder / "programs":
            for folder, folders, files in os.walk(top):
                total += _LEAST_BYTES * len(folders)
                for name in files:
                    with contextlib.suppress(FileNotFoundError):
                        total += charge_for(os.lstat(os.path.join(folder, name)).st_size)
        return total

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Against other threads and processes, while room is counted or names change."""
        make_folders(self.folder)
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def required(home: Home | None) -> Home:
    if home is None:
        raise UnsupportedError("this server keeps no files; start it with `tensorwire serve --data-dir DIR`")
    return home
