"""The distributions, against SciPy's, on fixed seeds."""

import collections
import copy

import numpy
import pytest
from scipy import stats

import tensorwire as tw
import tensorwire.numpy as np

COUNT, UNLIKELY = 40_000, 1e-4
CONTINUOUS = [
    ("random", (), stats.uniform()),
    ("uniform", (-1, 3), stats.uniform(-1, 4)),
    ("standard_normal", (), stats.norm()),
    ("normal", (2, 3), stats.norm(2, 3)),
    ("lognormal", (1, 0.5), stats.lognorm(0.5, scale=numpy.e)),
    ("standard_exponential", (), stats.expon()),
    ("exponential", (2,), stats.expon(scale=2)),
    ("laplace", (1, 2), stats.laplace(1, 2)),
    ("logistic", (1, 2), stats.logistic(1, 2)),
    ("gumbel", (1, 2), stats.gumbel_r(1, 2)),
    ("rayleigh", (2,), stats.rayleigh(scale=2)),
    ("weibull", (1.5,), stats.weibull_min(1.5)),
    ("pareto", (3,), stats.lomax(3)),
    ("power", (3,), stats.powerlaw(3)),
    ("triangular", (1, 2, 5), stats.triang(0.25, 1, 4)),
    ("standard_cauchy", (), stats.cauchy()),
    ("standard_gamma", (0.2,), stats.gamma(0.2)),
    ("gamma", (1, 2), stats.gamma(1, scale=2)),
    ("gamma", (300, 2), stats.gamma(300, scale=2)),
    ("chisquare", (3,), stats.chi2(3)),
    ("standard_t", (4,), stats.t(4)),
    ("f", (3, 7), stats.f(3, 7)),
    ("beta", (0.5, 3), stats.beta(0.5, 3)),
]
DISCRETE = [
    *(("poisson", (mean,), stats.poisson(mean)) for mean in (0.3, 9.9, 10, 5000)),
    *(
        ("binomial", given, stats.binom(*given))
        for given in [(1, 0.3), (19, 0.5), (20, 0.5), (1000, 0.93), (10**9, 2e-9)]
    ),
    ("geometric", (0.2,), stats.geom(0.2)),
    ("negative_binomial", (3, 0.2), stats.nbinom(3, 0.2)),
    ("integers", (-3, 9), stats.randint(-3, 9)),
]


def drawn(name, parameters, as_arrays):
    parameters = [np.full(COUNT, x) for x in parameters] if as_arrays else parameters
    return getattr(np.random.default_rng(1), name)(*parameters, COUNT).get()


@pytest.mark.parametrize("as_arrays", [False, True])
@pytest.mark.parametrize(("name", "parameters", "law"), CONTINUOUS)
def test_a_continuous_distribution(name, parameters, law, as_arrays):
    values = drawn(name, parameters, as_arrays)
    assert values.dtype == "float64" and stats.kstest(values, law.cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("as_arrays", [False, True])
@pytest.mark.parametrize(("name", "parameters", "law"), DISCRETE)
def test_a_discrete_distribution(name, parameters, law, as_arrays):
    values = drawn(name, parameters, as_arrays)
    spread = law.cdf(values - 1) + law.pmf(values) * numpy.random.default_rng(0).random(COUNT)
    assert values.dtype == "int64" and stats.kstest(spread, "uniform").pvalue > UNLIKELY


def test_distributions_of_vectors():
    rng, cov, shares = np.random.default_rng(2), [[2, -1], [-1, 1]], numpy.array([0.1, 0.2, 0, 0.3, 0.4])
    points = rng.multivariate_normal([1, 5], cov, COUNT)
    np.testing.assert_allclose([points.mean(0), *np.cov(points.T)], [[1, 5], *cov], atol=0.05)
    counts = rng.multinomial(50, shares, COUNT)
    assert (counts.sum(1) == 50).all()
    np.testing.assert_allclose(np.cov(counts.T), 50 * (numpy.diag(shares) - numpy.outer(shares, shares)), atol=0.3)
    assert stats.kstest(rng.dirichlet([0.5, 1, 2], COUNT)[:, 0].get(), stats.beta(0.5, 3).cdf).pvalue > UNLIKELY


def test_the_ends_of_the_parameters():
    rng = np.random.default_rng(0)
    assert rng.binomial(7, [0, 1]).tolist() == [0, 7] and rng.poisson(0) == rng.gamma(0) == 0 and rng.geometric(1) == 1
    assert rng.integers(3, 3, endpoint=True) == 3 and np.isfinite(rng.beta(1e-4, 1e-4, 99)).all()
    for call in lambda: rng.normal(0, -1), lambda: rng.poisson(np.array([-1.0])), lambda: rng.choice(2, p=[0.5, 0.6]):
        with pytest.raises(ValueError, match="must be"):
            np.asnumpy(call())


def is_even(counts, weights=None):
    counts = numpy.array(list(counts))
    return stats.chisquare(counts, None if weights is None else counts.sum() * numpy.array(weights)).pvalue > UNLIKELY


def test_choice():
    rng, p = np.random.default_rng(3), [0.5, 0.3, 0, 0.2]
    counts = np.bincount(rng.choice(4, COUNT, p=p)).tolist()
    assert counts.pop(2) == 0 and is_even(counts, [0.5, 0.3, 0.2])
    for count in 3, 6:
        pairs = tw.vmap(lambda _, count=count: rng.choice(count, 2, replace=False))(np.zeros(2000))
        seen = collections.Counter(map(tuple, pairs.tolist()))
        assert len(seen) == count * (count - 1) and is_even(seen.values())
    firsts = tw.vmap(lambda _: rng.choice(4, 3, False, p)[0])(np.zeros(2000))
    assert is_even(np.unique_counts(firsts).counts.tolist(), [0.5, 0.3, 0.2])
    assert rng.choice(["heads", "tails"]) in ("heads", "tails") and rng.choice(np.eye(3), (4, 2), axis=1).shape == (
        3,
        4,
        2,
    )
    with pytest.raises(ValueError, match="sample of 3 from a population of 2"):
        rng.choice(2, 3, replace=False)


def test_shuffles_keep_every_row():
    rows, names = np.arange(40).reshape(20, 2), list("abcdefghij")
    np.random.seed(0)
    np.random.shuffle(rows), np.random.shuffle(names)
    assert rows.tolist() != sorted(rows.tolist()) == numpy.arange(40).reshape(20, 2).tolist()
    assert names != sorted(names) == list("abcdefghij")
    lanes = np.random.default_rng(0).permuted(np.tile(np.arange(9), (2, 1)), axis=1)
    assert (np.sort(lanes) == np.arange(9)).all() and (lanes[0] != lanes[1]).any()


def test_seeds_repeat_and_generators_keep_apart():
    def legacy():
        np.random.seed([1, 2])
        return np.r_[np.random.rand(2), np.random.randn(), np.random.randint(9, size=2)].tolist()

    first = np.random.default_rng(5)
    first.random()
    twin = copy.deepcopy(first)
    assert legacy() == legacy() and first.random(3).tolist() == twin.random(3).tolist()
    draws = [
        rng.random() for rng in (*first.spawn(2), *first.spawn(1), np.random.default_rng(), np.random.RandomState(5))
    ]
    assert len(set(draws)) == 5


def test_jit_draws_what_eager_code_does():
    def run(wrap):
        state = {"rng": np.random.default_rng(0)}

        @wrap
        def step(scale):
            return state["rng"].normal(0, scale, 2) + state["rng"].gamma(2, size=2) + np.random.default_rng(9).random(2)

        draws = [step(1.0), step(2.0), state["rng"].random(2)]
        state["rng"] = np.random.default_rng(1)
        return np.stack([*draws, step(1.0)])

    np.testing.assert_allclose(run(tw.jit), run(lambda f: f))
    unseeded = tw.jit(lambda: np.random.default_rng().random(2))
    assert (unseeded() != unseeded()).all()
    with pytest.raises(tw.ProgramError, match="spawn outside"):
        tw.jit(lambda rng: rng.spawn(1)[0].random(2))(np.random.default_rng(0))
