"""Compiled code and freed buffers are kept for reuse, within their bounds."""

import gc
import weakref

import numpy as np
import pytest

import tensorwire as tw
from loops.groups import HOST, case_of, loop_kernel, looped, specs_of
from servers import serve
from tensorwire_server.backends.cpu import compiler, loops
from tensorwire_server.backends.cpu.buffers import Buffers
from tensorwire_shared import dtypes
from tensorwire_shared.limits import MIB

needs_loops = pytest.mark.skipif(not compiler.is_supported(), reason="this processor has no generated loops")


@needs_loops
def test_new_sizes_strides_and_numbers_compile_nothing():
    def run(rows, columns, number):
        x, over = np.ones((rows, 2 * columns), "float32")[:, :columns], {"axis": (1,), "keepdims": True}
        steps = [("multiply", (0, 1)), ("mean", (2,), over), ("layer_norm", (2, 1, 1), {"eps": number})]
        assert [y.max() for y in looped(HOST, [x, number], steps, (3, 4))] == [number, number]
        return compiler.compiled.cache_info().misses

    assert run(3, 50, 0.5) == run(1000, 7, 2.0) == run(64, 5000, 3.0)


@needs_loops
def test_code_that_leaves_the_cache_is_freed_and_compiled_again_when_needed(monkeypatch):
    made, compiled = [], loops.compiled

    def recorded(shape):
        made.append(weakref.ref(compiled(shape)))
        return made[-1]()

    monkeypatch.setattr(loops, "compiled", recorded)
    x = np.arange(9.0)
    kernel = loop_kernel(HOST, case_of("negative", specs_of([x])))
    np.testing.assert_array_equal(kernel.fn(x), -x)
    compiled.cache_clear()
    gc.collect()
    assert [code() for code in made] == [None]
    np.testing.assert_array_equal(kernel.fn(x), -x)


def test_a_block_is_reused_only_once_its_last_view_has_gone():
    buffers = Buffers()
    first = buffers.empty((MIB,), dtypes.uint8)
    address, view = first.ctypes.data, first[::2].reshape(-1, 4).T
    del first
    second = buffers.empty((MIB // 4,), dtypes.float32)
    assert not np.may_share_memory(second, view) and buffers.idle_bytes == 0
    del view
    assert buffers.idle_bytes >= MIB
    assert buffers.empty((MIB // 8, 1), dtypes.float64).ctypes.data == address
    buffers.shrink(0)
    assert buffers.idle_bytes == 0


def test_stale_blocks_make_way_for_new_sizes(monkeypatch):
    monkeypatch.setattr("tensorwire_server.backends.cpu.buffers._STALE_SECONDS", 0)
    buffers = Buffers()
    for extra in range(20):
        buffers.empty((MIB + extra,), dtypes.uint8)
    assert MIB < buffers.idle_bytes < 3 * MIB


def test_idle_blocks_stay_within_the_memory_limit():
    with serve("--memory-limit", "96MiB") as server, tw.connect(server.url):
        one, process = tw.ones(1, dtype="uint8"), server.workers()[0]
        assert (tw.broadcast_to(one, MIB) + 1)[-1].item() == 2
        before = process.memory_info().rss
        for extra in range(12):  # no two of one size
            assert (tw.broadcast_to(one, 40 * MIB + extra) + 1)[-1].item() == 2
        held = tw.ones(80 * MIB, dtype="uint8")
        assert held[-1].item() == 1
        assert process.memory_info().rss - before < 104 * MIB
