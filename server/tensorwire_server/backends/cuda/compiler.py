"""CUDA C to a kernel that can be launched, through NVRTC.

CuPy's RawKernel would do the same, but it flushes subnormals to zero and keeps every module for ever. Source given
here includes no header, and declares its kernel `extern "C"`.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorwire_shared.errors import KernelError, UnavailableError
from tensorwire_shared.limits import MIB

# A product is never contracted into a sum, so an op rounds alike alone and in a group.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--device-as-default-execution-space")
MAX_LOADED = 1024
MAX_DISK_BYTES = 256 * MIB
_DIGEST_BYTES = hashlib.sha256().digest_size


class Compiled:
    """A kernel on one device. Its module is unloaded when the last reference goes."""

    def __init__(self, image: bytes, name: str) -> None:
        cuda = _cuda()
        self._device = cuda.Device()
        module = cuda.Module()
        module.load(image)
        self._function = module.get_function(name)

    def __call__(self, grid: tuple[int, ...], block: tuple[int, ...], args: Sequence[Any], shared_mem: int = 0) -> None:
        """An array is passed as a pointer, None as a null one, and a NumPy scalar or array of one element by value."""
        self._function(grid, block, args, shared_mem)

    def __del__(self) -> None:
        # A launch may still be queued, and a module is unloaded from the current device. That may have failed for good.
        with contextlib.suppress(Exception), self._device:
            self._device.synchronize()
            del self._function


def kernel(source: str, name: str) -> Compiled:
    """The kernel of that name, for the current device."""
    return _loaded(_cuda().runtime.getDevice(), source, name)


@functools.lru_cache(MAX_LOADED)
def _loaded(device: int, source: str, name: str) -> Compiled:
    return Compiled(_cached_image(source, architecture(int(_cuda().Device(device).compute_capability))), name)


def architecture(capability: int) -> str:
    """What to compile for. A card that NVRTC does not know gets PTX, which its driver translates."""
    nvrtc = _cuda().nvrtc
    known = nvrtc.getSupportedArchs()
    if capability < min(known):
        major, minor = nvrtc.getVersion()
        remedy = "; Tensorwire's cuda12 extra serves older cards" if major > 12 else ""
        raise UnavailableError(
            f"its compute capability is {capability / 10}, and CUDA {major}.{minor} needs {min(known) / 10}{remedy}"
        )
    return f"sm_{capability}" if capability in known else f"compute_{max(n for n in known if n < capability)}"


def build(source: str, target: str = "sm_90") -> bytes:
    """Machine code for a target `sm_N`, or PTX for `compute_N`. This needs no GPU."""
    nvrtc = _cuda().nvrtc
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (f"-arch={target}", *OPTIONS))
        return bytes(nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program))
    except nvrtc.NVRTCError:
        raise KernelError(f"NVRTC refused a kernel: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _cached_image(source: str, target: str) -> bytes:
    """A file holds its image's digest and then the image. A folder that cannot be used only costs time."""
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")) / "tensorwire"
    path = folder / hashlib.sha256(repr((_cuda().nvrtc.getVersion(), target, OPTIONS, source)).encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            with contextlib.suppress(OSError):
                os.utime(path)
            return stored[_DIGEST_BYTES:]
    image = build(source, target)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(image).digest() + image)
        os.replace(file.name, path)
        _prune(folder)
    return image


def _prune(folder: Path) -> None:
    """Keep the files that were used last."""
    files = sorted(((entry.stat(), entry.path) for entry in os.scandir(folder)), key=lambda file: -file[0].st_mtime_ns)
    total = 0
    for status, path in files:
        total += status.st_size
        if total > MAX_DISK_BYTES:
            os.unlink(path)


def _cuda() -> Any:
    return importlib.import_module("cupy.cuda")
