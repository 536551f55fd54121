"""The programs that `--program` names. Their files stay open, so that a new worker can load them as they were."""

import asyncio
import os
from pathlib import Path
from typing import NamedTuple

from tensorwire_server.service.worker import Worker
from tensorwire_server.worker.messages import Load
from tensorwire_shared.errors import InvalidArgumentError, UnavailableError
from tensorwire_shared.limits import check_name


class _File(NamedTuple):
    path: str
    descriptor: int
    stamp: tuple[int, int]


def _stamp(descriptor: int) -> tuple[int, int]:
    found = os.fstat(descriptor)
    return found.st_size, found.st_mtime_ns


class CommonPrograms:
    def __init__(self, pairs: list[str]) -> None:
        self.files: dict[str, _File] = {}
        for pair in pairs:
            name, _, path = pair.partition("=")
            if not path or "/" in name or check_name(name, "a program's name") in self.files:
                raise InvalidArgumentError(
                    f"--program takes NAME=FILE, with each name once and no / in it, not {pair!r}"
                )
            try:
                with Path(path).expanduser().open("rb") as file:
                    self.files[name] = _File(path, os.dup(file.fileno()), _stamp(file.fileno()))
            except OSError as error:
                raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None

    def check_unchanged(self) -> None:
        for file in self.files.values():
            if _stamp(file.descriptor) != file.stamp:
                raise UnavailableError(
                    f"the programs' worker has ended, and {file.path} has been overwritten since; restart the server"
                )

    async def load(self, worker: Worker) -> None:
        """A worker that cannot load them all is stopped, so that the next request tries again."""
        pending = [worker.put(Load(name, file.path), os.dup(file.descriptor)) for name, file in self.files.items()]
        for answer in await asyncio.gather(*pending):
            if answer is None:
                raise UnavailableError(f"the programs' worker has ended: {worker.cause}")
            if answer.error is not None:
                worker.stop(str(answer.error))
                raise answer.error
