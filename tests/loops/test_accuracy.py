"""Each function on the CPU stays within the error that docs/kernels.md states, across its whole range."""

import os
import re

import mpmath
import numpy as np
import pytest
from scipy import special

from loops.groups import HOST, looped
from servers import ROOT
from tensorwire_server.backends.cpu.compiler import is_supported
from tensorwire_server.backends.loops.graph import FUNCTIONS

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(not is_supported(), reason="this processor has no generated loops"),
]
COUNT = int(os.environ.get("ULP_SAMPLES", 1 << 16))  # for each kind of argument; raise it for a longer search
ROWS = re.findall(r"^\| (`.*`) \| ([\d.]+) \| ([\d.]+) \|$", (ROOT / "docs" / "kernels.md").read_text("utf-8"), re.M)
STATED = {
    (name, dtype): float(bound)
    for names, *bounds in ROWS
    for name in re.findall(r"`(\w+)`", names)
    for dtype, bound in zip(("float32", "float64"), bounds)
}


def arguments(dtype, seed):
    """Every exponent and sign, the ranges where the formulas change, and the neighbours of hard points."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    anything = rng.integers(0, 256, COUNT * info.dtype.itemsize, "uint8").view(dtype)
    ranges = [rng.uniform(-edge, edge, COUNT // 4) for edge in (0.5, 1, 2, 7, 30, 110, 750, 1e5, 1e8)]
    hard = [np.pi / 2 * rng.integers(1, 60_000, COUNT // 4), np.log([info.max, info.tiny, info.smallest_subnormal])]
    hard += [[1, -1, 0.5, 2**0.5, 0.5**0.5, np.log(2) / 2, info.max, info.tiny, info.smallest_subnormal]]
    points = rng.choice(np.concatenate(hard[1:]), COUNT // 4).astype(dtype)
    near = points + rng.integers(-999, 1000, len(points)) * np.spacing(points)
    found = np.concatenate([anything, *ranges, hard[0], near, [0, -0.0, np.inf, -np.inf]], dtype=dtype)
    return rng.permutation(np.where(np.isnan(found), np.nan, found))  # C has rules of its own for a signalling NaN


def exact(name, operands, wide):
    operands = [x.astype(wide) for x in operands]
    if name == "sigmoid":
        return 1 / (1 + np.exp(-operands[0]))
    if name == "erf" and wide == np.longdouble:
        with mpmath.workprec(100):
            return np.array([str(mpmath.erf(float(x))) if abs(x) < 9 else np.sign(x) for x in operands[0]], wide)
    return (special.erf if name == "erf" else getattr(np, name))(*operands)


def test_each_function_has_a_stated_error():
    assert {name for name, _ in STATED} == FUNCTIONS | {"sigmoid"}


@pytest.mark.parametrize(("name", "dtype"), STATED)
def test_the_error_is_as_stated(name, dtype):
    wide = np.float64 if dtype == "float32" else np.longdouble
    if np.finfo(wide).eps > np.finfo(dtype).eps / 1000:
        pytest.skip("this platform has no float that is wider than float64")
    operands = [arguments(dtype, seed) for seed in range(2 if name in ("atan2", "hypot", "pow") else 1)]
    if (name, dtype) == ("erf", "float64"):
        operands = [operands[0][: COUNT // 4]]
    (found,), expected = looped(HOST, operands, [(name, tuple(range(len(operands))))]), exact(name, operands, wide)
    rounded = expected.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    step = np.spacing(np.minimum(np.abs(rounded[finite]), np.nextafter(np.finfo(dtype).max, 0, dtype=dtype)))
    errors = np.abs(found[finite] - expected[finite]) / step
    assert errors.max() <= STATED[name, dtype], (
        f"{errors.max():.2f} at {[x[finite][errors.argmax()] for x in operands]}"
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_whole_power_has_a_whole_logarithm(dtype):
    for name, base, powers in ("log2", 2.0, np.arange(-149, 128)), ("log10", 10.0, np.arange(-30, 31)):
        x = np.array([float(f"1e{n}") if base == 10 else base ** int(n) for n in powers], dtype)
        np.testing.assert_array_equal(looped(HOST, [x], [(name, (0,))])[0], powers)
