import pytest

import tensorwire as tw


@pytest.fixture(scope="module", autouse=True)
def connected(server):
    with tw.connect(server.url) as session:
        yield session
