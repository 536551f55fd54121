"""A user's stored programs on disk. Each file is a line of JSON, and then what `Program.save` writes."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from tensorwire_server.store.drafts import Draft
from tensorwire_server.store.home import Home, explained
from tensorwire_server.store.layout import file_name, sync_folder
from tensorwire_shared.errors import brief
from tensorwire_shared.limits import KIB

_MAX_LINE_BYTES = 8 * KIB


class Options(NamedTuple):
    shared: bool = False
    batch: str | None = None  # the size along which requests are joined


def _path(home: Home, name: str) -> Path:
    return home.folder / "programs" / file_name(name)


def _described(path: Path) -> dict[str, Options]:
    """Empty unless the file is there and its first line is whole."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        line = json.loads(file.readline(_MAX_LINE_BYTES))
        return {str(line["name"]): Options(line.get("shared") is True, line.get("batch"))}
    return {}


def options_of(home: Home | None, name: str) -> Options | None:
    return _described(_path(home, name)).get(name) if home is not None and name.isprintable() else None


def listing(home: Home | None) -> dict[str, Options]:
    paths = home.folder.glob("programs/*") if home else ()
    return {name: options for path in paths for name, options in _described(path).items()}


@contextlib.contextmanager
def reading(home: Home, name: str) -> Iterator[IO[bytes]]:
    with explained("read", f"the program {brief(name)}"), _path(home, name).open("rb") as file:
        file.readline(_MAX_LINE_BYTES)
        yield file


def write(home: Home, name: str, options: Options, pieces: Iterable[bytes | memoryview], size: int) -> None:
    label, line = f"the program {brief(name)}", json.dumps({"name": name, **options._asdict()}).encode() + b"\n"
    with explained("write", label), Draft(home, _path(home, name), label, len(line) + size) as draft:
        draft.file.write(line)
        draft.file.writelines(pieces)
        draft.commit()


def remove(home: Home, name: str) -> None:
    with explained("remove", f"the program {brief(name)}"), home.locked():
        _path(home, name).unlink()
        sync_folder(home.folder / "programs")
