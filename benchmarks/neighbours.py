"""What one user's work does to another's. Run as a script, this is the loud user's process."""

import contextlib
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import httpx

import tensorwire as tw
from measuring import Row, Setting, child, duration, timed

FLOODERS = 16
_SECONDS = 2


def _nested_reply() -> None:
    endpoint = tw.current_session().endpoint
    body = {"attrs": {"shape": [100_000, *[1] * 20], "dtype": "bool"}}
    headers = {"Authorization": f"Bearer {endpoint.token}"}
    httpx.post(f"{endpoint.url}/v1/ops/zeros", json=body, headers=headers, trust_env=False, timeout=60)


def _slow_einsum() -> None:
    pairs = [a + b for n, a in enumerate("abcde") for b in "abcde"[n + 1 :]]
    tw.einsum(",".join(pairs) + "->", *[tw.ones((24, 24))] * len(pairs)).item()


def _flood() -> None:
    x = one = tw.ones(16)
    while True:
        x = x + one


LOUD: dict[str, Callable[[], object]] = {
    "`svd` of a matrix with an infinity": lambda: tw.linalg.svd(
        tw.asarray([[math.inf, 1, 1], [1, 2, 1], [1, 1, 2]])
    ).S.numpy(),
    "`scatter_add` with 33 axes": lambda: tw.scatter_add(tw.ones(3), tw.zeros((1,) * 33, "int64"), 1.0).numpy(),
    "`rfft` of 3,000,017 elements": lambda: tw.fft.rfft(tw.ones(3_000_017, "float32"))[0].item(),
    "a REST reply of 2M nested lists": _nested_reply,
    "`unique_values` of 5M integers": lambda: tw.unique_values(tw.arange(5_000_000) * 7919).shape,
    "a slow `einsum` on small inputs": _slow_einsum,
    f"{FLOODERS} sessions of small ops": _flood,
}


@contextlib.contextmanager
def team(names: Iterable[str]) -> Iterator[tuple[Any, dict[str, str]]]:
    """A server, and each user's token. The first is an admin."""
    from servers import serve
    from tensorwire_server import users_file

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "users.toml"
        tokens = {name: users_file.add(path, name, [], admin=not n) for n, name in enumerate(names)}
        with serve("--users", path) as server:
            yield server, tokens


def _round_trips() -> list[float]:
    a, times, end = tw.arange(16.0), [], time.monotonic() + _SECONDS
    while time.monotonic() < end:
        time.sleep(0.002)
        times.append(timed(lambda: (a + a).numpy()))
    assert (a + a).numpy()[15] == 30
    return times


def quiet_user(setting: Setting) -> Iterator[Row]:
    with team(["quiet", "loud"]) as (server, tokens), tw.connect(server.url, tokens["quiet"]):
        _round_trips()
        for job, work in LOUD.items():
            alone = statistics.median(_round_trips())
            with contextlib.ExitStack() as stack:
                for _ in range(FLOODERS if work is _flood else 1):
                    assert stack.enter_context(child("neighbours.py", server.url, tokens["loud"], job)) == "started"
                time.sleep(0.5)
                times = _round_trips()
            headers = {"Authorization": f"Bearer {tokens['loud']}"}
            httpx.delete(f"{server.url}/v1/worker", headers=headers, trust_env=False).raise_for_status()
            ratio, worst = statistics.median(times) / alone, max(times)
            yield Row(
                f"A round trip every 2 ms, while another user repeats {job}",
                duration(statistics.median(times)),
                f"{duration(alone)}, alone",
                f"{ratio:.2f}x the time; {duration(worst)} at worst",
                "at most 3x; under 100 ms",
                ratio <= 3 and worst < 0.1,
            )


if __name__ == "__main__":
    tw.connect(sys.argv[1], sys.argv[2])
    tw.synchronize()
    print("started", flush=True)
    while True:
        with contextlib.suppress(tw.LinAlgError):
            LOUD[sys.argv[3]]()
