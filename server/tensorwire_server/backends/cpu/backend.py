"""The NumPy back end."""

import importlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tensorwire_server.backends import machine
from tensorwire_server.backends.aten import Aten
from tensorwire_server.backends.base import Array, Backend, Fused, Group, GroupKind, Kernel
from tensorwire_server.backends.cpu.blocked import Blocked, aligned_empty, can_block, in_c_order
from tensorwire_server.backends.cpu.bridge import HostBridge
from tensorwire_server.backends.cpu.direct import direct
from tensorwire_server.backends.reference.lowering import lower
from tensorwire_server.backends.stepwise import stepwise
from tensorwire_shared import wire
from tensorwire_shared.calls import Call
from tensorwire_shared.limits import KIB
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Spec


class CpuBackend(Backend):
    xp = np
    quick_bytes = 64 * KIB
    batch_elements = 1 << 15

    def __init__(self, place: Place, siblings: int = 1, aten: bool = False) -> None:
        super().__init__(place)
        self._aten = Aten(HostBridge(), aten)
        self._siblings = siblings

    @cached_property
    def special(self) -> Any:
        return importlib.import_module("scipy.special")  # on first use: it takes a third of the start-up time

    def describe(self) -> str:
        return f"NumPy {np.__version__}, {machine.cpu_count()} cores"

    def capacity(self) -> int:
        return machine.memory_bytes() * 3 // 4 // self._siblings

    def sources(self) -> tuple[list[str], str | None]:
        return ["loops", "reference"] if self._aten.problem else ["loops", "aten", "reference"], self._aten.problem

    def lower(self, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel:
        if found := self._aten.kernel(call, inputs, outputs):
            return found
        kernel = lower(self, call, inputs, outputs)
        kernel.fn = direct(self, kernel) or kernel.fn
        if can_block(kernel):
            in_c_order(kernel)
        return kernel

    def group(self, kernel: Kernel) -> GroupKind | None:
        return GroupKind(self.place, 1, 64, kernel.outputs[0].shape) if can_block(kernel) else None

    def fuse(self, kind: GroupKind, group: Group) -> Fused:
        return Blocked(group) if kind.elementwise else stepwise(group)

    def receive(self, spec: Spec, fill: wire.Fill) -> Array:
        out = aligned_empty(spec.shape, spec.dtype)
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
