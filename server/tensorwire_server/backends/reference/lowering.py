"""From a call to a kernel. What makes back ends agree on dtypes, rounding and ownership is done here, once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorwire_server.backends.base import Array, Backend, Kernel
from tensorwire_server.backends.reference import KERNELS, Context, Definition
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import KernelError
from tensorwire_shared.ops.elementwise import COMPARISONS, UFUNCS
from tensorwire_shared.specs import Spec


def _by_name(k: Context, *operands: Any, **attrs: Any) -> Array:
    return getattr(k.xp, k.name)(*operands, **attrs)


_DEFAULT = Definition(_by_name)


def definition_for(backend: Backend, name: str, out: Spec) -> Definition:
    for table in backend.overrides, KERNELS:
        if name in table and out.kind in table[name].kinds:
            return table[name]
    return _DEFAULT


def _widened(call: Call, specs: Sequence[Spec]) -> frozenset[dtypes.DType]:
    """The 16-bit floats that this call computes in float32.

    A ufunc does that for float16 by itself, but first rounds a Python number to 16 bits. Only a comparison should.
    """
    if call.op.moves_data or call.name == "nextafter":
        return frozenset()
    halves = dtypes.HALVES.intersection(spec.dtype for spec in specs)
    has_number = call.name not in COMPARISONS and any(spec.weak for spec in specs)
    return frozenset() if call.name in UFUNCS and dtypes.bfloat16 not in halves and not has_number else halves


def lower(backend: Backend, call: Call, inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]) -> Kernel:
    out = outputs[0]
    definition = definition_for(backend, call.name, out)
    widened = _widened(call, inputs + outputs)
    if definition is _DEFAULT and call.name in UFUNCS and backend.xp is np and not out.weak and not widened:
        ufunc = UFUNCS[call.name]
        return Kernel(call, inputs, outputs, ufunc if out.ndim else functools.partial(ufunc, out=...))  # not a scalar

    context = Context(backend, call.name, inputs, out, dtypes.working(out.dtype) if widened else out.dtype)
    run = _bound(definition.fn, context, call, widened)
    basic = all(spec.weak for spec in inputs[1:]) or call.name != "getitem"
    view = (
        definition.view if backend.has_views and out.size and basic and (out.ndim or call.name != "getitem") else None
    )
    workspace: float
    if definition.on_host is not None and backend.xp is np:
        workspace = definition.on_host(context, call.attrs)
    else:
        workspace = definition.workspace * max(spec.nbytes for spec in inputs + outputs) * (2 if widened else 1)
        workspace += definition.extra(context, call.attrs)
    workspace += sum(2 * spec.nbytes for spec in inputs + outputs if spec.dtype in widened)
    kernel = Kernel(call, inputs, outputs, _exact(run, backend, outputs, view is not None), int(workspace), view)
    if definition.mutates and not widened:
        kernel.mutate = run
        kernel.fn = lambda target, *operands: run(target.copy(order="C"), *operands)
    elif out.weak:
        kernel.fn = lambda *operands: np.asarray(run(*operands), out.dtype).item()
    return kernel


def _bound(
    fn: Callable[..., Any], context: Context, call: Call, widened: frozenset[dtypes.DType]
) -> Callable[..., Any]:
    wide = [spec.dtype in widened for spec in context.inputs]
    plain = {key: value for key, value in call.attrs.items() if key != "place"}

    rounds = call.name in COMPARISONS and bool(widened)
    half = [rounds and spec.weak and spec.kind in "if" for spec in context.inputs]

    def run(*operands: Any) -> Any:
        if rounds:
            operands = tuple(float(dtypes.bfloat16.type(float(x))) if flag else x for x, flag in zip(operands, half))
        if widened:
            operands = tuple(x.astype(np.float32) if widen else x for x, widen in zip(operands, wide))
        if not call.variables:
            return fn(context, *operands, **plain)
        inputs, attrs = call.arguments(operands)
        return fn(context, *inputs, **{key: attrs[key] for key in plain})

    return run


def _exact(run: Callable[..., Any], backend: Backend, outputs: tuple[Spec, ...], is_view: bool) -> Callable[..., Any]:
    """Hold the kernel to what inference promised: an array, never a scalar, of that dtype and shape."""
    asarray, owned = backend.xp.asarray, backend.owned

    def conform(result: Any, spec: Spec, operands: tuple[Any, ...]) -> Array:
        if isinstance(result, np.generic | int | float | complex):
            result = asarray(result)
        if result.shape != spec.shape and not spec.admits(result.shape):
            raise KernelError(f"the kernel gave the shape {result.shape}, not {spec.shape}")
        if result.dtype != spec.dtype:
            return result.astype(spec.dtype)
        return result if is_view else owned(result, operands)

    if len(outputs) == 1:
        return lambda *operands: conform(run(*operands), outputs[0], operands)
    return lambda *operands: tuple(conform(r, spec, operands) for r, spec in zip(run(*operands), outputs, strict=True))
