"""A download that the user did not write cuts the gradient, and says so at the user's line."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.ndimage
import scipy.special
import scipy.stats
import torch

import tensorwire as tw

pytestmark = pytest.mark.usefixtures("session")
NAMES = {"np": np, "scipy": scipy, "torch": torch, "tw": tw, "copy": copy, "pickle": pickle}


def run(code, x):
    """The code's `y`, and the warnings. The code is on line 2 of user.py."""
    names = NAMES | {"x": x, "out": np.zeros(4)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(compile("\n" + code, "user.py", "exec"), names)
    return names.get("y"), caught


def tracked(array):
    x = tw.asarray(array)
    x.stop_gradient = False
    return x


CUT = """
    y = np.linalg.norm(x)
    y = np.median(x)
    y = np.asarray(x)
    y = np.array([x[0], x[1]])
    y = np.concatenate([x, x])
    y = np.from_dlpack(x)
    y = np.cbrt(x)
    y = np.add.reduce(x)
    y = np.exp(x, dtype="float64")
    out += x; y = out
    out[:] = x; y = out
    out[0] = x.sum(); y = out
    y = scipy.linalg.norm(x)
    y = scipy.special.gammaln(x)
    y = scipy.ndimage.gaussian_filter(x, 1)
    y = scipy.integrate.quad(lambda t: t * x[0], 0, 1)[0]
    y = torch.from_dlpack(x).numpy()
    y = tw.asarray([[1.0], [x[0]]])
"""
KEPT = """
    y = np.exp(x)
    y = np.sum(x * x)
    y = np.ones(4) @ x
    y = np.reshape(x, (2, 2)) ** 3
    y = tw.asarray([x[0], x[1]])
    y = scipy.special.logsumexp(x)
    y = scipy.stats.zscore(x) ** 3
"""
MEANT = """
    x.numpy(); x.tolist(); x.tobytes(); tw.to_numpy([x])
    x[0].item(); float(x[0]); complex(x[0]); int(x[0]); bool(x[0]); out[0] = float(x[0])
    np.median(x.detach()); np.median(x > 1); np.shape(x)
    with tw.no_grad(): np.median(x); np.cbrt(x); np.from_dlpack(x); out[0] = x[0]
    repr(x); str(x); f"{x[0]:.2f}"; "%f" % x[0]
    pickle.dumps(x); copy.deepcopy(x); tw.save("x.npz", [x]); tw.save("x.npy", x)
"""


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


@pytest.mark.parametrize("code", lines(CUT))
def test_an_implicit_download_warns_at_the_users_line(code):
    array = np.random.default_rng(0).uniform(1, 2, 4)
    y, caught = run(code, tracked(array))
    assert {(w.filename, w.lineno, w.category) for w in caught} == {("user.py", 2, RuntimeWarning)}
    assert "needs a gradient" in str(caught[0].message)
    np.testing.assert_allclose(tw.to_numpy(y), tw.to_numpy(run(code, array)[0]))
    assert not run(code, tw.asarray(array))[1]


@pytest.mark.parametrize("code", lines(KEPT))
def test_without_a_warning_the_gradient_is_whole(code):
    array = np.random.default_rng(1).uniform(1, 2, 4)
    y, caught = run(code, x := tracked(array))
    y.sum().backward()

    def total(point):
        return float(run(code, point)[0].sum())

    expected = [(total(array + step) - total(array - step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    assert not caught
    np.testing.assert_allclose(x.grad.numpy(), expected, atol=1e-6)


@pytest.mark.parametrize("code", lines(MEANT))
def test_a_read_that_is_meant_is_silent(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not run(code, tracked(np.arange(4.0)))[1]


def test_inside_value_and_grad():
    with pytest.warns(RuntimeWarning, match="needs a gradient") as caught:
        tw.value_and_grad(lambda x: x.sum() + np.linalg.norm(x))(tw.asarray([3.0, 4.0]))
    assert {warning.filename for warning in caught} == {__file__}


def test_a_write_into_an_implicit_download_is_lost():
    output = tw.zeros(3)
    scipy.ndimage.uniform_filter(tw.ones(3), output=output)
    assert output.tolist() == [0, 0, 0]
