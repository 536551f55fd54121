"""Infinities, NaNs and numbers near overflow give an error, or a result that is right or is not finite."""

import faulthandler
import itertools

import numpy as np
import pytest

from ops.test_ranks import run
from tensorwire_shared import dtypes

pytestmark = pytest.mark.filterwarnings("ignore")
FLOATS = [dtypes.as_dtype(name) for name in ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]]
REFUSING = ["svd", "svdvals", "pinv", "cofactor", "eig", "eigvals"]
OTHERS = ["eigh", "eigvalsh", "qr", "cholesky", "inv", "solve", "det", "slogdet"]
WELL_SCALED = np.array([[1, 0.9, 0.8], [-0.9, 1, 0.7], [-0.8, -0.9, 1]])


@pytest.fixture(autouse=True)
def quiet_and_finite(capfd):
    """LAPACK prints its complaints. It may also loop with the interpreter lock held, which only an exit ends."""
    faulthandler.dump_traceback_later(120, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()
    assert capfd.readouterr() == ("", "")


def call(name, x):
    more = {"pinv": [1e-6], "solve": [np.ones(x.shape[-1], x.dtype)]}.get(name, [])
    attrs = {"full_matrices": False} if name == "svd" else {}
    return [y.astype(complex) for y in run(name, [x, *more], attrs)]


def spoilt(value, dtypes=FLOATS, sizes=(1, 3, 40)):
    """Batches of two positive definite matrices, of which the second has `value` in its lower triangle."""
    for dtype, size in itertools.product(dtypes, sizes):
        for position in (0, 0), (-1, 0), (-1, -1), np.tril_indices(size):
            x = np.stack([size * np.eye(size) + 1] * 2).astype(dtype)
            x[1][position] = value
            yield x


@pytest.mark.parametrize("name", REFUSING)
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_iterative_routines_refuse(name, value):
    for x in spoilt(value):
        with pytest.raises(np.linalg.LinAlgError, match="NaN"):
            call(name, x)


@pytest.mark.parametrize("name", [name for name in REFUSING if name != "pinv"])
def test_a_magnitude_that_overflows_is_refused(name):
    for x in spoilt(1.7e308 + 1.7e308j, [dtypes.complex128]):
        with pytest.raises(np.linalg.LinAlgError):
            call(name, x)


@pytest.mark.parametrize("name", OTHERS)
def test_a_nan_spoils_only_its_matrix(name):
    for x in itertools.chain(spoilt(np.nan), spoilt(np.nan, [dtypes.float32], [260])):
        try:
            found = call(name, x)
        except np.linalg.LinAlgError:
            assert name == "cholesky"  # some builds of LAPACK notice
            continue
        assert any(np.isnan(y[1]).any() for y in found)
        for y, alone in zip(found, call(name, x[0])):
            np.testing.assert_allclose(y[0], alone, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("name", ["eigh", "eigvalsh"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_only_the_lower_triangle_counts(name, value):
    for x in spoilt(value):
        assert all(np.isnan(y[1]).all() and np.isfinite(y[0]).all() for y in call(name, x))
    np.testing.assert_allclose(call(name, np.array([[1, value], [0, 2]]))[0], [1, 2])


def test_a_zero_pivot_does_not_hide_a_nan():
    x = np.array([[0, np.nan], [0, 1]])
    assert np.isnan([*call("det", x), *call("slogdet", x)]).all()


def test_an_infinite_pivot_gives_the_limit():
    x = np.diag([np.inf, 2])
    assert call("inv", x)[0].tolist() == [[0, 0], [0, 0.5]]
    assert call("det", x)[0] == np.inf


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
@pytest.mark.parametrize("size", [3, 300])
def test_huge_numbers_do_not_overflow_inside(dtype, size):
    unit = np.kron(np.eye(size // 3), WELL_SCALED) * (1 + 1j if dtype.kind == "c" else 1)
    huge = float(np.finfo(dtype).max) * 0.9
    x, inverse = (unit * huge).astype(dtype), np.linalg.inv(unit)
    for name, expected in ("inv", inverse), ("pinv", inverse), ("solve", inverse.sum(1)):
        np.testing.assert_allclose(call(name, x)[0] * huge, expected, atol=1e-4)
    sign, log = np.linalg.slogdet(unit)
    np.testing.assert_allclose(call("slogdet", x), [sign, log + size * np.log(huge)], rtol=1e-4)


def test_huge_and_tiny_rows_together():
    x = np.diag([1e308, 1e-308])
    np.testing.assert_allclose(call("inv", x)[0], np.diag([1e-308, 1e308]))
    np.testing.assert_allclose(call("det", x)[0], 1)


@pytest.mark.parametrize("value", [np.inf, np.nan, 3e38])
def test_long_thin_matrices(value):
    x = np.ones((400_000, 3), "float32")
    x[5:9, 1] = value
    assert not np.isfinite(call("qr", x)[1]).all()
    with pytest.raises(np.linalg.LinAlgError):
        call("svdvals", x)
