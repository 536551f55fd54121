"""The arithmetic of optimisers, on lists of tensors. Outside a step, PyTorch's loop over the plain ops does it."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer

from tensorwire.core.session import Remote
from tensorwire.torch import backend
from tensorwire.torch.promises import Promise, keep_all
from tensorwire.torch.storage import fills, read, wrap
from tensorwire.torch.table import overload, register
from tensorwire_shared import dtypes
from tensorwire_shared.specs import spec_of

_MAX_DEPTH = 40
_step = threading.local()


def _lerp(x: Any, end: Any, weight: float) -> Promise:
    start, share = (x, weight) if abs(weight) < 0.5 else (end, weight - 1)
    return Promise("add", start, Promise("multiply", Promise("subtract", end, x), share))


def _sum(name: str, x: Any, y: Any, alpha: float = 1) -> Promise:
    return Promise(name, x, y if alpha == 1 else Promise("multiply", y, float(alpha)))


def _added(name: str, x: Any, y: Any, z: Any, value: float = 1.0) -> Promise:
    return Promise("add", x, Promise(name, Promise("multiply", y, value), z))


_FORMULAS: dict[str, Callable[..., Promise]] = {
    "add.Scalar add.ScalarList add.List add.Tensor": functools.partial(_sum, "add"),
    "sub.Scalar sub.ScalarList sub.List": functools.partial(_sum, "subtract"),
    "mul.Scalar mul.ScalarList mul.List mul.Tensor": functools.partial(Promise, "multiply"),
    "div.Scalar div.ScalarList div.List div.Tensor": functools.partial(Promise, "divide"),
    "addcmul.Scalar addcmul.ScalarList": functools.partial(_added, "multiply"),
    "addcdiv.Scalar addcdiv.ScalarList": functools.partial(_added, "divide"),
    "maximum.List": functools.partial(Promise, "maximum"),
    "lerp.Scalar": _lerp,
    "sqrt": functools.partial(Promise, "sqrt"),
    "neg": functools.partial(Promise, "negative"),
}


def _operands(first: Tensor, *rest: Any) -> list[Any] | None:
    """None unless they are real numbers and floats of one spec, and the first fills its storage."""
    found: list[Any] = []
    for x in first, *rest:
        if type(x) is float or type(x) is int:
            found.append(float(x))
            continue
        value: Any = getattr(x.untyped_storage(), "value", None) if isinstance(x, Tensor) else None
        is_usable = type(value) is Remote or (type(value) is Promise and value.depth < _MAX_DEPTH)
        if type(value) is Remote and found:
            value = read(x)
        elif not (is_usable and fills(x, value)):
            return None
        if value.spec.kind != "f" or (found and (value.spec is not found[0].spec or value.owner is not found[0].owner)):
            return None
        found.append(value)
    return found


def _promised(formula: Callable[..., Promise], operands: list[Any], options: dict[str, Any]) -> Promise:
    """16-bit floats are computed in float32, and rounded once."""
    spec = operands[0].spec
    if spec.dtype not in dtypes.HALVES:
        return formula(*operands, **options)
    wide = spec_of(spec.shape, dtypes.float32, spec.place)
    operands = [x if type(x) is float else Promise("astype", x, spec=wide, dtype=wide.dtype) for x in operands]
    return Promise("astype", formula(*operands, **options), spec=spec, dtype=spec.dtype)


def _foreach(op: Any, formula: Callable[..., Promise], in_place: bool, *args: Any, **options: Any) -> Any:
    is_ragged = any(len(x) != len(args[0]) for x in args if isinstance(x, list))
    if is_ragged or isinstance(options.get("alpha"), complex) or not getattr(_step, "is_open", False):
        return backend.looped(op, *args, **options)
    results: list[Tensor] = []
    for row in zip(*[x if isinstance(x, list) else itertools.repeat(x) for x in args]):
        if (operands := _operands(*row)) is None:
            alone = [[x] if isinstance(given, list) else x for x, given in zip(row, args)]
            results += backend.looped(op, *alone, **options) or ()
            continue
        promise = _promised(formula, operands, options)
        results.append(row[0] if in_place else wrap(promise))
        promise.settle_on(results[-1].untyped_storage())
    if in_place:
        torch.autograd.graph.increment_version(args[0])
    return None if in_place else results


def _open_step(*ignored: Any) -> None:
    if not torch.compiler.is_compiling():
        _step.is_open = True


def _close_step(*ignored: Any) -> None:
    if not torch.compiler.is_compiling():
        _step.is_open = False
        keep_all()


for _names, _formula in _FORMULAS.items():
    for _name, _end in itertools.product(_names.split(), ("", "_")):
        _name = "_foreach_{}{end}{}{}".format(*_name.partition("."), end=_end)
        register(_name, functools.partial(_foreach, overload(_name), _formula, bool(_end)))
optimizer.register_optimizer_step_pre_hook(_open_step)
optimizer.register_optimizer_step_post_hook(_close_step)
