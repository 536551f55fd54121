"""A user's stored programs on disk. Each file is a line of JSON with the name, and then what `Program.save` wrote."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tensorwire_server.store.drafts import Draft
from tensorwire_server.store.home import Home, explained
from tensorwire_server.store.layout import file_name, sync_folder
from tensorwire_shared.errors import brief
from tensorwire_shared.limits import KIB

_MAX_LINE_BYTES = 8 * KIB


def _path(home: Home, name: str) -> Path:
    return home.folder / "programs" / file_name(name)


def has(home: Home | None, name: str) -> bool:
    return home is not None and name.isprintable() and _path(home, name).is_file()


def names(home: Home | None) -> list[str]:
    found = []
    for path in home.folder.glob("programs/*") if home else ():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
            found.append(str(json.loads(file.readline(_MAX_LINE_BYTES))["name"]))
    return found


@contextlib.contextmanager
def reading(home: Home, name: str) -> Iterator[IO[bytes]]:
    with explained("read", f"the program {brief(name)}"), _path(home, name).open("rb") as file:
        file.readline(_MAX_LINE_BYTES)
        yield file


def write(home: Home, name: str, data: bytes | bytearray) -> None:
    label, line = f"the program {brief(name)}", json.dumps({"name": name}).encode() + b"\n"
    with explained("write", label), Draft(home, _path(home, name), label, len(line) + len(data)) as draft:
        draft.file.writelines([line, data])
        draft.commit()


def remove(home: Home, name: str) -> None:
    with explained("remove", f"the program {brief(name)}"), home.locked():
        _path(home, name).unlink()
        sync_folder(home.folder / "programs")
