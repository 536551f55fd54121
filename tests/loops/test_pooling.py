"""Max pooling's loop gives the reference kernel's values and indices, with ties, NaNs and windows of -inf."""

import numpy as np
import pytest

from loops.groups import HOST, REFERENCE, assert_close, case_of, one_by_one, specs_of
from tensorwire_server.backends.cpu.compiler import is_supported
from tensorwire_server.backends.cpu.pooling import max_pool_kernel


@pytest.mark.skipif(not is_supported(), reason="this processor has no generated loops")
@pytest.mark.parametrize("seed", range(16))
def test_it_agrees_with_the_reference(seed):
    rng, layout = np.random.default_rng(seed), ["NCHW", "NHWC"][seed % 2]
    size = rng.integers(1, 5, 2)
    attrs = {"kernel_size": size.tolist(), "stride": rng.integers(1, 4, 2).tolist(), "layout": layout}
    attrs |= {"padding": rng.integers(0, size).tolist(), "return_indices": seed % 8 > 1}
    x = rng.choice(
        [1, 2, 3, -np.inf, np.nan], rng.integers([1, 7, 7, 7], [4, 40, 12, 40]), p=[0.1, 0.1, 0.1, 0.65, 0.05]
    )
    x = x.astype(["float32", "float64", "bfloat16"][seed % 3])[:, ::-1]
    found = max_pool_kernel(REFERENCE, HOST, case_of("max_pool2d", specs_of([x]), attrs)).fn(x)
    expected = one_by_one([x], [("max_pool2d", (0,), attrs)])
    for one, other in zip(found if attrs["return_indices"] else [found], expected, strict=True):
        assert_close(one, other)
