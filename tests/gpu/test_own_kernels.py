"""The hand-written kernels compile with NVRTC, and give the right values when they are built for the CPU."""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path
from unittest import mock

import null_child
import numpy as np
import on_host
import pytest
from null_child import needs_null_cuda, on_null_cuda

from tensorwire_server.backends.checks import Checks, collected
from tensorwire_server.backends.cuda import checks, compiler, selection
from tensorwire_shared import dtypes
from tensorwire_shared.errors import KernelError

pytestmark = needs_null_cuda
REAL = [dtype for dtype, kind in dtypes.KIND.items() if kind != "c"]
NAMED = 'extern "C" __global__ void {}(float* x) {{ x[0] = x[1] * x[2] + x[3]; }}'


def test_every_kernel_compiles():
    indices = [checks.check_source(dtype) for dtype in dtypes.INTEGER_RANGE]
    for source in checks.RESTORE, *indices, *map(selection.source, REAL):
        assert compiler.build(source, "sm_75").startswith(b"\x7fELF")


def test_products_are_not_contracted_and_subnormals_are_kept():
    ptx = compiler.build(NAMED.format("f"), "compute_90").decode()
    assert "mul.rn.f32" in ptx and "fma" not in ptx and "ftz" not in ptx


def test_a_refusal_has_the_compiler_s_words():
    with pytest.raises(KernelError, match="no_such_name"):
        compiler.build("void f() { no_such_name(); }")


def test_a_card_newer_than_the_compiler_gets_ptx():
    assert compiler.architecture(90) == "sm_90"
    assert compiler.architecture(990).startswith("compute_")


@on_null_cuda
def test_both_caches_are_bounded():
    small = compiler.functools.lru_cache(2)(compiler._loaded.__wrapped__)
    room = 3.5 * len(compiler.build(NAMED.format("a")))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CUPY_CACHE_DIR=folder),
        mock.patch.multiple(compiler, _loaded=small, MAX_DISK_BYTES=room, build=mock.Mock(wraps=compiler.build)),
    ):
        before = len(null_child.driver.modules)
        for name in "abcdee":
            compiler.kernel(NAMED.format(name), name)((1,), (1,), (None,))
        files = list(Path(folder, "tensorwire").iterdir())
        assert (len(null_child.driver.modules) - before, len(files), compiler.build.call_count) == (2, 3, 5)

        small.cache_clear()
        compiler.kernel(NAMED.format("e"), "e")
        assert compiler.build.call_count == 5
        for path in files:
            path.write_bytes(path.read_bytes()[:-1])
        small.cache_clear()
        compiler.kernel(NAMED.format("e"), "e")
        assert compiler.build.call_count == 6


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "bfloat16", "float32", "float64"])
def test_selection_picks_what_a_stable_sort_puts_first(monkeypatch, dtype):
    monkeypatch.setattr(compiler, "kernel", on_host.kernel)
    monkeypatch.setattr(selection, "SEGMENT", 16)
    rng, dtype = np.random.default_rng(0), dtypes.BY_NAME[dtype]
    if dtypes.KIND[dtype] == "f":
        special = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40], 300)
        rows = np.stack([special, rng.choice([0.0, -0.0], 300), rng.normal(size=300)]).astype(dtype)
    else:
        rows = np.stack([rng.integers(-2, 2, 300), np.zeros(300, int), rng.integers(-(2**63), 2**63, 300)]).astype(
            dtype
        )
    ranks = np.unique(rows.astype(dtypes.working(dtype)), return_inverse=True)[1].reshape(rows.shape)
    for k, largest in itertools.product([1, 5, 140], [True, False]):
        expected = np.argsort(-ranks if largest else ranks, axis=1, kind="stable")[:, :k]
        np.testing.assert_array_equal(np.sort(selection.choose(np, rows, k, largest)), np.sort(expected))


@contextlib.contextmanager
def device_checks():
    import cupy

    token = collected.set(flags := [])
    try:
        with mock.patch.object(compiler, "kernel", on_host.kernel):
            yield cupy, checks.CudaChecks(cupy, cupy.cuda.Device()), flags
    finally:
        collected.reset(token)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
@on_null_cuda
def test_a_check_blames_what_the_cpu_does(dtype):
    limits = np.iinfo(dtype)
    cases = [[0, 4, 2], [5, 1], [9, 7, 8], [limits.max, 6], [-5, 4], [-6, 100, -7], [limits.min], [-1]]
    with device_checks() as (cupy, deferred, flags):
        for case, lowest in itertools.product(cases, [0, -5]):
            positions = np.array([n % 2**64 for n in case], np.uint64).astype(dtype)
            safe = deferred.confine("take", cupy.asarray(positions), lowest, 5, IndexError).get()
            assert safe.tolist() == [n if lowest <= n < 5 else 0 for n in positions.tolist()]
            try:
                Checks().confine("take", positions, lowest, 5, IndexError)
                assert flags[-1].error() is None
            except IndexError as error:
                assert flags[-1].error().args == error.args


@on_null_cuda
def test_old_values_come_back_only_for_a_check_that_failed():
    with device_checks() as (cupy, deferred, flags):
        for n in range(checks.SLOTS + 40):  # so that the slots in use have failed before
            deferred.refuse("pow", cupy.asarray([0, n < 40 or n == checks.SLOTS + 35], np.int8), ValueError)
        passed, failed = flags[-4:], flags[-5]
        for doubts, is_restored in (passed, False), ([*passed, failed], True), (flags[:1], True), (flags[40:41], False):
            pairs = [(cupy.zeros(n, np.int8), cupy.asarray(np.full(n, 7, np.int8))) for n in range(140)]
            deferred.restore(doubts, pairs)
            assert all((new.get() == 7 * is_restored).all() for new, _ in pairs)
        assert [flag.error() is not None for flag in flags[-6:]] == [False, True, False, False, False, False]
