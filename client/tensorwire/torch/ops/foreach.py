"""The arithmetic of optimisers, on lists of tensors. Outside a step, PyTorch's loop over the plain ops does it."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer

from tensorwire.core.session import Remote
from tensorwire.core.sink import Value
from tensorwire.torch import backend
from tensorwire.torch.emitting import emit
from tensorwire.torch.layouts import like_operands
from tensorwire.torch.promises import Formula, Promise, keep_all
from tensorwire.torch.storage import holder_of, laid_out, read
from tensorwire.torch.table import overload, register

Choice = Callable[..., tuple[Formula, list[Any]]]  # from one row's operands and the op's options
_MAX_DEPTH = 40
_step = threading.local()


@functools.cache
def _single(name: str) -> Formula:
    return functools.partial(emit, name)


@functools.cache
def _scaled(name: str) -> Formula:
    return lambda x, y, alpha: emit(name, x, emit("multiply", y, alpha))


@functools.cache
def _added(name: str) -> Formula:
    return lambda x, y, z, value: emit("add", x, emit(name, emit("multiply", y, value), z))


def _towards(start: Value, x: Value, end: Value, share: Value) -> Value:
    return emit("add", start, emit("multiply", emit("subtract", end, x), share))


def _plain(name: str, *operands: Any) -> tuple[Formula, list[Any]]:
    return _single(name), [*operands]


def _sum(name: str, x: Any, y: Any, alpha: float = 1) -> tuple[Formula, list[Any]]:
    return (_single(name), [x, y]) if alpha == 1 else (_scaled(name), [x, y, float(alpha)])


def _product_added(name: str, x: Any, y: Any, z: Any, value: float = 1.0) -> tuple[Formula, list[Any]]:
    return _added(name), [x, y, z, value]


def lerp(x: Any, end: Any, weight: float) -> tuple[Formula, list[Any]]:
    return _towards, [x, x, end, weight] if abs(weight) < 0.5 else [end, x, end, weight - 1]


_CHOICES: dict[str, Choice] = {
    "add.Scalar add.ScalarList add.List add.Tensor": functools.partial(_sum, "add"),
    "sub.Scalar sub.ScalarList sub.List": functools.partial(_sum, "subtract"),
    "mul.Scalar mul.ScalarList mul.List mul.Tensor": functools.partial(_plain, "multiply"),
    "div.Scalar div.ScalarList div.List div.Tensor": functools.partial(_plain, "divide"),
    "addcmul.Scalar addcmul.ScalarList": functools.partial(_product_added, "multiply"),
    "addcdiv.Scalar addcdiv.ScalarList": functools.partial(_product_added, "divide"),
    "maximum.List": functools.partial(_plain, "maximum"),
    "lerp.Scalar": lerp,
    "sqrt": functools.partial(_plain, "sqrt"),
    "neg": functools.partial(_plain, "negative"),
}


def promisable(x: Tensor) -> Any:
    """Its value, promised or not, if it has one to itself and is of floats. Otherwise None."""
    value = getattr(holder_of(x), "value", None)
    is_usable = type(value) is Remote or (type(value) is Promise and value.depth < _MAX_DEPTH)
    return value if is_usable and value.spec.kind == "f" else None  # type: ignore[union-attr]


def promise_operands(row: Sequence[Any]) -> list[Any] | None:
    """None unless they are real numbers and floats of one spec, and the first fills its storage."""
    if (first := promisable(row[0])) is None:
        return None
    found = [first]
    for x in row[1:]:
        if type(x) is float or type(x) is int:
            found.append(float(x))
            continue
        if not isinstance(x, Tensor) or x.is_cpu:
            return None
        value = promisable(x) or read(x)
        if value.spec is not first.spec or value.owner is not first.owner:
            return None
        found.append(value)
    return found


def _foreach(op: Any, choose: Choice, in_place: bool, *args: Any, **options: Any) -> Any:
    is_ragged = any(len(x) != len(args[0]) for x in args if isinstance(x, list))
    if is_ragged or isinstance(options.get("alpha"), complex) or not getattr(_step, "is_open", False):
        return backend.looped(op, *args, **options)
    results: list[Tensor] = []
    for row in zip(*[x if isinstance(x, list) else itertools.repeat(x) for x in args]):
        if (operands := promise_operands(row)) is None:
            alone = [[x] if isinstance(given, list) else x for x, given in zip(row, args)]
            results += backend.looped(op, *alone, **options) or ()
            continue
        promise = Promise(*choose(*operands, **options))
        results.append(row[0] if in_place else laid_out(promise, like_operands(row[0].shape, row)))
        promise.settle_on(holder_of(results[-1]))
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


for _names, _choice in _CHOICES.items():
    for _name, _end in itertools.product(_names.split(), ("", "_")):
        _name = "_foreach_{}{end}{}{}".format(*_name.partition("."), end=_end)
        register(_name, functools.partial(_foreach, overload(_name), _choice, bool(_end)))
optimizer.register_optimizer_step_pre_hook(_open_step)
optimizer.register_optimizer_step_post_hook(_close_step)
