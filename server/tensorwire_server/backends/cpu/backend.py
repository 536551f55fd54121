"""The NumPy back end."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tensorwire_server.backends import machine
from tensorwire_server.backends.aten import Aten
from tensorwire_server.backends.base import Array, Backend, Fused, Group, Kernel
from tensorwire_server.backends.ceiling import CEILING
from tensorwire_server.backends.cpu.bridge import HostBridge
from tensorwire_server.backends.cpu.buffers import Buffers
from tensorwire_server.backends.cpu.compiler import FEATURES, is_supported
from tensorwire_server.backends.cpu.direct import direct
from tensorwire_server.backends.cpu.loops import HostLoops
from tensorwire_server.backends.cpu.pooling import max_pool_kernel
from tensorwire_server.backends.cpu.products import few_rows_kernel, product_kernel, suits_this_processor
from tensorwire_server.backends.cpu.vector_product import vector_kernel
from tensorwire_server.backends.loops.kernels import able_to_follow, fused, generated
from tensorwire_server.backends.loops.recipes import Case
from tensorwire_server.backends.reference import lowering
from tensorwire_shared import dtypes, wire
from tensorwire_shared.calls import Call
from tensorwire_shared.limits import KIB
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Spec

LOOP_ELEMENTS = 1 << 12
_FEW_ROWS = 32
# Rough costs: to compile a simple op, to launch a loop, and to store a result and read it back.
_COMPILE_SECONDS, _LAUNCH_SECONDS, _BYTES_PER_SECOND = 1e-3, 1e-5, 8e9


def _pays(loop: Kernel) -> bool:
    """Whether a loop is worth its microseconds to launch, and its milliseconds to compile."""
    specs, out = loop.inputs + loop.outputs, loop.outputs[0]
    if loop.cheap and out.dtype not in dtypes.HALVES:
        return max(spec.nbytes for spec in specs) > CpuBackend.quick_bytes
    # One number for each row is small, but it lies between the passes of a loop over the rows.
    is_for_rows = loop.call.op.elementwise and out.shape[-1:] == (1,) and out.size >= _FEW_ROWS
    return is_for_rows or max(spec.size for spec in specs) >= LOOP_ELEMENTS


class CpuBackend(Backend):
    xp = np
    quick_bytes = 64 * KIB
    batch_elements = 1 << 15

    def __init__(self, place: Place, siblings: int = 1, aten: bool = False) -> None:
        super().__init__(place)
        self._aten = Aten(HostBridge(), aten)
        self._siblings = siblings
        self._buffers = Buffers()
        self._loops, self._has_loops = HostLoops(self._buffers), is_supported()

    @cached_property
    def special(self) -> Any:
        return CEILING.load("scipy.special")  # on first use: it takes a third of the start-up time

    def describe(self) -> str:
        return f"NumPy {np.__version__}, {machine.cpu_count()} cores"

    def capacity(self) -> int:
        return machine.memory_bytes() * 3 // 4 // self._siblings

    def sources(self) -> tuple[list[str], str | None]:
        used = {"loops": self._has_loops, "aten": not self._aten.problem, "reference": True}
        return [name for name, is_used in used.items() if is_used], self._aten.problem

    def lower(self, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel:
        loop = None
        if self._has_loops and call.name == "max_pool2d":
            loop = max_pool_kernel(self, self._loops, Case(call, inputs, outputs))
        elif self._has_loops:
            loop = generated(self, self._loops, call, inputs, outputs)
        if loop is not None and _pays(loop):
            return loop
        if self._has_loops and call.name in ("matmul", "linear"):
            if FEATURES.get("AVX2") and (product := vector_kernel(self._buffers, call, inputs, outputs)):
                return product
            for lowered, feature in (product_kernel, "AVX512F"), (few_rows_kernel, "AVX2"):
                if (product := lowered(self._buffers, call, inputs, outputs)) and suits_this_processor(feature):
                    return product
        if library := self._aten.kernel(call, inputs, outputs):
            return library
        kernel = lowering.lower(self, call, inputs, outputs)
        kernel.fn = direct(self, kernel) or kernel.fn
        return able_to_follow(kernel, loop)

    def fuse(self, group: Group) -> Fused:
        return fused(self._loops, group)

    def runs_before_compiling(self, group: Group) -> int:
        """Until that has cost about as much as compiling would."""
        compiling = _COMPILE_SECONDS * (10 + sum(1 if kernel.cheap else 8 for kernel, _ in group.steps))
        each_run = sum(_LAUNCH_SECONDS + kernel.outputs[0].nbytes / _BYTES_PER_SECOND for kernel, _ in group.steps[1:])
        return int(compiling / each_run)

    def idle_bytes(self) -> int:
        return self._buffers.idle_bytes

    def shrink(self, nbytes: int) -> None:
        self._buffers.shrink(nbytes)

    def trim(self) -> None:
        self._buffers.shrink(0)
        CEILING.trim()

    def receive(self, spec: Spec, fill: wire.Fill) -> Array:
        out = self._buffers.empty(spec.shape, spec.dtype)
        fill(wire.bytes_of(out))
        return out

    def pieces(self, data: Array, spec: Spec) -> Iterator[memoryview]:
        return wire.pieces_of(data, spec.dtype)

    def from_bytes(self, spec: Spec, data: bytes) -> Array:
        return np.ndarray(spec.shape, spec.dtype, data).copy()

    def to_bytes(self, data: Array, spec: Spec) -> bytes:
        return data.tobytes()  # type: ignore[no-any-return]

    def shares(self, first: Array, second: Array) -> bool:
        return np.may_share_memory(first, second)
