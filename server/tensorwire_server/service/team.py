"""Keeps the engine's users in step with a users file, so that a change needs no restart."""

import logging
import threading
from pathlib import Path

from tensorwire_server import users_file
from tensorwire_server.runtime.users import User
from tensorwire_server.worker.engine import Engine
from tensorwire_shared.errors import TensorwireError

log = logging.getLogger("tensorwire")


class Team:
    def __init__(self, engine: Engine, path: Path) -> None:
        self._engine, self._path = engine, path.expanduser()
        self._by_digest: dict[str, User] = {}
        self._lock = threading.Lock()
        self._stamp = self._stat()
        self._problem: str | None = None
        self._apply(users_file.read(self._path))
        engine.chores.append(lambda: self.refresh(retry=True))

    def authenticate(self, token: str) -> User | None:
        self.refresh()
        return self._by_digest.get(users_file.digest_of(token))

    def refresh(self, retry: bool = False) -> None:
        """A read may fail for a passing reason, and a revocation must not be missed for that: hence `retry`."""
        with self._lock:
            stamp, self._stamp = self._stamp, self._stat()
            if stamp == self._stamp and not (retry and self._problem):
                return
            try:
                # An editor empties the file for a moment as it saves, which must not cost everyone their tensors.
                self._apply(users_file.read(self._path, may_be_empty=not self._by_digest))
                self._problem = None
            except TensorwireError as error:
                if self._problem != str(error):
                    log.error("%s; the users stay as they were", error)
                self._problem = str(error)

    def _stat(self) -> tuple[int, ...]:
        try:
            found = self._path.stat()
        except OSError:
            return ()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def _apply(self, entries: dict[str, users_file.Entry]) -> None:
        for digest, user in self._by_digest.items():
            # A name with a new token may be a new person, who must not inherit anything.
            if user.name not in entries or entries[user.name].digest != digest:
                log.info("the token of %r was revoked", user.name)
                self._engine.remove_user(user)
        users = {}
        for name, entry in entries.items():
            user = users[entry.digest] = self._engine.user(name)
            user.admin = entry.admin
            for place, account in user.accounts.items():
                account.set_limit(entry.limit(place))
        self._by_digest = users
