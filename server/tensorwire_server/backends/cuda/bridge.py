"""CuPy's arrays as ATen's tensors, and back.

CuPy takes its memory from PyTorch's caching allocator, so every array lies in a storage that ATen can use as it is,
and a block that either library frees is there for the other. Both launch on the device's legacy default stream, so
nothing has to be ordered between them.
"""

import importlib.util
import re
import runpy
from pathlib import Path
from typing import Any

from tensorwire_server.backends.base import Array
from tensorwire_shared import dtypes
from tensorwire_shared.errors import UnavailableError


def mismatch(cuda_version: int) -> str | None:
    """Why the installed PyTorch cannot work beside a CuPy for this CUDA, found without importing it."""
    package = importlib.util.find_spec("torch")
    if package is None or package.origin is None or not (path := Path(package.origin).with_name("version.py")).exists():
        return None  # the import will tell
    built = runpy.run_path(str(path))
    if not built.get("cuda"):
        return f"PyTorch {built['__version__']} is not built for CUDA"
    if int(built["cuda"].split(".")[0]) != cuda_version // 1000:
        return f"PyTorch {built['__version__']} is for CUDA {built['cuda']}, and CuPy for CUDA {cuda_version // 1000}"
    return None


def may_hide_a_fault(error: BaseException) -> bool:
    """PyTorch reports what cuBLAS and cuDNN say, which is only that they failed."""
    return isinstance(error, RuntimeError) and re.search(r"CUDA|CUBLAS|CUDNN", str(error), re.IGNORECASE) is not None


class Allocator:
    """CuPy's allocator, on PyTorch's. One serves every device."""

    def __init__(self, cupy: Any, torch: Any) -> None:
        self._cupy, self._torch = cupy, torch
        self._devices = [torch.device("cuda", n) for n in range(cupy.cuda.runtime.getDeviceCount())]
        self._block = type("Block", (cupy.cuda.UnownedMemory,), {"__slots__": ("storage",)})

    def __call__(self, nbytes: int) -> Any:
        ordinal = self._cupy.cuda.runtime.getDevice()
        try:
            return self.pointer(self._torch.UntypedStorage(nbytes, device=self._devices[ordinal]), ordinal, 0)
        except self._torch.OutOfMemoryError:
            raise MemoryError(f"gpu:{ordinal} has no room for {nbytes:,} bytes") from None

    def pointer(self, storage: Any, ordinal: int, offset: int) -> Any:
        block = self._block(storage.data_ptr(), storage.nbytes(), storage, ordinal)
        block.storage = storage
        return self._cupy.cuda.MemoryPointer(block, offset)

    def confine(self, ordinal: int, fraction: float) -> None:
        self._torch.cuda.set_per_process_memory_fraction(fraction, ordinal)

    def trim(self) -> None:
        self._torch.cuda.empty_cache()


class CudaBridge:
    on_gpu = True

    def __init__(self, cupy: Any, ordinal: int) -> None:
        self._cupy, self._ordinal = cupy, ordinal

    def start(self, torch: Any) -> None:
        self._torch, self._place = torch, torch.device("cuda", self._ordinal)
        if torch.cuda.current_stream(self._ordinal).cuda_stream != 0:
            raise UnavailableError("it does not launch on the default stream")
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        matmul.allow_tf32 = cudnn.allow_tf32 = matmul.allow_fp16_accumulation = False
        matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
        cudnn.deterministic, cudnn.benchmark = True, False
        # A build may have no code for this card, or lack a library, and only a kernel of each kind shows it.
        probe = torch.ones((1, 1, 2, 2), device=self._place)
        torch.nn.functional.conv2d(probe @ probe, probe + probe).item()

        named = [(dtype, getattr(torch, name)) for dtype, name in dtypes.NAME.items()]
        self._theirs, self._ours = dict(named), {theirs: ours for ours, theirs in named}
        allocator = self._cupy.cuda.get_allocator()
        self._allocator = allocator if isinstance(allocator, Allocator) else Allocator(self._cupy, torch)
        self._cupy.cuda.set_allocator(self._allocator)
        self._cupy.get_default_memory_pool().free_all_blocks()

    def borrow(self, array: Array) -> Any:
        # ATen has no negative strides, and CuPy's own pool may have served an array before the start.
        if min(array.strides, default=0) < 0 or not hasattr(array.data.mem, "storage"):
            array = array.copy()
        block, itemsize = array.data.mem, array.itemsize
        offset, strides = (array.data.ptr - block.ptr) // itemsize, [stride // itemsize for stride in array.strides]
        tensor = self._torch.empty(0, dtype=self._theirs[array.dtype], device=self._place)
        return tensor.set_(block.storage, offset, array.shape, strides)

    def take(self, tensor: Any) -> Array:
        if tensor.device != self._place:  # fused attention leaves some of its results on the host
            tensor = tensor.to(self._place)
        itemsize = tensor.element_size()
        pointer = self._allocator.pointer(tensor.untyped_storage(), self._ordinal, tensor.storage_offset() * itemsize)
        strides = tuple(stride * itemsize for stride in tensor.stride())
        return self._cupy.ndarray(tuple(tensor.shape), self._ours[tensor.dtype], pointer, strides)
