import contextlib

import pytest

from servers import serve
from sharing.decoder_targets import saved_program
from sharing.members import Team

LINGER = "from tensorwire_server.service import workers; workers.LINGER_SECONDS, workers.LINGER_STARTS = 1, 0"


@contextlib.contextmanager
def team_of(folder, *flags):
    (folder / "users.toml").touch()
    (folder / "common.twp").write_bytes(saved_program())
    flags = "--users", folder / "users.toml", "--program", f"common={folder / 'common.twp'}", *flags
    preludes = {
        "everywhere": f"if 'serve' in sys.orig_argv:\n    {LINGER}",
        "in_workers": "import workers.kernels_for_tests",
    }
    with serve(*flags, **preludes) as server, contextlib.ExitStack() as cleanup:
        yield Team(server, folder / "users.toml", cleanup)


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    with team_of(tmp_path_factory.mktemp("workers"), "--memory-limit", "1GiB", "--lease", "8") as team:
        yield team


@pytest.fixture
def team(_shared):
    """A server with 1 GiB, a program named `common`, the ops of kernels_for_tests, and no users yet."""
    _shared.path.write_text("format = 1\n")
    with contextlib.ExitStack() as cleanup:
        yield Team(_shared.server, _shared.path, cleanup)


@pytest.fixture
def own_team(tmp_path):
    """The same, for a test that ends or changes the server."""
    with team_of(tmp_path, "--grace", "0.5") as team:
        yield team
