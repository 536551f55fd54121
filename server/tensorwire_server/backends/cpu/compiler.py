"""Machine code from LLVM IR, through llvmlite, which is loaded on first need."""

import ctypes
import functools
import platform
import sys
import threading
from collections.abc import Callable
from typing import Any

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from tensorwire_server.backends.ceiling import CEILING
from tensorwire_server.backends.cpu.printer import Printer, Shape

FEATURES: dict[str, bool] = __cpu_features__  # asking LLVM would load it at start-up
MAX_KERNELS = 512  # beyond these, the one that was last bound to a plan longest ago is freed
_lock = threading.Lock()  # LLVM's context is not for several threads at once


def is_supported() -> bool:
    """Without these instructions, the code would call helpers that the process does not have."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        return all(FEATURES[name] for name in ("AVX2", "FMA3", "F16C"))
    return platform.machine().lower() in ("aarch64", "arm64")


@functools.cache
def _llvm() -> Any:
    llvm = CEILING.load("llvmlite.binding")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def processor() -> str:
    """LLVM's name for it."""
    return str(_llvm().get_host_cpu_name())


def _machine() -> Any:
    llvm = _llvm()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_default_triple().create_target_machine(processor(), features, opt=2, jit=True)


class Code:
    """A function of one pointer, named `run`. Its memory is freed with this object."""

    def __init__(self, text: str, scratch_arrays: int = 0) -> None:
        self.scratch_arrays = scratch_arrays
        with _lock:
            llvm, machine = _llvm(), _machine()
            context = llvm.create_context()  # a shared one would keep every constant that it has ever seen
            module = llvm.parse_assembly(text, context)
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            passes = llvm.create_new_function_pass_manager()
            passes.add_sroa_pass()
            with passes, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder:
                passes.run(module.get_function("run"), builder)
            self._engine, self._context = llvm.create_mcjit_compiler(module, machine), context
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("run")
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)  # it releases the interpreter lock

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "_engine") and not is_finalizing():
            self._engine.close()  # before its context


@functools.lru_cache(MAX_KERNELS)
def compiled(shape: Shape) -> Code:
    printer = Printer(shape)
    return Code(printer.text(), printer.scratch_arrays)
