import pytest

import tensorwire as tw
from relay import Relay
from surviving.harness import LEASE, Gate


@pytest.fixture(params=["stream", "http"])
def transport(request):
    return request.param


@pytest.fixture
def relay(server):
    with Relay(server.port) as opened:
        yield opened


@pytest.fixture
def relayed(relay, transport):
    """A fresh current session through the relay, on each transport in turn."""
    with tw.connect(relay.url, transport=transport) as opened:
        yield opened


@pytest.fixture(scope="session")
def _gated(tmp_path_factory, place):
    gate = Gate(tmp_path_factory.mktemp("gate"))
    with gate.serve("--lease", LEASE, place=place) as running:
        yield gate, running


@pytest.fixture
def brisk(_gated):
    """A server with a short lease, which also makes clients quick to doubt a silent link."""
    return _gated[1]


@pytest.fixture
def gate(_gated):
    _gated[0].reset()
    yield _gated[0]
    _gated[0].open()
