"""The CUDA source of a fused chain. It is built only from the tables here; numbers are passed as arguments.

Each entry is the expression of CuPy's own ufunc, and each step rounds to its own dtype, so that a chain gives the bits
that its ops would one by one. The compiler would merge a product into the sum after it, so every result goes through
`kept`, which it cannot see through. Turning that merging off would change `log` and `pow` in double precision.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorwire_server.backends.base import Group, Kernel
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType
from tensorwire_shared.ops.elementwise import UFUNCS, loop_dtypes

PREAMBLE = """
__device__ bool kept(bool x, int zero) { return x; }
__device__ float kept(float x, int zero) { return __int_as_float(__float_as_int(x) ^ zero); }
__device__ double kept(double x, int zero) { return __longlong_as_double(__double_as_longlong(x) ^ zero); }
"""
_UNARY = "acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor isfinite isinf isnan log log10 log1p log2"
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "equal": "==", "not_equal": "!="}
_OPERATORS |= {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
ON_FLOATS = {
    **{name: name + "({0})" for name in f"{_UNARY} signbit sin sinh sqrt tan tanh trunc".split()},
    **{name: name + "({0}, {1})" for name in ("atan2", "copysign", "hypot", "pow")},
    **{name: "{0} " + symbol + " {1}" for name, symbol in _OPERATORS.items()},
    "abs": "fabs({0})",
    "astype": "{0}",
    "maximum": "isnan({0}) | isnan({1}) ? __int_as_float(0x7fffffff) : max({0}, {1})",
    "minimum": "isnan({0}) | isnan({1}) ? __int_as_float(0x7fffffff) : min({0}, {1})",
    "negative": "-{0}",
    "positive": "+{0}",
    "reciprocal": "1 / {0}",
    "round": "rint({0})",
    "sign": "{0} < 0 ? -1 : {0} > 0 ? 1 : {0} - {0}",
    "square": "{0} * {0}",
    "where": "{0} ? {1} : {2}",
}
ON_BOOLS = {
    **dict.fromkeys(("logical_and", "bitwise_and"), "{0} && {1}"),
    **dict.fromkeys(("logical_or", "bitwise_or"), "{0} || {1}"),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), "{0} != {1}"),
    **dict.fromkeys(("logical_not", "bitwise_invert"), "!{0}"),
    "astype": "{0}",
    "where": ON_FLOATS["where"],
}


def _gelu(f: Callable[..., str], x: str, approximate: bool) -> str:
    if approximate:
        inner = f("add", x, f("multiply", 0.044715, f("multiply", f("multiply", x, x), x)))
        curve = f("tanh", f("multiply", math.sqrt(2 / math.pi), inner))
    else:
        curve = f("erf", f("multiply", x, math.sqrt(0.5)))
    return f("multiply", f("multiply", 0.5, x), f("add", 1, curve))


# The same steps as their kernels take.
COMPOSITES: dict[str, Callable[..., str]] = {
    "clip": lambda f, x, low, high: f("minimum", f("maximum", x, low), high),
    "gelu": _gelu,
    "relu": lambda f, x: f("maximum", x, 0),
    "sigmoid": lambda f, x: f("divide", 1, f("add", 1, f("exp", f("negative", x)))),
    "silu": lambda f, x: f("divide", x, f("add", 1, f("exp", f("negative", x)))),
}
_C_TYPES = {
    dtypes.bool_: "bool",
    dtypes.float16: "float16",
    dtypes.bfloat16: "bfloat16",
    dtypes.float32: "float",
    dtypes.float64: "double",
}


@dataclass(frozen=True, slots=True)
class Source:
    """The parameters are the arrays, the numbers, a zero, and then the outputs."""

    in_params: str
    out_params: str
    operation: str
    arrays: tuple[int, ...]  # slots
    numbers: tuple[tuple[int, DType], ...]  # a slot, and the dtype that it is rounded to

    def arguments(self, inputs: Any) -> list[Any]:
        numbers = [dtypes.working(dtype).type(dtype.type(inputs[slot])) for slot, dtype in self.numbers]
        return [*[inputs[slot] for slot in self.arrays], *numbers, dtypes.int32.type(0)]


def operand_dtypes(kernel: Kernel) -> list[DType] | None:
    """What each operand is converted to before the op, or None if the tables do not cover it."""
    name, out = kernel.call.name, kernel.outputs[0].dtype
    stored = {out, *(spec.dtype for spec in kernel.inputs if not spec.weak)}
    if not kernel.call.op.elementwise or kernel.call.variables or not stored <= _C_TYPES.keys():
        return None
    if name in UFUNCS:
        loop = list(loop_dtypes(name, kernel.inputs)[:-1])
        loop = list(map(dtypes.working, loop)) if dtypes.bfloat16 in stored else loop
    elif name == "where":
        loop = [dtypes.bool_, out, out]
    elif name == "astype":
        loop = [kernel.inputs[0].dtype]
    else:
        loop = [dtypes.working(out)] * len(kernel.inputs)
    table = ON_BOOLS if loop[-1] == dtypes.bool_ else ON_FLOATS | COMPOSITES
    # Where a double becomes a narrower float, only a plain cast to float32 is sure to round as its kernel does.
    narrows = dtypes.float64 in stored and (out in dtypes.HALVES or (name == "clip" and out != dtypes.float64))
    return loop if name in table and set(loop) <= _C_TYPES.keys() and not narrows else None


def generate(group: Group) -> Source:
    specs = group.specs
    lines: list[str] = []
    numbers: dict[tuple[int, DType], str] = {}

    def define(dtype: DType, expression: str) -> str:
        working = _C_TYPES[dtypes.working(dtype)]
        value = f"({working})({expression})"
        value = f"(float)({_C_TYPES[dtype]}){value}" if dtype in dtypes.HALVES else value
        lines.append(f"const {working} v{len(lines)} = kept({value}, zero);")
        return f"v{len(lines) - 1}"

    def step(kernel: Kernel, slots: tuple[int, ...]) -> str:
        name, out, loop = kernel.call.name, kernel.outputs[0].dtype, operand_dtypes(kernel)
        assert loop is not None
        operands = [
            numbers.setdefault((slot, dtype), f"number{len(numbers)}")
            if specs[slot].weak
            else f"({_C_TYPES[dtypes.working(dtype)]}){names[slot]}"
            for slot, dtype in zip(slots, loop)
        ]
        if name not in COMPOSITES:
            return define(out, (ON_BOOLS if loop[-1] == dtypes.bool_ else ON_FLOATS)[name].format(*operands))

        def part(op: str, *terms: str | float) -> str:
            given = [term if isinstance(term, str) else f"({_C_TYPES[loop[0]]}){term!r}" for term in terms]
            return define(loop[0], ON_FLOATS[op].format(*given))

        return define(out, COMPOSITES[name](part, *operands, **kernel.call.attrs))

    # Every input is read before any output is written, since an output may be an input's storage.
    arrays = tuple(slot for slot, spec in enumerate(group.inputs) if not spec.weak)
    names = {slot: define(dtypes.working(specs[slot].dtype), f"in{n}") for n, slot in enumerate(arrays)}
    for number, (kernel, slots) in enumerate(group.steps):
        names[len(group.inputs) + number] = step(kernel, slots)
    lines += [f"out{n} = {names[slot]};" for n, slot in enumerate(group.outputs)]
    params = [f"{specs[slot].dtype.name} in{n}" for n, slot in enumerate(arrays)]
    params += [f"{dtypes.working(dtype).name} {name}" for (_, dtype), name in numbers.items()]
    outputs = [f"{specs[slot].dtype.name} out{n}" for n, slot in enumerate(group.outputs)]
    return Source(", ".join([*params, "int32 zero"]), ", ".join(outputs), "\n".join(lines), arrays, tuple(numbers))
