import sys
from pathlib import Path

import pytest

import tensorwire as tw

sys.path.append(str(Path(__file__).parent))

from dask_processes import dask_cluster


@pytest.fixture(scope="package")
def shared_cluster():
    with dask_cluster() as running:
        yield running


@pytest.fixture
def cluster(shared_cluster):
    """A real scheduler and two workers, and a current session whose default place is `cluster`."""
    with tw.connect(shared_cluster.server.url):
        yield shared_cluster
