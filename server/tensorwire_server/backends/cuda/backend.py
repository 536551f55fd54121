"""The CuPy back end.

Every kernel runs on its device's default stream, which all threads share, so kernels are ordered and the pool
may reuse a block as soon as it is dropped. Transfers run on a second stream, through pinned buffers, and each
starts after an event on the default stream. Later kernels queue behind an upload, so the host need not wait for it.
Any other transfer holds its arrays until it has finished.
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

from tensorwire_server.backends.aten import Aten
from tensorwire_server.backends.base import Array, Backend, Fused, Group, Kernel
from tensorwire_server.backends.cuda import bridge, compiler, scatter
from tensorwire_server.backends.cuda.checks import CudaChecks, solver_statuses
from tensorwire_server.backends.cuda.loops import DeviceLoops
from tensorwire_server.backends.cuda.overrides import GPU_KERNELS
from tensorwire_server.backends.cuda.products import product_kernel
from tensorwire_server.backends.cuda.selection import SELECTION_KERNELS
from tensorwire_server.backends.cuda.staging import InFlight
from tensorwire_server.backends.loops.kernels import able_to_follow, fused, generated
from tensorwire_server.backends.reference import lowering
from tensorwire_shared import dtypes, wire
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import UnavailableError
from tensorwire_shared.limits import GIB, MIB
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Spec

STAGING_BYTES = wire.PIECE_BYTES  # of one buffer; the host fills or reads one while the device works on another
STICKY_STATUSES = frozenset((226, 700, 702, 710, *range(714, 720), 721, 810, 911))
ALLOWANCE = 512 * MIB  # past a user's limit: for the libraries' workspaces, and blocks that are partly used
_FIRST_WITH_BFLOAT16 = 80  # the compute capability that cuBLAS and cuDNN need for it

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
    overrides: ClassVar[Mapping[str, Any]] = GPU_KERNELS | SELECTION_KERNELS
    drives_copies = True

    def __init__(self, place: Place, aten: bool = False) -> None:
        super().__init__(place)
        try:
            count = count_gpus()
            if place.ordinal >= count:
                raise UnavailableError(f"this machine has {count} GPUs")
            self._device = cupy.cuda.Device(place.ordinal)
            self._device.use()
            self._capability = int(self._device.compute_capability)
            compiler.architecture(self._capability)  # says why a card is too old
            # A device can be counted while NVRTC or cuBLAS fails to load, so try one kernel of each.
            probe = cupy.ones((2, 2), dtype=np.float32)
            cupy.matmul(probe + probe, probe).get()
            self.xp = array_namespace()
            self.special = importlib.import_module("cupyx.scipy.special")
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self.checks = CudaChecks(cupy, self._device)
        except Exception as error:
            raise UnavailableError(f"cannot use {place}: {_one_line(error)}") from None
        self._copier = ThreadPoolExecutor(1, f"copy-{place}", self._device.use)
        self._loops = DeviceLoops(cupy.empty)
        self._in_flight = InFlight()
        # It is loaded at once, since its allocator has to serve every array and only a kernel shows that it works.
        self._aten = Aten(bridge.CudaBridge(cupy, place.ordinal), aten)
        self._aten.problem = self._aten.problem or bridge.mismatch(cupy.cuda.runtime.runtimeGetVersion())
        self._aten.load()

    def describe(self) -> str:
        name = cupy.cuda.runtime.getDeviceProperties(self._device.id)["name"]
        return f"{name.decode()}, CuPy {cupy.__version__}"

    def capacity(self) -> int:
        return int(self._device.mem_info[0] * 0.9)

    def own_bytes(self) -> int:
        """CUDA cannot tell one process's use from another's, hence the bound."""
        free, total = self._device.mem_info
        return min(int(total - free), GIB)

    def confine(self, nbytes: int) -> None:
        """Either allocator frees the blocks that it keeps before it refuses."""
        self._device.use()
        cupy.get_default_memory_pool().set_limit(size=nbytes + ALLOWANCE)
        if isinstance(allocator := cupy.cuda.get_allocator(), bridge.Allocator):
            allocator.confine(self.place.ordinal, min(1.0, (nbytes + ALLOWANCE) / self._device.mem_info[1]))

    def sources(self) -> tuple[list[str], str | None]:
        return ["loops", "reference"] if self._aten.problem else ["loops", "aten", "reference"], self._aten.problem

    def lower(self, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel:
        found = generated(self, self._loops, call, inputs, outputs)
        if found is None and (outputs[0].dtype != dtypes.bfloat16 or self._capability >= _FIRST_WITH_BFLOAT16):
            found = self._aten.kernel(call, inputs, outputs) or product_kernel(cupy, call, inputs, outputs)
        return found or able_to_follow(lowering.lower(self, call, inputs, outputs))

    def launch(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        use = self._device.use

        def on_device(*operands: Any) -> Any:
            use()  # the current device belongs to the thread
            return fn(*operands)

        return on_device

    def runs_before_compiling(self, group: Group) -> int:
        """Short groups are few, and NVRTC's results are kept on disk."""
        return 0 if len(group.steps) <= 16 else 8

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

    def _upload(self, out: Array, free: Any, fill: wire.Fill) -> Array:
        if not out.size:
            return out
        self._device.use()
        target = out.reshape(-1).view(np.uint8)
        self._stream.wait_event(free)
        try:
            for start in range(0, out.nbytes, STAGING_BYTES):
                self._in_flight.make_room(STAGING_BYTES)
                host = cupyx.empty_pinned((min(out.nbytes - start, STAGING_BYTES),), dtype=np.uint8)
                fill(host.data)
                self._device.use()
                target[start : start + len(host)].set(host, stream=self._stream)
                self._in_flight.hold(host, self._stream.record())
        finally:  # even if it broke off, since the block then goes back to the pool
            self._device.use()
            cupy.cuda.Stream.null.wait_event(self._stream.record())
        return out

    def _download(self, data: Array, written: Any) -> Iterator[memoryview]:
        if not data.size:
            return
        staging = [cupyx.empty_pinned((min(data.nbytes, STAGING_BYTES),), dtype=np.uint8) for _ in range(2)]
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
        scatter.add_at(cupy, target, key, value)

    def solver_statuses(self) -> contextlib.AbstractContextManager[list[Array]]:
        return solver_statuses()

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
        self._in_flight.make_room(0)
        if isinstance(allocator := cupy.cuda.get_allocator(), bridge.Allocator):
            allocator.trim()
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    def is_fatal(self, error: BaseException) -> bool:
        if is_sticky(error):
            return True
        if self._aten.problem or not bridge.may_hide_a_fault(error):
            return False
        try:
            self._device.use()
            return cupy.cuda.runtime.streamQuery(0) in STICKY_STATUSES
        except Exception as again:
            return is_sticky(again)


def is_sticky(error: BaseException) -> bool:
    attribute = {"CUDARuntimeError": "status", "CUDADriverError": "status", "AcceleratorError": "error_code"}
    return getattr(error, attribute.get(type(error).__name__, ""), 0) in STICKY_STATUSES
