import contextlib

import pytest

from servers import serve
from sharing.members import Team

WEB_APP = "https://app.example.com"


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    (folder / "users.toml").touch()
    flags = "--users", folder / "users.toml", "--allow-origin", "HTTPS://App.example.com:443/index.html"
    with serve(*flags, env={"GATE": str(folder)}, in_workers="import surviving.gated_kernel") as running:
        yield running, folder


@pytest.fixture
def team(_server):
    server, folder = _server
    (folder / "users.toml").write_text("format = 1\n")
    with contextlib.ExitStack() as cleanup:
        yield Team(server, folder / "users.toml", cleanup)


class Gate:
    """`tan` copies its operand, once this is open."""

    def __init__(self, folder):
        self._runs, self._open = folder / "runs", folder / "open"
        self._runs.write_text("")
        self._open.unlink(missing_ok=True)

    def runs(self):
        return len(self._runs.read_text())

    def open(self):
        self._open.touch()

    def let_one_through(self):
        self._open.with_name("once").touch()


@pytest.fixture
def gate(_server):
    gate = Gate(_server[1])
    yield gate
    gate.open()
