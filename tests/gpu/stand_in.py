"""A NumPy stand-in for the little of CuPy that GpuBackend's transfers use. It checks our logic, not the GPU path.

Work is queued on streams and runs as late as CUDA allows: when something waits for it. With `eager` set, transfers
run as early as it allows. So a missing wait, or a staging buffer that is reused too soon, gives wrong bytes.
Run as a script, it is the `tensorwire` command with the stand-in installed.
"""

import collections
import functools
import sys
import threading
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA status {status}")
        self.status = status


class Machine:
    """Two devices and their streams."""

    def __init__(self, eager=False):
        self.eager, self.lock, self.thread = eager, threading.RLock(), threading.local()
        self.defaults = [Stream(self, 0), Stream(self, 1)]
        self.pinned = []  # every staging buffer that was asked for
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
        self.pinned.append(np.full(shape, 0xEF, dtype))
        return self.pinned[-1]

    def add_at(self, target, key, value):
        if target.dtype.name not in ("int32", "int64", "uint32", "uint64", "float16", "float32", "float64"):
            raise TypeError(f"add.at does not take {target.dtype}")
        self.defaults[self.current].put(lambda: np.add.at(target.host, tuple(x.host for x in key), value.host))

    def illegal_access(self, x):
        self.defaults[self.current].put(lambda: setattr(self, "status", 700))
        return self.kernel(np.copy, x)

    def device(self, id):
        return SimpleNamespace(id=id, use=lambda: setattr(self.thread, "device", id), mem_info=(1 << 30, 1 << 30))

    def modules(self):
        """What to put in sys.modules."""

        def stream(non_blocking):
            assert non_blocking
            return Stream(self, self.current, self.eager)

        stream.null = SimpleNamespace(record=lambda event: self.defaults[self.current].record(event))
        runtime = SimpleNamespace(getDeviceCount=lambda: 2, getDeviceProperties=lambda id: {"name": b"stand-in"})
        pool = SimpleNamespace(free_all_blocks=self.check)
        cupy, cupyx = ModuleType("cupy"), ModuleType("cupyx")
        for name in "add", "matmul", "negative", "sign":
            setattr(cupy, name, functools.partial(self.kernel, getattr(np, name)))
        cupy.add.at = self.add_at
        vars(cupy).update(
            __version__="stand-in",
            ndarray=ndarray,
            empty=self.empty,
            asarray=self.asarray,
            ones=lambda shape, dtype: self.kernel(lambda: np.ones(shape, dtype)),
            full=lambda shape, value, dtype: self.kernel(lambda: np.full(shape, value, dtype)),
            ascontiguousarray=lambda x: x if x.flags.c_contiguous else x.copy(),
            real=lambda x: x.over(x.host.real),
            imag=lambda x: x.over(x.host.imag),
            linalg=SimpleNamespace(svd=None),
            tan=self.illegal_access,
            get_default_memory_pool=lambda: pool,
            get_default_pinned_memory_pool=lambda: pool,
            cuda=SimpleNamespace(Device=self.device, Stream=stream, Event=lambda: Event(self.current), runtime=runtime),
        )
        cupyx.empty_pinned = self.empty_pinned
        return {"cupy": cupy, "cupyx": cupyx, "array_api_compat.cupy": cupy, "cupyx.scipy.special": cupyx}


class Stream:
    def __init__(self, machine, device, eager=False):
        self.machine, self.device, self.eager = machine, device, eager
        self.queue, self.finished = collections.deque(), 0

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

    def transfer(self, target, source, *memories):
        """A copy keeps no device array alive."""
        held = list(map(weakref.ref, memories))

        def copy():
            assert all(reference() for reference in held), "a block went back to the pool during its transfer"
            np.copyto(target, source)

        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        self.put(copy)


class Event:
    def __init__(self, device):
        self.device = device

    def synchronize(self):
        assert self.stream.machine.open.wait(20)
        self.stream.run_to(self.position)
        self.stream.machine.check()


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
        stream.transfer(self.host, host, self.data.mem)

    def get(self, stream=None, order="C", out=None, blocking=True):
        stream = stream or self.machine.defaults[self.machine.current]
        out = np.empty(self.shape, self.dtype) if out is None else out
        stream.transfer(out, self.host, self.data.mem)
        if blocking:
            stream.record(Event(stream.device)).synchronize()
        return out


if __name__ == "__main__":
    from tensorwire_server.backends.cuda import backend
    from tensorwire_server.cli import main

    sys.modules.update(Machine().modules())
    backend.generated = lambda *call: None  # it cannot run a generated loop
    main()
