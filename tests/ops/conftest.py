import pytest

import tensorwire as tw


@pytest.fixture(scope="module")
def connected(server):
    """One current session for a whole module of small cases."""
    with tw.connect(server.url) as session:
        yield session
