"""Turn-taking for long runs of small ops.

Such a run never lets go of the interpreter lock by itself. With many of them at once, a session that has one op to
run would queue behind all. So they take turns, and whoever else wakes up competes with only one.
"""

import threading
from collections import deque

OPS_PER_TURN = 256


class Turns:
    """A first-come, first-served lock. A plain one would let its holder take it straight back."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._taken = False
        self._waiting: deque[threading.Lock] = deque()

    def take(self) -> None:
        with self._guard:
            if not self._taken:
                self._taken = True
                return
            ticket = threading.Lock()
            ticket.acquire()
            self._waiting.append(ticket)
        ticket.acquire()

    def give_up(self) -> None:
        with self._guard:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._taken = False
