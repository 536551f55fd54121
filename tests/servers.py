"""Real servers for the tests, each a child process on loopback."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "tensorwire_server"]
WORKER = "tensorwire_server.worker"
KERNELS = "auto"  # from pytest's --kernels; a test's own flag wins


def clean_environment(**variables):
    """This process's variables without any that would point a child at another server."""
    return {name: value for name, value in os.environ.items() if not name.startswith("TENSORWIRE_")} | variables


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def log(self):
        return self.log_path.read_text()

    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] * (WORKER in child.cmdline())
        return found

    def processes(self):
        return [psutil.Process(self.process.pid), *self.workers()]


def _with_prelude(folder, environment, everywhere, in_workers):
    """Python runs a module named sitecustomize as it starts, and workers inherit the variables."""
    source = f"import sys\n{textwrap.dedent(everywhere)}\n"
    source += f"if {WORKER!r} in sys.orig_argv: exec({textwrap.dedent(in_workers)!r})"
    (Path(folder) / "sitecustomize.py").write_text(source)
    paths = [folder, ROOT / "tests", ROOT / "tests/gpu", *filter(None, [environment.get("PYTHONPATH")])]
    return environment | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


@contextlib.contextmanager
def serve(*flags, places="cpu", port=0, env=None, everywhere="", in_workers=""):
    """The last two are code that runs first in each of the server's processes, or in each worker."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder) / "log", "w") as log:
        arguments = [*COMMAND, "serve", "--port", str(port), "--places", places, *map(str, flags)]
        environment = clean_environment(**{"TENSORWIRE_KERNELS": KERNELS, **(env or {})})
        if everywhere or in_workers:
            environment = _with_prelude(folder, environment, everywhere, in_workers)
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process:
            try:
                found = re.search(r"https?://\S+", process.stdout.readline())
                assert found, f"the server did not start: {Path(log.name).read_text()}"
                yield Server(found[0], process, Path(log.name))
            finally:
                process.kill()
