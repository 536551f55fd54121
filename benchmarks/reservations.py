"""What each kernel reserves, against how far resident memory grows while it runs, for awkward shapes and dtypes.

Run as a script, this is the process that measures: it lists the calls that exceed their reservation, for the ops
that are named or for all.
"""

import ctypes
import itertools
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from measuring import MIB, Memory, Row, Setting, child
from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import TensorwireError
from tensorwire_shared.ops import OPS
from tensorwire_shared.places import CPU
from tensorwire_shared.specs import WEAK, spec_of

ALLOWANCE = 4 * MIB
RUN_BLOCKS = {"cond", "while_loop", "run"}  # they reserve nothing themselves
PRIME = 1_000_003
FLOATS = "float64 float16"
MIXED = "float32 complex128 bfloat16 int8 int64"
_M_MMAP_THRESHOLD = -3


class Operand(NamedTuple):
    shape: tuple[int, ...]
    form: str = "dense"  # or transposed, reversed, broadcast, definite, zeros
    dtype: str | None = None  # by default, the one under test

    def build(self, default: str) -> Any:
        dtype, shape = dtypes.as_dtype(self.dtype or default), self.shape
        if self.form == "zeros":
            return np.full(shape, 0, dtype)
        stored = {"transposed": shape[::-1], "broadcast": shape[-1:]}.get(self.form, shape)
        values = np.resize(_NOISE, stored)
        if self.form == "definite":
            values = (values + values.mT) / shape[-1] / 4 + 2 * np.eye(shape[-1], dtype="float32")
        elif dtype.kind in "iu":
            values = (values * min(2**30, np.iinfo(dtype).max)).astype("int32")
        values = values > 0.5 if dtype.kind == "b" else values.astype(dtype)
        if self.form == "broadcast":
            return np.broadcast_to(values, shape)
        return values.T if self.form == "transposed" else values[::-1] if self.form == "reversed" else values


class Trial(NamedTuple):
    name: str
    operands: Sequence[Any]
    attrs: dict[str, Any]
    dtype: str

    @property
    def is_strided_product(self) -> bool:
        """An operand that BLAS cannot take is copied. A reservation follows from specs, which have no strides."""
        return self.name == "matmul" and any(x.form in ("reversed", "broadcast") for x in self.operands)


_NOISE = np.random.default_rng(0).random(2 * PRIME, "float32")
LONG, THIN, WIDE = Operand((PRIME,)), Operand((PRIME, 2)), Operand((2, PRIME))
TURNED, SPREAD = Operand((1009, 2, 997), "transposed"), Operand((2003, 997), "broadcast")


def each(names: str, kinds: str, *operands: Any, **attrs: Any) -> Iterator[Trial]:
    return (Trial(name, operands, attrs, dtype) for dtype in kinds.split() for name in names.split())


def positions(*shape: int, dtype: str = "int32") -> Operand:
    return Operand(shape, "zeros", dtype)


def elementwise() -> Iterator[Trial]:
    for name, op in OPS.items():
        if op.elementwise and name not in ("astype", "where"):
            others = [Operand(TURNED.shape, dtype="int8")] * (op.min_inputs - 1)
            yield from each(name, "int16" if "bitwise" in name else "complex64 bfloat16", TURNED, *others)
    yield from each("where", MIXED, THIN, THIN, Operand(THIN.shape, dtype="float64"))
    yield from each("pow", "int64", THIN, positions(*THIN.shape))
    for dtype in MIXED.split():
        yield from each("astype", MIXED, TURNED, dtype=dtype)
        yield from each("zeros ones", "float32", shape=THIN.shape, dtype=dtype)
        yield from each("full", "float32", shape=THIN.shape, fill_value=1, dtype=dtype)
        yield from each("eye", "float32", n_rows=1499, dtype=dtype)
        yield from each("arange", "float32", start=0, stop=2 * PRIME, step=1, dtype=dtype)
        yield from each("linspace", "float32", start=0, stop=1, num=2 * PRIME, dtype=dtype)
        yield from each("random_normal random_uniform", "float32", 1, 2, shape=THIN.shape, dtype=dtype)
        yield from each("random_integers", "float32", 1, 2, shape=THIN.shape, low=0, high=9, dtype=dtype)
    yield from each("random_permutation", "float32", 1, 2, n=PRIME, dtype="int32")
    yield from each("dropout", FLOATS, TURNED, 1, 2, p=0.5)
    yield from each("special", FLOATS, TURNED, function="gammaln")
    yield from each("bitcast", MIXED, Operand((2 * PRIME,), "reversed"), dtype="bool")
    yield from each("increment", MIXED, TURNED, value=1)


def along_axes() -> Iterator[Trial]:
    for x, axis, kinds in (THIN, 1, "complex128 float32"), (TURNED, 1, "bfloat16"), (SPREAD, 0, "int8"):
        yield from each("sum prod max min mean all any count_nonzero var std vector_norm", kinds, x, axis=axis)
        yield from each("argmax argmin cumulative_sum cumulative_prod softmax log_softmax", kinds, x, axis=axis)
        yield from each("normalize", kinds, x, 1, 0, axis=axis, eps=0.1, centred=True)
        row = Operand(tuple(1 if n == axis else size for n, size in enumerate(x.shape)))
        yield from each("normalize_gradient", kinds, x, x, row, row, axis=axis, eps=0.1, centred=True)
        yield from each("sum_like", kinds, x, row)
    yield from each("argmax argmin sum var real imag", "complex128 int8", TURNED)
    yield from each("sum argmax", "float64", Operand((1409, 2, 1423), "transposed"), axis=1)
    yield from each("vector_norm", "complex64 int8", THIN, axis=1, ord=3.0)
    yield from each("layer_norm", "float16", THIN, 1, 0, eps=0.1)
    yield from each("cross_entropy", "float16", THIN, positions(PRIME))


def ordering() -> Iterator[Trial]:
    for x, axis, kinds in (LONG, 0, "int8 float32"), (Operand((PRIME, 1), "reversed"), 0, "int16"), (TURNED, 1, MIXED):
        yield from each("sort argsort", kinds, x, axis=axis)
        yield from each("sort argsort", kinds, x, axis=axis, descending=True)
        yield from each("top_k", kinds, x, axis=axis, k=1)
        yield from each("select_ranks", kinds, x, axis=axis, ranks=(0, 1))
    yield from each("bincount", "int8 int64", positions(PRIME, dtype="int8"), LONG, length=PRIME)
    yield from each("histogram", "int8 float16 float64", LONG, positions(PRIME // 2), LONG)
    yield from each("convolve", MIXED, Operand((PRIME,), "reversed"), Operand((3,), dtype="complex128"))
    yield from each("lstsq", MIXED, THIN, THIN, rtol=1e-9)
    yield from each("lstsq", FLOATS, WIDE, Operand((2, 2)), rtol=1e-9)
    yield from each("lstsq", FLOATS, Operand((701, 701)), Operand((701, 1)), rtol=0.0)
    yield from each("refuse_if", MIXED, TURNED, positions(PRIME, dtype="bool"), message="no")
    yield from each("top_k", "int8 float64", Operand(WIDE.shape, "zeros"), k=PRIME // 4)
    yield from each("top_k", "int8 float64", Operand((PRIME // 2, 4), "zeros"), k=1)
    yield from each("unique_values unique_all", "int8 int32 int64 float32 complex64", Operand((701, 997), "transposed"))
    yield from each("nonzero", MIXED, TURNED)
    yield from each("isin", "int8 int32 float32", Operand((400_009,)), Operand((400_009,)))
    yield from each("isin", "int8", Operand((400_009,)), Operand((1009,), dtype="complex128"))
    yield from each("searchsorted", MIXED, Operand((5,)), TURNED)
    yield from each("searchsorted", MIXED, Operand((2 * PRIME,), "reversed"), Operand((5,), dtype="complex128"))


def moving() -> Iterator[Trial]:
    kinds = "int8 bfloat16 float64"
    for x in THIN, TURNED, SPREAD:
        ones, rows = (1,) * len(x.shape), positions(x.shape[0])
        yield from each("assign tril triu diagonal", kinds, x)
        yield from each("copy_to", kinds, x, place="cpu")
        yield from each("set_layout", kinds, x, layout="NCHW")
        yield from each("reshape", kinds, x, shape=(-1,))
        yield from each("reshape_like broadcast_like", kinds, x, x)
        yield from each("permute_dims", kinds, x, axes=tuple(range(len(ones)))[::-1])
        yield from each("broadcast_to", kinds, x, shape=(2, *x.shape))
        yield from each("concat stack", kinds, x, Operand(x.shape, dtype="float32"), axis=0)
        yield from each("roll", kinds, x, shift=(5,))
        yield from each("roll", kinds, x, shift=(5,), axis=(0,))
        yield from each("tile", kinds, x, repetitions=(2, 1))
        yield from each("repeat", kinds, x, repeats=2, axis=0)
        for mode in "constant", "reflect", "wrap", "edge":
            yield from each("pad", kinds, x, before=ones, after=ones, mode=mode)
        yield from each("take", kinds, x, rows)
        yield from each("take_along_axis", kinds, x, positions(*x.shape), axis=0)
        yield from each("getitem", kinds, x, rows, index=("operand",))
        yield from each("setitem scatter_add", kinds, x, Operand(x.shape, dtype="int16"), rows, index=("operand",))
        yield from each("setitem scatter_add", kinds, x, Operand(x.shape, dtype="int16"), index=("...",))
        yield from each("embedding", kinds, positions(3), x)
        yield from each("embedding", kinds, rows, x)
        yield from each("embedding_backward", FLOATS, rows, x, rows=x.shape[0])
    turned = Operand(THIN.shape, "transposed", "bool")
    yield from each("where", kinds, turned, THIN, 0)
    yield from each("take", kinds, LONG, Operand(THIN.shape[::-1], "zeros", "uint8"))
    yield from each("repeat_positions", "int8", positions(2 * PRIME, dtype="int8"), total=0)


def matrices() -> Iterator[Trial]:
    kinds = "float64 complex64"
    for x in Operand((503, 503), "definite"), Operand((50_021, 3, 3), "definite"):
        yield from each("inv det slogdet cholesky qr lu_factor", kinds, x)
        yield from each("eigvalsh eigh svdvals svd cofactor eig eigvals", "float32", x)
        yield from each("pinv", "float32", x, 1e-6)
        yield from each("solve", kinds, x, x)
    yield from each("svd eigh", "complex64", Operand((401, 401), "definite"))
    yield from each("inv det cholesky", "float16 int8", Operand((907, 907), "definite"))
    yield from each("solve", kinds, Operand((3, 3), "definite"), Operand((200_003, 3, 1)))
    yield from each("solve", "float32", Operand((907, 907), "definite"), Operand((907,)))
    for x in Operand((300_007, 4)), Operand((4, 200_003), "transposed"):
        yield from each("qr svdvals", kinds, x)
        yield from each("svd", kinds, x, full_matrices=False)
        yield from each("pinv", kinds, x, 1e-6)
    yield from each("svd", kinds, Operand((1201, 2)))
    yield from each("qr", kinds, Operand((1201, 2)), mode="complete")
    for shapes in ((PRIME, 2), (2, 2)), ((2, PRIME), (PRIME, 2)), ((200_003, 3, 3),) * 2, ((1, 601, 601), (9, 601, 2)):
        for form, dtype in ("dense", "bfloat16"), ("reversed", "float32"), ("broadcast", "complex128"):
            yield from each("matmul", dtype, *(Operand(shape, form) for shape in shapes))
    yield from each("linear", MIXED, TURNED, Operand((3, 997)), Operand((3,)))
    for equation, *shapes in (
        ("ij,jk,kl->il", (1201, 2), (2, 1201), (1201, 2)),
        ("ij,ik,il->jkl", (20_011, 9), (20_011, 9), (20_011, 9)),
        ("abc,cbd->da", (101, 103, 107), (107, 103, 101)),
        ("bij,bjk->kbi", *[(200_003, 3, 3)] * 2),
        ("ab,bc,cd,de->ae", *[(701, 701)] * 4),
        ("ijk->kji", TURNED.shape),
    ):
        yield from each("einsum", FLOATS, *map(Operand, shapes), equation=equation)


def transforms() -> Iterator[Trial]:
    names, kinds = "fftn ifftn rfftn irfftn", "float32 float64 complex64"
    for x in Operand((200_003,)), Operand((1 << 20,)), Operand((5, 50_021)), Operand((3**6, 2, 625), "transposed"):
        yield from each(names, kinds, x)
    yield from each(names, "int8 float16", Operand((7,)), s=(200_003,))
    yield from each(names, "float32", Operand((2, 1009)), s=(1009, 2), axes=(1, 0))


def networks() -> Iterator[Trial]:
    for x, weight, attrs in (
        ((2, 3, 307, 311), (5, 3, 3, 3), {"padding": 1}),
        ((1, 1, 701, 709), (1, 1, 5, 5), {}),
        ((20_011, 2, 3, 3), (3, 2, 2, 2), {}),
        ((2, 34, 101, 103), (34, 1, 3, 3), {"groups": 34, "dilation": 2}),
        ((1, 2, 200_003), (2, 2, 7), {"stride": 3}),
        ((1, 2, 53, 59, 61), (2, 2, 3, 3, 3), {"padding": 1}),
        ((2, 3, 151, 157), (3, 2, 4, 4), {"transposed": True, "stride": 2}),
        ((1, 509, 3, 3), (503, 509, 3, 3), {}),
    ):
        yield from _with_gradient("convolution", [Operand(x, "transposed"), Operand(weight)], attrs, (True,) * 3)
    images = Operand((3, 5, 307, 311), "reversed")
    yield from each("conv2d", FLOATS, images, Operand((2, 5, 3, 3)))
    for x in images, Operand((1, 1, 1009, 997)):
        window = {"kernel_size": 3, "stride": 1, "padding": 1}
        yield from _with_gradient("avg_pool2d", [x], window)
        yield from each("max_pool2d", FLOATS, x, **window)
        yield from each("max_pool2d", FLOATS, x, return_indices=True, **window)
        yield from each("max_pool2d_backward", FLOATS, x, x, positions(*x.shape), **window)
        yield from each("unfold", FLOATS, x, kernel_size=2, stride=2, padding=1)
        for mode in "nearest", "linear", "cubic", "area":
            yield from _with_gradient("interpolate", [x], {"size": (211, 401), "mode": mode})
    yield from _with_gradient("interpolate", [Operand((1, 1, 7))], {"size": 300_007, "mode": "linear"})
    yield from each("fold", FLOATS, Operand((3, 5, 4, 306, 310)), kernel_size=2, stride=1, size=(307, 311))
    for query, key, *mask in (
        ((2, 1009, 8), (2, 997, 8), (1009, 997)),
        ((30_011, 3, 4), (30_011, 5, 4)),
        ((4, 2, 8), (1, 100_003, 8)),
        ((500_009, 2), (2, 2)),
    ):
        operands = [Operand(query), Operand(key, "transposed"), Operand(key), *map(Operand, mask)]
        yield from each("attention", FLOATS, *operands, scale=0.5, is_causal=not mask)
        yield from each("attention_weights", FLOATS, *operands[:2], *operands[3:], scale=0.5)
        saved = Operand(query), Operand(query), Operand(query[:-1])
        yield from each("attention_backward", FLOATS, *saved, *operands, scale=0.5, gradients=(True,) * 3 + (False,))


def _with_gradient(
    name: str, operands: list[Operand], attrs: dict[str, Any], wanted: tuple[bool, ...] = ()
) -> Iterator[Trial]:
    (out,) = Call(name, attrs).infer([spec_of(x.shape, dtypes.float32, CPU) for x in operands])
    yield from each(name, FLOATS, *operands, **attrs)
    more = {"gradients": wanted} if wanted else {}
    yield from each(f"{name}_backward", FLOATS, Operand(out.shape), *operands, **attrs, **more)


def trials() -> Iterator[Trial]:
    return itertools.chain(elementwise(), along_axes(), ordering(), moving(), matrices(), transforms(), networks())


class Meter:
    """Freed memory goes back to the system before each call, so that none hides the growth."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        self._aten, self._plain = CpuBackend(CPU, aten=True), CpuBackend(CPU)
        self._arrays: dict[tuple[Operand, str], Any] = {}

    def measure(self, trial: Trial) -> Iterator[tuple[str, int, int]]:
        """The source, the reservation and the growth, for each kernel that the call has. A refused call has none."""
        specs = tuple(
            spec_of(x.shape, dtypes.as_dtype(x.dtype or trial.dtype), CPU) if isinstance(x, Operand) else WEAK[type(x)]
            for x in trial.operands
        )
        try:
            call = Call(trial.name, trial.attrs).at(CPU)
            outputs = call.infer(specs)
        except TensorwireError:
            return
        arrays = [self._array(x, trial.dtype) if isinstance(x, Operand) else x for x in trial.operands]
        kernels = {"plain": self._plain.lower(call, specs, outputs)}
        other = self._aten.lower(call, specs, outputs)
        if ".aten." in getattr(other.fn, "__module__", ""):
            kernels["aten"] = other
        for source, kernel in kernels.items():
            reserved, growth = kernel.workspace + sum(spec.nbytes for spec in outputs), self._growth(kernel.fn, arrays)
            if growth > reserved + ALLOWANCE // 2:  # a first call also loads code and starts threads
                growth = min(growth, self._growth(kernel.fn, arrays))
            yield source, reserved + trial.is_strided_product * sum(spec.nbytes for spec in specs), growth

    def _array(self, x: Operand, dtype: str) -> Any:
        if (x, dtype) not in self._arrays:
            if len(self._arrays) > 24:
                del self._arrays[next(iter(self._arrays))]
            self._arrays[x, dtype] = x.build(dtype)
        return self._arrays[x, dtype]

    def _growth(self, fn: Any, arrays: list[Any]) -> int:
        self._aten.trim()
        self._plain.trim()
        self._libc.malloc_trim(0)
        memory = Memory(os.getpid())
        fn(*arrays)
        return memory.extra()


def walk(names: Sequence[str]) -> dict[str, Any]:
    meter, measured, calls, over, worst = Meter(), set(), 0, 0, (-math.inf, "")
    for trial in trials():
        for source, reserved, growth in meter.measure(trial) if not names or trial.name in names else ():
            measured.add(trial.name)
            calls, worst = calls + 1, max(worst, (growth - reserved, trial.name))
            if growth > reserved + ALLOWANCE:
                over += 1
                operands = [f"{x.shape} {x.form}" for x in trial.operands if isinstance(x, Operand)]
                figures = f"took {growth / MIB:.0f} MiB, reserved {reserved / MIB:.0f}"
                print(trial.name, source, trial.dtype, *operands, trial.attrs, figures, file=sys.stderr)
    missing = sorted(set(names or OPS) - RUN_BLOCKS - measured)
    return {"calls": calls, "ops": len(measured), "over": over, "excess": worst[0], "op": worst[1], "missing": missing}


def reservations(setting: Setting) -> Iterator[Row]:
    if setting.xp is not np:
        return
    with child("reservations.py") as line:
        found = json.loads(line)
    assert not found["missing"], f"no call of {found['missing']} was measured"
    job = (
        f"The most that a kernel's peak exceeds its reservation, in {found['calls']:,} calls of {found['ops']} ops"
        " (besides a product's copy of a reversed or broadcast operand)"
    )
    excess, target = f"{max(0, found['excess']) / MIB:.1f} MiB", f"at most {ALLOWANCE // MIB} MiB"
    yield Row(job, excess, "", "", target, not found["over"])


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        print(json.dumps(walk(sys.argv[1:])), flush=True)
