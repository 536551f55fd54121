"""Every CuPy name, keyword and ufunc loop that the back ends use exists in the real wheel. No kernel is run."""

import ast
import itertools
from concurrent.futures import ThreadPoolExecutor

import array_api_compat.numpy
import numpy as np
import pytest

cupy = pytest.importorskip("cupy", reason="CuPy has no wheel for this platform")

from cupy_scan import CLASSES, ROOTS, XP, Scan, check_call, sources  # noqa: E402

from tensorwire_server.backends.cuda.overrides import GPU_KERNELS  # noqa: E402
from tensorwire_server.backends.reference import KERNELS  # noqa: E402
from tensorwire_shared import dtypes  # noqa: E402
from tensorwire_shared.ops.elementwise import UFUNCS  # noqa: E402
from tensorwire_shared.registry import OPS  # noqa: E402

SOURCES = dict(sources())


def kinds_with_a_kernel(name):
    return {kind for table in (KERNELS, GPU_KERNELS) if name in table for kind in table[name].kinds}


@pytest.mark.parametrize("label", SOURCES)
def test_names_and_keywords_exist(label):
    assert Scan(SOURCES[label], label).problems == []


def test_the_scan_sees_each_kind_of_use():
    uses = set().union(*(Scan(source).uses for source in SOURCES.values()))
    assert uses >= {
        "xp.sort(stable=)",
        "xp.logical_xor",
        "cupy.cuda.Stream(non_blocking=)",
        "cupyx.empty_pinned(dtype=)",
        "xp.linalg.svd(compute_uv=)",
        "xp.linalg.qr(mode=)",
        "xp.fft.irfftn(norm=)",
        "special.erf",
        "ndarray.get(blocking=)",
        "ndarray.sum(keepdims=)",
        "flags.c_contiguous",
        "_stream.wait_event",
        "MemoryPointer.copy_from_device_async(stream=)",
    }


@pytest.mark.parametrize(
    "source",
    [
        "k.xp.errstate(all='ignore')",
        "xp.linalg.no_such_solver(x)",
        "xp.add(a, b, where=mask)",
        "xp.add(a)",
        "xp.zeros(3, like=x)",
        "cupy.sort(x, stable=True)",
        "cupy.asarray(x, stream=s)",
        "cupy.cuda.Stream(blocking=False)",
        "cupyx.empty_pinned(3, pinned=True)",
        "k.backend.special.no_such_function(x)",
        "x.set(host, blocking=False)",
        "x[0].sum(axis=0, initial=1)",
        "x.setflags(write=False)",
        "x.flags.writeable",
        "self._stream.wait(event)",
        "def f(k, name, x):\n    return getattr(k.xp.linalg, name)(x)\nf(k, 'no_such_solver', x)",
        "@kernel('add', 'errstate')\ndef f(k, x):\n    return getattr(k.xp, k.name)(x, x)",
    ],
)
def test_the_scan_finds_what_cupy_would_refuse(source):
    assert Scan(source).problems


def test_the_back_end_calls_no_method_that_nothing_has():
    defined = {
        node.name
        for source in SOURCES.values()
        for node in ast.walk(ast.parse(source))
        if hasattr(node, "body") and hasattr(node, "name")
    }
    known = defined.union(*map(dir, [*CLASSES, np.ndarray, np.dtype, ThreadPoolExecutor, str, bytes, list, dict, set]))
    on_results = [
        node.func.attr
        for node in ast.walk(ast.parse(SOURCES["cuda/backend.py"]))
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and isinstance(node.func.value, ast.Call | ast.Subscript)
    ]
    assert "free_all_blocks" in on_results
    assert set(on_results) - known == set()


# An op that NumPy has no function for is run by the engine itself.
@pytest.mark.parametrize("name", [name for name in OPS if hasattr(np, name) and len(kinds_with_a_kernel(name)) < 5])
def test_an_op_with_no_kernel_has_a_function_of_its_name(name):
    op = OPS[name]
    check_call(getattr(XP, name), op.max_inputs, [key for key in op.params if key != "place"])


def _operand(given):
    if not isinstance(given, np.dtype):
        return cupy._core._scalar.CScalar(given)
    memory = cupy.cuda.UnownedMemory(4096, 16, None, device_id=0)  # never read
    return cupy.ndarray((1,), given, cupy.cuda.MemoryPointer(memory, 0))


@pytest.mark.parametrize("name", UFUNCS)
def test_cupy_picks_a_loop_with_the_result_dtype_of_numpy(name):
    """This asks CuPy's own type resolution. bfloat16 is left out, since it reaches a ufunc as float32."""
    ours, theirs = UFUNCS[name], getattr(cupy, name)
    choices = [dtype for dtype in dtypes.KIND if dtype != dtypes.bfloat16] + [3, 1.5, 1j]
    for operands in itertools.product(choices, repeat=ours.nin):
        try:
            expected = ours.resolve_dtypes((*(x if isinstance(x, np.dtype) else type(x) for x in operands), None))[-1]
        except TypeError:
            continue
        if any(isinstance(x, np.dtype) for x in operands) and expected.kind not in kinds_with_a_kernel(name):
            loop = theirs._ops.guess_routine(name, {}, list(map(_operand, operands)), None, theirs._out_ops)
            assert np.dtype(loop.out_types[0]) == expected, operands


def test_the_special_functions_have_single_and_double_loops():
    uses = set().union(*(Scan(source).uses for source in SOURCES.values()))
    for name in {use.removeprefix("special.") for use in uses if use.startswith("special.") and "(" not in use}:
        function = getattr(ROOTS["special"], name)
        if isinstance(function, cupy.ufunc):
            assert {loop[-1] for loop in function.types} >= {"f", "d"}, name


def test_svd_is_not_the_wrapper_that_needs_three_results():
    with pytest.raises(TypeError):
        array_api_compat.numpy.linalg.svd(np.eye(2), compute_uv=False)  # CuPy's wrapper is the same code
    assert XP.linalg.svd is cupy.linalg.svd
