"""Real CuPy over a CUDA runtime that runs no kernel, so that launches and waits can be counted without a GPU.

Device memory is host memory, and copies are made, so data can go up and come down. What a kernel would have written
stays zero. The device never catches up by itself: an event is done only once the host has waited for it or for a
later one. Our own kernels go through the real NVRTC, and CuPy's are not compiled.

Each event is a line in the file NULL_CUDA_LOG:
`launch NAME BLOCKS`, `library NAME ARGUMENTS...`, `wait WHAT` or `allocate BYTES`. It needs Linux, gcc and nm.
"""

import ctypes
import importlib
import importlib.util
import itertools
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

DEVICE_TO_HOST, NOT_READY = 2, 600
MAJOR, MINOR, WARP_SIZE, MULTIPROCESSORS = 75, 76, 10, 16  # attributes of a device
SONAMES = ["cublas.so.13", "cublasLt.so.13", "cufft.so.12", "cusolver.so.12", "cusparse.so.12", "nvJitLink.so.13"]


def log(*words):
    with open(os.environ["NULL_CUDA_LOG"], "a") as file:
        print(*words, file=file)


class Runtime:
    """Its methods have the names and arguments of CuPy's wrappers of the runtime API."""

    def __init__(self, capabilities):
        self.capabilities, self.thread = capabilities, threading.local()
        self.handles, self.clock = itertools.count(1000), itertools.count(1)
        self.blocks, self.recorded, self.reached = {}, {}, 0
        self.status = 0  # what a query of the stream answers

    def hostAlloc(self, nbytes, flags=0):
        block = mmap.mmap(-1, nbytes or 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # MAP_NORESERVE
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        self.blocks[address] = block
        return address

    def free(self, address):
        self.blocks.pop(address, None)

    def memcpyAsync(self, target, source, nbytes, kind, stream=0):
        if kind == DEVICE_TO_HOST:
            log("wait", "read")
        ctypes.memmove(target, source, nbytes)

    def memsetAsync(self, address, value, nbytes, stream=0):
        if value or nbytes <= 1 << 20:  # nothing reads a large array of zeros
            ctypes.memset(address, value, nbytes)

    def eventRecord(self, event, stream):
        self.recorded[event] = next(self.clock)

    def eventQuery(self, event):
        return 0 if self.recorded.get(event, 0) <= self.reached else NOT_READY

    def eventSynchronize(self, event):
        log("wait", "event")
        self.reached = max(self.reached, self.recorded.get(event, 0))

    def eventDestroy(self, event):
        self.recorded.pop(event, None)

    def streamSynchronize(self, stream=0):
        log("wait", "stream")
        self.reached = next(self.clock)

    def streamQuery(self, stream):
        return self.status

    def getDevice(self):
        return getattr(self.thread, "device", 0)

    def setDevice(self, device):
        self.thread.device = device

    def getDeviceCount(self):
        return len(self.capabilities)

    def getDeviceProperties(self, device):
        return {"name": b"null", "warpSize": 32, "maxThreadsPerBlock": 1024, "multiProcessorCount": 132}

    def deviceGetAttribute(self, attribute, device):
        major, minor = divmod(self.capabilities[device], 10)
        return {MAJOR: major, MINOR: minor, WARP_SIZE: 32, MULTIPROCESSORS: 132}.get(attribute, 1024)

    def memGetInfo(self):
        return 80 << 30, 80 << 30

    def eventElapsedTime(self, start, end):
        return 0.0

    def _new_handle(self, *_):
        return next(self.handles)

    def _version(self):
        return 13000

    def _nothing(self, *_):
        return None

    def _zero(self, *_):
        return 0

    malloc = hostAlloc
    freeHost, memcpy, memset, deviceSynchronize = free, memcpyAsync, memsetAsync, streamSynchronize
    eventCreate = eventCreateWithFlags = streamCreate = streamCreateWithFlags = streamCreateWithPriority = _new_handle
    runtimeGetVersion = driverGetVersion = _version
    _ensure_context = _deviceEnsurePeerAccess = deviceEnablePeerAccess = streamDestroy = streamWaitEvent = _nothing
    streamIsCapturing = pointerGetMemoryType = streamGetFlags = deviceCanAccessPeer = _zero


class Driver:
    def __init__(self):
        self.names, self.modules = [None], set()
        self.handles = itertools.count(1)

    def moduleLoadData(self, image):
        self.modules.add(handle := next(self.handles))
        return handle

    def moduleUnload(self, module):
        self.modules.remove(module)

    def moduleGetFunction(self, module, name):
        self.names.append(name)
        return len(self.names) - 1

    def launchKernel(self, function, x, y, z, *_):
        log("launch", self.names[function], x * y * z)

    def funcGetAttribute(self, attribute, function):
        return 1024

    def ctxGetCurrent(self):
        return 1


class Library(types.ModuleType):
    """cuBLAS or cuSOLVER with the real constants. Calls that would compute are logged."""

    def __init__(self, real):
        super().__init__(real.__name__)
        self._real = real

    def __getattr__(self, name):
        found = getattr(self._real, name)
        if isinstance(found, type) or not callable(found):
            return found
        if "bufferSize" in name:
            return lambda *_: (64, 64) if name.startswith("x") else 64
        if name.startswith(("create", "destroy", "set", "get")):
            return lambda *_: 130000

        def call(*arguments):
            log("library", name, *arguments)
            if name.endswith("getrsBatched"):  # the one status that is on the host
                ctypes.c_int.from_address(arguments[-2]).value = 0

        return call


_callbacks = []  # C code holds their addresses


def redirect(module, name, function):
    """Cython modules call each other through a table of C pointers, which each reads when it is imported."""
    setattr(module, name, function)
    if name not in module.__pyx_capi__:
        return
    get_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    declaration = get_name(module.__pyx_capi__[name])
    result, _, parameters = ctypes.string_at(declaration).decode().removesuffix(")").partition("(")
    parameters = [] if parameters == "void" else parameters.split(", ")
    given = len(list(itertools.takewhile(lambda text: "skip_dispatch" not in text, parameters)))
    callback = ctypes.PYFUNCTYPE(*map(c_type, [result, *parameters]))(lambda *values: function(*values[:given]))
    _callbacks.append((callback, module.__pyx_capi__[name]))
    module.__pyx_capi__[name] = new_capsule(ctypes.cast(callback, ctypes.c_void_p), declaration, None)


def c_type(declared):
    words = declared.replace("__pyx_skip_dispatch", "").split()
    if words[0] == "PyObject":
        return ctypes.py_object
    return ctypes.c_float if words == ["float"] else ctypes.c_int if words[-1] == "int" else ctypes.c_ssize_t


def load_hollow_libraries(site):
    """CuPy's extensions are linked to CUDA's libraries, so each symbol that they import has to exist."""
    extensions = [path for package in ("cupy", "cupyx", "cupy_backends") for path in (site / package).rglob("*.so")]
    imported = set(subprocess.check_output(["nm", "--dynamic", "--undefined-only", *extensions], text=True).split())
    with tempfile.TemporaryDirectory() as folder:
        for soname in (f"lib{name}" for name in SONAMES):
            names = [symbol.removesuffix(f"@{soname}") for symbol in imported if symbol.endswith(f"@{soname}")]
            source = "".join(f"int {name}() {{ return 0; }}" for name in names)
            command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{soname},--default-symver", "-xc", "-", "-o", soname]
            subprocess.run(command, input=source, text=True, cwd=folder, check=True)
            ctypes.CDLL(f"{folder}/{soname}", ctypes.RTLD_GLOBAL)


def replace_device_code(cupy):
    """CUB and Thrust call CUDA from C++. Without CUB, CuPy falls back to kernels of its own."""

    def hollow_module(source, options=(), name_expressions=None, **_):
        module = cupy.cuda.Module()
        module.load(b"hollow")
        module._set_mapping({name: name for name in name_expressions or ()})
        return module

    cupy.cuda.compiler._compile_module_with_cache = hollow_module
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])
    thrust = importlib.import_module("cupy.cuda.thrust")
    thrust.sort = lambda dtype, data, keys, shape: log("library", "sort", *shape)
    thrust.argsort = lambda dtype, order, data, keys, shape: log("library", "sort", *shape)


def install():
    """Import CuPy over the null runtime, which has a device for each capability in NULL_CUDA_DEVICES."""
    runtime, driver = Runtime(list(map(int, os.environ.get("NULL_CUDA_DEVICES", "90").split(",")))), Driver()
    spec = importlib.util.find_spec("cupy")
    load_hollow_libraries(Path(spec.origin).parents[1])
    cupy = sys.modules["cupy"] = importlib.util.module_from_spec(spec)  # the back ends import parts of it
    importlib.import_module("cupy._environment")
    for name, fake in ("runtime", runtime), ("driver", driver):
        module = importlib.import_module(f"cupy_backends.cuda.api.{name}")
        for function in vars(type(fake)):
            if not function.startswith("__") and (hasattr(module, function) or function in module.__pyx_capi__):
                redirect(module, function, getattr(fake, function))
    for name in "cublas", "cusolver":
        library = Library(importlib.import_module(f"cupy_backends.cuda.libs.{name}"))
        sys.modules[library.__name__] = library
        setattr(sys.modules["cupy_backends.cuda.libs"], name, library)
    spec.loader.exec_module(cupy)
    replace_device_code(cupy)
    cupy.cuda.set_allocator(lambda nbytes: log("allocate", nbytes) or cupy.get_default_memory_pool().malloc(nbytes))
    return runtime, driver
