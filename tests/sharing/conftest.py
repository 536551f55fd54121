import contextlib

import pytest

from servers import serve
from sharing.decoder_targets import saved_program
from sharing.members import Team


@pytest.fixture(scope="session")
def team_server(place, tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    (folder / "users.toml").touch()
    (folder / "common.twp").write_bytes(saved_program())
    flags = "--users", folder / "users.toml", "--program", f"common={folder / 'common.twp'}", "--memory-limit", "256MiB"
    with serve(*flags, places=f"{place},cpu,cpu:1") as running:
        yield running, folder / "users.toml"


@pytest.fixture
def team(team_server):
    """A server with 256 MiB on each place, a program named `common`, and no users yet."""
    server, path = team_server
    path.write_text("format = 1\n")
    with contextlib.ExitStack() as cleanup:
        yield Team(server, path, cleanup)
