"""What one program has been asked, for the metrics and the status page."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10
_ROWS = 1, 2, 4, 8, 16, 32, 64


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts = bounds, [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self.total += value

    @property
    def mean(self) -> float | None:
        return self.total / count if (count := sum(self._counts)) else None

    def buckets(self) -> list[tuple[str, int]]:
        return list(zip([*(str(float(bound)) for bound in self._bounds), "+Inf"], itertools.accumulate(self._counts)))


class Traffic:
    def __init__(self) -> None:
        self.requests = 0
        self.errors: Counter[str] = Counter()  # by code
        self.seconds = Histogram(_SECONDS)  # of those that succeeded
        self.batches = Histogram(_ROWS)
