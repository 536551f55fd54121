"""A large `where` selects bits instead of branching, so every bit pattern has to come through."""

import numpy as np
import pytest

import tensorwire as tw
from tensorwire_shared.dtypes import BY_NAME


@pytest.mark.parametrize("rows", [50, 700, 3000])  # one kernel, one block, and several
@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=BY_NAME)
def test_where_keeps_every_bit(session, dtype, rows):
    rng = np.random.default_rng(0)
    mask = rng.random((rows, 100)) < 0.5
    noise = np.frombuffer(rng.bytes(2 * mask.size * dtype.itemsize), np.uint8)
    x, y = (noise & 1 if dtype == tw.bool else noise).view(dtype).reshape(2, rows, 100)
    zero, negative_zero = np.zeros((), dtype), np.array(-0.0).astype(dtype)
    for operands in (mask, x, y), (mask.T, x.T, y[:, 0]), (mask, x, zero), (mask, x, negative_zero), (mask, zero, y):
        actual, expected = tw.where(*map(tw.asarray, operands)).numpy(), np.where(*operands)
        assert (actual.dtype, actual.shape, actual.tobytes()) == (dtype, expected.shape, expected.tobytes())
