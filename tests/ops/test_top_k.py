"""`top_k` of rows that are long enough to be partitioned gives the start of a stable sort."""

import numpy as np
import pytest

import tensorwire as tw

pytestmark = pytest.mark.usefixtures("connected")
RNG = np.random.default_rng(0)
SHAPE = (6, 20_000)
SAMPLES = {
    "distinct": RNG.normal(size=SHAPE).astype(np.float32),
    "few NaNs": np.where(RNG.random(SHAPE) < 2e-4, np.nan, RNG.normal(size=SHAPE).round(1)),
    "mostly NaNs": np.where(RNG.random(SHAPE) < 2e-4, RNG.normal(size=SHAPE), np.nan).astype(np.float16),
    "zeros and infinities": RNG.choice([0.0, -0.0, np.inf], SHAPE, p=[0.4999, 0.4999, 0.0002]),
    "integers": RNG.integers(-(2**63), 2**63, SHAPE),
    "bools": RNG.random(SHAPE) < 2e-4,
}


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("sample", SAMPLES)
def test_ties_go_to_the_earlier_and_nan_is_the_largest(sample, largest):
    x = SAMPLES[sample]
    ranks = np.unique(x, return_inverse=True)[1].reshape(SHAPE)
    order = np.argsort(-ranks if largest else ranks, kind="stable")
    for k in 0, 1, 4, 300:
        along_rows = tw.top_k(tw.asarray(x), k, largest=largest)
        along_columns = tw.top_k(tw.asarray(x.T.copy()), k, axis=0, largest=largest)
        for values, positions in along_rows, [result.T for result in along_columns]:
            np.testing.assert_array_equal(positions.numpy(), order[:, :k])
            assert values.numpy().tobytes() == np.take_along_axis(x, order[:, :k], axis=1).tobytes()
