"""A quiet session beside busy ones. Run as a script, this is a process of busy ones."""

import contextlib
import statistics
import sys
import time
from collections.abc import Iterator

import tensorwire as tw
from measuring import Paired, Row, Setting, child, timed

FLOODERS = 16


def fairness(setting: Setting) -> Iterator[Row]:
    a = tw.arange(16.0)

    def median_round_trip() -> float:
        times = []
        for _ in range(500):
            time.sleep(0.002)
            times.append(timed(lambda: (a + a).numpy()))
        assert (a + a).numpy()[15] == 30
        return statistics.median(times)

    alone = median_round_trip()
    with contextlib.ExitStack() as stack:
        for _ in range(FLOODERS):
            assert stack.enter_context(child("sharing.py", setting.server.url)) == "flooding"
        time.sleep(2)
        beside = median_round_trip()
    job = f"A round trip every 2 ms, beside {FLOODERS} of the same user's sessions flooding small ops"
    yield Paired(beside, alone, beside / alone).at_most(job, "alone", 10)


if __name__ == "__main__":
    tw.connect(sys.argv[1])
    x = one = tw.ones(16)
    print("flooding", flush=True)
    while True:
        x = x + one
