"""Gradients at repeated values and lost rank are right or NaN, and those that can be right are."""

import numpy as np
import pytest

import tensorwire as tw
from gradients.finite_differences import check, leaves, noise
from tensorwire import linalg

REAL_AND_COMPLEX = pytest.mark.parametrize("kind", [float, complex])
SPECTRA = [
    (1, 1, 1, 1), (3, 3, 2, 1), (3, 2, 2, 1), (3, 2, 0, 0), (2, 2, 0, 0), (3, 2, 1, 0), (0, 0, 0, 0),
    (3, 2 + 1e-15, 2, 1), (3, 2 + 1e-13, 2, 1), (3, 2 + 1e-9, 2, 1), (3, 2, 2e-16, 1e-16),
]  # fmt: skip
SHAPES = (4, 4), (6, 4), (4, 5)


@pytest.fixture(scope="module", autouse=True)
def connected(server):
    with tw.connect(server.url):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, shape, kind=float):
    return noise(rng, np.empty(shape, kind))


def adjoint(x):
    return x.conj().mT if isinstance(x, np.ndarray) else tw.conj(x).mT


def hermitian(x):
    return (x + adjoint(x)) / 2


def basis(rng, rows, columns, kind):
    """A stack: the axes themselves, which keep ties exact, and then random ones."""
    return np.stack([np.eye(rows, columns), *np.linalg.qr(normal(rng, (5, rows, columns), kind)).Q])


def with_eigenvalues(rng, values, kind=float):
    v = basis(rng, len(values), len(values), kind)
    return hermitian(v * values @ adjoint(v))


def with_singular_values(rng, values, shape, kind=float):
    u, v = (basis(rng, size, len(values), kind) for size in shape)
    return u * values @ adjoint(v)


def pulled_back(fn, x, weights):
    (leaf,) = leaves([x])
    out = fn(leaf)
    return tw.grad(out, leaf, [tw.asarray(weights).astype(out.dtype)])[0].numpy()


def assert_right_or_nan(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(np.where(np.isnan(found), expected, found), expected, atol=tolerance, rtol=tolerance)


def from_eigh(x, fn=lambda values: values):
    values, vectors = linalg.eigh(hermitian(x))
    return vectors * fn(values)[..., None, :] @ adjoint(vectors)


def from_eig(x):
    values, vectors = linalg.eig(x)
    return vectors * values[..., None, :] @ linalg.inv(vectors)


def from_svd(x):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return u * s[..., None, :] @ vh


def from_qr(x):
    return tw.matmul(*linalg.qr(x))


def projector(vectors):
    return vectors @ adjoint(vectors)


def polar(x):
    u, _, vh = linalg.svd(x, full_matrices=False)
    return u @ vh


def top_triplet(x):
    u, s, vh = linalg.svd(x)
    return u[..., :1] * s[..., None, :1] @ vh[..., :1, :]


def top_pair(x):
    values, vectors = linalg.eigh(hermitian(x))
    return projector(vectors[..., -1:]) * values[..., None, -1:]


def top_space(x):
    return projector(linalg.eigh(hermitian(x)).eigenvectors[..., 2:])


@REAL_AND_COMPLEX
@pytest.mark.parametrize("values", SPECTRA, ids=str)
def test_a_matrix_rebuilt_from_its_factors_passes_the_gradient_on(rng, values, kind):
    x = with_eigenvalues(rng, values, kind)
    weights = normal(rng, x.shape, kind)
    assert_right_or_nan(pulled_back(from_eigh, x, weights), hermitian(weights))
    assert_right_or_nan(pulled_back(from_eigh_shifted, x, weights), hermitian(weights))
    assert_right_or_nan(pulled_back(from_eig, x[:1], weights[:1]), weights[:1])
    for shape in SHAPES:
        x = with_singular_values(rng, values, shape, kind)
        weights = normal(rng, x.shape, kind)
        assert_right_or_nan(pulled_back(from_svd, x, weights), weights)


def from_eigh_shifted(x):
    """The sum rounds away a gap between values near zero."""
    return from_eigh(x, lambda values: values + 1)


@pytest.mark.parametrize("fn", [from_eigh, from_eig, from_svd])
def test_each_row_of_the_jacobian_at_the_identity(fn):
    weights = np.eye(9).reshape(9, 3, 3)
    found = pulled_back(fn, np.tile(np.eye(3), (9, 1, 1)), weights)
    assert_right_or_nan(found, hermitian(weights) if fn is from_eigh else weights)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.05), ("float16", 0.5), ("bfloat16", 0.5)])
@pytest.mark.parametrize("fn", [from_eigh, from_svd])
def test_a_narrow_float_ties_within_its_own_rounding(rng, fn, dtype, tolerance):
    dtype, weights = getattr(tw, dtype), hermitian(normal(rng, (6, 4, 4)))
    tied, apart = (with_eigenvalues(rng, values).astype(dtype) for values in [(3, 2, 2, 1), (4, 3, 2, 1)])
    assert_right_or_nan(pulled_back(fn, tied, weights).astype(float), weights, tolerance)
    np.testing.assert_allclose(pulled_back(fn, apart, weights).astype(float), weights, atol=tolerance / 4)


@pytest.mark.parametrize("fn", [from_eigh, from_svd])
def test_small_values_that_are_close_only_beside_the_largest_are_not_tied(rng, fn):
    x = with_eigenvalues(rng, np.logspace(0, -9, 24)).astype("float32")
    weights = hermitian(normal(rng, x.shape))
    np.testing.assert_allclose(pulled_back(fn, x, weights), weights, atol=1e-3)


def test_a_tie_spoils_only_its_own_matrix_and_only_if_the_loss_uses_it(rng):
    x, weights = np.stack([np.eye(3), np.eye(3), normal(rng, (3, 3))]), normal(rng, (3, 3, 3))
    weights[1] = 0
    found = pulled_back(from_svd, x, weights)
    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1:], weights[1:], atol=1e-12)


SMOOTH = {  # a function, the values of the matrix, and the shapes that it may have
    "squared eigenvalues": (lambda x: tw.sum(linalg.eigvalsh(hermitian(x)) ** 2, -1), (2, 2, 0, 0), None),
    "squares from eig": (lambda x: tw.sum(linalg.eigvals(x) ** 2, -1), (3, 2, 2, 1), None),
    "an eigenspace": (top_space, (2, 2, 0, 0), None),
    "the top eigenpair": (top_pair, (3, 1, 1, 1), None),
    "the top eigenpair of rank one": (top_pair, (3, 0, 0, 0), None),
    "squared singular values": (lambda x: tw.sum(linalg.svdvals(x) ** 2, -1), (2, 2, 0, 0), SHAPES),
    "the nuclear norm": (lambda x: linalg.matrix_norm(x, ord="nuc"), (1, 1, 1, 1), SHAPES),
    "the polar factor": (polar, (1, 1, 1, 1), SHAPES),
    "the range": (lambda x: projector(linalg.svd(x).U[..., :2]), (2, 2, 0, 0), SHAPES),
    "the null space": (lambda x: projector(linalg.svd(x).Vh[..., 2:, :].mT), (2, 2, 0, 0), SHAPES),
    "the left null space": (lambda x: projector(linalg.svd(x).U[..., 2:]), (2, 1, 0, 0), SHAPES),
    "the top triplet": (top_triplet, (3, 1, 1, 0), SHAPES),
    "the top triplet of rank one": (top_triplet, (3, 0, 0, 0), SHAPES),
}


def smooth_cases(rng, name, kind):
    fn, values, shapes = SMOOTH[name]
    if shapes is None:
        return [(fn, with_eigenvalues(rng, values, kind))]
    return [(fn, with_singular_values(rng, values, shape, kind)) for shape in shapes]


@REAL_AND_COMPLEX
@pytest.mark.parametrize("name", SMOOTH)
def test_a_loss_that_ignores_the_choice_of_vectors_has_its_gradient(rng, name, kind):
    for fn, x in smooth_cases(rng, name, kind):
        check(fn, [x], order=1)
        weights = noise(rng, fn(tw.asarray(x)))
        narrow = pulled_back(fn, x.astype("float32" if kind is float else "complex64"), weights)
        np.testing.assert_allclose(narrow, pulled_back(fn, x, weights), atol=1e-4)


def hessian_product(fn, x, weights, direction):
    (leaf,) = leaves([x])
    (first,) = tw.grad(fn(leaf), leaf, [weights], create_graph=True)
    return tw.grad(first, leaf, [direction])[0].numpy()


@REAL_AND_COMPLEX
@pytest.mark.parametrize("name", SMOOTH)
def test_its_second_derivative_is_right_or_nan(rng, name, kind):
    for fn, x in smooth_cases(rng, name, kind):
        weights, direction = noise(rng, fn(tw.asarray(x))), noise(rng, x)
        above, below = (pulled_back(fn, x + step * direction, weights) for step in (1e-5, -1e-5))
        assert_right_or_nan(hessian_product(fn, x, weights, direction), (above - below) / 2e-5, 1e-4)


@pytest.mark.parametrize("values", [linalg.eigvalsh, linalg.svdvals, lambda x: tw.real(linalg.eigvals(x))])
def test_the_second_derivative_at_a_minimum_where_all_values_tie(values):
    swap = np.array([[0.0, 1], [1, 0]])
    found = hessian_product(lambda x: tw.sum((values(x) - 1) ** 2), np.eye(2), np.array(1.0), swap)
    assert_right_or_nan(found, 2 * swap)


@pytest.mark.parametrize(
    ("fn", "values", "kind"),
    [
        (lambda x: projector(linalg.eigh(x).eigenvectors[..., 1:2]), (3, 2, 2, 1), float),
        (lambda x: projector(linalg.svd(x).U[..., 1:2]), (3, 2, 2, 1), float),
        (lambda x: linalg.eigh(x).eigenvectors, (4, 3, 2, 1), complex),
        (lambda x: linalg.eig(x).eigenvectors, (4, 3, 2, 1), complex),
        (lambda x: linalg.svd(x).U, (4, 3, 2, 1), complex),
        (lambda x: linalg.svd(x[..., :2]).U, (4, 3, 2, 1), float),
        (lambda x: linalg.qr(x[..., :2], "complete").Q, (4, 3, 2, 1), float),
    ],
)
def test_a_loss_that_depends_on_an_arbitrary_choice_has_nan(rng, fn, values, kind):
    x = with_eigenvalues(rng, values, kind)[1:]
    assert np.isnan(pulled_back(fn, x, normal(rng, x.shape, kind))[..., :2]).all()


@pytest.mark.parametrize("value", [0, 1, 2.5])
@pytest.mark.parametrize("size", [2, 3])
def test_eigenvalues_of_a_defective_matrix(rng, size, value):
    v = basis(rng, size, size, float)
    x = v @ (value * np.eye(size) + np.eye(size, k=1)) @ v.mT
    found = pulled_back(lambda x: tw.sum(linalg.eigvals(x) ** 2, -1), x, np.ones(len(x)))
    assert_right_or_nan(found, 2 * x.mT, 1e-4)


@REAL_AND_COMPLEX
@pytest.mark.parametrize("shape", [(4, 4), (6, 4), (4, 5)])
@pytest.mark.parametrize("dependent", [1, 2, 3])
def test_qr_with_a_dependent_column(rng, shape, dependent, kind):
    for x, weights in normal(rng, (6, 2, *shape), kind):
        x[:, dependent] = x[:, :dependent] @ normal(rng, dependent)
        if not np.linalg.qr(x).R.diagonal().all():
            continue  # an exact zero raises
        found = pulled_back(from_qr, x, weights)
        assert_right_or_nan(found, weights)
        assert np.isfinite(found).all() or dependent < 3 or (shape[0] < shape[1] and kind is complex)
        leading = pulled_back(lambda x: linalg.qr(x).Q[:, :1], x, weights[:, :1])
        np.testing.assert_allclose(leading[:, :1], pulled_back(lambda x: linalg.qr(x).Q, x[:, :1], weights[:, :1]))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_last_column_of_a_square_q_does_not_depend_on_the_last_of_the_matrix(rng, dtype):
    for x, weights in normal(rng, (6, 2, 4, 4)):
        singular = x.copy()
        singular[:, 3] = x[:, :3] @ normal(rng, 3)
        if not np.linalg.qr(singular.astype(dtype)).R.diagonal().all():
            continue
        found, wanted = (pulled_back(lambda x: linalg.qr(x).Q ** 2, m, weights) for m in (singular.astype(dtype), x))
        np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("dependent", [1, 3])
def test_cholesky_of_a_matrix_that_is_barely_definite(rng, dependent):
    lower = np.tril(normal(rng, (6, 4, 4)), -1) / 2 + np.eye(4)
    lower[..., dependent] *= 1e-7
    weights = hermitian(normal(rng, lower.shape))
    found = pulled_back(lambda x: projector(linalg.cholesky(x)), lower @ lower.mT, weights)
    np.testing.assert_allclose(found, weights, atol=1e-6)


@REAL_AND_COMPLEX
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("values", [(3, 2, 0.5, 0.2), (3, 2, 0, 0), (2, 2, 0, 0), (1, 1, 1, 1)], ids=str)
def test_pinv_with_values_cut_off(rng, values, shape, kind):
    check(lambda x: linalg.pinv(x, rtol=0.3), [with_singular_values(rng, values, shape, kind)])


def test_pinv_with_a_cutoff_for_each_matrix(rng):
    x = with_singular_values(rng, (3, 2, 0.5, 0.2), (4, 4))
    check(lambda x: linalg.pinv(x, rtol=np.array([0, 0.1, 0.3, 0.9, 2, 0.1])), [x])


@REAL_AND_COMPLEX
@pytest.mark.parametrize("values", [*SPECTRA, (3, 0, 0, 0), (3, 2, 1, 1e-7), (0,), (1, 0)], ids=str)
def test_the_second_derivative_of_det(rng, values, kind):
    check(linalg.det, [with_singular_values(rng, values, (len(values),) * 2, kind)])


def test_the_third_derivative_of_det_at_the_identity():
    check(linalg.det, [np.eye(3)], order=3)


def test_slogdet_of_a_nearly_singular_matrix(rng):
    def det(x):
        sign, log = linalg.slogdet(x)
        return sign * tw.exp(log)

    x, ones = with_singular_values(rng, (3, 2, 1, 1e-14), (4, 4)), np.ones(6)
    assert_right_or_nan(pulled_back(det, x, ones), pulled_back(linalg.det, x, ones))


TRACED = [from_eigh, from_svd, from_qr, top_triplet, polar, linalg.pinv, linalg.det, lambda x: tw.real(from_eig(x))]


def two_derivatives(fn, x):
    (first,) = tw.grad(tw.sum(tw.sin(fn(x))), x, create_graph=True)
    return first, tw.grad(tw.sum(first * first), x)[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fn", TRACED)
def test_no_rule_waits_and_each_can_be_traced(session, rng, fn):
    point = np.stack([np.eye(3), normal(rng, (3, 3))])
    (x,) = leaves([point])
    before = session.stats().round_trips
    eager = two_derivatives(fn, x)
    assert session.stats().round_trips == before
    program = tw.static.Program()
    with tw.static.program_guard(program):
        data = tw.static.data("x", (None, 3, 3), "float64")
        data.stop_gradient = False
        fetched = list(two_derivatives(fn, data))
    static = tw.static.Executor().run(program, feed={"x": point}, fetch_list=fetched)
    for found in static, tw.jit(lambda x: two_derivatives(fn, x))(x):
        for one, expected in zip(found, tw.to_numpy(eager)):
            np.testing.assert_allclose(tw.asarray(one).numpy(), expected, atol=1e-9)


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (3, 0), (0, 3), (1, 1)])
def test_an_empty_or_tiny_matrix(shape):
    square = [from_eigh, from_eig, linalg.det] if shape[-1] == shape[-2] else []
    for fn in from_svd, from_qr, linalg.pinv, *square:
        (x,) = leaves([np.ones(shape)])
        assert np.isfinite(tw.to_numpy(two_derivatives(lambda x, fn=fn: tw.real(fn(x)), x))).all()


def _values_first(x):
    values = linalg.eigvalsh(x)
    vectors = linalg.eigh(x).eigenvectors
    return vectors * values @ vectors.mT


@pytest.mark.parametrize("wrap", [lambda fn: fn, tw.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "rebuilt",
    [
        _values_first,
        lambda x: linalg.eigh(x)[1] * linalg.eigh(x + 0)[0] @ linalg.eigh(x)[1].mT,
        lambda x: linalg.svd(x).U * linalg.svdvals(x) @ linalg.svd(x).Vh,
    ],
)
def test_values_and_vectors_from_separate_calls(rng, rebuilt, wrap):
    weights = hermitian(normal(rng, (4, 4)))
    assert_right_or_nan(pulled_back(wrap(rebuilt), np.diag([3.0, 2, 1, 1]), weights), weights)
    np.testing.assert_allclose(pulled_back(wrap(rebuilt), np.diag([4.0, 3, 2, 1]), weights), weights, atol=1e-12)
