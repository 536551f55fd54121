import pytest

import tensorwire as tw


@pytest.fixture
def program():
    return tw.static.Program()


@pytest.fixture
def run(any_session, program):
    """Runs `program` on each transport, and gives the fetched arrays as lists."""

    def run(*fetches, **feed):
        return [result.tolist() for result in tw.static.Executor().run(program, feed, list(fetches))]

    return run
