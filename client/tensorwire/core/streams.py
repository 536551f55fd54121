"""Random numbers apart from the session's."""

import threading

_lock = threading.Lock()


class Stream:
    """A seed and a counter. One that is made in a trace or a program is `local` to it: each run starts it afresh."""

    def __init__(self, seed: int, local: object = None) -> None:
        self.seed, self.counter, self.local = seed, 0, local

    def take_keys(self, draws: int) -> tuple[int, int]:
        with _lock:
            self.counter += draws
            return self.seed, self.counter - draws
