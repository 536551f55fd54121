"""Fused chains and row kernels compile for sm_90 with NVRTC, and compute the right values when built for the CPU."""

import functools
import itertools
from types import SimpleNamespace

import host_compiler
import numpy as np
import pytest

cupy = pytest.importorskip("cupy", reason="CuPy has no wheel for this platform")

from tensorwire_server.backends.base import Group  # noqa: E402
from tensorwire_server.backends.cpu.backend import CpuBackend  # noqa: E402
from tensorwire_server.backends.cuda import chains as cuda_chains  # noqa: E402
from tensorwire_server.backends.cuda import rows as gpu_rows  # noqa: E402
from tensorwire_server.backends.cuda.source import (  # noqa: E402
    COMPOSITES,
    ON_BOOLS,
    ON_FLOATS,
    PREAMBLE,
    generate,
    operand_dtypes,
)
from tensorwire_server.backends.reference.lowering import lower  # noqa: E402
from tensorwire_server.backends.stepwise import stepwise  # noqa: E402
from tensorwire_shared import dtypes  # noqa: E402
from tensorwire_shared.calls import Call  # noqa: E402
from tensorwire_shared.ops.registry import OPS  # noqa: E402
from tensorwire_shared.places import CPU  # noqa: E402
from tensorwire_shared.specs import WEAK, spec_of  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64]
HOST = CpuBackend(CPU)


def specs_of(operands):
    return tuple(spec_of(x.shape, x.dtype, CPU) if hasattr(x, "shape") else WEAK[type(x)] for x in operands)


def kernel_for(name, specs, attrs, backend=HOST):
    call = Call(name, attrs)
    return lower(backend, call, specs, call.infer(specs))


def group_of(inputs, steps, outputs=None):
    """A step is an op's name, its operands' slots and, optionally, its attributes."""
    specs, kernels = list(specs_of(inputs)), []
    for name, slots, *attrs in steps:
        kernels.append((kernel_for(name, tuple(specs[n] for n in slots), dict(*attrs)), slots))
        specs += kernels[-1][0].outputs
    return Group(specs_of(inputs), tuple(kernels), outputs or tuple(range(len(inputs), len(specs))))


def every_op(dtype):
    """One group with every entry of the tables, on tensors, a broadcast row and Python numbers."""
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=58) * 2, [0.0, -0.0, 1.0, np.inf, -np.inf, np.nan]).reshape(8, 8).astype(dtype)
    inputs = [x, rng.normal(size=8).astype(dtype), 0.1, 3, rng.random((8, 8)) < 0.5, rng.random(8) < 0.5]
    operands = {1: [(0,)], 2: [(0, 1), (0, 2), (3, 0), (0, 4)]}
    special = {"astype", "where", "clip"}
    names = [name for name in (*ON_FLOATS, *COMPOSITES) if name not in special]
    steps = [(name, slots) for name in names for slots in operands[OPS[name].max_inputs]]
    steps += [(name, (4, 5)[: OPS[name].max_inputs]) for name in ON_BOOLS if name not in special]
    steps += [("where", (4, 0, 2)), ("where", (0, 4, 5)), ("clip", (0, 2, 3)), ("gelu", (0,), {"approximate": True})]
    steps += [("astype", (0,), {"dtype": to}) for to in (dtypes.bool_, dtypes.float32, dtypes.float64)]
    return inputs, group_of(inputs, [*steps, ("astype", (4,), {"dtype": dtype})])


def nvrtc(source, output="getCUBIN"):
    """With the options that CuPy gives it."""
    api = cupy.cuda.nvrtc
    options = ["-arch=sm_90", "-ftz=true", "--device-as-default-execution-space"]
    program = api.createProgram(source, "kernel.cu", [], [])
    try:
        api.compileProgram(program, [*options, *cupy._core.core.assemble_cupy_compiler_options(())])
    except api.NVRTCError:
        pytest.fail(api.getProgramLog(program))
    return getattr(api, output)(program)


def cupy_source(group):
    """The whole module, from CuPy's own generator."""
    source, core = generate(group), cupy._core._kernel
    kernel = cupy.ElementwiseKernel(source.in_params, source.out_params, source.operation, "chain", preamble=PREAMBLE)
    array, indexer, scalar = 1, 2, 3
    kinds = [array] * len(source.arrays) + [scalar] * (len(source.numbers) + 1) + [array] * len(group.outputs)
    infos = [core._ArgInfo(kind, object, p.dtype, 2, False, True) for kind, p in zip(kinds, kernel.params)]
    infos.append(core._ArgInfo(indexer, object, None, 2, True, True))
    code = core._get_elementwise_kernel_code(
        tuple(infos), core._TypeMap(()), kernel.params, kernel.operation, kernel.name, kernel.preamble
    )
    return "#include <cupy/carray.cuh>\n" + code


@pytest.fixture
def chains(monkeypatch):
    monkeypatch.setattr(cuda_chains, "WORTH_COMPILING", 0)
    return cuda_chains.Chains(SimpleNamespace(empty=np.empty, ElementwiseKernel=host_compiler.ElementwiseKernel))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_op_compiles_for_sm_90(dtype):
    assert nvrtc(cupy_source(every_op(dtype)[1])).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_op_gives_the_value_of_its_kernel(dtype, chains, monkeypatch):
    monkeypatch.setattr(cuda_chains, "_PARAMETER_BYTES", 1 << 20)
    inputs, group = every_op(dtype)
    outs = [None] * len(group.outputs)
    results = chains.fuse(group)(inputs, outs)
    assert len(chains._kernels) == 1
    step = {dtypes.float16: 1e-3, dtypes.bfloat16: 8e-3, dtypes.float32: 1e-6, dtypes.float64: 1e-14}[dtype]
    for (kernel, _), actual, expected in zip(group.steps, results, stepwise(group)(inputs, outs), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(
            actual.astype(float), expected.astype(float), rtol=step, atol=step, err_msg=kernel.call.name
        )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_an_adam_update_is_the_same_to_the_bit_and_overwrites_its_inputs(dtype, chains):
    w, m, g = np.random.default_rng(1).normal(size=(3, 500)).astype(dtype)
    inputs = [w, m, g, 0.9, 0.1, 1e-3]
    steps = [("multiply", (3, 1)), ("multiply", (4, 2)), ("add", (6, 7)), ("abs", (8,)), ("sqrt", (9,))]
    steps += [("add", (10, 5)), ("divide", (8, 11)), ("multiply", (5, 12)), ("subtract", (0, 13))]
    group = group_of(inputs, steps, (8, 14))
    expected = stepwise(group)(inputs, [None, None])
    chains.fuse(group)(inputs, [m, w])
    assert [m.tobytes(), w.tobytes()] == [x.tobytes() for x in expected]


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
def test_a_product_is_not_merged_into_a_sum(dtype):
    x = np.ones((2, 2), dtype)
    source = cupy_source(group_of([x, x, x], [("multiply", (0, 1)), ("add", (3, 2))], (4,)))
    assert b"fma" not in nvrtc(source, "getPTX")
    assert b"fma" in nvrtc(source.replace("^ zero", ""), "getPTX")


def test_what_the_tables_do_not_cover_is_left_out():
    single, double, whole = (np.ones(3, dtype) for dtype in ("float32", "float64", "int32"))
    for name, operands, attrs in [
        ("add", (whole, whole), {}),
        ("add", (single, 1j), {}),
        ("add", (single > 0, single > 0), {}),
        ("floor_divide", (single, single), {}),
        ("astype", (double,), {"dtype": dtypes.float16}),
        ("clip", (single, double, double), {}),
        ("sum", (single,), {}),
    ]:
        assert operand_dtypes(kernel_for(name, specs_of(operands), attrs)) is None, name


def test_a_chain_is_compiled_once_it_is_worth_it_and_only_so_many_are(monkeypatch):
    monkeypatch.setattr(cuda_chains, "MAX_KERNELS", 1)
    chains = cuda_chains.Chains(SimpleNamespace(empty=np.empty, ElementwiseKernel=host_compiler.ElementwiseKernel))
    x = np.arange(1 << 20, dtype="float32")
    for name, number in ("add", 1.0), ("add", 2.0), ("multiply", 2.0):
        run, counts = chains.fuse(group_of([x, number], [(name, (0, 1))])), []
        for _ in range(5):
            np.testing.assert_array_equal(run([x, number], [None])[0], getattr(np, name)(x, number))
            counts.append(len(chains._kernels))
        assert counts == ([0, 0, 0, 1, 1] if number == 1 else [1] * 5)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
def test_the_row_kernels_compile_for_sm_90(dtype):
    cubin = nvrtc(gpu_rows.source(dtype))
    assert b".text.softmax" in cubin and b".text.layer_norm" in cubin


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.float64], ids=str)
def test_the_row_kernels_give_the_values_of_the_shared_ones(dtype, monkeypatch):
    class WithRowKernels(CpuBackend):
        overrides = gpu_rows.ROW_KERNELS

    on_host = functools.cache(lambda name, dtype: host_compiler.RawKernel(gpu_rows.source(dtype), name))
    monkeypatch.setattr(gpu_rows, "compiled", on_host)
    monkeypatch.setattr(gpu_rows, "_MAX_BLOCKS", 2)
    rng = np.random.default_rng(2)
    for columns in 0, 1, 7, 300:
        x = (rng.normal(size=(columns, 3, 2)) * 5 + 1000).astype(dtype).T
        x[0, 0, :1], x[0, 1, :1], x[0, 2] = np.nan, -np.inf, -np.inf
        row, plane = rng.normal(size=columns).astype(dtype), rng.normal(size=(3, 1)).astype(dtype)
        cases = [(name, (x,), {"axis": axis}) for name, axis in itertools.product(["softmax", "log_softmax"], [-1, 1])]
        cases += [("layer_norm", (x, *rest), {}) for rest in [(row, row), (2.0, 0.5), (plane, row), (1, row)]]
        for name, operands, attrs in cases:
            actual, expected = (
                kernel_for(name, specs_of(operands), attrs, backend).fn(*operands)
                for backend in (WithRowKernels(CPU), HOST)
            )
            tolerance = 2e-3 if dtype == dtypes.float16 else 1e-11
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True, err_msg=name)
    assert on_host.cache_info().currsize == 2
