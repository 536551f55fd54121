"""Loading PyTorch on first need, and turning a definition into a kernel on a place's own arrays."""

import functools
import importlib.metadata
import logging
import threading
import warnings
from typing import Any, Protocol

from tensorwire_server.backends.aten import attention, convolution, embedding, interpolation, pooling, products  # noqa: F401
from tensorwire_server.backends.aten.table import KERNELS, Case, Context, Tensor
from tensorwire_server.backends.base import Array, Kernel
from tensorwire_server.backends.ceiling import CEILING
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import KernelError, UnavailableError
from tensorwire_shared.specs import Spec

log = logging.getLogger("tensorwire")
OLDEST = (2, 11)


def installed_version() -> str:
    """PyTorch's version, found without importing it. Raises with the cause if there is none to use."""
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        raise UnavailableError("PyTorch is not installed; install Tensorwire's torch extra") from None
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        raise UnavailableError(f"PyTorch {version} is older than {OLDEST[0]}.{OLDEST[1]}")
    return version


class Bridge(Protocol):
    """How one place lends its arrays to ATen, and takes the results. Neither direction copies."""

    on_gpu: bool

    def start(self, torch: Any) -> None:
        """Called once, after the import. It raises if this PyTorch cannot serve the place."""

    def borrow(self, array: Array) -> Tensor: ...

    def take(self, tensor: Tensor) -> Array: ...


class Aten:
    """One place's ATen kernels."""

    def __init__(self, bridge: Bridge, wanted: bool) -> None:
        self._bridge, self._lock = bridge, threading.Lock()
        self._torch: Any = None
        self.version = ""
        self.problem: str | None = "the server was started with --kernels plain"  # why it is not in use
        if wanted:
            try:
                self.version, self.problem = installed_version(), None
            except UnavailableError as error:
                self.problem = str(error)

    def kernel(self, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel | None:
        definition = KERNELS.get(call.name)
        if self.problem or definition is None or outputs[0].kind != "f":
            return None
        case = Case(call.name, call.attrs, inputs, outputs, self._bridge.on_gpu)
        if not all(spec.size and spec.kind != "c" for spec in inputs + outputs) or not definition.accepts(case):
            return None
        if not self.load():
            return None
        # A GPU's libraries add 16-bit floats up in float32 by themselves. On a CPU most do not, or are very slow.
        working = case.out.dtype if case.on_gpu else dtypes.working(case.out.dtype)
        context = Context(case.name, case.attrs, inputs, outputs, case.on_gpu, self._torch, self._dtype(working))
        casts = sum(s.size * working.itemsize for s in inputs + outputs if s.dtype != working and s.kind == "f")
        run = functools.partial(definition.fn, context, **call.attrs)
        fn = (self._fresh if definition.is_fresh and working == case.out.dtype else self._on_arrays)(
            run, inputs, outputs
        )
        return Kernel(call, inputs, outputs, fn, definition.workspace(case) + casts)

    def _dtype(self, dtype: dtypes.DType) -> Any:
        return getattr(self._torch, dtypes.NAME[dtype])

    def _fresh(self, run: Any, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Any:
        """Between large kernels the caches are cold, and the checks of `_on_arrays` take tens of microseconds."""
        borrow, take, out_of_memory = self._bridge.borrow, self._bridge.take, self._torch.OutOfMemoryError

        def fn(*operands: Array) -> Array:
            try:
                return take(run(*map(borrow, operands)))
            except out_of_memory as error:
                raise MemoryError(str(error)) from None

        return fn

    def _on_arrays(self, run: Any, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Any:
        borrow, take, out_of_memory = self._bridge.borrow, self._bridge.take, self._torch.OutOfMemoryError
        is_number = [spec.weak for spec in inputs]
        wanted = [(spec.shape, self._dtype(spec.dtype), spec.nbytes) for spec in outputs]

        def fn(*operands: Any) -> Any:
            lent = [x if number else borrow(x) for x, number in zip(operands, is_number)]
            try:
                results = run(*lent)
            except out_of_memory as error:
                raise MemoryError(str(error)) from None
            held = {x.untyped_storage().data_ptr() for x, number in zip(lent, is_number) if not number}
            arrays = []
            for result, (shape, dtype, nbytes) in zip(results if len(wanted) > 1 else [results], wanted, strict=True):
                if result.shape != shape:
                    raise KernelError(f"the kernel gave the shape {tuple(result.shape)}, not {shape}")
                result = result if result.dtype is dtype else result.to(dtype)
                storage = result.untyped_storage()
                if storage.nbytes() != nbytes or storage.data_ptr() in held:  # accounting needs storage of its own
                    result = result.clone()
                held.add(result.untyped_storage().data_ptr())
                arrays.append(take(result))
            return tuple(arrays) if len(wanted) > 1 else arrays[0]

        return fn

    def load(self) -> bool:
        """Import PyTorch, unless that has been tried. Gives whether it is in use."""
        with self._lock:
            if self._torch is None and self.problem is None:
                try:
                    torch = CEILING.load("torch")
                    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # a broadcast view
                    self._bridge.start(torch)
                    self._torch = torch
                except Exception as error:
                    self.problem = f"PyTorch {self.version} cannot be used: {error}"
                    log.warning("going on without ATen: %s", self.problem)
        return self._torch is not None
