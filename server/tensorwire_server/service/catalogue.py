"""Whose program a name stands for. A user's own comes before one that another has shared."""

from collections.abc import Callable, Iterable

from tensorwire_server.service.records import Program, User
from tensorwire_server.store import programs as on_disk
from tensorwire_server.store.programs import Options
from tensorwire_shared.errors import ForbiddenError, LimitError, brief
from tensorwire_shared.limits import MAX_NAMES


class Catalogue:
    def __init__(self, everyone: User, common: Iterable[str], withdraw: Callable[[Program], None]) -> None:
        """`common` are those given by --program. `withdraw` removes one whose name an admin has taken over."""
        self._everyone, self._withdraw = everyone, withdraw
        everyone.programs = {name: Program(everyone, name, Options(shared=True)) for name in common}
        self._shared: dict[str, Program] = {}
        self._claims: dict[str, User] = {}  # the names that are about to be shared

    def find(self, user: User, name: str) -> Program | None:
        return user.programs.get(name) or self._everyone.programs.get(name) or self._shared.get(name)

    def names(self, user: User) -> list[str]:
        return sorted({*self._everyone.programs, *user.programs, *self._shared})

    def check_may_change(self, user: User, name: str, shared: bool) -> None:
        """`shared` is whether it is the shared program of that name that would change."""
        if name in self._everyone.programs and (shared or name not in user.programs):
            raise ForbiddenError(f"the program {brief(name)} was given by --program, and only a restart changes it")
        owner = self._shared[name].owner if name in self._shared else self._claims.get(name, user)
        if shared and owner is not user and not user.admin:
            raise ForbiddenError(
                f"{owner.name!r} shares the program {brief(name)}, and only they or an admin may replace or remove it"
            )

    def check_may_store(self, user: User, name: str, shared: bool) -> None:
        self.check_may_change(user, name, shared)
        if name not in user.programs and len(user.programs) >= MAX_NAMES:
            raise LimitError(f"a user may store {MAX_NAMES:,} programs")

    def claim(self, user: User, name: str, shared: bool) -> None:
        self.check_may_store(user, name, shared)
        if shared:
            self._claims[name] = user

    def enter(self, user: User, name: str, options: Options | None) -> None:
        has_claim = self._claims.get(name) is user and self._claims.pop(name)
        program, before = user.programs.get(name), self._shared.get(name)
        if before is not None and before is program and not (options and options.shared):
            del self._shared[name]
        if options is None:
            user.programs.pop(name, None)
            return
        program = user.programs.setdefault(name, Program(user, name, options))
        program.options = options
        if options.shared and (before is None or has_claim):
            self._shared[name] = program
            if before not in (None, program):
                self._withdraw(before)

    def reload(self, user: User, is_gone: bool = False) -> None:
        """Go by the user's folder, since they have no worker."""
        if user is not self._everyone:
            self._claims = {name: owner for name, owner in self._claims.items() if owner is not user}
            found = {} if is_gone else on_disk.listing(user.home)
            for name in {*user.programs, *found}:
                self.enter(user, name, found.get(name))
