"""Sparing a slow link: how fast it is, and which uploads the server has kept from before."""

import hashlib
import os
import time
from collections.abc import Sequence
from typing import Any

from tensorwire.connection.batch import Upload
from tensorwire.connection.channel import Channel
from tensorwire_shared import wire
from tensorwire_shared.errors import from_code
from tensorwire_shared.instructions import Cached, Ping, Query, encode
from tensorwire_shared.limits import KIB, MAX_CACHE_ENTRIES, MIB

SMALLEST_CACHED = 64 * KIB
_PADDING_BYTES = 256 * KIB
_FAR_SECONDS = 0.002  # for a round trip
_TRIAL_SECONDS = 0.025  # for which a slow round trip is tried again
_SLOWER_THAN_HASHING = 25  # times, which keeps the cost of hashing in vain within 4%
_ALWAYS_SLOW = 16e6  # bytes a second
_STANDS_FOR_BYTES, _STANDS_FOR_SECONDS = 256 * MIB, 30  # a verdict is made again once both have passed


class Uplink:
    def __init__(self, channel: Channel, features: frozenset[str]) -> None:
        self._channel, self._can_ping, self._has_cache = channel, "resume" in features, "cache" in features
        self._is_far = self._is_slow = False
        self._judged: float | None = None
        self._sent = 0  # bytes since then
        self._used: set[bytes] = set()  # the entries that this session has taken or made
        self._room: int | None = None  # for more of them

    def is_far(self) -> bool:
        self._judge()
        return self._is_far

    def caches(self, nbytes: int) -> bool:
        if not self._has_cache or nbytes < SMALLEST_CACHED:
            return False
        self._judge()
        return self._is_slow

    def prepared(self, uploads: Sequence[Upload]) -> list[Upload]:
        """The uploads of one batch: each offered by its digest, sent to be kept under it, or just sent."""
        marked = [self._marked(upload) if self.caches(upload.spec.nbytes) else upload for upload in uploads]
        self._sent += sum(upload.spec.nbytes for upload in marked if not upload.is_offered)
        if not self._channel.has_missed:  # or else the server may be unable to keep any
            self._channel.cached.update(upload.digest[: wire.KEY_BYTES] for upload in marked if upload.digest)
        return marked

    def _marked(self, upload: Upload) -> Upload:
        """A session never pushes out what it has used itself, so a day's batches do not displace the weights."""
        found = hashlib.sha256()
        for piece in upload.pieces():
            found.update(piece)
        digest, nbytes = found.digest(), upload.spec.nbytes
        is_offered = digest[: wire.KEY_BYTES] in self._channel.cached
        if digest not in self._used:
            assert self._room is not None
            if not is_offered and (nbytes > self._room or len(self._used) >= MAX_CACHE_ENTRIES):
                return upload
            self._used.add(digest)
            self._room -= nbytes
        return upload._replace(digest=digest, is_offered=is_offered)

    def _judge(self) -> None:
        is_due = self._judged is None or (
            self._sent > _STANDS_FOR_BYTES and time.monotonic() - self._judged > _STANDS_FOR_SECONDS
        )
        if not (self._can_ping and is_due):
            return
        bare = self._round_trip()
        is_slow = self._has_cache and self._carries_slowly(bare)
        if is_slow and self._room is None:
            room, listing = self._ask(Cached(next(self._channel.ids)))
            self._room, self._channel.cached = room, wire.keys_in(listing)
        self._is_far, self._is_slow, self._judged, self._sent = bare > _FAR_SECONDS, is_slow, time.monotonic(), 0

    def _round_trip(self) -> float:
        """A busy machine can make a near server look far for a moment."""
        first = self._ping(b"")  # it also waits for what was queued
        end = time.monotonic() + _TRIAL_SECONDS
        best = min(first, self._ping(b""))
        while best > _FAR_SECONDS and time.monotonic() < end:
            best = min(best, self._ping(b""))
        return best

    def _carries_slowly(self, bare: float) -> bool:
        """A busy machine can make a fast link look slow for a moment, so a quick trial is repeated."""
        padding, start = os.urandom(_PADDING_BYTES), time.perf_counter()
        hashlib.sha256(padding)
        allowed = min(_SLOWER_THAN_HASHING * (time.perf_counter() - start), _PADDING_BYTES / _ALWAYS_SLOW)
        return all(self._ping(padding) - bare > allowed for _ in range(1 if bare > 5 * _FAR_SECONDS else 3))

    def _ping(self, padding: bytes) -> float:
        start = time.perf_counter()
        self._ask(Ping(next(self._channel.ids), padding))
        return time.perf_counter() - start

    def _ask(self, query: Query) -> Any:
        ((failure, answer),) = self._channel.exchange([encode(query)])
        if failure is not None:
            raise from_code(*failure[1:])
        return answer
