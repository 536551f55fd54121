"""A tensor's repr."""

import numpy as np
import pytest

import tensorwire as tw
from sample_arrays import DTYPES


def test_it_shows_the_elements_and_the_spec(session, place):
    assert repr(tw.asarray([1.5, 2])) == f"Tensor([1.5, 2. ], shape=(2,), dtype=float64, place={place})"
    assert repr(tw.eye(2, dtype="int8")).splitlines() == [
        "Tensor([[1, 0],",
        "        [0, 1]],",
        f"       shape=(2, 2), dtype=int8, place={place})",
    ]
    for dtype in DTYPES:
        for shape in (), (0, 2), (2,):
            assert f"shape={shape}, dtype={dtype}," in repr(tw.ones(shape, dtype))


@pytest.mark.parametrize("shape", [(5000,), (50, 60), (7, 400), (6, 8, 300)])
def test_a_large_tensor_is_shortened_as_numpy_does(session, shape):
    array = np.arange(np.prod(shape)).reshape(shape)
    assert np.array2string(array, separator=", ", prefix="Tensor(") in repr(tw.asarray(array))


def test_it_neither_raises_nor_swallows_a_failure(session):
    bad = tw.ones(2)[tw.asarray([7])]
    assert "index 7" in repr(bad)
    with pytest.raises(IndexError):
        tw.synchronize()


def test_it_works_once_the_session_is_closed(session):
    x = tw.ones(2)
    stale = x[:1]
    x += 1
    session.close()
    assert "closed" in repr(x) and "closed" in repr(stale)
