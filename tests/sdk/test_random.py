"""Random draws are a function of the seed and the counter, and follow their distributions."""

import numpy as np
import pytest
from scipy import stats

import tensorwire as tw


def draws(device=None):
    return [
        tw.random.uniform(4, device=device).tolist(),
        tw.random.integers(0, 1000, 4, device=device).tolist(),
        tw.random.permutation(9, device=device).tolist(),
        tw.random.normal(4, device=device).numpy().round(9).tolist(),
    ]


def test_a_seed_gives_the_same_draws_in_any_session_and_place(server, session, other):
    tw.random.seed(np.int64(7))
    first = draws()
    assert draws() != first
    with tw.connect(server.url, transport="http"):
        assert draws() != first
        tw.random.seed(7)
        assert draws(other) == first
        tw.random.seed(8)
        assert draws() != first


def test_a_saved_state_resumes(session):
    draws()
    state, expected = tw.random.get_state(), draws()
    tw.random.set_state(list(state))
    assert draws() == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distributions(session, dtype):
    tw.random.seed(0)
    normal = tw.random.normal(20000, mean=2, std=3, dtype=dtype).numpy()
    uniform = tw.random.uniform(20000, low=-1, high=4, dtype=dtype).numpy()
    assert normal.dtype == uniform.dtype == dtype
    assert stats.kstest(normal, stats.norm(2, 3).cdf).pvalue > 0.001
    assert stats.kstest(uniform, stats.uniform(-1, 5).cdf).pvalue > 0.001
    assert abs(np.corrcoef(normal, uniform)[0, 1]) < 0.03


def test_ranges_leave_out_their_upper_end(session):
    tw.random.seed(0)
    assert set(tw.random.integers(-2, 3, 500, dtype="int8").tolist()) == {-2, -1, 0, 1, 2}
    assert sorted(tw.random.permutation(50).tolist()) == list(range(50))
    for dtype in "float16", "bfloat16":
        assert tw.random.uniform(50000, dtype=dtype).max().item() < 1


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: tw.random.seed(-1),
        lambda: tw.random.integers(3, 3),
        lambda: tw.random.integers(0, 300, dtype="int8"),
        lambda: tw.random.normal(2, std=-1),
        lambda: tw.random.normal(2, dtype="int32"),
        lambda: tw.random.permutation(-1),
    ],
)
def test_bad_arguments_raise_at_once(session, mistake):
    with pytest.raises(tw.TensorwireError):
        mistake()
