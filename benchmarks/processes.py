"""What a process for each user costs, and what it survives."""

import contextlib
import io
import os
import random
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import psutil

import tensorwire as tw
from measuring import HERE, MIB, Paired, Row, Setting, duration
from neighbours import team

ONE_PROCESS = "798bcf6"  # the release whose server is a single process
KILLS, USERS = 200, 32
_FIRST_RESULT = """
import time, tensorwire as tw
start = time.perf_counter()
tw.connect()
assert (tw.ones(3) + 1).sum().item() == 6
print(time.perf_counter() - start)
"""


def private_start(setting: Setting) -> Iterator[Row]:
    archive = subprocess.check_output(["git", "archive", ONE_PROCESS, "client", "server", "shared"], cwd=HERE.parent)
    with tempfile.TemporaryDirectory() as older, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(older, filter="data")

        def seconds(root: object) -> float:
            path = os.pathsep.join(f"{root}/{package}" for package in ("client", "server", "shared"))
            variables = {name: value for name, value in os.environ.items() if not name.startswith("TENSORWIRE_")}
            script = [sys.executable, "-P", "-c", _FIRST_RESULT]
            return float(subprocess.check_output(script, env=variables | {"PYTHONPATH": path}))

        pairs = [(seconds(HERE.parent), seconds(older)) for _ in range(8)]
    times = Paired.of(*zip(*pairs[1:]))
    yield times.at_most("`tw.connect()` with a private server, to the first result", "with one process", 1.3)


def _status(server: Any, token: str) -> Any:
    return httpx.get(f"{server.url}/v1/status", headers={"Authorization": f"Bearer {token}"}, trust_env=False).json()


def kills(setting: Setting) -> Iterator[Row]:
    counters, draw, done = ["first", "second", "third"], random.Random(0), threading.Event()
    with team([*counters, "victim"]) as (server, tokens), contextlib.ExitStack() as stack:
        counts = []
        for name in counters:
            stack.enter_context(tw.connect(server.url, tokens[name]))
            counts.append(tw.zeros((), "int64"))
            tw.synchronize()

        def held() -> tuple[int, ...]:
            time.sleep(0.5)
            (place,), processes = _status(server, tokens["first"])["places"], server.processes()
            return len(processes), sum(p.num_fds() for p in processes), place["used"], processes[0].num_threads()

        def count(total: tw.Tensor) -> bool:
            steps = 0
            while not done.wait(0.002):
                total += 1
                steps += 1
                if steps % 10 == 0 and total.item() != steps:
                    return False
            return bool(total.item() == steps)

        before, start = held(), time.monotonic()
        with ThreadPoolExecutor(len(counts)) as pool:
            exact = pool.map(count, counts)
            try:
                for _ in range(KILLS):
                    _kill_at_work(server, tokens["victim"], draw)
            finally:
                done.set()
            seconds, is_exact = time.monotonic() - start, all(exact)
        after = held()
    leaks = [
        name for name, was, now in zip(("processes", "descriptors", "memory", "threads"), before, after) if now > was
    ]
    figure = ("exact" if is_exact else "wrong counts") + "; " + (f"leaked {', '.join(leaks)}" if leaks else "no leak")
    job = f"{KILLS} seeded kills of one user's worker, beside three users who count"
    yield Row(job, duration(seconds), "", figure, "exact; no leak", is_exact and not leaks)


def _kill_at_work(server: Any, token: str, draw: random.Random) -> None:
    """While it starts, runs ops or moves data, on either transport."""
    with tw.connect(server.url, token, draw.choice(["stream", "http"])), contextlib.suppress(tw.SessionLostError):
        (row,) = _status(server, token)["workers"]
        x = tw.ones(draw.choice([4, MIB]))
        if draw.random() < 0.8:
            tw.synchronize()
        threading.Timer(draw.uniform(0, 0.1), psutil.Process(row["pid"]).kill).start()
        while True:
            x = tw.asarray((x + 1).numpy())


def many_users(setting: Setting) -> Iterator[Row]:
    def work(number: int, x: tw.Tensor) -> bool:
        for _ in range(100):
            x = x + number
        return bool(x.tolist() == [100 * number] * 8)

    with team(f"user{n}" for n in range(USERS)) as (server, tokens), contextlib.ExitStack() as stack:
        start, tensors = time.monotonic(), []
        for token in tokens.values():
            stack.enter_context(tw.connect(server.url, token))
            tensors.append(tw.zeros(8, "int64"))
        with ThreadPoolExecutor(USERS) as pool:
            is_right = all(pool.map(work, range(USERS), tensors))
        seconds = time.monotonic() - start
        idle = statistics.median(worker.memory_full_info().uss for worker in server.workers())
        images = tw.ones((1, 8, 64, 64), "float32")
        assert tw.nn.gelu(tw.nn.conv2d(images, images[:, :, :3, :3])).max().item() == 72
        time.sleep(1)
        loaded = max(row["overhead"]["cpu"] for row in _status(server, tokens["user0"])["workers"])
    job = f"{USERS} users at once, from the first connection to the last result"
    yield Row(job, duration(seconds), "", "right" if is_right else "wrong", "right answers", is_right)
    figure = f"{loaded / MIB:.0f} MiB once it has loaded LLVM and PyTorch"
    yield Row("The memory of an idle worker, beyond what all share", f"{idle / MIB:.0f} MiB", "", figure, "", True)
