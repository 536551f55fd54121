"""Real servers for the tests, each a child process on loopback."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "tensorwire_server"]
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


@contextlib.contextmanager
def serve(*flags, places="cpu", port=0, env=None, command=COMMAND):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder) / "log", "w") as log:
        arguments = [*command, "serve", "--port", str(port), "--places", places, *map(str, flags)]
        environment = clean_environment(**{"TENSORWIRE_KERNELS": KERNELS, **(env or {})})
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process:
            try:
                found = re.search(r"https?://\S+", process.stdout.readline())
                assert found, f"the server did not start: {Path(log.name).read_text()}"
                yield Server(found[0], process, Path(log.name))
            finally:
                process.kill()
