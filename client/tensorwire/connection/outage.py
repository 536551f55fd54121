"""How long to keep reconnecting, how often, and when to tell the user."""

import logging
import time

from tensorwire.connection.endpoint import LinkDown
from tensorwire_shared.errors import SessionLostError

log = logging.getLogger("tensorwire")
_NOTICE_SECONDS = 0.5
_LONGEST_DELAY = 0.5
_SOUND_SECONDS = 0.5  # a link that lasted this long did work, even if it spent the time waiting for a kernel


class Outage:
    """The links that failed during one wait."""

    def __init__(self, url: str) -> None:
        self.flapping = False  # links come up, and break before any batch is answered
        self._url, self._noticed = url, False
        self._since, self._delay, self._answered = 0.0, 0.0, -1

    def bear(self, error: LinkDown, reached: float | None, answered: int, patience: float) -> None:
        """Pause before the next try. `reached` is when the failed link came up, and `answered` counts batches."""
        now = time.monotonic()
        if answered > self._answered or (reached is not None and now - reached > _SOUND_SECONDS):
            self._since, self._delay, self._answered = now, 0.0, answered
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
