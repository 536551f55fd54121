"""What memory is charged to: a session's tab, its user's account, and this process's pool on the place.

Counters are changed only by `+=` on an attribute, which the interpreter lock makes atomic. That is what lets a
finalizer run on any thread without a lock.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tensorwire_shared.places import Place


class Loan(NamedTuple):
    nbytes: int
    spare: int  # what the place has left to lend
    limit: int  # the place's


# Takes the bytes that are needed, for which others may have to make room, and the bytes that would be welcome.
Lender: TypeAlias = Callable[[Place, int, int], Loan]


class Pool:
    """The part of a place's memory that has been lent to this process. Within it, an op asks nobody."""

    __slots__ = ("place", "free", "lent", "last_loan", "lock", "_lender")

    def __init__(self, place: Place, lender: Lender) -> None:
        self.place, self._lender = place, lender
        self.free = self.lent = 0
        self.last_loan = Loan(0, 0, 0)
        self.lock = threading.RLock()  # held while borrowing

    def borrow(self, needed: int, wanted: int = 0) -> bool:
        with self.lock:
            loan = self.last_loan = self._lender(self.place, needed, wanted)
            self._resize(loan.nbytes)
        return loan.nbytes >= needed

    def give_up_free(self) -> int:
        """The bytes that go back to the place."""
        nbytes = self.free if self.free > 0 else 0
        self.free -= nbytes
        self.lent -= nbytes
        return nbytes

    def _resize(self, change: int) -> None:
        self.lent += change
        self.free += change


class Account:
    """One user's use of a place."""

    __slots__ = ("pool", "limit", "free", "is_quota")

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.limit = self.free = 0
        self.is_quota = False  # the limit is the user's own, and below the place's

    @property
    def used(self) -> int:
        return self.limit - self.free

    @property
    def room(self) -> int:
        """What could be reserved, as far as this process last heard."""
        pool = self.pool
        return min(self.free, pool.free + pool.last_loan.spare) if pool.last_loan.limit else self.free

    def set_limit(self, limit: int, is_quota: bool) -> None:
        change = limit - self.limit
        self.limit += change
        self.free += change
        self.is_quota = is_quota


class Tab:
    """What one session has charged to an account, and is still allocated."""

    __slots__ = ("account", "pool", "place", "held", "peak")

    def __init__(self, account: Account) -> None:
        self.account, self.pool, self.place = account, account.pool, account.pool.place
        self.held = 0
        self.peak = 0  # since it was last reset; the fast path for small ops does not move it

    def charge(self, nbytes: int) -> None:
        self.held += nbytes
        self.account.free -= nbytes
        self.pool.free -= nbytes

    def reserve(self, nbytes: int) -> bool:
        """Charge if there is room. Charging first and looking after leaves no gap for another thread."""
        account, pool = self.account, self.pool
        if nbytes <= account.free and nbytes <= pool.free:
            self.charge(nbytes)
            if account.free >= 0 and pool.free >= 0:
                return True
            self.charge(-nbytes)
        if not nbytes or (nbytes > account.free and account.is_quota):
            return not nbytes
        with pool.lock:
            while nbytes > pool.free:  # the place may ask for a loan back before it has been used
                if not pool.borrow(nbytes - pool.free):
                    return False
            self.charge(nbytes)
            if account.free >= 0:
                return True
            self.charge(-nbytes)
            return False
