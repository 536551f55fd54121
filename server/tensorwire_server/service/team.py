"""Keeps the service's users in step with a users file, so that a change needs no restart."""

import logging
from pathlib import Path

from tensorwire_server import users_file
from tensorwire_server.service.records import User
from tensorwire_server.service.service import Service
from tensorwire_shared.errors import TensorwireError

log = logging.getLogger("tensorwire")


class Team:
    def __init__(self, service: Service, path: Path) -> None:
        self._service, self._path = service, path.expanduser()
        self._by_digest: dict[str, User] = {}
        self._stamp = self._stat()
        self._problem: str | None = None
        self._apply(users_file.read(self._path))
        service.chores.append(lambda: self.refresh(retry=True))

    def authenticate(self, token: str) -> User | None:
        self.refresh()
        return self._by_digest.get(users_file.digest_of(token))

    def refresh(self, retry: bool = False) -> None:
        """A read may fail for a passing reason, and a revocation must not be missed for that: hence `retry`."""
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
                self._service.remove_user(user)
        users = {}
        for name, entry in entries.items():
            user = users[entry.digest] = self._service.user(name)
            user.admin, user.quota = entry.admin, entry.limit
            user.home = self._service.home_for(name, entry.disk)
        self._by_digest = users
        self._service.workers.send_limits()
