import httpx
import pytest

from rest.api import JSON, MSGPACK, Api


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(params=[JSON, MSGPACK], ids=["json", "msgpack"])
def api(request, http):
    """The routes under /v1, in each format in turn."""
    return Api(http, request.param)


@pytest.fixture
def kept(api):
    """The routes under a fresh REST session."""
    session = api.open()
    yield session
    session.call("DELETE", "")
