"""What all the sessions of one process share."""

from collections.abc import Callable

from tensorwire_server.compile.plans import Planner
from tensorwire_server.runtime.accounts import Account
from tensorwire_server.runtime.memory import Cell
from tensorwire_server.runtime.turns import Turns
from tensorwire_server.runtime.users import User
from tensorwire_shared.instructions import Serve
from tensorwire_shared.places import Place


class Process:
    def __init__(
        self,
        planner: Planner,
        on_fatal: Callable[[str], None],
        advice: Callable[[User, Place], str],
        on_serve: Callable[[Serve, dict[int, Cell]], object],
    ) -> None:
        """`advice` ends an out-of-memory message with what the user could free. `on_serve` stores a program."""
        self.on_serve = on_serve
        self.planner, self.advice, self._on_fatal = planner, advice, on_fatal
        self.turns = Turns()

    def check_fatal(self, error: BaseException) -> None:
        for backend in self.planner.backends.values():
            if backend.is_fatal(error):
                self._on_fatal(f"{backend.place} failed with {error}")

    def fit_idle(self, account: Account) -> None:
        """Storage that a back end keeps for reuse is charged to nobody, so it may take only what is free."""
        pool = account.pool
        backend = self.planner.backends.get(pool.place)
        if backend is None or not (idle := backend.idle_bytes()):
            return
        if pool.free < min(idle, account.free):
            pool.borrow(0, min(idle, account.free) - pool.free)
        if idle > min(account.free, pool.free):
            backend.shrink(min(account.free, pool.free))
