"""Generated CUDA source compiles for real cards, with the options that the server gives NVRTC."""

import numpy as np
import pytest

pytest.importorskip("cupy", reason="CuPy has no wheel for this platform")

from loops.groups import DEVICE, looped
from loops.test_elementwise import NAMES, REAL, with_a_loop
from tensorwire_server.backends.cuda import compiler
from tensorwire_shared.ops import OPS


@pytest.fixture
def sources(monkeypatch):
    """Those of the loops that a test launches. Nothing runs."""
    found = []
    monkeypatch.setattr(compiler, "kernel", lambda source, name: found.append(source) or (lambda *launch: None))
    return found


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_every_elementwise_op(sources, dtype):
    inputs = [np.ones((4, 5), dtype), np.ones((5, 4), dtype).T, np.ones(5, dtype)]
    steps = [(name, (0, 1, 2)[: OPS[name].max_inputs]) for name in NAMES]
    looped(DEVICE, inputs, with_a_loop(inputs, steps + [("astype", (0,), {"dtype": to}) for to in REAL]))
    assert compiler.build(*sources, "sm_75" if dtype.itemsize == 2 else "sm_90").startswith(b"\x7fELF")


@pytest.mark.parametrize(("shape", "axis"), [((9, 300), 1), ((1 << 20,), 0), ((70_000, 3), 0)])
def test_reductions_and_draws(sources, shape, axis):
    steps = [("random_normal", (1, 2), {"shape": shape, "dtype": "float32"}), ("dropout", (0, 1, 2)), ("add", (3, 4))]
    steps += [("softmax", (5,), {"axis": axis}), ("argmax", (6,), {"axis": axis})]
    looped(DEVICE, [np.ones(shape, "bfloat16"), 1, 2], steps, (6, 7))
    assert all(compiler.build(source).startswith(b"\x7fELF") for source in sources) and sources


def test_a_loop_with_more_than_2_to_the_31_elements_counts_in_64_bits(sources):
    looped(DEVICE, [np.broadcast_to(np.ones(2, "int8"), (1 << 32, 2))], [("sum", (0,))])
    assert "typedef unsigned long long Index" in sources[0] and compiler.build(sources[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_is_not_merged_into_a_sum_and_subnormals_are_kept(sources, dtype):
    x = np.ones(4, dtype)
    looped(DEVICE, [x, x, x], [("multiply", (0, 1)), ("add", (3, 2))], (4,))
    ptx = compiler.build(*sources, "compute_90")
    assert b"mul.rn.f" in ptx and b"add.rn.f" in ptx and b"fma" not in ptx and b"ftz" not in ptx
