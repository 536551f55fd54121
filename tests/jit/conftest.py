import warnings

import pytest

import tensorwire as tw


def _described(result):
    if isinstance(result, tw.Tensor):
        return result.dtype, result.place, result.stop_gradient, result.is_leaf, result.shape, result.numpy().tobytes()
    if isinstance(result, tw.SelectedRows):
        return result.height, _described([result.rows, result.value])
    if isinstance(result, dict):
        return type(result), _described(list(result.items()))
    if isinstance(result, list | tuple | tw.TensorArray):
        return type(result), list(map(_described, result))
    return repr(result)


@pytest.fixture
def same_as_eager(any_session):
    """Runs `scenario(jit)` with a `jit` that does nothing and with the real one. The results must agree bit for bit."""

    def check(scenario):
        results = []
        for jit in (lambda fn: fn), tw.jit:
            tw.random.seed(0)
            results.append(scenario(jit))
        assert _described(results[1]) == _described(results[0]), results
        return results[1]

    return check


@pytest.fixture
def op_by_op(caplog):
    """Gives the reasons for which calls have run op by op so far. Without this fixture, one that does fails."""
    caplog.set_level("INFO", "tensorwire")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* runs op by op")
        yield lambda: [message for message in caplog.messages if "runs op by op" in message]
