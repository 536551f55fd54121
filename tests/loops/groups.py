"""Groups of ops, run as generated loops by either printer, and op by op by the reference kernels."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tensorwire_server.backends.base import Group
from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_server.backends.cpu.buffers import Buffers
from tensorwire_server.backends.cpu.loops import HostLoops
from tensorwire_server.backends.cuda.loops import DeviceLoops
from tensorwire_server.backends.loops.kernels import fused, loop_kernel
from tensorwire_server.backends.loops.recipes import Case
from tensorwire_server.backends.reference.lowering import lower
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.places import CPU
from tensorwire_shared.specs import WEAK, spec_of

REFERENCE = CpuBackend(CPU)


class OnDevice(np.ndarray):
    """An array that gives its address as CuPy's does."""

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


HOST = HostLoops(Buffers())
DEVICE = DeviceLoops(lambda shape, dtype: np.empty(shape, dtype).view(OnDevice))


def specs_of(operands):
    return tuple(spec_of(x.shape, x.dtype, CPU) if hasattr(x, "shape") else WEAK[type(x)] for x in operands)


def case_of(name, specs, attrs=()):
    call = Call(name, dict(attrs)).at(CPU)
    return Case(call, specs, call.infer(specs))


def looped(target, inputs, steps, outputs=None, outs=None):
    """A step is an op's name, its operands' slots and, optionally, its attributes. By default every result is kept."""
    specs, kernels = list(specs_of(inputs)), []
    for name, slots, *attrs in steps:
        kernels.append((loop_kernel(target, case_of(name, tuple(specs[n] for n in slots), *attrs)), slots))
        specs += kernels[-1][0].outputs
    outputs = outputs or tuple(range(len(inputs), len(specs)))
    run = fused(target, Group(specs_of(inputs), tuple(kernels), outputs))

    def placed(arrays):
        return [x.view(OnDevice) if target is DEVICE and hasattr(x, "shape") else x for x in arrays]

    return [np.asarray(x) for x in run(placed(inputs), placed(outs or [None] * len(outputs)))]


def one_by_one(inputs, steps, target=None):
    """By the reference kernels, or else as a loop for each op."""
    values = list(inputs)
    for name, slots, *attrs in steps:
        operands = [values[n] for n in slots]
        if target is not None:
            values += looped(target, operands, [(name, tuple(range(len(slots))), *attrs)])
            continue
        case = case_of(name, specs_of(operands), *attrs)
        with np.errstate(all="ignore"):
            results = lower(REFERENCE, case.call, case.inputs, case.outputs).fn(*operands)
        values += results if isinstance(results, tuple) else [results]
    return values[len(inputs) :]


def assert_close(found, expected, steps=0, scale=0, label=""):
    """Within so many of the dtype's relative steps, of the value or else of `scale`. Without one, -0 is not 0."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), label
    if dtypes.KIND[found.dtype] != "f":
        np.testing.assert_array_equal(found, expected, err_msg=label)
        return
    info = ml_dtypes.finfo(found.dtype)
    steps = min(steps, 1) if found.dtype in dtypes.HALVES else steps
    with np.errstate(all="ignore"):
        found, expected = found.astype(float), expected.astype(float)
    floor = steps * max(scale * float(info.eps), float(info.smallest_subnormal))
    np.testing.assert_allclose(found, expected, rtol=steps * float(info.eps), atol=floor, err_msg=label)
    zeros = (expected == 0) & (found == 0) & (not scale)
    np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]), err_msg=label)
