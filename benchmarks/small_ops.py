"""What an op costs when its kernel costs nothing."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

import tensorwire as tw
from bare import bare_socket
from measuring import Row, Setting, paired

ROUND_TRIP, PER_OP = "A small op and its result", "Dependent small ops, each"


def round_trip(setting: Setting) -> Iterator[Row]:
    a, count = tw.arange(16.0), 1000

    def ours() -> None:
        for _ in range(count):
            result = (a + a).numpy()
        assert result[15] == 30

    with bare_socket() as bare:
        times = paired(ours, lambda: bare.echo(count), each=count)
    setting.headline[ROUND_TRIP] = {"Bare TCP echo": times.baseline, "Tensorwire": times.ours}
    yield times.at_most("Add two 16-element tensors and read the result", "TCP echo", 3.5)


def _adds(x: Any, one: Any, count: int) -> Any:
    for _ in range(count):
        x = x + one
    return x


def dependent_ops(setting: Setting) -> Iterator[Row]:
    session, count = tw.connect(setting.server.url), 100_000
    one, local_one, thousand = tw.ones(16), setting.xp.ones(16), tw.jit(_adds)

    def local() -> None:
        assert _adds(local_one, local_one, count)[0] == count + 1

    def eager() -> None:
        before = session.round_trips
        assert _adds(one, one, count).numpy()[0] == count + 1
        assert session.round_trips == before + 1

    def compiled() -> None:
        x = one
        for _ in range(count // 1000):
            x = thousand(x, one, 1000)
        assert x.numpy()[0] == count + 1

    plain, jitted = (paired(job, local, each=count) for job in (eager, compiled))
    setting.headline[PER_OP] = {
        f"Local {setting.local}": plain.baseline,
        "Tensorwire, jit": jitted.ours,
        "Tensorwire": plain.ours,
    }
    yield plain.at_most("100,000 dependent small adds and one read, per op", setting.local, 10)
    yield jitted.at_most("The same under `jit`, 1,000 adds a call", setting.local, 3)
    session.close()


def item_writes(setting: Setting) -> Iterator[Row]:
    large, small, count = tw.zeros(1 << 26, dtype="float32"), tw.zeros(1 << 10, dtype="float32"), 1000

    def write(x: tw.Tensor) -> None:
        for n in range(count):
            x[n] = float(n)
        assert x[count - 1].item() == count - 1

    times = paired(lambda: write(large), lambda: write(small), each=count)
    assert tw.sum(large).item() == np.arange(count).sum()
    yield times.at_most("`x[i] = v` on 2^26 elements", "on 2^10", 2)


def importing(setting: Setting) -> Iterator[Row]:
    def run(module: str) -> None:
        """With cached bytecode, as an installed package has, whatever the environment says."""
        subprocess.run([sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", f"import {module}"], check=True)

    with tempfile.TemporaryDirectory() as cache:
        times = paired(lambda: run("tensorwire"), lambda: run("numpy"))
    yield times.at_most("`import tensorwire`", "`import numpy`", 2.5)
