"""What docs/tensors.md says differs from NumPy does differ, and in the way that it says."""

import re

import numpy as np
import pytest

import tensorwire as tw
from servers import ROOT

# Code that sets `r`, and what it gives here: a value, or the error.
DEPARTURES = {
    "a = np.ones(1); r = xp.asarray(a); a += 1": [1],
    "r = x.sum(); t = r; t += 1": 7,
    "r = small.sum(); r /= 2": TypeError,
    "x[xp.asarray(1)][0] = 9; r = x": [[0, 1], [9, 3]],
    "r = x.T + 1; r.reshape(-1)[0] = 9": [[9, 3], [2, 4]],
    "y = x.conj(); y += 1; r = x": [[0, 1], [2, 3]],
    "r = np.negative(x, out=x)": TypeError,
    "r = xp.ones(5000, 'float16').cumsum()[-1]": 5000,
    "r = -x[1] // np.inf": [0, 0],
    "r = xp.clip(small, xp.asarray(0), xp.asarray(1)).itemsize": 1,
    "r = xp.linalg.eigvals(x).itemsize": 16,
    "r = ((x > 1) ** 2).itemsize": 8,
    "r = xp.linspace(np.float32(0), np.float32(1), 2).itemsize": 8,
    "small[:] = 50 * x.sum(); r = small": [44, 44],
    "small[[0]] = np.int64(300); r = small": OverflowError,
    "r = xp.where(small > 1, small, 300)": OverflowError,
    "r = [1, 2] * small.sum()": [3, 6],
    "r = len({x[0, 0], x[0, 0]})": 2,
    "r = float(small[:1])": 1,
}


def outcome(xp, code):
    names = {"np": np, "xp": xp, "x": xp.asarray([[0.0, 1], [2, 3]]), "small": xp.asarray([1, 2], "int8")}
    try:
        exec(code, names)
    except (TypeError, OverflowError) as error:
        return TypeError if isinstance(error, TypeError) else OverflowError
    return np.asarray(names["r"]).tolist()


@pytest.mark.parametrize("code", DEPARTURES)
def test_a_listed_departure(code, session):
    assert outcome(tw, code) == DEPARTURES[code] != outcome(np, code)


def test_the_page_lists_the_members_that_a_tensor_shares_with_an_array():
    paragraph = re.search(
        r"A tensor has these of NumPy's.*?\n\n", (ROOT / "docs" / "tensors.md").read_text(), re.DOTALL
    )
    listed = set(" ".join(re.findall(r"`([^`]*)`", paragraph[0])).split())
    assert listed == {name for name in set(dir(tw.Tensor)) & set(dir(np.ndarray)) if not name.startswith("_")}
