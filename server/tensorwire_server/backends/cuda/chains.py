"""Elementwise chains on a GPU, each as one generated kernel."""

from collections.abc import Sequence
from typing import Any

from tensorwire_server.backends.base import Array, Fused, Group, GroupKind, Kernel
from tensorwire_server.backends.cuda.source import PREAMBLE, Source, generate, operand_dtypes
from tensorwire_server.backends.stepwise import stepwise
from tensorwire_shared.places import Place

MAX_KERNELS = 512  # CuPy never forgets one, so chains beyond these run op by op
MAX_STEPS = 32
# A compilation takes as long as thousands of launches. So a chain runs op by op until it has done this many elements,
# counting a small run as `_LAUNCH_ELEMENTS`.
WORTH_COMPILING = 1 << 22
_LAUNCH_ELEMENTS = 1 << 16
_PARAMETER_BYTES = 4096  # the most that a kernel may take before CUDA 12.1


def kind_of(kernel: Kernel, place: Place) -> GroupKind | None:
    out = kernel.outputs[0]
    if not out.ndim or not out.size or operand_dtypes(kernel) is None:
        return None
    return GroupKind(place, 1 if out.size >= _LAUNCH_ELEMENTS else 2, MAX_STEPS, out.shape)


class Chains:
    """One device's generated kernels. Chains that differ only in their shapes and numbers share one."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._kernels: dict[Source, Any] = {}

    def fuse(self, group: Group) -> Fused:
        source, one_by_one, specs = generate(group), stepwise(group), group.specs
        out, kernel, elements = specs[-1], self._kernels.get(source), 0
        # An array is passed as its pointer, size, shape and strides, and so is the loop's index.
        nbytes = (len(source.arrays) + len(group.outputs) + 1) * 16 * (1 + out.ndim) + 8 * len(source.numbers) + 8

        def run(arrays: Sequence[Array], outs: Sequence[Array | None]) -> Sequence[Array]:
            nonlocal kernel, elements
            if kernel is None:
                elements += max(out.size, _LAUNCH_ELEMENTS)
                if elements < WORTH_COMPILING or nbytes > _PARAMETER_BYTES or (kernel := self._kernel(source)) is None:
                    return one_by_one(arrays, outs)
            results = [
                self._cupy.empty(out.shape, dtype=specs[slot].dtype) if given is None else given
                for slot, given in zip(group.outputs, outs)
            ]
            kernel(*source.arguments(arrays), *results)
            return results

        return run

    def _kernel(self, source: Source) -> Any:
        if source not in self._kernels and len(self._kernels) < MAX_KERNELS:
            self._kernels[source] = self._cupy.ElementwiseKernel(
                source.in_params, source.out_params, source.operation, "tensorwire_chain", preamble=PREAMBLE
            )
        return self._kernels.get(source)
