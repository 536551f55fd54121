"""What runs on the workers, besides Dask's own functions."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from distributed import get_worker

from tensorwire_server.backends.base import Array, Kernel
from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_server.backends.reference.lowering import lower
from tensorwire_shared import wire
from tensorwire_shared.calls import Call
from tensorwire_shared.places import CPU
from tensorwire_shared.specs import WEAK, Spec, spec_of


class _Copying(CpuBackend):
    has_views = False  # a view would keep its base's chunk alive behind Dask's back


@functools.lru_cache(1024)
def _kernel(packed: bytes, inputs: tuple[Spec, ...]) -> Kernel:
    call = Call.from_wire(wire.unpack(packed))
    return lower(_Copying(CPU), call, inputs, call.infer(inputs))


@dataclass(frozen=True)
class OnChunks:
    """The CPU's kernel for a call, so that a chunk gets exactly the values that it would on `cpu`."""

    packed: bytes
    numbers: tuple[Any, ...]  # for each operand its value, or None where it is the next chunk

    def __call__(self, *chunks: Array) -> Any:
        rest = map(np.asarray, chunks)
        operands = [next(rest) if number is None else number for number in self.numbers]
        specs = tuple(WEAK.get(type(x)) or spec_of(x.shape, x.dtype, CPU) for x in operands)
        with np.errstate(all="ignore"):
            return _kernel(self.packed, specs).fn(*operands)


def generated(values: Callable[[Any, int, int], Array], start: int, shape: tuple[int, ...], dtype: Any) -> Array:
    with np.errstate(all="ignore"):
        return CpuBackend(CPU).generate(shape, dtype, lambda xp, i, j: values(xp, start + i, start + j))


def keep_as(chunk: Array, key: tuple[Any, ...], owner: str) -> None:
    """Hold a chunk under a second key that has no history, as `Client.scatter` does when a task calls it."""
    worker = get_worker()

    async def register() -> None:
        worker.update_data(data={key: chunk})
        await worker.scheduler.update_data(who_has={key: [worker.address]}, nbytes={key: chunk.nbytes}, client=owner)

    asyncio.run_coroutine_threadsafe(register(), worker.loop.asyncio_loop).result()
