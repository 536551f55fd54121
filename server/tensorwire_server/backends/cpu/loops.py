"""Launching generated loops on the CPU."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tensorwire_server.backends.cpu import geometry
from tensorwire_server.backends.cpu.block import SCRATCH
from tensorwire_server.backends.cpu.buffers import Buffers
from tensorwire_server.backends.cpu.compiler import FEATURES, Code, compiled
from tensorwire_server.backends.cpu.printer import Shape
from tensorwire_server.backends.cpu.threads import TEAM
from tensorwire_server.backends.cpu.totals import LANES
from tensorwire_server.backends.loops.assembly import Loop
from tensorwire_server.backends.loops.graph import FUNCTIONS
from tensorwire_server.backends.loops.kernels import Launch
from tensorwire_server.backends.loops.strides import streams_of, words
from tensorwire_shared import dtypes

_FUNCTION_NODES = 16  # about as many as one expands to


class HostLoops:
    def __init__(self, buffers: Buffers) -> None:
        self.empty, self.strategy = buffers.empty, geometry.strategy

    def bind(self, loop: Loop, arrays: Sequence[Any]) -> Launch:
        graph, streams = loop.graph, streams_of(loop)
        walk = geometry.geometry_of(
            loop, arrays, [1 if s.slot is None else s.dtype.itemsize for s in streams], TEAM.size
        )
        is_short = loop.reduced and not walk.adds_rows and not walk.has_middle and walk.fields.run <= LANES
        shape = Shape(
            tuple(graph.nodes),
            tuple(stream.dtype for stream in streams),
            tuple((store.node, len(store.stream.axes) == len(loop.sizes)) for store in loop.stores),
            len(graph.arguments),
            walk.adds_rows,
            walk.has_middle,
            walk.saves,
            walk.modes,
            LANES if is_short else _width(loop),
            walk.fields.run if is_short else 0,
        )
        # Only the cache keeps code alive, so that its bound holds however many plans there are.
        reference: Callable[[], Code | None] = weakref.ref(compiled(shape))
        slots = [stream.slot or 0 for stream in streams]  # a position's array is not read
        values = [argument.value for argument in graph.arguments]
        layout = words(f"24xq{8 * (SCRATCH - 4)}x{1 + len(slots)}Q", graph.arguments, f"{len(walk.packed)}s")
        pack_into, new_block = layout.pack_into, ctypes.c_int64 * (layout.size // 8)
        tasks, claims, packed = walk.fields.tasks, -(-walk.fields.tasks // walk.fields.grain), walk.packed
        work = math.prod(loop.sizes) * sum(_FUNCTION_NODES if node.op in FUNCTIONS else 1 for node in graph.nodes)
        scratch_words, empty, run = walk.fields.scratch_elements * TEAM.size, self.empty, TEAM.run
        tile_words = walk.fields.scratch_at // 8

        def launch(arrays: Sequence[Any]) -> None:
            nonlocal reference
            code, block = reference(), new_block()
            if code is None:
                code = compiled(shape)
                reference = weakref.ref(code)
            needed = tile_words + code.scratch_arrays * scratch_words
            scratch = empty((needed,), dtypes.int64) if needed else None
            addresses = [id(arrays[slot]) for slot in slots]
            pack_into(block, 0, tasks, id(scratch), *addresses, *[value(arrays) for value in values], packed)
            run(code, block, work, claims)

        return launch


def _width(loop: Loop) -> int:
    """Two registers' worth, so that one long chain of instructions need not wait for itself.

    The lanes of a row's reduction set the order of its terms, so their number never changes. Only a short row leaves
    out those that would add nothing.
    """
    if loop.reduced and loop.reduced[-1] == len(loop.sizes) - 1:
        return 16
    is_wide = any(node.dtype.itemsize == 8 for node in loop.graph.nodes)
    return (32 if FEATURES.get("AVX512F") else 16) // (2 if is_wide else 1)
