"""One server for the whole run. Its first place is `--place`, so the same suite runs on a GPU."""

import os

import pytest
from hypothesis import HealthCheck, settings

import outside
import servers
import tensorwire as tw
from servers import serve

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("TENSORWIRE_")]:
    del os.environ[name]
os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when first imported


def pytest_addoption(parser):
    parser.addoption("--place", default="cpu", help="the place that tensors are made on, such as gpu:0")
    parser.addoption("--kernels", default="auto", help="plain starts every server without ATen")
    parser.addoption("--require-programs", action="store_true", help="fail a test whose outside program is missing")


def pytest_configure(config):
    servers.KERNELS = config.getoption("--kernels")
    outside.REQUIRED = config.getoption("--require-programs")


@pytest.fixture(scope="session")
def place(request):
    """The default place of the shared server."""
    return tw.Place(request.config.getoption("--place"))


@pytest.fixture(scope="session")
def other(place):
    """A second place."""
    return tw.Place("cpu:1" if place == "cpu" else "cpu")


@pytest.fixture(scope="session")
def server(place):
    with serve(places=f"{place},cpu,cpu:1") as running:
        yield running


@pytest.fixture
def session(server):
    """A fresh current session on the stream transport."""
    with tw.connect(server.url, transport="stream") as opened:
        yield opened


@pytest.fixture(params=["stream", "http"])
def any_session(request, server):
    """A fresh current session on each transport in turn."""
    with tw.connect(server.url, transport=request.param) as opened:
        yield opened
