"""Where the array API standard and NumPy give different values, the standard's hold. Elsewhere NumPy's do."""

from math import inf, nan

import numpy as np
import pytest

import tensorwire as tw
from sample_arrays import assert_same

pytestmark = pytest.mark.usefixtures("session")


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float32, tw.float64], ids=str)
def test_floor_division_with_an_infinity_is_the_quotient(dtype):
    cases = [(inf, 2, inf), (inf, -2, -inf), (-inf, 2, -inf), (-inf, -2, inf), (inf, inf, nan), (nan, inf, nan)]
    cases += [(3, -inf, -0.0), (-3, inf, -0.0), (3, inf, 0.0), (-3, -inf, 0.0), (-7, 2, -4.0)]
    first, second, expected = zip(*cases)
    x, y = tw.asarray(first, dtype), tw.asarray(second, dtype)
    assert repr((x // y).astype("float64").tolist()) == repr(list(expected))
    assert repr([float(x[0] // 2), float(-3 // y[7])]) == "[inf, -0.0]"
    x //= y
    assert repr(x.astype("float64").tolist()) == repr(list(expected))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floor_division_of_finite_numbers_is_numpys(dtype):
    x = np.append(np.random.default_rng(0).normal(0, 9, 50), [1, 0.1]).astype(dtype)
    for other in x[:, None], np.arange(1, 53, dtype="int8"), 0.1, -3:
        wide = x.astype("float32") if dtype == "float16" else x  # a Python number is not rounded to 16 bits
        assert_same(tw.asarray(x) // other, (wide // other).astype(dtype))
        assert_same(other // tw.asarray(x), (other // wide).astype(dtype))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_tanh(dtype):
    x = tw.asarray([complex(a, b) for a in (inf, -inf) for b in (2, -2)], dtype)
    assert repr(tw.tanh(x).tolist()) == repr([complex(a, b) for a in (1, -1) for b in (0.0, -0.0)])
    x = np.array([0, 1 - 2j, -3 + 2j], dtype)
    assert_same(tw.tanh(tw.asarray(x)), np.tanh(x), exact=False)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_expm1(dtype):
    cases = [((-0.0, 0), (0, 0)), ((inf, 0), (inf, 0)), ((-inf, inf), (-1, 0)), ((-inf, nan), (-1, 0))]
    cases += [((nan, 0), (nan, 0)), ((1, inf), (nan, nan)), ((inf, nan), (inf, nan))]
    found = tw.expm1(tw.asarray([complex(*given) for given, _ in cases], dtype)).numpy()
    np.testing.assert_array_equal(np.stack([found.real, found.imag], 1), [expected for _, expected in cases])
    assert not np.signbit(found[0].real)
    x = np.array([1e-20 + 1e-20j, 1 - 2j, -30 + 1j], dtype)
    np.testing.assert_allclose(tw.expm1(tw.asarray(x)).numpy(), np.expm1(x), rtol=8 * np.finfo(dtype).eps)


def test_solve_with_no_right_hand_sides():
    assert_same(tw.linalg.solve(tw.eye(2), tw.ones((3, 2, 0))), np.linalg.solve(np.eye(2), np.ones((3, 2, 0))))


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float32, tw.float64], ids=str)
@pytest.mark.parametrize("copies", [1, 5000])
def test_a_power_of_a_half_is_not_a_square_root(dtype, copies):
    x = tw.asarray([-inf, -0.0, 4, -4] * copies, dtype)
    for exponent in 0.5, tw.asarray(0.5, dtype), tw.full(x.shape, 0.5, dtype):
        assert repr((x**exponent)[:4].astype("float64").tolist()) == repr([inf, 0.0, 2.0, nan])
    assert float(x[0] ** 0.5) == float((-inf) ** tw.asarray(0.5, dtype)) == inf


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16], ids=str)
@pytest.mark.parametrize("copies", [1, 5000])
def test_a_python_number_is_rounded_to_16_bits_only_to_be_compared(dtype, copies):
    x = tw.asarray([2**-7, 0, 0.1] * copies, dtype)
    assert (x * 65536)[:2].astype("float64").tolist() == [512, 0]
    assert (x == 0.1)[:3].tolist() == (x > 0.09)[:3].tolist() == [False, False, True]
