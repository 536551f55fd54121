"""The Dask back end. A tensor is a Dask array whose chunks the workers hold.

A kernel only builds a graph. `launch` has the workers compute it and waits, so errors, quotas and cancellation work
as on any place. Neighbouring ops are grouped into one graph, whose intermediates are never held whole.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import dask
import dask.array as da
import numpy as np
from distributed import Future, futures_of

from tensorwire_server.backends import machine
from tensorwire_server.backends.base import Array, Backend, Fused, Group, Kernel
from tensorwire_server.backends.cluster import chunks, planning, tasks
from tensorwire_server.backends.cluster.kernels import CLUSTER_KERNELS
from tensorwire_server.backends.cluster.link import Link
from tensorwire_server.backends.reference import lowering
from tensorwire_server.backends.stepwise import stepwise
from tensorwire_shared import wire
from tensorwire_shared.calls import Call
from tensorwire_shared.dtypes import DType
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Spec

# The scheduler remembers how each chunk was made, so that it can make it again. A tensor with more layers of tasks
# behind it than this is given new keys that have no history; if a worker then dies, it is lost.
MAX_HISTORY = 64
_IN_FLIGHT = 2  # chunks that a transfer holds at a time


class ClusterBackend(Backend):
    xp = da
    overrides: ClassVar[Mapping[str, Any]] = CLUSTER_KERNELS
    can_grow = True
    has_views = False

    def __init__(self, place: Place, address: str, chunk_bytes: int, is_required: bool = True) -> None:
        super().__init__(place)
        self.batch_elements = max(1, chunk_bytes // 8)  # the same for every dtype, so that their chunks line up
        dask.config.set({"array.chunk-size": chunk_bytes})
        self._link = Link(address, is_required)
        self._capacity = 0
        self.capacity()

    def describe(self) -> str:
        return f"Dask {dask.__version__}"

    def capacity(self) -> int:
        """The most that the workers have offered. It does not fall while one restarts."""
        offered = sum(limit or machine.memory_bytes() for limit in self._link.workers.values())
        self._capacity = max(self._capacity, offered)
        return self._capacity

    def supports(self, name: str) -> bool:
        return name in planning.SUPPORTED

    def sources(self) -> tuple[list[str], str | None]:
        return ["reference"], "the cluster's workers run NumPy"

    def lower(self, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel:
        planning.check(call, inputs, outputs, self.batch_elements)
        if call.name in planning.COPIES:
            return Kernel(call, inputs, outputs, lambda x: x)
        if all(spec.size <= self.batch_elements for spec in inputs + outputs):
            return Kernel(call, inputs, outputs, planning.in_one_task(call, outputs))
        if not any(spec.size for spec in outputs):
            return Kernel(call, inputs, outputs, planning.empty(outputs))
        if call.name in planning.ELEMENTWISE:
            return Kernel(call, inputs, outputs, planning.chunk_by_chunk(call, outputs[0], self.batch_elements))
        return lowering.lower(self, call, inputs, outputs)

    def can_fuse(self, kernel: Kernel) -> bool:
        # A group's intermediates are not charged. One that could never be held stays out, to be refused.
        return all(spec.nbytes <= self._capacity for spec in kernel.outputs)

    def fuse(self, group: Group) -> Fused:
        return stepwise(group)

    def launch(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def computed(*operands: Any) -> Any:
            results = fn(*operands)
            return self._hold([results])[0] if isinstance(results, da.Array) else self._hold(results)

        return computed

    def _hold(self, results: Sequence[Array]) -> list[Array]:
        with self._link.using() as client:
            held = client.persist([self.owned(x, ()) for x in results])
            self._link.wait(futures_of(held))
            for n, history in enumerate(map(_history, results)):
                if history > MAX_HISTORY:
                    held[n] = self._without_history(held[n])
                else:
                    held[n].dask.layers[held[n].name].history = history
            return held  # type: ignore[no-any-return]

    def _without_history(self, x: Array) -> Array:
        client = self._link.client
        old = {future.key: future for future in futures_of(x)}
        new = [Future(key, client) for key in chunks.new_keys(x.chunks)]
        keeping = [
            client.submit(tasks.keep_as, old[x.name, *index], future.key, client.id, pure=False)
            for index, future in zip(np.ndindex(x.numblocks), new)
        ]
        self._link.wait(keeping, cancellable=False)  # a key that came after its future had gone would never be freed
        return chunks.from_futures(x.chunks, x.dtype, new)

    def owned(self, result: Array, operands: Sequence[Any]) -> Array:
        return chunks.tidy(result, self.batch_elements)

    def generate(self, shape: tuple[int, ...], dtype: DType, values: Callable[[Any, int, int], Array]) -> Array:
        cuts = chunks.slabs(shape, self.batch_elements)
        starts = np.cumsum([0, *map(math.prod, chunks.shapes(cuts))]).tolist()
        parts = zip(starts, chunks.shapes(cuts))
        return chunks.assemble(cuts, dtype, ((tasks.generated, values, *part, dtype) for part in parts))

    def receive(self, spec: Spec, fill: wire.Fill) -> Array:
        cuts, link = chunks.slabs(spec.shape, self.batch_elements), self._link
        futures = []
        with link.using(), _in_flight() as sending:
            for key, shape in zip(chunks.new_keys(cuts), chunks.shapes(cuts)):
                chunk = np.empty(shape, spec.dtype)
                fill(wire.bytes_of(chunk))
                sending.append(link.send(key, chunk))
                if len(sending) == _IN_FLIGHT:
                    futures.append(link.finish(sending.popleft()))
            futures += map(link.finish, sending)
        return chunks.from_futures(cuts, spec.dtype, futures)

    def pieces(self, data: Array, spec: Spec) -> Iterator[memoryview]:
        if not spec.size:
            return
        link = self._link
        with link.using() as client, _in_flight() as fetching:
            for where in da.core.slices_from_chunks(chunks.slabs(spec.shape, self.batch_elements)):
                (future,) = futures_of(client.persist(data[where].rechunk(-1) if spec.ndim else data))
                fetching.append(link.fetch(future))
                if len(fetching) == _IN_FLIGHT:
                    yield from wire.pieces_of(np.asarray(link.finish(fetching.popleft())), spec.dtype)
            while fetching:
                yield from wire.pieces_of(np.asarray(link.finish(fetching.popleft())), spec.dtype)


@contextlib.contextmanager
def _in_flight() -> Iterator[deque[Any]]:
    """The chunks that a transfer has started. Those that it leaves would otherwise go on waiting for a worker."""
    started: deque[Any] = deque()
    try:
        yield started
    finally:
        while started:
            started.pop().cancel()


def _history(x: Array) -> int:
    """How many layers of tasks lie behind an array, those behind the tensors that it was computed from included."""
    layers = x.dask.layers.values()
    return len(layers) + max(getattr(layer, "history", 0) for layer in layers)
