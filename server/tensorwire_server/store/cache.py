"""A user's earlier uploads, by the SHA-256 of their bytes. Only that user's worker uses it.

An entry is checked whenever it is read. So writing one needs no care, and a failure to write one costs nothing.
"""

import contextlib
import hashlib
import os
import re
import shutil
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tensorwire_server.store.home import Home
from tensorwire_server.store.layout import make_folders
from tensorwire_shared import wire
from tensorwire_shared.limits import GIB, MAX_CACHE_ENTRIES, MIB

_SPARE_BYTES = 4 * GIB  # of the disk, or a tenth of it if that is less, which the cache leaves for files


class Miss(BaseException):
    """The entry is gone or damaged. Not an Exception, so that no upload is blamed for it."""


class UploadCache:
    def __init__(self, home: Home) -> None:
        self.limit = home.cache_limit
        self._folder = home.folder / "cache"
        self._lock = threading.Lock()
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # with the least recently used first
        self._unusable: set[bytes] = set()  # damaged, and not to be removed either
        self._is_scanned = False

    def listing(self) -> bytes:
        with self._lock:
            self._scan()
            return b"".join(digest[: wire.KEY_BYTES] for digest in self._sizes)

    @contextlib.contextmanager
    def reading(self, digest: bytes) -> Iterator[wire.Fill]:
        """What the `Fill` gave is right only if the context ends without a `Miss`."""
        path, found = self._path(digest), hashlib.sha256()

        def fill(target: memoryview) -> None:
            for start in range(0, len(target), MIB):  # so that it is hashed while it is in the processor's cache
                part = target[start : start + MIB]
                if file.readinto(part) != len(part):
                    raise EOFError
                found.update(part)

        try:
            with path.open("rb") as file:
                yield fill
            if found.digest() != digest:
                raise EOFError
        except (OSError, EOFError):
            with self._lock:
                self._remove(digest)
            raise Miss from None
        with self._lock, contextlib.suppress(OSError, KeyError):
            os.utime(path)
            self._sizes.move_to_end(digest)

    @contextlib.contextmanager
    def keeping(self, digest: bytes, nbytes: int, fill: wire.Fill) -> Iterator[wire.Fill]:
        """`fill`, with what it gives also written to an entry."""
        file, is_whole = self._start(digest, nbytes), False

        def fill_and_keep(target: memoryview) -> None:
            for start in range(0, len(target), MIB):
                fill(part := target[start : start + MIB])
                if file is not None:
                    with contextlib.suppress(OSError):
                        file.write(part)

        try:
            yield fill_and_keep
            is_whole = file is not None and file.tell() == nbytes
        finally:
            if file is not None:
                with file, self._lock:
                    if not is_whole and os.fstat(file.fileno()).st_nlink:  # or a later upload has replaced it
                        self._remove(digest)

    def _start(self, digest: bytes, nbytes: int) -> IO[bytes] | None:
        with self._lock, contextlib.suppress(OSError):
            if not self._is_scanned:
                self._scan()
            if nbytes > self.limit:
                return None
            self._remove(digest)
            self._evict(self.limit - nbytes, MAX_CACHE_ENTRIES - 1)
            make_folders(self._folder)
            disk = shutil.disk_usage(self._folder)
            lacking = nbytes + min(_SPARE_BYTES, disk.total // 10) - disk.free
            if lacking > 0:
                if lacking > (held := sum(self._sizes.values())):
                    return None
                self._evict(held - lacking, MAX_CACHE_ENTRIES)
            file = self._path(digest).open("wb", buffering=0)
            self._sizes[digest] = nbytes
            return file
        return None

    def _path(self, digest: bytes) -> Path:
        return self._folder / digest.hex()

    def _scan(self) -> None:
        found = []
        for path in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                if (
                    re.fullmatch("[0-9a-f]{64}", path.name)
                    and (digest := bytes.fromhex(path.name)) not in self._unusable
                ):
                    about = path.stat()
                    found.append((about.st_mtime_ns, digest, max(about.st_size, self._sizes.get(digest, 0))))
        self._sizes, self._is_scanned = OrderedDict((digest, size) for _, digest, size in sorted(found)), True
        self._evict(self.limit, MAX_CACHE_ENTRIES)

    def _evict(self, nbytes: int, count: int) -> None:
        held = sum(self._sizes.values())
        while held > nbytes or len(self._sizes) > count:
            digest, size = next(iter(self._sizes.items()))
            self._remove(digest)
            held -= size

    def _remove(self, digest: bytes) -> None:
        self._sizes.pop(digest, None)
        try:
            self._path(digest).unlink(missing_ok=True)
        except OSError:
            self._unusable.add(digest)
