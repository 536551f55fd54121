import contextlib
import shutil

import pytest

from laptop.homes import Homes
from servers import serve


@pytest.fixture(scope="session")
def _keeper(place, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keeper")
    (folder / "users.toml").touch()
    with serve("--users", folder / "users.toml", "--data-dir", folder / "data", places=f"{place},cpu,cpu:1") as running:
        yield running, folder


@pytest.fixture
def homes(_keeper):
    """A team's server with an empty data folder, and no users yet."""
    server, folder = _keeper
    (folder / "users.toml").write_text("format = 1\n")
    for part in "common", "users":
        shutil.rmtree(folder / "data" / part)
        (folder / "data" / part).mkdir()
    with contextlib.ExitStack() as cleanup:
        yield Homes(server, folder, cleanup)


@pytest.fixture(params=["stream", "http"])
def transport(request):
    return request.param
