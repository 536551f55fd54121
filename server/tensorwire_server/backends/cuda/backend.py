"""The CuPy back end.

Every kernel runs on its device's default stream, which all threads share, so kernels are ordered and the pool
may reuse a block as soon as it is dropped. Transfers run on a second stream, through pinned staging buffers of
a fixed size: each starts after an event on the default stream, and holds its arrays until it has finished.
"""

import contextlib
import importlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from tensorwire_server.backends.base import Array, Backend, Fused, Group, Kernel
from tensorwire_server.backends.cuda.loops import DeviceLoops
from tensorwire_server.backends.cuda.overrides import GPU_KERNELS
from tensorwire_server.backends.loops.kernels import fused, generated
from tensorwire_server.backends.reference import lowering
from tensorwire_shared import dtypes, wire
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import UnavailableError
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Spec

STAGING_BYTES = wire.PIECE_BYTES  # twice over, so that the host fills one while the device drains the other
STICKY_STATUSES = frozenset((226, 700, 702, 710, *range(714, 720), 721, 810, 911))
_ATOMIC_DTYPES = frozenset((dtypes.int32, dtypes.int64, dtypes.uint32, dtypes.uint64, dtypes.float32, dtypes.float64))

cupy: Any = None  # imported when a GPU is asked for
cupyx: Any = None


def count_gpus() -> int:
    """How many devices there are. Raises with the cause where there is none."""
    global cupy, cupyx
    os.environ["CUPY_CUDA_PER_THREAD_DEFAULT_STREAM"] = "0"  # all ordering here rests on one shared default stream
    try:
        cupy, cupyx = importlib.import_module("cupy"), importlib.import_module("cupyx")
        count = int(cupy.cuda.runtime.getDeviceCount())
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise UnavailableError("CuPy is not installed; install Tensorwire's cuda12 or cuda13 extra") from None
        raise UnavailableError(f"CUDA is not usable: {_one_line(error)}") from None
    if not count:
        raise UnavailableError("CUDA sees no device")
    return count


def array_namespace() -> Any:
    """array-api-compat's CuPy, with the functions replaced whose results would differ from NumPy's."""
    compat = importlib.import_module("array_api_compat.cupy")

    def asarray(obj: Any, /, *, dtype: Any = None) -> Array:
        if isinstance(obj, cupy.ndarray) or np.ndim(obj):
            return cupy.asarray(obj, dtype=dtype)
        value = np.asarray(obj, dtype)[()]
        return cupy.full((), value, dtype=value.dtype)  # cupy.asarray clears a 0-d zero, and so loses its sign

    # The wrapper of svd unpacks three results even when compute_uv is false.
    linalg = SimpleNamespace(**{**vars(compat.linalg), "svd": cupy.linalg.svd})
    # The wrapper of sign waits for the device, and gives NaN for a complex infinity.
    return SimpleNamespace(**{**vars(compat), "asarray": asarray, "linalg": linalg, "sign": cupy.sign})


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


class GpuBackend(Backend):
    overrides: ClassVar[Mapping[str, Any]] = GPU_KERNELS
    drives_copies = True

    def __init__(self, place: Place, aten: bool = False) -> None:
        super().__init__(place)
        try:
            count = count_gpus()
            if place.ordinal >= count:
                raise UnavailableError(f"this machine has {count} GPUs")
            self._device = cupy.cuda.Device(place.ordinal)
            self._device.use()
            # A device can be counted while NVRTC or cuBLAS fails to load, so try one kernel of each.
            probe = cupy.ones((2, 2), dtype=np.float32)
            cupy.matmul(probe + probe, probe).get()
            self.xp = array_namespace()
            self.special = importlib.import_module("cupyx.scipy.special")
            self._stream = cupy.cuda.Stream(non_blocking=True)
        except Exception as error:
            raise UnavailableError(f"cannot use {place}: {_one_line(error)}") from None
        self._copier = ThreadPoolExecutor(1, f"copy-{place}", self._device.use)
        self._loops = DeviceLoops(cupy.empty)

    def describe(self) -> str:
        name = cupy.cuda.runtime.getDeviceProperties(self._device.id)["name"]
        return f"{name.decode()}, CuPy {cupy.__version__}"

    def capacity(self) -> int:
        return int(self._device.mem_info[0] * 0.9)

    def sources(self) -> tuple[list[str], str | None]:
        return ["loops", "reference"], "this place cannot lend its arrays to it"

    def lower(self, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel:
        return generated(self, self._loops, call, inputs, outputs) or lowering.lower(self, call, inputs, outputs)

    def launch(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        use = self._device.use

        def on_device(*operands: Any) -> Any:
            use()  # the current device belongs to the thread
            return fn(*operands)

        return on_device

    def fuse(self, group: Group) -> Fused:
        return fused(self._loops, group)

    def receive(self, spec: Spec, fill: wire.Fill) -> Array:
        return self._upload(*self._allocate(spec), fill)

    def pieces(self, data: Array, spec: Spec) -> Iterator[memoryview]:
        return self._download(data, self.mark())

    def from_bytes(self, spec: Spec, data: bytes) -> Array:
        if spec.nbytes > STAGING_BYTES:
            return super().from_bytes(spec, data)
        self._device.use()
        # Flat, because a 0-d array would be sent as a number, and -0.0 would arrive as 0.0.
        return cupy.asarray(np.ndarray(spec.size, spec.dtype, data), blocking=False).reshape(spec.shape)

    def to_bytes(self, data: Array, spec: Spec) -> bytes:
        self._device.use()
        return data.get(order="C").tobytes()  # type: ignore[no-any-return]

    def copy(self, source: Backend, target: Backend, data: Array, spec: Spec, blocking: bool) -> Any:
        transfer: Callable[[], Array]
        if target is not self:
            pieces = self.pieces(data, spec)
            transfer = lambda: target.receive(spec, wire.filler(pieces))  # noqa: E731
        elif isinstance(source, GpuBackend):
            source._device.use()
            flat, written = cupy.ascontiguousarray(data), source.mark()
            out, free = self._allocate(spec)
            transfer = lambda: self._from_peer(out, flat, free, written)  # noqa: E731
        else:
            out, free = self._allocate(spec)
            transfer = lambda: self._upload(out, free, wire.filler(source.pieces(data, spec)))  # noqa: E731
        return transfer() if blocking else self._copier.submit(transfer)

    def _allocate(self, spec: Spec) -> tuple[Array, Any]:
        """An array, and the event after which no queued kernel uses the block that it was given."""
        self._device.use()
        return cupy.empty(spec.shape, dtype=spec.dtype), self.mark()

    def _staging(self, nbytes: int) -> list[Any]:
        return [cupyx.empty_pinned((min(nbytes, STAGING_BYTES),), dtype=np.uint8) for _ in range(2)]

    def _upload(self, out: Array, free: Any, fill: wire.Fill) -> Array:
        if not out.size:
            return out
        self._device.use()
        target = out.reshape(-1).view(np.uint8)
        staging, drained = self._staging(out.nbytes), [None, None]
        self._stream.wait_event(free)
        try:
            for half, start in zip(itertools.cycle((0, 1)), range(0, out.nbytes, STAGING_BYTES)):
                if (event := drained[half]) is not None:
                    event.synchronize()
                host = staging[half][: out.nbytes - start]
                fill(host.data)
                self._device.use()
                target[start : start + len(host)].set(host, stream=self._stream)
                drained[half] = self._stream.record()
        finally:
            self._stream.record().synchronize()
        return out

    def _download(self, data: Array, written: Any) -> Iterator[memoryview]:
        if not data.size:
            return
        staging = self._staging(data.nbytes)
        arriving: list[tuple[Any, Any, Array]] = []
        try:
            for half, slab in zip(itertools.cycle((0, 1)), wire.slabs(data, STAGING_BYTES)):
                self._device.use()
                if not slab.flags.c_contiguous:
                    slab, written = cupy.ascontiguousarray(slab), self.mark()
                self._stream.wait_event(written)
                host = staging[half][: slab.nbytes]
                slab.reshape(-1).view(np.uint8).get(stream=self._stream, out=host, blocking=False)
                arriving.append((self._stream.record(), host, slab))
                if len(arriving) == 2:
                    arriving[0][0].synchronize()
                    yield arriving.pop(0)[1].data
            arriving[0][0].synchronize()
            yield arriving.pop()[1].data
        finally:
            for event, _, _ in arriving:
                event.synchronize()

    def _from_peer(self, out: Array, flat: Array, *after: Any) -> Array:
        self._device.use()
        for event in after:
            self._stream.wait_event(event)
        out.data.copy_from_device_async(flat.data, out.nbytes, stream=self._stream)
        self._stream.record().synchronize()
        return out

    def shares(self, first: Array, second: Array) -> bool:
        return isinstance(second, cupy.ndarray) and first.data.mem is second.data.mem

    def add_at(self, target: Array, key: tuple[Any, ...], value: Any) -> None:
        if target.dtype in _ATOMIC_DTYPES:
            cupy.add.at(target, key, value)
        elif dtypes.KIND[target.dtype] == "c":
            for part in cupy.real, cupy.imag:
                total = cupy.ascontiguousarray(part(target))
                cupy.add.at(total, key, part(value))
                part(target)[...] = total
        else:
            total = target.astype(np.float32 if target.dtype in dtypes.HALVES else np.int64)
            cupy.add.at(total, key, value.astype(total.dtype))
            target[...] = total.astype(target.dtype)

    def solver_errors(self) -> contextlib.AbstractContextManager[Any]:
        return cupyx.errstate(linalg="raise")  # type: ignore[no-any-return]

    def synchronize(self) -> None:
        self.mark().synchronize()

    def mark(self) -> Any:
        self._device.use()
        return cupy.cuda.Stream.null.record(cupy.cuda.Event())

    def seconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000

    def trim(self) -> None:
        self._device.use()
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    def is_fatal(self, error: BaseException) -> bool:
        return is_sticky(error)

    def close(self) -> None:
        self._copier.shutdown(wait=False, cancel_futures=True)


def is_sticky(error: BaseException) -> bool:
    return (
        type(error).__name__ in ("CUDARuntimeError", "CUDADriverError")
        and getattr(error, "status", 0) in STICKY_STATUSES
    )
