"""Random draws are a function of the seed and the counter, and follow their distributions."""

import contextlib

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


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("uniform", (0, 1, 10000)),
        ("uniform", (1, 10, 1000)),
        ("uniform", (np.int64(0), 0.5, np.int64(8))),
        ("uniform", (0, 1)),
        ("uniform", (-1, 1, 100)),
        ("uniform", (0.0, 1.0, 100)),
        ("normal", (0, 1, 10000)),
        ("normal", (170, 7.5, 1000)),
        ("normal", (0, 0.02)),
        ("normal", (0.5, 2, 10)),
    ],
)
def test_numpys_order_of_arguments_warns_at_the_users_line(session, name, args):
    with pytest.warns(RuntimeWarning, match="NumPy's") as caught, contextlib.suppress(tw.TensorwireError):
        getattr(tw.random, name)(*args)
    assert [warning.filename for warning in caught] == [__file__]


def test_numpys_order_warns_for_a_traced_float(session):
    with pytest.warns(RuntimeWarning, match="NumPy's"):
        tw.jit(lambda std: tw.random.normal(0, std, 100))(0.5)


@pytest.mark.filterwarnings("error")
def test_our_own_order_is_silent(session):
    for draw in tw.random.uniform, tw.random.normal:
        for args in (0,), (0, 0, 1), (0, -1, 1), (1, 0, 1), (100, 0, 10), (1000, 1, 2), ((0,), 1, 100), (2, 3.0, 4.0):
            draw(*args)
    tw.random.uniform(2, low=5, high=100)
    tw.random.normal(0, 1, std=100)
