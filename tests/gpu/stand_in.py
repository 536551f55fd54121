"""A NumPy stand-in for the little of CuPy that GpuBackend's transfers use. It checks our logic, not the GPU path.

Work is queued on streams and runs as late as CUDA allows: when something waits for it. With `eager` set, transfers
run as early as it allows. So a missing wait, or a staging buffer that is reused too soon, gives wrong bytes.
While the file STAND_IN_GONE exists, no process can open a device.
"""

import collections
import ctypes
import functools
import os
import sys
import threading
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np

from tensorwire_server.backends.cuda import backend

PRELUDE = "import stand_in; stand_in.install(stand_in.Machine().modules())"


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA status {status}")
        self.status = status


class Machine:
    """Two devices and their streams."""

    def __init__(self, eager=False):
        self.eager, self.lock, self.thread = eager, threading.RLock(), threading.local()
        self.defaults = [Stream(self, 0), Stream(self, 1)]
        self.pinned, self.most_pinned = [], 0  # the staging buffers, and the most bytes that they have held at once
        self.blocks = []  # the pinned pool
        self.status = 0  # once set, every later call fails with it
        self.open = threading.Event()  # while it is clear, nothing that waits for the device returns
        self.open.set()

    @property
    def current(self):
        return getattr(self.thread, "device", 0)

    def check(self):
        if self.status:
            raise CUDARuntimeError(self.status)

    def empty(self, shape, dtype):
        """The block comes from the pool, and a kernel that is still queued writes to it."""
        host = np.empty(shape, dtype)
        self.defaults[self.current].put(lambda: host.reshape(-1).view(np.uint8).fill(0xAB))
        host.reshape(-1).view(np.uint8).fill(0xCD)
        return ndarray(self, host, Memory(self.current))

    def kernel(self, function, *operands):
        assert all(x.data.mem.device == self.current for x in operands if isinstance(x, ndarray)), "wrong device"
        hosts = [x.host if isinstance(x, ndarray) else x for x in operands]
        with np.errstate(all="ignore"):
            like = np.asarray(function(*hosts))
        out = self.empty(like.shape, like.dtype)
        target = out.host
        self.defaults[self.current].put(lambda: np.copyto(target, function(*hosts)))
        return out

    def asarray(self, host, dtype=None, blocking=False):
        host = np.array(host, dtype)
        if not host.ndim and host == 0:
            host = np.zeros_like(host)  # as CuPy does
        return self.kernel(lambda: host)

    def empty_pinned(self, shape, dtype):
        """A buffer that is dropped goes back to the pool, where its next user overwrites it."""
        block = np.full(shape, 0xEF, dtype)
        buffer = np.frombuffer(block.data, dtype)
        weakref.finalize(buffer, block.fill, 0xEF)
        self.blocks.append(block)
        self.pinned.append(weakref.ref(buffer))
        self.most_pinned = max(self.most_pinned, sum(held().nbytes for held in self.pinned if held() is not None))
        return buffer

    def illegal_access(self, x):
        self.defaults[self.current].put(lambda: setattr(self, "status", 700))
        return self.kernel(np.copy, x)

    def device(self, id):
        if os.path.exists(os.environ.get("STAND_IN_GONE", "")):
            raise CUDARuntimeError(100)
        use = functools.partial(setattr, self.thread, "device", id)
        return SimpleNamespace(id=id, use=use, mem_info=(1 << 30, 1 << 30), compute_capability="90")

    def modules(self):
        """What to put in sys.modules."""

        def stream(non_blocking):
            assert non_blocking
            return Stream(self, self.current, self.eager)

        stream.null = SimpleNamespace(
            record=lambda event: self.defaults[self.current].record(event),
            wait_event=lambda event: self.defaults[self.current].join(event),
        )
        cuda = SimpleNamespace(
            Device=self.device,
            Stream=stream,
            Event=lambda: Event(self.current),
            PinnedMemory=lambda nbytes, flags: nbytes,
            PinnedMemoryPointer=lambda nbytes, offset: PinnedPointer(nbytes),
            get_allocator=lambda: None,
            nvrtc=SimpleNamespace(getSupportedArchs=lambda: (90,)),
            runtime=SimpleNamespace(
                getDeviceCount=lambda: 2,
                getDeviceProperties=lambda id: {"name": b"stand-in"},
                runtimeGetVersion=lambda: 0,  # which no PyTorch is built for
            ),
        )
        pool = SimpleNamespace(free_all_blocks=self.check, set_limit=lambda size: None)
        cupy, cupyx = ModuleType("cupy"), ModuleType("cupyx")
        for name in "add", "matmul", "negative", "sign":
            setattr(cupy, name, functools.partial(self.kernel, getattr(np, name)))
        vars(cupy).update(
            __version__="stand-in",
            ndarray=ndarray,
            empty=self.empty,
            asarray=self.asarray,
            ones=lambda shape, dtype: self.kernel(lambda: np.ones(shape, dtype)),
            zeros=lambda shape, dtype: self.kernel(lambda: np.zeros(shape, dtype)),
            full=lambda shape, value, dtype: self.kernel(lambda: np.full(shape, value, dtype)),
            ascontiguousarray=lambda x: x if x.flags.c_contiguous else x.copy(),
            linalg=SimpleNamespace(svd=None),
            tan=self.illegal_access,
            get_default_memory_pool=lambda: pool,
            get_default_pinned_memory_pool=lambda: pool,
            cuda=cuda,
        )
        cupyx.empty_pinned = self.empty_pinned
        inner = {"cupy.cuda": cuda, "array_api_compat.cupy": cupy, "cupyx.scipy.special": cupyx}
        return {"cupy": cupy, "cupyx": cupyx, **inner}


class Stream:
    def __init__(self, machine, device, eager=False):
        self.machine, self.device, self.eager = machine, device, eager
        self.queue, self.finished = collections.deque(), 0
        self.joined = 0  # how much of this stream the default one waits for

    def put(self, work):
        with self.machine.lock:
            self.machine.check()
            self.queue.append(work)
            if self.eager:
                self.run_to(self.finished + len(self.queue))

    def run_to(self, position):
        with self.machine.lock:
            while self.finished < position:
                self.finished += 1
                self.queue.popleft()()

    def record(self, event=None):
        event = event or Event(self.machine.current)
        assert event.device == self.device, "an event belongs to the device that was current when it was made"
        with self.machine.lock:
            self.machine.check()
            event.stream, event.position = self, self.finished + len(self.queue)
        return event

    def wait_event(self, event):
        self.put(lambda: event.stream.run_to(event.position))

    def join(self, event):
        event.stream.joined = max(event.stream.joined, event.position)
        self.wait_event(event)

    def transfer(self, target, source, *memories):
        """A copy keeps no device array alive. A block's next user is on the default stream."""
        held = list(map(weakref.ref, memories))

        def copy():
            is_safe = self.joined >= self.finished or all(reference() for reference in held)
            assert is_safe, "a block went back to the pool during its transfer"
            np.copyto(target, source)

        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        self.put(copy)


class Event:
    def __init__(self, device):
        self.device = device

    @property
    def done(self):
        return self.stream.finished >= self.position

    def synchronize(self):
        assert self.stream.machine.open.wait(20)
        self.stream.run_to(self.position)
        self.stream.machine.check()


class PinnedPointer(bytearray):
    ptr = 0


class Memory:
    def __init__(self, device):
        self.device = device


class Pointer:
    def __init__(self, host, mem):
        self.host, self.mem = host, mem

    def copy_from_device_async(self, source, size, stream):
        assert source.host.flags.c_contiguous
        target, origin = (pointer.host.reshape(-1).view(np.uint8)[:size] for pointer in (self, source))
        stream.transfer(target, origin, self.mem, source.mem)


class ndarray:
    def __init__(self, machine, host, memory):
        self.machine, self.host, self.data = machine, host, Pointer(host, memory)
        for name in "shape", "ndim", "size", "nbytes", "dtype", "flags", "base":
            setattr(self, name, getattr(host, name))

    def over(self, view):
        return ndarray(self.machine, view, self.data.mem)

    def __getitem__(self, key):
        return self.over(self.host[key])

    def __setitem__(self, key, value):
        self.machine.defaults[self.machine.current].put(lambda: self.host.__setitem__(key, value.host))

    def __add__(self, other):
        return self.machine.kernel(np.add, self, other)

    def reshape(self, shape):
        return self.over(self.host.reshape(shape, copy=False))

    def transpose(self, axes):
        return self.over(self.host.transpose(axes))

    def view(self, dtype):
        return self.over(self.host.view(dtype))

    def copy(self, order="C"):
        return self.machine.kernel(np.copy, self)

    def astype(self, dtype):
        return self.machine.kernel(lambda x: x.astype(dtype), self)

    def set(self, host, stream):
        assert self.flags.c_contiguous
        alias = np.frombuffer((ctypes.c_char * host.nbytes).from_address(host.ctypes.data), host.dtype)
        stream.transfer(self.host, alias, self.data.mem)  # it holds no reference to the source

    def get(self, stream=None, order="C", out=None, blocking=True):
        stream = stream or self.machine.defaults[self.machine.current]
        out = np.empty(self.shape, self.dtype) if out is None else out
        stream.transfer(out, self.host, self.data.mem)
        if blocking:
            stream.record(Event(stream.device)).synchronize()
        return out


def install(modules):
    """For a server's process."""
    sys.modules.update(modules)
    backend.generated = lambda *call: None  # it cannot run a generated loop
