"""scikit-learn, SciPy and einops run on tensors, give what they give on arrays, and leave it on the server."""

import einops.array_api
import numpy as np
import pytest
import scipy.signal
import scipy.special
import scipy.stats
import sklearn
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler

import tensorwire as tw

pytestmark = pytest.mark.usefixtures("session")


@pytest.fixture
def check(place):
    def remote_and_equal(found, expected, tolerance=1e-8):
        assert isinstance(found, tw.Tensor)
        assert (found.place, found.shape, found.dtype) == (place, expected.shape, expected.dtype)
        np.testing.assert_allclose(found.numpy(), expected, rtol=tolerance, atol=tolerance)

    return remote_and_equal


def mixture(**options):
    return GaussianMixture(3, reg_covar=0.1, init_params="random", random_state=0, **options)


PROJECTION = ["components_", "explained_variance_", "mean_"], ["transform"]
LINE = ["coef_"], ["predict"]
CLASSIFIER = ["coef_", "intercept_"], ["predict", "predict_proba", "decision_function"]
MIXTURE = ["weights_", "means_", "covariances_", "precisions_cholesky_"], ["predict", "predict_proba", "score_samples"]
ESTIMATORS = {
    "pca": (PCA(3, svd_solver="full"), *PROJECTION),
    "pca-covariance": (PCA(3, svd_solver="covariance_eigh", whiten=True), *PROJECTION),
    "pca-randomized": (PCA(3, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0), *PROJECTION),
    "ridge": (Ridge(solver="svd"), *LINE),
    "logistic": (LogisticRegression(), *CLASSIFIER),
    "lda": (LinearDiscriminantAnalysis(), *CLASSIFIER),
    "scaler": (StandardScaler(), ["mean_", "var_", "scale_"], ["transform", "inverse_transform"]),
    "mixture": (mixture(), *MIXTURE),
    "mixture-tied": (mixture(covariance_type="tied"), *MIXTURE),
    "mixture-diagonal": (mixture(covariance_type="diag"), *MIXTURE),
}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_scikit_learn(name, classes, check):
    estimator, attributes, methods = ESTIMATORS[name]
    x, y = make_classification(150, 6, n_informative=4, n_redundant=0, n_classes=classes, random_state=classes)
    y = y.astype("float64") if name == "ridge" else y
    expected, remote = clone(estimator).fit(x, y), tw.asarray(x)
    wanted = [getattr(expected, method)(x) for method in methods]
    with sklearn.config_context(array_api_dispatch=True):
        fitted = clone(estimator).fit(remote, tw.asarray(y))
        found = [getattr(fitted, method)(remote) for method in methods]
    for attribute in attributes:
        check(getattr(fitted, attribute), getattr(expected, attribute))
    for ours, theirs in zip(found, wanted):
        check(ours, theirs)
    check(remote, x, 0)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@pytest.mark.parametrize("axis", [None, 0, (0, 2)])
def test_logsumexp(axis, check):
    x, weights = 1000 * normal(4, 5, 6), np.abs(normal(6))
    check(scipy.special.logsumexp(tw.asarray(x), axis), scipy.special.logsumexp(x, axis))
    check(scipy.special.logsumexp(tw.asarray(x), axis, tw.asarray(weights)), scipy.special.logsumexp(x, axis, weights))


@pytest.mark.parametrize("options", [{}, {"axis": 1, "ddof": 1}, {"axis": None}], ids=str)
def test_zscore(options, check):
    x = normal(20, 7)
    check(scipy.stats.zscore(tw.asarray(x), **options), scipy.stats.zscore(x, **options))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("shapes", [[(2000,), (17,)], [(200, 150), (5, 4)]], ids=str)
def test_oaconvolve(shapes, mode, check):
    """The signals are long enough to be cut into blocks, whose overlaps SciPy adds through views."""
    signal, window = (normal(*shape) for shape in shapes)
    found = scipy.signal.oaconvolve(tw.asarray(signal), tw.asarray(window), mode)
    check(found, scipy.signal.oaconvolve(signal, window, mode))
    check(found, scipy.signal.convolve(signal, window, mode, method="direct"))


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [("b c h w -> b (h w) c", {}), ("b c (h p) (w q) -> b h w (p q c)", {"p": 2, "q": 3}), ("b ... -> ... 1 b", {})],
)
def test_rearrange(pattern, sizes, session, check):
    x = normal(2, 3, 4, 6)
    found = einops.array_api.rearrange(tw.asarray(x), pattern, **sizes)
    assert session.stats().round_trips == 0
    check(found, einops.rearrange(x, pattern, **sizes), 0)


def test_einops_reduces_and_repeats(check):
    x = normal(2, 4, 6)
    for function, arguments in ("reduce", ["b h w -> w b", "max"]), ("repeat", ["b h w -> b (h 2) w 3"]):
        check(getattr(einops.array_api, function)(tw.asarray(x), *arguments), getattr(einops, function)(x, *arguments))
