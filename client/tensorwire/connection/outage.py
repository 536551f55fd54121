"""How long to keep trying, how often, and when to tell the user."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from tensorwire_shared.errors import SessionLostError

log = logging.getLogger("tensorwire")
_NOTICE_SECONDS = 0.5
_LONGEST_DELAY = 0.5
_SOUND_SECONDS = 0.5  # a link that lasted this long did work, even if it spent the time waiting for a kernel
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 2.0
_NAP_SECONDS = 0.1
_T = TypeVar("_T")


class LinkDown(Exception):
    """The network failed, or a proxy could not reach the server. Trying again may help."""


class Throttled(LinkDown):
    """A proxy wants fewer requests, and none for `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Backoff:
    """A run of requests that a proxy has refused as too many."""

    def __init__(self) -> None:
        self.since = self.due = time.monotonic()  # `due` is when to try next
        self._delay = _FIRST_BACKOFF

    def note(self, error: Throttled, longest: float) -> None:
        self.due = time.monotonic() + min(max(self._delay, error.seconds), longest)
        self._delay = min(2 * self._delay, _LONGEST_BACKOFF)


def patiently(attempt: Callable[[], _T], patience: Callable[[], float], last_try: bool = True) -> _T:
    """Repeat a request for as long as it is throttled and there is patience, which may shrink meanwhile.

    A pause that would outlast the patience is cut short for a `last_try`, or else not begun.
    """
    backoff, noticed = None, False
    while True:
        try:
            return attempt()
        except Throttled as error:
            backoff = backoff or Backoff()
            left = backoff.since + patience() - time.monotonic()
            if left <= 0 or (error.seconds > left and not last_try):
                raise
            backoff.note(error, left)
            if backoff.due - backoff.since > _NOTICE_SECONDS and not noticed:
                noticed = True
                log.warning("tensorwire: %s; retrying for up to %.0f s", str(error), patience())
        while (pause := min(backoff.due, backoff.since + patience()) - time.monotonic()) > 0:
            time.sleep(min(pause, _NAP_SECONDS))


class Outage:
    """The links that failed during one wait."""

    def __init__(self, url: str) -> None:
        self.flapping = False  # links come up, and break before any batch is answered
        self._url, self._noticed = url, False
        self._since = self._delay = 0.0
        self._progress: tuple[int, ...] = ()

    def bear(self, error: LinkDown, reached: float | None, progress: tuple[int, ...], patience: float) -> None:
        """Pause before the next try. `reached` is when the failed link came up, and `progress` rises with work."""
        now = time.monotonic()
        if progress > self._progress or (reached is not None and now - reached > _SOUND_SECONDS):
            self._since, self._delay, self._progress = now, 0.0, progress
        elif reached is not None:
            self.flapping, self._delay = True, (now - self._since) / 100
        waited = now - self._since
        if waited > patience:
            raise SessionLostError(f"{self._url} could not be reached for {waited:.0f} s: {error}") from None
        if waited > _NOTICE_SECONDS and not self._noticed:
            self._noticed = True
            log.warning("tensorwire: lost %s (%s); retrying for up to %.0f s", self._url, str(error), patience)
        time.sleep(min(self._delay, _LONGEST_DELAY))
        self._delay = min(1.5 * self._delay + 0.001, _LONGEST_DELAY)
