"""For a worker to import: a `tan` on the CPU that copies its operand and takes as long as a test wants."""

import contextlib
import os
import time
from pathlib import Path

from tensorwire_server.backends.reference.table import kernel


@kernel("tan")
def held(k, x):
    folder = Path(os.environ["GATE"])
    with open(folder / "runs", "a") as runs:
        runs.write("x")
    while not (folder / "open").exists():
        with contextlib.suppress(FileNotFoundError):
            (folder / "once").unlink()
            break
        time.sleep(0.005)
    return x.copy()
